"""The filters `allow`, `block` and `where`, which together become one mask over a model's item ids."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from headrace.dataset.filters import Filters, RowFilter, Term, columns_in, parse_filters
from headrace.errors import HeadraceError, unknown_column
from headrace.inference.catalogue import Catalogue
from headrace.models.item_ids import ItemIds
from headrace.runtime.device import CPU
from headrace.schema import ColumnSchema, Schema
from headrace.table import Column, Table
from headrace.table.arrow import from_arrow
from headrace.table.dtypes import is_text

_MEMBERSHIP = {"=": "in", "==": "in", "!=": "not in", "in": "in", "not in": "not in"}
_MAX_KEPT_MASKS = 16


class ItemFilter:
    """Makes masks over `cardinality` ids, on the CPU. Threads may share it.

    An item that the catalogue has no row for counts as null in every column but its id.
    """

    def __init__(self, ids: ItemIds, cardinality: int, catalogue: Catalogue | None) -> None:
        self._ids, self._cardinality, self._catalogue = ids, cardinality, catalogue
        described = Schema() if catalogue is None else Schema.from_arrow(catalogue.rows.schema)
        self.schema = Schema([ColumnSchema(ids.name, ids.dtype), *described.excluding_by_name(ids.name)])
        """The columns that `where` may name."""
        self._columns: dict[str, Column] = {}
        self._passed: dict[Hashable, Tensor | None] = {}

    def mask(self, allow: Any = None, block: Any = None, where: Filters | None = None) -> Tensor:
        """Whether each id is an item that passes all three."""
        first, mask = self._ids.first_id, torch.zeros(self._cardinality, dtype=torch.bool)
        items = mask[first : first + len(self._ids)]
        if allow is None:
            items.fill_(True)
        else:
            mask[self._known("allow", allow)] = True
        if block is not None:
            mask[self._known("block", block)] = False
        if where is not None and (passes := self._passes(where)) is not None:
            items &= passes
        return mask

    def _known(self, argument: str, items: Any) -> Tensor:
        ids = self._ids.ids_of(self._ids.as_fitted(argument, items)).long()
        return ids[ids >= self._ids.first_id]

    def _passes(self, where: Filters) -> Tensor | None:
        """A server is asked for the same few conditions again and again."""
        if (key := _key_of(where)) is None:
            return self._tested(where)
        passed = self._passed
        if key not in passed:
            kept = passed if len(passed) < _MAX_KEPT_MASKS else {}
            passed = self._passed = kept | {key: self._tested(where)}
        return passed[key]

    def _tested(self, where: Filters) -> Tensor | None:
        try:
            alternatives = [list(map(self._checked, terms)) for terms in parse_filters(where)]
            test = RowFilter(alternatives, self.schema)
        except HeadraceError as error:
            raise HeadraceError(f"where (--where) cannot be used. {error}") from error
        columns = {name: self._column(name) for name in columns_in(alternatives)}
        return test.keeps(Table(columns, len(self._ids), CPU)) if alternatives else None

    def _checked(self, term: Term) -> Term:
        """With any ids in the fitted type."""
        name, operation, value = term
        if name not in self.schema:
            if self._catalogue is not None:
                raise unknown_column(name, self.schema.names, "the catalogue")
            raise HeadraceError(
                f"There is no column {name!r}: the model has no catalogue, and knows only "
                f"{self._ids.name!r}. Train it with items (--items), or use allow (--allow) and block."
            )
        if pa.types.is_nested(dtype := self.schema[name].dtype):
            raise HeadraceError(
                f"The column {name!r} is {dtype}, and only single values can be compared. Give the catalogue "
                "a column that holds the answer, or list the items in allow (--allow)."
            )
        if name != self._ids.name:
            return term
        items = self._ids.as_fitted("where", value if operation.endswith("in") else [value]).drop_null()
        if operation in _MEMBERSHIP:
            return Term(name, _MEMBERSHIP[operation], items.to_pylist())
        return Term(name, operation, items[0].as_py() if len(items) else value)

    def _column(self, name: str) -> Column:
        """A value for each item, in the order of the ids. Two threads may both make it, to the same end."""
        if name not in self._columns:
            if name == self._ids.name or self._catalogue is None:
                values = self._ids.items()
            else:
                rows = self._catalogue.rows
                places = self._ids.ids_of(rows[self._catalogue.item]).numpy() - self._ids.first_id
                row_of = np.full(len(self._ids), -1)
                row_of[places[places >= 0]] = np.flatnonzero(places >= 0)
                values = rows[name].take(pa.array(row_of, mask=row_of < 0)).combine_chunks()
                # Each request then tests a brand or a category once, and not once for each of its items.
                values = pc.dictionary_encode(values) if is_text(values.type) else values
            self._columns[name] = from_arrow(values, CPU)
        return self._columns[name]


def _key_of(given: object) -> Hashable | None:
    """Equal only for equal conditions, or None if they hold more than lists of plain values."""
    if isinstance(given, list | tuple):
        parts = tuple(map(_key_of, given))
        return None if None in parts else (type(given), parts)
    return (type(given), given) if type(given) in (str, int, float, bool) else None
