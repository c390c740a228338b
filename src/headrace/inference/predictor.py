"""Running a model over chunks that are ready for it.

    pool's threads:  read, transform ->|                 |-> encode, write
    calling thread:                    |-> forward pass -|

On a GPU the model runs in the calling thread alone, so its activations exist once, on one stream, and it
waits for the device only at the end of a slab. The CPU scores batches side by side on the thread pool.
"""

import time
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from headrace.dataset.incremental_writer import OutputChunk
from headrace.errors import HeadraceError
from headrace.inference.inputs import InputPipeline, Ready
from headrace.inference.lockstep import Alone, Lockstep
from headrace.loader import Batch
from headrace.runtime.allocators import unless_out_of_memory
from headrace.runtime.device import synchronize
from headrace.runtime.threads import ThreadPool, core_count
from headrace.schema import Schema
from headrace.table import Table
from headrace.tasks.scorer import Scorer

CHUNK_ROWS = 1 << 21
"""The model takes most of the time, so longer chunks would only take more memory."""

_TURN_BATCHES, _TURN_BATCHES_PER_CORE = 32, 8
_SLAB_SECONDS, _SLAB_BYTES = 5.0, 32 << 20

Scores = tuple[Tensor, ...]


class Predictor:
    """One way to call a model on one kind of rows. Its results have the columns of `schema`."""

    def __init__(
        self,
        inputs: InputPipeline,
        scorer: Scorer,
        device: torch.device,
        memory_limit: int | None,
        is_collective: bool,
    ) -> None:
        for name in inputs.kept.names:
            if name in scorer.schema:
                raise HeadraceError(
                    f"The column {name!r} cannot be kept: the predictions have that name. Rename it."
                )
        self.inputs, self.device, self.is_collective = inputs, device, is_collective
        self.schema, self._scorer = Schema([*inputs.kept, *scorer.schema]), scorer
        self._batch_rows = scorer.batch_rows(device, memory_limit)
        self._turn_batches = _TURN_BATCHES
        if device.type == "cpu":
            self._turn_batches = max(_TURN_BATCHES, _TURN_BATCHES_PER_CORE * core_count())

    def lockstep(self) -> Lockstep:
        if not self.is_collective:
            return Lockstep(None)
        return Lockstep(lambda: self._score(self.inputs.no_rows(self.device)))

    def slabs(
        self, chunks: Iterable[Ready], ranks: Alone, pool: ThreadPool | None = None
    ) -> Iterator[OutputChunk]:
        """The results in order, in at least one slab for each chunk."""
        for chunk in chunks:
            start, rows = 0, chunk.batch.num_rows
            if not rows:
                ranks.stay_in_touch()
                yield OutputChunk(Table({}, 0, self.device), chunk.rows.stop)
            while start < rows:
                table = self._next_slab(chunk, start, ranks, pool)
                start += table.num_rows
                stop = chunk.rows.start + start if chunk.is_row_for_row else None
                yield OutputChunk(table, chunk.rows.stop if start == rows else stop)

    def _next_slab(self, chunk: Ready, start: int, ranks: Alone, pool: ThreadPool | None) -> Table:
        scores: list[Scores] = []
        row, rows, deadline = start, chunk.batch.num_rows, time.monotonic() + _SLAB_SECONDS
        while row < rows:
            step = self._batch_rows
            with ranks.turn(min(self._turn_batches, -(-(rows - row) // step))) as count:
                firsts = range(row, row + count * step, step)
                scores += self._score_each([chunk.batch.slice(first, first + step) for first in firsts], pool)
            row = min(rows, firsts.stop)
            if (
                time.monotonic() > deadline
                or len(scores) * sum(each.nbytes for each in scores[0]) > _SLAB_BYTES
            ):
                break
        columns = chunk.kept.slice(start, row).columns | self._scorer.columns(_end_to_end(scores))
        # Other streams will read the results, and reuse the chunk's memory.
        synchronize(self.device)
        return Table(columns, row - start, self.device)

    def _score_each(self, batches: Sequence[Batch], pool: ThreadPool | None) -> Iterable[Scores]:
        if self.is_collective:
            return map(self._score, batches)
        if pool and self.device.type == "cpu":
            return pool.map(self._score_in_parts, batches, len(batches))
        return map(self._score_in_parts, batches)

    def _score_in_parts(self, batch: Batch) -> Scores:
        """A batch of unusually long lists may not fit."""
        if (scores := unless_out_of_memory(lambda: self._score(batch))) is not None:
            return scores
        if batch.num_rows == 1:
            raise HeadraceError(
                f"{self.device} ran out of memory while the model scored a single row. Free some memory "
                "there, lower memory_limit so that less is held, or shorten the lists with ops.ListSlice."
            )
        half = batch.num_rows // 2
        self._batch_rows = min(self._batch_rows, half)
        halves = (batch.slice(0, half), batch.slice(half, batch.num_rows))
        return _end_to_end([self._score_in_parts(each) for each in halves])

    def _score(self, batch: Batch) -> Scores:
        with torch.no_grad():  # It belongs to the thread.
            return self._scorer.score(batch)


def _end_to_end(scores: Sequence[Scores]) -> Scores:
    return scores[0] if len(scores) == 1 else tuple(torch.cat(parts) for parts in zip(*scores, strict=True))
