"""The rows that retrieval models read: one for each user, with a list of the items of their events.

The list runs from old to new if the events have times, and keeps repeats. A second list may give each
event's weight: an event of weight 2 counts as two events, and one of weight 0 as none.
"""

from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa
import torch
from torch import Tensor

from headrace.errors import HeadraceError, unknown_column
from headrace.loader import Batch, Ragged
from headrace.models.embeddings import as_ragged
from headrace.models.next_item.columns import Roles, checked_schema, first_item
from headrace.schema import Schema


class Events(NamedTuple):
    """The events of a batch, end to end: each one's row, item id and weight."""

    rows: Tensor
    items: Tensor
    weights: Tensor


@dataclass(frozen=True)
class HistoryColumns:
    """The columns of a history. `schema` has just those, and ids below `first_item` are reserved."""

    schema: Schema
    item: str
    weight: str | None
    first_item: int
    cardinality: int

    @classmethod
    def of(cls, schema: Schema, item: str | None = None, weight: str | None = None) -> "HistoryColumns":
        """`item` is by default the list tagged "item_id", or the only categorical list."""
        items = Roles.of(checked_schema(schema), item, []).item
        if weight is not None:
            if weight not in schema:
                raise unknown_column(weight, schema.names, "the schema, but weight names it")
            dtype = schema[weight].value_dtype
            is_number = pa.types.is_floating(dtype) or pa.types.is_integer(dtype)
            if weight == items.name or not (schema[weight].is_list and is_number):
                raise HeadraceError(
                    f"weight names {weight!r}, which is {schema[weight].dtype}. "
                    f"Give another list, with a number for each of {items.name!r}."
                )
        names = [items.name] if weight is None else [items.name, weight]
        return cls(schema.select(names), items.name, weight, first_item(items), items.cardinality or 0)

    def lists(self, batch: Batch) -> Ragged:
        """Each row's item ids, reserved ones included."""
        return as_ragged(batch[self.item])

    def events(self, batch: Batch) -> Events:
        """An event of a reserved id has the weight 0. A missing weight is 1."""
        lists = self.lists(batch)
        items = lists.values.long()
        rows = torch.repeat_interleave(lists.lengths, output_size=items.shape[0])
        weights = (items >= self.first_item).float()
        if self.weight is not None:
            given = as_ragged(batch[self.weight]).values.float()
            if given.shape != weights.shape:
                raise HeadraceError(f"{self.weight!r} must have one number for each of {self.item!r}.")
            if not torch.compiler.is_exporting() and ((given < 0) | given.isinf()).any():
                raise HeadraceError(
                    f"Some weights in {self.weight!r} are negative or infinite. Leave those events out, or "
                    "give them the weight 0."
                )
            weights *= given.nan_to_num(1.0)
        return Events(rows, items, weights)
