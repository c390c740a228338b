"""Adding items to a trained model, or changing them, without training and without touching the original."""

import copy
import logging
from dataclasses import replace
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from headrace.dataset import Dataset
from headrace.errors import HeadraceError
from headrace.inference.catalogue import Catalogue, checked_rows
from headrace.inference.model_items import ModelItems
from headrace.io.frames import frame_to_arrow, is_frame, table_of_python
from headrace.models.item_ids import ItemIds
from headrace.models.next_item.items import ItemTable
from headrace.runtime.cuda_graphs import capturing
from headrace.schema import ColumnSchema, Schema, Tags
from headrace.tasks.family import HoldsItemTable
from headrace.workflow import Workflow

_log = logging.getLogger(__name__)

_ORIGIN = "the table given to with_items"


def with_items(
    items: ModelItems, table: Any, device: torch.device, *, shares_model: bool = False
) -> tuple[Workflow, nn.Module, Catalogue]:
    """New copies of a recommender's three parts, in which the raw rows of `table` are added or replaced.

    If it `shares_model`, a model that would not change is not copied, and so keeps its index.
    """
    ids, has_features = items.ids, items.recommends.features_of(items.model) is not None
    if has_features and (items.catalogue is None or items.catalogue.encoder is None):
        raise HeadraceError(
            "The model reads features of items, but was saved without the catalogue that encodes them, so "
            "with_items cannot give it more. Train it again with items (--items)."
        )
    given = checked_rows(rows_of(table), ids.name, ids.dtype, _ORIGIN)
    catalogue, rows = (items.catalogue or Catalogue(given.slice(0, 0), ids.name)).with_rows(given, _ORIGIN)
    workflow = ids.workflow_with(rows[ids.name])
    is_read = has_features and not set(catalogue.encoder.names if catalogue.encoder else ()).isdisjoint(
        given.column_names
    )
    if shares_model and not is_read and bool((ids.ids_of(rows[ids.name]) >= ids.first_id).all()):
        return workflow, items.model, catalogue
    model = _grown_copy(items.model, workflow.output_schema)
    if (features := items.recommends.features_of(model)) is not None:
        assert catalogue.encoder is not None
        encoder = catalogue.encoder
        # A change of stock needs no encoding, and so no text model.
        if rows.num_rows and is_read:
            own = ItemIds(workflow, model.item).ids_of(rows[ids.name])
            encoded = encoder.encode(encoder.inputs(rows, device, _ORIGIN), own)
            _replace_features(features, encoded, model.schema[model.item], own.long())
    elif new := int((ids.ids_of(rows[ids.name]) < ids.first_id).sum()):
        _log.warning(
            "The model reads no features of items, so it knows nothing of the %s new ones. They can be "
            "filtered on, but their scores say nothing about a user until the model is trained again.",
            f"{new:,}",
        )
    return workflow, model.eval(), catalogue


def rows_of(table: Any) -> pa.Table:
    if isinstance(table, Dataset):
        return table.to_arrow()
    if (rows := frame_to_arrow(table) if is_frame(table) else table_of_python(table)) is None:
        raise HeadraceError(
            f"with_items needs a frame, a Dataset, a dict of lists or a list of dicts, not "
            f"{type(table).__name__}. For files, pass hr.Dataset(path)."
        )
    return rows


def _grown_copy(model: Any, schema: Schema) -> Any:
    """A row for a new id starts at zero, since no training will follow to mend a random one."""
    twin = copy.deepcopy(model)
    if all(schema[column.name].cardinality == column.cardinality for column in model.schema):
        return twin
    with capturing:  # Growing draws random rows, while other threads may be predicting.
        twin.grow(schema)
    earlier = dict(model.named_parameters())
    with torch.no_grad():
        for name, weight in twin.named_parameters():
            if weight.shape != earlier[name].shape:
                weight[len(earlier[name]) :] = 0
    return twin


def _replace_features(features: HoldsItemTable, encoded: Dataset, item: ColumnSchema, ids: Tensor) -> None:
    given, columns, tensors = ItemTable.read(encoded, item), [], []
    for column, held in zip(features.table_schema, features.columns().values(), strict=True):
        rows = given.columns[given.schema.names.index(column.name)][ids].to(held.device)
        if column.is_list and Tags.CATEGORICAL in column.tags:
            length = max(held.shape[1], rows.shape[1])
            held, rows = (pad(each, (0, length - each.shape[1])) for each in (held, rows))
            column = replace(column, dtype=pa.list_(column.value_dtype, length))
        elif column.is_list and rows.shape[1] != held.shape[1]:
            if not rows.isnan().all():
                raise HeadraceError(
                    f"The vectors of {column.name!r} have {held.shape[1]} numbers in the model, but "
                    f"{rows.shape[1]} in {_ORIGIN}. Make them as those of training were made."
                )
            rows = rows[:, :1]
        held[ids.to(held.device)] = rows
        columns.append(column)
        tensors.append(held)
    features.grow(item.cardinality or 0, ItemTable(Schema(columns), tensors))
