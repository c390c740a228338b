"""The Recommender: a fitted workflow and a trained model, which together score raw rows."""

from __future__ import annotations

import copy
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from itertools import chain
from typing import Any, NamedTuple

import pyarrow as pa
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from headrace.dataset import Dataset, lazy_table_of, open_output
from headrace.dataset.dataset import with_hidden
from headrace.dataset.output import destination_of
from headrace.errors import HeadraceError
from headrace.inference.identity import identity_of
from headrace.inference.incomplete_events import complete_arrays, complete_rows
from headrace.inference.job import write_predictions
from headrace.inference.predictor import Predictor
from headrace.inference.request import PredictOptions, Request
from headrace.inference.storage import load_recommender, save_recommender
from headrace.io.frames import arrow_to_pandas, frame_like, frame_to_arrow, is_frame, is_frame_of
from headrace.io.remote import StorageOptions
from headrace.io.small_frames import arrays_of
from headrace.models.features import check_supplies, declared_features
from headrace.models.scoring import evaluation_mode
from headrace.runtime.device import CPU, DeviceLike, device_scope, resolve_device
from headrace.runtime.memory import parse_size
from headrace.schema import Schema, Tags
from headrace.workflow import Workflow, fitted_graph_of
from headrace.workflow.input_types import converted_table

_MAX_CACHED_PREDICTORS = 64


class _Predictors(NamedTuple):
    """The predictors for frames, which hold for as long as `sources` are the very same objects."""

    sources: tuple[object, ...]
    get: Callable[[tuple[str, ...], tuple[pa.DataType, ...], PredictOptions, torch.device], Predictor]


class Recommender:
    """A fitted workflow and the model trained on its output. Rows are scored where the model is.

    Any number of threads may call `predict` at once. `metrics` are those of its training, if they are known.

    >>> from headrace import ops
    >>> class CheaperIsBetter(torch.nn.Module):
    ...     def forward(self, batch):
    ...         return -batch["price"]
    >>> offers = pa.table({"price": [1.0, 2.0, 3.0]})
    >>> recommender = Recommender(Workflow(["price"] >> ops.Normalize()).fit(offers), CheaperIsBetter())
    >>> [round(score, 2) for score in recommender.predict(offers)["score"].to_pylist()]
    [0.73, 0.5, 0.27]
    """

    def __init__(
        self, workflow: Workflow, model: nn.Module, *, metrics: Mapping[str, Any] | None = None
    ) -> None:
        if not isinstance(workflow, Workflow) or not isinstance(model, nn.Module):
            raise HeadraceError(
                "Recommender takes a fitted Workflow and then a torch.nn.Module, "
                f"not {type(workflow).__name__} and {type(model).__name__}."
            )
        self.workflow, self.model, self.metrics = workflow, model, metrics
        self._predictors: _Predictors | None = None
        self._features()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_predictors": None}

    def predict(
        self,
        frame: Any,
        *,
        keep: Sequence[str] = (),
        top_k: int | None = None,
        exclude_seen: bool | None = None,
    ) -> Any:
        """For an Arrow, pandas or Polars frame of raw rows, the same kind of frame with the predictions.

        They are those of `predict_to_parquet`, which describes the arguments.
        """
        if not is_frame(frame):
            raise HeadraceError(
                f"predict needs an Arrow, pandas or Polars frame, not {type(frame).__name__}. "
                "For a Dataset or files, use predict_to_parquet."
            )
        model = self._module()
        options = PredictOptions.for_model(model, keep, top_k, exclude_seen)
        fitted = self.workflow.input_schema
        arrays = arrays_of(frame, fitted)
        if others := [name for name in options.keep if name not in arrays]:
            arrays |= arrays_of(frame_to_arrow(frame, others), None)
        arrays, num_rows = complete_arrays(self.workflow, arrays, len(frame))
        device = self._device() or CPU
        with device_scope(device), evaluation_mode(model):
            predictor = self._predictor_for(arrays, options, device)
            table = predictor.predict_arrays(arrays, num_rows)
        has_stale_index = predictor.inputs.changes_rows and is_frame_of("pandas", frame)
        return arrow_to_pandas(table) if has_stale_index else frame_like(frame, table)

    def predict_to_parquet(
        self,
        dataset: Dataset,
        path: str | os.PathLike[str],
        *,
        keep: Sequence[str] = (),
        top_k: int | None = None,
        exclude_seen: bool | None = None,
        resume: bool = False,
        overwrite: bool = False,
        file_size: int | str = "256MB",
        storage_options: StorageOptions = None,
    ) -> Dataset:
        """Write a `score` for each raw row, or `items` and `scores` for each session, and return them.

        The order is the same on any number of ranks or workers. Under torchrun every rank must call it.

        Args:
            dataset: The raw rows. They need no label. If it has a client, its workers score them.
            path: The folder, or its fsspec URL. It is marked as unfinished until it is whole.
            keep: Raw columns to copy beside the predictions. After a Groupby, outputs of the workflow.
            top_k: How many items a next-item model recommends. By default 10.
            exclude_seen: Whether it leaves out a session's own items. By default, as the model was built.
            resume: Go on with an earlier attempt, if there was one. It is refused if anything has changed.
            overwrite: Replace an earlier output, or discard an unfinished one.
            file_size: The size at which to start another file.
            storage_options: For a URL. By default, the dataset's own if it reads that kind of URL.
        """
        if not isinstance(dataset, Dataset):
            raise HeadraceError(
                f"predict_to_parquet needs a Dataset, not {type(dataset).__name__}. Pass hr.Dataset(source)."
            )
        model, file_bytes = self._module(), parse_size("file_size", file_size)
        options = PredictOptions.for_model(model, keep, top_k, exclude_seen)
        raw = lazy_table_of(with_hidden(dataset)).read_like(fitted_graph_of(self.workflow).remembered_text)
        device = self._device() or raw.executor.driver_device
        raw = raw.beside_model(device)
        request = Request(self.workflow, raw.schema, self._features(), options)
        destination = destination_of(raw, path, overwrite, storage_options, resume=resume)
        raw.check_same_on_every_rank()
        raw = complete_rows(self.workflow, raw)
        with device_scope(device), evaluation_mode(model):
            predictor = request.predictor(model, device, dataset.memory_limit)
            identity = identity_of(converted_table(raw, request.inputs.conversions), request, model, device)
            rows = request.inputs.rows(raw)
            write_predictions(rows, request, model, predictor, identity, destination, file_bytes)
        return open_output(raw, path, storage_options)

    def save(
        self,
        folder: str | os.PathLike[str],
        *,
        overwrite: bool = False,
        metrics: Mapping[str, Any] | None = None,
    ) -> None:
        """Write a folder, which appears only when whole. `metrics` go beside the model as metrics.json."""
        self._features()
        save_recommender(folder, self.workflow, self.model, metrics, overwrite=overwrite)

    @classmethod
    def load(
        cls,
        folder: str | os.PathLike[str],
        *,
        device: DeviceLike = None,
        allow_imports: bool = False,
        shard_tables: bool = False,
        memory_limit: int | str | None = None,
    ) -> Recommender:
        """`device` is by default this rank's GPU if there is one, else the CPU.

        `allow_imports` and `memory_limit` are those of `Workflow.load`.
        `shard_tables` divides a ranking model's tables among the ranks, all of which must then call it.
        """
        place = resolve_device(device)
        saved = load_recommender(
            folder, allow_imports, memory_limit, shard_on=place if shard_tables else None
        )
        return cls(saved.workflow, saved.model.to(place).eval(), metrics=saved.metrics)

    def _features(self) -> Schema:
        """The workflow's outputs that the model reads. Checked at each use: a workflow can be refitted."""
        outputs = self.workflow.output_schema
        if (features := declared_features(self._module())) is None:
            return Schema(column for column in outputs if Tags.TARGET not in column.tags)
        check_supplies(outputs, features, "the workflow's output")
        return features

    def _predictor_for(
        self, arrays: Mapping[str, pa.Array], options: PredictOptions, device: torch.device
    ) -> Predictor:
        """Planning takes longer than scoring a few rows, and a server asks in the same few ways."""
        model, cached = self._module(), self._predictors
        # A fit replaces the graph, and a model that grows replaces its features.
        sources = (model, declared_features(model), fitted_graph_of(self.workflow))
        if cached is None or any(map(operator.is_not, cached.sources, sources)):
            make = partial(_predictor, copy.copy(self.workflow), model, self._features())
            cached = self._predictors = _Predictors(sources, lru_cache(_MAX_CACHED_PREDICTORS)(make))
        return cached.get(tuple(arrays), tuple([array.type for array in arrays.values()]), options, device)

    def _module(self) -> nn.Module:
        """The wrapper's forward pass would wait for the other ranks."""
        module: nn.Module = (
            self.model.module if isinstance(self.model, DistributedDataParallel) else self.model
        )
        return module

    def _device(self) -> torch.device | None:
        tensors = chain(self.model.parameters(), self.model.buffers())
        return next((tensor.device for tensor in tensors), None)


def _predictor(
    workflow: Workflow,
    model: nn.Module,
    features: Schema,
    names: tuple[str, ...],
    types: tuple[pa.DataType, ...],
    options: PredictOptions,
    device: torch.device,
) -> Predictor:
    raw = Schema.from_arrow(pa.schema(zip(names, types, strict=True)))
    return Request(workflow, raw, features, options).predictor(model, device, None)
