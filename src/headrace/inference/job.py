"""The job that writes predictions: find the rows that are left, score them, join short parts, and commit.

Every rank runs the same steps, and rank 0 holds the committer. The executor divides the rows.
"""

import io
import pickle
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from importlib import import_module
from typing import Any, TypeVar

import torch
from torch import nn

from headrace.dataset import LazyTable
from headrace.dataset.incremental_writer import IncrementalWriter, runs_to_join
from headrace.dataset.output import Output, commit, rows_left
from headrace.distributed.ranks import check_same_on_every_rank, from_first_rank, on_every_rank, on_first_rank
from headrace.distributed.world import current_world
from headrace.errors import HeadraceError
from headrace.execution.dask.tasks import SentOnce
from headrace.execution.passes import Pass, SourceColumns, WorkerContext
from headrace.inference.monitor import InputCounts
from headrace.inference.predictor import CHUNK_ROWS, Predictor
from headrace.inference.request import Request
from headrace.io.commit.destination import Destination
from headrace.io.commit.job_committer import Identity, JobCommitter, stamped
from headrace.io.commit.staging import Manifest, StagingFolder
from headrace.kernels.buffers import staging as pinned_buffer
from headrace.models.scoring import needs_every_rank
from headrace.runtime.allocators import unless_out_of_memory
from headrace.runtime.threads import GPU_STREAMS
from headrace.schema import Schema
from headrace.workflow.facts import plan_facts

Item = TypeVar("Item")

# By then each stream has worked on several chunks, and the job is long enough not to notice the pause.
_WARM_CHUNKS = 6 * GPU_STREAMS
# Both are well below the shares at which a pass hands cached memory back.
_MAX_SHARE_OF_DEVICE, _MAX_SHARE_OF_HOST = 0.3, 0.1
_SMALLEST_PINNED_BYTES = 1 << 20


def write_predictions(
    rows: LazyTable,
    request: Request,
    model: nn.Module,
    predictor: Predictor,
    identity: Identity,
    destination: Destination,
    file_size: int,
) -> None:
    """`predictor` is the request's in this process. Other processes make their own."""
    output = Output(stamped(predictor.schema, identity), Schema(), "auto", file_size, None)
    check_same_on_every_rank(
        "arguments to predict_to_parquet",
        lambda: asdict(request.options) | output.facts(destination) | plan_facts(request.inputs.plan.steps),
    )
    committer, executor = JobCommitter(destination, identity), rows.executor
    with destination.write_errors(), ExitStack() as cleanup:

        def begin() -> tuple[StagingFolder, list[Manifest]] | None:
            if not cleanup.enter_context(committer).is_finished:
                return committer.staging, committer.reused
            cleanup.close()
            return None

        def finish() -> None:
            commit(output, committer, num_rows, manifests)
            cleanup.close()

        if (begun := from_first_rank(begin)) is None:
            return
        staging, manifests = begun
        on_every_rank(staging.check_visible)
        writer, num_rows = IncrementalWriter(output, staging), on_every_rank(lambda: rows.num_rows)[0]
        columns, left = rows.columns(), rows_left(manifests, num_rows)
        with executor.job("Scoring", _Scoring(columns, writer, request, model, predictor)) as job:
            shares = job.map_rows(_Scoring.score, columns, left, in_lockstep=True)
        counts = InputCounts()
        for written, own_counts in shares:
            manifests = [*manifests, *written]
            counts.add(own_counts)
        runs = runs_to_join(manifests, file_size)
        replaced = {manifest.start for run in runs for manifest in run}
        with executor.job("Joining files", writer) as joining:
            manifests = [each for each in manifests if each.start not in replaced] + joining.map(_join, runs)
        on_first_rank(finish)
    if current_world().rank == 0:
        predictor.inputs.monitor.warn(counts)


class _Scoring:
    """The subject of the scoring tasks. A copy in another process loads the model on that one's device."""

    def __init__(
        self,
        columns: SourceColumns,
        writer: IncrementalWriter,
        request: Request,
        model: nn.Module,
        predictor: Predictor,
    ) -> None:
        self._columns, self._writer, self._request = columns, writer, request
        self._model: Any = model
        self._predictor: Predictor | None = predictor

    def __getstate__(self) -> dict[str, Any]:
        # The request's copy leaves its plan behind, with the indexes on this process's device.
        sent = {"_request": replace(self._request), "_model": _PackedModel(self._model), "_predictor": None}
        return vars(self) | sent

    def score(self, worker: WorkerContext, share: Sequence[range]) -> tuple[list[Manifest], InputCounts]:
        if self._predictor is None:
            self._writer.staging.check_visible()
            model = self._model.unpacked(worker.device)
            self._predictor = self._request.predictor(model, worker.device, worker.budget.smallest)
        predictor, manifests, counts = self._predictor, [], InputCounts()
        with predictor.lockstep() as ranks:
            for rows in share:
                scan = self._columns.start_pass(worker, rows, max_rows=CHUNK_ROWS)
                chunks = with_headroom(scan.map("Scoring", predictor.inputs.of_chunk), scan)
                manifests += self._writer.write(
                    predictor.predict_chunks(chunks, ranks, counts, scan.pool), rows, scan
                )
        return manifests, counts


class _PackedModel(SentOnce):
    """A model on its way to workers. A plain pickle would put its weights back on the sender's device."""

    def __init__(self, model: nn.Module) -> None:
        if needs_every_rank(model):
            raise HeadraceError(
                "A sharded model cannot be sent to a client's workers. Use torchrun, without `client`."
            )
        self._bytes = io.BytesIO()
        try:
            torch.save(model, self._bytes, pickle_module=import_module("cloudpickle"))
        except (pickle.PicklingError, TypeError, RuntimeError) as error:
            raise HeadraceError(
                f"{type(model).__name__} cannot be sent to the workers: {error}. "
                "Give it only what can be pickled, or leave out `client`."
            ) from error

    def unpacked(self, device: torch.device) -> nn.Module:
        self._bytes.seek(0)
        model: nn.Module = torch.load(self._bytes, map_location=device, weights_only=False)
        return model


def _join(writer: IncrementalWriter, worker: WorkerContext, run: Sequence[Manifest]) -> Manifest:
    joined = writer.join(run, worker.device, worker.budget)
    for manifest in () if worker.may_repeat else run:
        writer.staging.remove(manifest)
    return joined


def with_headroom(chunks: Iterable[Item], scan: Pass) -> Iterator[Item]:
    """The `chunks` of `scan`, unchanged. On a GPU it reserves the memory that a long job would take later.

    PyTorch asks the driver for another block whenever no freed one fits. With lists of uneven length, each
    new largest chunk would add one, hours into a job and when others may have taken the room. So once the
    pipeline is full, its pools get spare blocks, within the budget.
    """
    for number, chunk in enumerate(chunks):
        if number == _WARM_CHUNKS and scan.pool.device.type == "cuda":
            unless_out_of_memory(lambda: _reserve_on_device(scan))
            unless_out_of_memory(lambda: _reserve_pinned(scan))
        yield chunk


def _reserve_on_device(scan: Pass) -> None:
    """Each stream has a pool, which splits a large block as needed. This doubles what is free in it."""
    device, free = scan.pool.device, Counter[int]()
    for segment in torch.cuda.memory_snapshot():
        if segment["device"] == device.index:
            free[segment["stream"]] += segment["total_size"] - segment["allocated_size"]
    # The pool's streams do the same work, but are at different points in it.
    for_chunk = max(free[stream.cuda_stream] for stream in scan.pool.streams)
    own = torch.cuda.current_stream(device)
    sizes = [(stream, for_chunk) for stream in scan.pool.streams] + [(own, free[own.cuda_stream])]
    room = scan.budget.device * _MAX_SHARE_OF_DEVICE - free.total()
    share = min(1.0, room / max(1, sum(size for _, size in sizes)))
    for stream, size in sizes if share > 0 else ():
        with torch.cuda.stream(stream):
            torch.empty(int(size * share), dtype=torch.uint8, device=device)


def _reserve_pinned(scan: Pass) -> None:
    """There is a pool for each power of two. A short chunk or a slow write calls on a seldom used one."""
    chunk_bytes, room = scan.largest_chunk_bytes(_WARM_CHUNKS), scan.budget.host * _MAX_SHARE_OF_HOST
    size, held = _SMALLEST_PINNED_BYTES, []
    while size <= chunk_bytes and (room := room - GPU_STREAMS * size) > 0:
        held += [pinned_buffer(size, scan.pool.device) for _ in range(GPU_STREAMS)]
        size *= 2
