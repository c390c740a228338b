"""The Predictor: the one piece of code that runs a model over raw rows, from a frame or from files.

    pool's threads:  read, transform ->|                 |-> encode, write
    calling thread:                    |-> forward pass -|

On a GPU the model runs in the calling thread alone, so its activations exist once, on one stream, and it
waits for the device only at the end of an output chunk. The CPU scores batches side by side on the pool.
"""

import copy
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from headrace.dataset import Dataset, lazy_table_of
from headrace.dataset.incremental_writer import OutputChunk
from headrace.errors import HeadraceError
from headrace.inference.inputs import InputPipeline, ModelInput
from headrace.inference.lockstep import Lockstep, Solo
from headrace.inference.monitor import InputCounts
from headrace.loader import Batch, Ragged
from headrace.loader.recording import Recordings
from headrace.loader.replay import Replays, may_replay, replaying
from headrace.runtime.allocators import unless_out_of_memory
from headrace.runtime.device import CPU, synchronize
from headrace.runtime.threads import ThreadPool, core_count
from headrace.schema import Schema
from headrace.table import Table
from headrace.table.arrow import to_arrow
from headrace.tasks.family import Scorer
from headrace.tasks.top_items import TopItems
from headrace.workflow.fitted_graph import MAX_FRAME_ROWS
from headrace.workflow.plan import NO_STATES, States

CHUNK_ROWS = 1 << 21
"""The model takes most of the time, so longer chunks would only take more memory."""
_TURN_BATCHES, _TURN_BATCHES_PER_CORE = 32, 8
_OUTPUT_SECONDS, _OUTPUT_BYTES = 5.0, 32 << 20

Scores = tuple[Tensor, ...]


@dataclass(frozen=True)
class Predictor:
    """One way to call one model on one kind of rows. It never changes, so threads may share it.

    The model must be in `evaluation_mode`. It `is_collective` if every rank must enter each forward pass.
    """

    inputs: InputPipeline
    scorer: Scorer
    device: torch.device
    batch_rows: int
    is_collective: bool
    graphs: tuple[nn.Module, Replays, Recordings] | None = None
    """The model with its CUDA graphs and its recordings, if all of `scorer.score` can be replayed."""

    def __post_init__(self) -> None:
        for name in self.inputs.kept.names:
            if name in self.scorer.schema:
                raise HeadraceError(
                    f"The column {name!r} cannot be kept: the predictions have that name. Rename it."
                )
        self._arrow_schema  # noqa: B018 - made now, so that the twins of `among` have it

    @cached_property
    def schema(self) -> Schema:
        """The columns of the predictions."""
        return Schema([*self.inputs.kept, *self.scorer.schema])

    def among(self, allowed: Tensor | None) -> "Predictor":
        """A twin that recommends only the item ids in a mask. It shares all that is costly to make."""
        if allowed is None:
            return self
        scorer: Any = self.scorer
        twin = copy.copy(self)
        vars(twin)["scorer"] = scorer.among(allowed.to(self.device))
        return twin

    def predict_arrays(
        self, arrays: Mapping[str, pa.Array], rows: int, states: States = NO_STATES, *, warns: bool = True
    ) -> pa.Table:
        """For a frame. Only a collective model involves the other ranks, which each bring their own.

        `states` take the place of the workflow's own. Unless it `warns`, the inputs are not monitored.
        """
        counts, monitor = None, self.inputs.monitor
        with self.lockstep() if self.is_collective else nullcontext(Solo()) as ranks:
            if rows <= MAX_FRAME_ROWS or states:
                chunk = self.inputs.of_arrays(arrays, rows, self.device, states)
                counts = monitor.count_frame(chunk.batch, arrays, rows) if warns else None
                if self.device != CPU:
                    chunk = chunk._replace(batch=chunk.batch.to(self.device))
                predictions = self._in_one_batch(chunk)
                if predictions is None:
                    predictions = self._to_arrow(self.predict_chunks([chunk], ranks, InputCounts()))
            else:
                counts = InputCounts()
                raw = Dataset(pa.table(dict(arrays)), columns=list(arrays), device=self.device)
                table = self.inputs.rows(lazy_table_of(raw))
                with table.start_pass(range(table.num_rows), max_rows=CHUNK_ROWS) as scan:
                    chunks = scan.map("Scoring", self.inputs.of_chunk)
                    predictions = self._to_arrow(self.predict_chunks(chunks, ranks, counts, scan.pool))
        if warns and counts:
            monitor.warn(counts)
        return predictions

    def predict_chunks(
        self, chunks: Iterable[ModelInput], ranks: Solo, counts: InputCounts, pool: ThreadPool | None = None
    ) -> Iterator[OutputChunk]:
        """The predictions in order, in at least one output chunk for each input. It adds to `counts`."""
        call = _Call(self, ranks, pool, self.score)
        for chunk in chunks:
            if chunk.counts:
                counts.add(chunk.counts)
            start, rows = 0, chunk.batch.num_rows
            if not rows:
                ranks.stay_in_touch()
                yield OutputChunk(Table({}, 0, self.device), chunk.rows.stop)
            while start < rows:
                table = call.next_output(chunk, start)
                start += table.num_rows
                stop = chunk.rows.start + start if chunk.is_row_for_row else None
                yield OutputChunk(table, chunk.rows.stop if start == rows else stop)

    def lockstep(self) -> Lockstep:
        """What each of several ranks holds while it predicts."""
        return Lockstep(
            (lambda: self.score(self.inputs.no_rows(self.device))) if self.is_collective else None
        )

    def score(self, batch: Batch) -> Scores:
        with torch.no_grad():  # It belongs to the thread.
            return self.scorer.score(batch)

    def _in_one_batch(self, chunk: ModelInput) -> pa.Table | None:
        """The predictions for a small request, or None if its rows need more than one batch."""
        if self.is_collective or not 0 < chunk.batch.num_rows <= self.batch_rows:
            return None
        with replaying():
            scores = _Call(self, Solo(), None, self._score_small).score_in_parts(chunk.batch)
        if self.device != CPU:
            scores = tuple([each.cpu() for each in scores])
        if any(each.dtype != torch.int64 and np.isnan(each.float().numpy()).any() for each in scores):
            _refuse_nan(scores, chunk, 0)
        columns, made = chunk.kept.columns, {}
        if isinstance(self.scorer, TopItems):
            made = self.scorer.arrays(scores)
        else:
            columns = columns | self.scorer.columns(scores)
        schema, types = self._arrow_schema
        arrays = [made[name] if name in made else to_arrow(columns[name], dtype) for name, dtype in types]
        return pa.Table.from_arrays(arrays, schema=schema)

    def _score_small(self, batch: Batch) -> Scores:
        if self.graphs is not None:
            (model, replays, recordings), scores = self.graphs, None
            if self.device == CPU:
                scores = recordings.run(model, self.score, batch)
            if scores is None and may_replay(self.device, batch.num_rows):
                scores = replays.run_model(model, None, self.score, batch)
            if scores is not None:
                return scores
        return self.score(batch)

    @cached_property
    def _arrow_schema(self) -> tuple[pa.Schema, list[tuple[str, pa.DataType]]]:
        return self.schema.to_arrow(), [(column.name, column.dtype) for column in self.schema]

    def _to_arrow(self, chunks: Iterable[OutputChunk]) -> pa.Table:
        tables = [table.to_arrow(self.schema) for table, _ in chunks if table.num_rows]
        return pa.concat_tables(tables) if tables else self.schema.empty_table()


class _Call:
    """What changes during one call: the batch size, which halves when memory runs out and then recovers."""

    def __init__(
        self, predictor: Predictor, ranks: Solo, pool: ThreadPool | None, score: Callable[[Batch], Scores]
    ) -> None:
        self._score = score
        self._predictor, self._ranks, self._pool = predictor, ranks, pool
        self._batch_rows, self._turn_batches = predictor.batch_rows, _TURN_BATCHES
        if pool and predictor.device.type == "cpu":
            self._turn_batches = max(_TURN_BATCHES, _TURN_BATCHES_PER_CORE * core_count())

    def next_output(self, chunk: ModelInput, start: int) -> Table:
        """The predictions from row `start` on, for as many rows as take a few seconds."""
        scores: list[Scores] = []
        row, rows, deadline = start, chunk.batch.num_rows, time.monotonic() + _OUTPUT_SECONDS
        while row < rows:
            step = self._batch_rows
            with self._ranks.turn(min(self._turn_batches, -(-(rows - row) // step))) as count:
                firsts = range(row, row + count * step, step)
                scores += self._score_each([chunk.batch.slice(first, first + step) for first in firsts])
            if self._batch_rows == step:
                self._batch_rows = min(2 * step, self._predictor.batch_rows)
            row = min(rows, firsts.stop)
            held = len(scores) * sum(each.nbytes for each in scores[0])
            if time.monotonic() > deadline or held > _OUTPUT_BYTES:
                break
        joined = _end_to_end(scores)
        _refuse_nan(joined, chunk, start)
        columns = chunk.kept.slice(start, row).columns | self._predictor.scorer.columns(joined)
        # Other streams will read the results, and reuse the chunk's memory.
        synchronize(self._predictor.device)
        return Table(columns, row - start, self._predictor.device)

    def _score_each(self, batches: Sequence[Batch]) -> Iterable[Scores]:
        if self._predictor.is_collective:
            return map(self._predictor.score, batches)
        if self._pool and self._predictor.device.type == "cpu":
            return self._pool.map(self.score_in_parts, batches, len(batches))
        return map(self.score_in_parts, batches)

    def score_in_parts(self, batch: Batch) -> Scores:
        """A batch of unusually long lists may not fit."""
        if (scores := unless_out_of_memory(lambda: self._score(batch))) is not None:
            return scores
        if batch.num_rows == 1:
            raise HeadraceError(
                f"{self._predictor.device} ran out of memory while the model scored a single row. Free some "
                "memory there, lower memory_limit so that less is held, or shorten the lists with "
                "ops.ListSlice."
            )
        half = batch.num_rows // 2
        self._batch_rows = min(self._batch_rows, half)
        halves = (batch.slice(0, half), batch.slice(half, batch.num_rows))
        return _end_to_end([self.score_in_parts(each) for each in halves])


def _end_to_end(scores: Sequence[Scores]) -> Scores:
    return scores[0] if len(scores) == 1 else tuple(torch.cat(parts) for parts in zip(*scores, strict=True))


def _refuse_nan(scores: Scores, chunk: ModelInput, start: int) -> None:
    for values in scores:
        if values.is_floating_point() and (is_nan := values.isnan()).any():
            row = start + int(is_nan.nonzero()[0, 0])
            where = f"row {chunk.rows.start + row + 1:,}" if chunk.is_row_for_row else "a row"
            features = chunk.batch.slice(row, row + 1)
            if names := [name for name in features.schema.names if not _is_finite(features[name])]:
                cause = (
                    f"Its value of {', '.join(map(repr, names))} is missing, infinite or too large. "
                    "Mend or drop such rows, or fill them in the workflow."
                )
            else:
                cause = "If its training diverged, train it again with a lower learning_rate."
            raise HeadraceError(f"The model's score for {where} is not a number. {cause}")


def _is_finite(feature: Tensor | Ragged) -> bool:
    return bool((feature if isinstance(feature, Tensor) else feature.values).isfinite().all())
