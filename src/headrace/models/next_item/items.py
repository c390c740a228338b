"""The items' vectors, which serve both as input and as output, and the table of their features."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor, nn

from headrace.dataset import Dataset
from headrace.distributed.row_shards import RowShard
from headrace.errors import HeadraceError
from headrace.models.features import MAX_MAGNITUDE, warn_of_unread
from headrace.models.next_item.columns import check_grown, features_of, first_item, fix_for_unread
from headrace.models.next_item.encoders import FeatureEncoder, IdVectors
from headrace.schema import ColumnSchema, Schema, Tags, with_compounds

# Lists of ids take a vector for each element, so a large catalogue is encoded a part at a time.
_ITEMS_AT_ONCE = 65536


@dataclass(frozen=True)
class ItemTable:
    """Features of items, as tensors that have a row for each item id.

    The lists of `schema` have a fixed length, to which those of ids are padded.
    """

    schema: Schema
    columns: list[Tensor]

    @classmethod
    def blank(cls, schema: Schema, items: int) -> "ItemTable":
        return cls(schema, [blank_rows(column, items) for column in schema])

    @classmethod
    def read(cls, dataset: Dataset, item: ColumnSchema) -> "ItemTable":
        if not isinstance(dataset, Dataset):
            raise HeadraceError(
                f"item_table must be a Dataset, not a {type(dataset).__name__}. "
                "Pass workflow.transform(hr.Dataset(items))."
            )
        key = _key(dataset.schema, item)
        features = features_of(dataset.schema.excluding_by_name(key))
        if not features:
            raise HeadraceError(
                "item_table has no column tagged 'categorical', 'continuous' or 'embedding' beside its ids. "
                "Encode its features with ops.Categorify or ops.Normalize."
            )
        unread = dataset.schema.excluding_by_name([key, *features.names])
        warn_of_unread("The item table's encoder", unread, fix_for_unread, stacklevel=3)
        rows = dataset.to_arrow()
        rows = rows.filter(pc.greater_equal(rows[key], first_item(item)))
        ids = _checked_ids(rows[key], item)
        schema = Schema(_with_fixed_length(column, rows[column.name]) for column in features)
        table = cls.blank(schema, item.cardinality or 0)
        for column, tensor in zip(schema, table.columns, strict=True):
            _fill(tensor, ids, rows[column.name].combine_chunks(), column)
            if column.is_list and Tags.CATEGORICAL not in column.tags:
                _check_magnitudes(column.name, tensor)
        return table

    def arranged_like(self, old: Schema) -> "ItemTable":
        """As the successor of a table with these columns."""
        if set(old.names) != set(self.schema.names):
            raise HeadraceError(
                f"The model was built with the item features {old.names}, but item_table has "
                f"{self.schema.names}. Give it the same ones, or build a new model."
            )
        check_grown(old, self.schema, "item_table")
        for column in old.excluding_by_tag(Tags.CATEGORICAL):
            if column.fixed_length != self.schema[column.name].fixed_length:
                raise HeadraceError(f"The vectors of {column.name!r} in item_table must keep their length.")
        return ItemTable(
            self.schema.select(old.names), [self.columns[self.schema.names.index(name)] for name in old.names]
        )


def blank_rows(column: ColumnSchema, items: int) -> Tensor:
    """What items that the table does not list hold."""
    shape = (items, column.dtype.list_size) if column.is_list else (items,)
    if Tags.CATEGORICAL in column.tags:
        return torch.zeros(shape, dtype=torch.int32)
    return torch.full(shape, math.nan)


def _key(schema: Schema, item: ColumnSchema) -> str:
    tagged = [column.name for column in schema if Tags.ITEM_ID in with_compounds(column.tags)]
    names = [item.name] if item.name in schema else tagged
    if len(names) != 1 or not pa.types.is_integer(schema[names[0]].dtype):
        raise HeadraceError(
            f"item_table needs one column of encoded item ids, named {item.name!r} or tagged 'item_id'. "
            "Encode it with the vocabulary of the events."
        )
    if schema[names[0]].cardinality not in (None, item.cardinality):
        raise HeadraceError(
            f"{names[0]!r} has {schema[names[0]].cardinality} ids in item_table, but the sessions have "
            f"{item.cardinality}. Encode both with one vocabulary."
        )
    return names[0]


def _checked_ids(column: pa.ChunkedArray, item: ColumnSchema) -> Tensor:
    ids = torch.from_numpy(column.to_numpy().astype(np.int64))
    if len(ids) == 0 or int(ids.max()) >= (item.cardinality or 0):
        raise HeadraceError(
            f"The ids in item_table are not those of {item.name!r}. Encode both with one vocabulary."
        )
    if (counts := ids.bincount()).max() > 1:
        raise HeadraceError(f"item_table has several rows for item id {int(counts.argmax())}. Keep one.")
    return ids


def _check_magnitudes(name: str, vectors: Tensor) -> None:
    """Every item is in every softmax, so one such vector would make every loss NaN."""
    if items := int(((vectors > MAX_MAGNITUDE) | (vectors < -MAX_MAGNITUDE)).any(1).sum()):
        raise HeadraceError(
            f"The column {name!r} of the item table holds infinity, or a number beyond {MAX_MAGNITUDE:g}, "
            f"for {items:,} of its items. Mend those vectors, make them null, or leave the column out "
            "(--ignore)."
        )


def _with_fixed_length(column: ColumnSchema, values: pa.ChunkedArray) -> ColumnSchema:
    if not column.is_list:
        return column
    shortest, longest = (each.as_py() or 0 for each in pc.min_max(pc.list_value_length(values)).values())
    if Tags.CATEGORICAL not in column.tags and shortest != longest:
        raise HeadraceError(
            f"The vectors of {column.name!r} in item_table have from {shortest} to {longest} numbers. "
            "Give them one length, or a null for an item that has none."
        )
    return replace(column, dtype=pa.list_(column.value_dtype, max(1, longest)), properties={})


def _fill(tensor: Tensor, ids: Tensor, values: pa.Array, column: ColumnSchema) -> None:
    places: tuple[Tensor, ...] = (ids,)
    if column.is_list:
        lengths = torch.tensor(pc.list_value_length(values).fill_null(0).to_numpy()).long()
        values, rows = values.flatten(), torch.repeat_interleave(lengths)
        places = (ids[rows], torch.arange(len(rows)) - (lengths.cumsum(0) - lengths)[rows])
    if Tags.CATEGORICAL in column.tags:
        values = values.cast(pa.int32()).fill_null(0)
    else:
        values = values.cast(pa.float32(), safe=False).fill_null(math.nan)
    tensor[places] = torch.tensor(values.to_numpy())


class ItemVectors(nn.Module):
    """The vector of an item's id, plus that of its features in the item table."""

    def __init__(self, cardinality: int, width: int, merge: str, table: ItemTable | None) -> None:
        super().__init__()
        self.ids = IdVectors(cardinality, width)
        self.table_schema = Schema()
        self.features: FeatureEncoder | None = None
        if table is not None:
            self.features = FeatureEncoder(table.schema, width, merge, per_event=False)
            self._hold(table)

    def forward(self, ids: Tensor, with_id: Tensor | None = None) -> Tensor:
        """An item for which `with_id` is false gets the vector of its features alone."""
        vectors: Tensor = self.ids(ids)
        if with_id is not None:
            vectors = vectors * with_id.unsqueeze(1)
        if self.features is not None:
            columns = self.columns()
            vectors = vectors + self.features(lambda name: columns[name].index_select(0, ids))
        return vectors

    def all(self, with_id: Tensor | None = None) -> Tensor:
        """Those of every id, unless the table is sharded."""
        weight = self.ids.weight
        if self.features is None:
            return weight
        parts = torch.arange(len(weight), device=weight.device).split(_ITEMS_AT_ONCE)
        return torch.cat([self(ids, None if with_id is None else with_id[ids]) for ids in parts])

    def of_shard(self, make: Callable[[Tensor], Tensor]) -> Tensor:
        """The vectors that `make` gives this rank's ids, or all ids if the table is whole."""
        weight = self.ids.weight
        shard = self.ids.shard or RowShard(len(weight), 0, 1)
        found = torch.empty_like(weight)
        for ids, places in shard.own_ids(range(shard.rows), _ITEMS_AT_ONCE, weight.device):
            found[places] = make(ids)
        return found

    def zero_unknown_values(self) -> None:
        """Call it before training, so that a new item's null or unseen feature adds no noise."""
        if self.features is not None:
            self.features.zero_unknown_values(self.table_schema)

    def grow(self, cardinality: int, table: ItemTable | None) -> None:
        """Without a new table, the new items have no features."""
        self.ids.grow(cardinality)
        if self.features is None:
            return
        if table is None:
            columns = [
                torch.cat([old, blank_rows(column, cardinality - len(old)).to(old.device)])
                for column, old in zip(self.table_schema, self.columns().values(), strict=True)
            ]
            table = ItemTable(self.table_schema, columns)
        self.features.grow(table.schema)
        self._hold(table)

    def _hold(self, table: ItemTable) -> None:
        self.table_schema = table.schema
        weight = self.ids.weight
        for index, column in enumerate(table.columns):
            self.register_buffer(f"column_{index}", column if weight.is_meta else column.to(weight.device))

    def columns(self) -> dict[str, Tensor]:
        return {name: self.get_buffer(f"column_{at}") for at, name in enumerate(self.table_schema.names)}
