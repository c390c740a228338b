"""Scoring on a Dask client's workers, each of which gets the model once and puts it on its own device."""

import io
import pickle
from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module

import torch
from torch import nn

from headrace.dataset import Dataset
from headrace.dataset.checkpoints import CheckpointWriter
from headrace.dataset.shelf import Receipt
from headrace.errors import HeadraceError
from headrace.execution.cluster.handle import Cluster
from headrace.execution.cluster.tasks import Columns, Place, SentOnce, Task
from headrace.inference.job import Run, score_rows
from headrace.inference.lockstep import Alone
from headrace.inference.predictor import CHUNK_ROWS, Predictor
from headrace.inference.request import Request
from headrace.models.scoring import needs_every_rank


class _PackedModel(SentOnce):
    """Plain pickling would put the weights on the device that they came from."""

    def __init__(self, model: nn.Module) -> None:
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


class _Assignment:
    """What a worker keeps for the length of a job."""

    def __init__(
        self, columns: Columns, request: Request, model: nn.Module, writer: CheckpointWriter
    ) -> None:
        # The copy leaves the plan behind, with its indexes on this process's device.
        self._columns, self._request, self._writer = columns, replace(request), writer
        self._model = _PackedModel(model)
        self._predictor: Predictor | None = None

    def score(self, place: Place, rows: range) -> list[Receipt]:
        self._writer.shelf.check_visible()
        if self._predictor is None:
            model = self._model.unpacked(place.device)
            self._predictor = self._request.predictor(model, place.device, place.budget.smallest)
        scan = self._columns.start_pass(place, rows, most_rows=CHUNK_ROWS)
        return score_rows(self._predictor, self._writer, scan, Alone())


class Workers:
    def __init__(self, cluster: Cluster, rows: Dataset, request: Request, model: nn.Module) -> None:
        if needs_every_rank(model):
            raise HeadraceError(
                "A sharded model cannot be sent to a client's workers. Use torchrun, without `client`."
            )
        self._cluster, self._rows, self._request, self._model = cluster, rows, request, model

    def score(self, writer: CheckpointWriter, left: Sequence[range]) -> list[Receipt]:
        columns = self._rows._for_workers()
        with self._cluster.job("Scoring", _Assignment(columns, self._request, self._model, writer)) as job:
            tasks = [task for rows in left for task in job.over_rows(columns, rows, _Assignment.score)]
        return [receipt for task in tasks for receipt in task]

    def join(self, writer: CheckpointWriter, runs: Sequence[Run]) -> list[Receipt]:
        """The short parts stay until the commit, because Dask may run a task twice."""
        with self._cluster.job("Joining files", writer) as job:
            return job.run(Task(_join, (run,)) for run in runs)


def _join(writer: CheckpointWriter, place: Place, run: Run) -> Receipt:
    return writer.join(run, place.device, place.budget)
