"""The job that writes predictions: find the rows that are left, score them, join short parts, and commit.

Every rank runs the same steps, and rank 0 holds the committer. The executor divides the rows.
"""

import io
import pickle
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from importlib import import_module
from typing import Any

import torch
from torch import nn

from headrace.dataset import LazyTable
from headrace.dataset.incremental_writer import CheckpointWriter, runs_to_join
from headrace.dataset.output import Output, commit, rows_left
from headrace.distributed.ranks import from_first_rank, on_every_rank, on_first_rank
from headrace.errors import HeadraceError
from headrace.execution.dask.tasks import SentOnce
from headrace.execution.passes import SourceColumns, WorkerContext
from headrace.inference.headroom import with_headroom
from headrace.inference.predictor import CHUNK_ROWS, Predictor
from headrace.inference.request import Request
from headrace.io.commit.destination import Destination
from headrace.io.commit.job_committer import Identity, JobCommitter, stamped
from headrace.io.commit.staging import Manifest, StagingFolder
from headrace.models.scoring import needs_every_rank
from headrace.schema import Schema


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
        writer, num_rows = CheckpointWriter(output, staging), on_every_rank(lambda: rows.num_rows)[0]
        columns, left = rows.columns(), rows_left(manifests, num_rows)
        with executor.job("Scoring", _Scoring(columns, writer, request, model, predictor)) as job:
            shares = job.map_rows(_Scoring.score, columns, left, in_lockstep=True)
        manifests = [*manifests, *(manifest for share in shares for manifest in share)]
        runs = runs_to_join(manifests, file_size)
        replaced = {manifest.start for run in runs for manifest in run}
        with executor.job("Joining files", writer) as joining:
            manifests = [each for each in manifests if each.start not in replaced] + joining.map(_join, runs)
        on_first_rank(finish)


class _Scoring:
    """The subject of the scoring tasks. A copy in another process loads the model on that one's device."""

    def __init__(
        self,
        columns: SourceColumns,
        writer: CheckpointWriter,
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

    def score(self, worker: WorkerContext, share: Sequence[range]) -> list[Manifest]:
        if self._predictor is None:
            self._writer.staging.check_visible()
            model = self._model.unpacked(worker.device)
            self._predictor = self._request.predictor(model, worker.device, worker.budget.smallest)
        predictor, manifests = self._predictor, []
        with predictor.lockstep() as ranks:
            for rows in share:
                scan = self._columns.start_pass(worker, rows, max_rows=CHUNK_ROWS)
                chunks = with_headroom(scan.map("Scoring", predictor.inputs.of_chunk), scan)
                manifests += self._writer.write(predictor.slabs(chunks, ranks, scan.pool), rows, scan)
        return manifests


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


def _join(writer: CheckpointWriter, worker: WorkerContext, run: Sequence[Manifest]) -> Manifest:
    joined = writer.join(run, worker.device, worker.budget)
    for manifest in () if worker.may_repeat else run:
        writer.staging.remove(manifest)
    return joined
