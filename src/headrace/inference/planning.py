"""What a Recommender works out once and keeps, because planning takes longer than scoring a few rows."""

import copy
import operator
from collections.abc import Mapping
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import pyarrow as pa
import torch
from torch import nn

from headrace.errors import HeadraceError
from headrace.inference.catalogue import Catalogue
from headrace.inference.incomplete_events import complete_arrays, unfiltered_columns
from headrace.inference.model_items import ModelItems
from headrace.inference.predictor import Predictor
from headrace.inference.request import PredictOptions, Request
from headrace.io.frames import frame_to_arrow, is_frame, table_of_python
from headrace.io.small_frames import arrays_of, arrays_of_python
from headrace.models.features import declared_features
from headrace.schema import Schema
from headrace.table.wide_batch import BatchLayout, WideBatch
from headrace.workflow import Workflow, fitted_graph_of
from headrace.workflow.fusion import MAX_FUSED_ROWS

_MAX_CACHED_PREDICTORS = 64
_MIN_WIDE_COLUMNS = 8


class PlannedCall(NamedTuple):
    """A frame's columns and its number of rows, with the predictor for them."""

    predictor: Predictor
    arrays: Mapping[str, pa.Array]
    rows: int


class Planner:
    """The predictors and the items of one workflow, model and catalogue. Threads may share it."""

    def __init__(
        self, workflow: Workflow, model: nn.Module, catalogue: Catalogue | None, features: Schema
    ) -> None:
        self._sources, workflow = _sources(workflow, model, catalogue), copy.copy(workflow)
        self._inputs, self._unfiltered = workflow.input_schema, unfiltered_columns(workflow)
        predictor = lru_cache(_MAX_CACHED_PREDICTORS)(partial(_predictor, workflow, model, features))
        self._predictor = predictor
        # A layout is hashed by its address, and a type by its text.
        self._for_layout = lru_cache(1)(lambda layout, *rest: predictor(layout.names, layout.types, *rest))
        self.items = cache(partial(ModelItems, workflow, model, catalogue))
        self._layout: BatchLayout | None = None

    def holds_for(self, workflow: Workflow, model: nn.Module, catalogue: Catalogue | None) -> bool:
        return all(map(operator.is_, self._sources, _sources(workflow, model, catalogue)))

    def for_frame(
        self, method: str, frame: Any, options: PredictOptions, device: torch.device
    ) -> PlannedCall:
        """Anything else than a frame or Python's rows is refused in the name of `method`."""
        if (wide := self._for_wide_table(frame, options, device)) is not None:
            return wide
        if is_frame(frame):
            arrays, rows = arrays_of(frame, self._inputs), len(frame)
            if others := [name for name in options.keep if name not in arrays]:
                arrays |= arrays_of(frame_to_arrow(frame, others), None)
        elif (given := arrays_of_python(frame, self._inputs, options.keep)) is not None:
            arrays, rows = given, len(next(iter(given.values()), ()))
        else:
            raise HeadraceError(
                f"{method} needs an Arrow, pandas or Polars frame, a dict of lists or a list of dicts, not "
                f"{type(frame).__name__}. For a Dataset or files, use predict_to_parquet."
            )
        if not arrays:  # The refusal then lists the columns that the frame does have.
            arrays = arrays_of(frame if is_frame(frame) else table_of_python(frame), None)
        return self.for_arrays(arrays, rows, options, device)

    def for_arrays(
        self, arrays: dict[str, pa.Array], rows: int, options: PredictOptions, device: torch.device
    ) -> PlannedCall:
        arrays, rows = complete_arrays(self._unfiltered, arrays, rows)
        types = tuple([array.type for array in arrays.values()])
        return PlannedCall(self._predictor(tuple(arrays), types, options, device), arrays, rows)

    def _for_wide_table(
        self, frame: Any, options: PredictOptions, device: torch.device
    ) -> PlannedCall | None:
        """For a few rows of an Arrow table with many columns, which need no change before the workflow."""
        if type(frame) is not pa.Table or frame.num_columns < _MIN_WIDE_COLUMNS or self._unfiltered:
            return None
        rows, schema, layout = frame.num_rows, frame.schema, self._layout
        if not 0 < rows <= MAX_FUSED_ROWS or len(batches := frame.to_batches()) > 1:
            return None
        if layout is None or not layout.schema.equals(schema):
            if self._inputs is None or pa.null() in schema.types or len(set(schema.names)) < len(schema):
                return None
            layout = self._layout = BatchLayout(schema, self._inputs)
        if not layout.names or any(name not in layout.places for name in options.keep):
            return None
        return PlannedCall(self._for_layout(layout, options, device), WideBatch(batches[0], layout), rows)


def _sources(workflow: Workflow, model: nn.Module, catalogue: Catalogue | None) -> tuple[object, ...]:
    """A fit replaces the graph, and a model that grows replaces its features."""
    return model, declared_features(model), fitted_graph_of(workflow), catalogue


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
