"""Posted items: from the rows of a request to the state's values, and from those to a model's catalogue."""

import logging
from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import msgspec
import pyarrow as pa

from headrace.errors import HeadraceError, unknown_column
from headrace.inference import Recommender
from headrace.inference.catalogue import Catalogue
from headrace.inference.recommender import restocked
from headrace.runtime.device import CPU
from headrace.serving.messages import MAX_ID_LENGTH, Row, encode
from headrace.serving.rows import RowReader, json_values, text_keys
from headrace.serving.state.store import Entry
from headrace.table.arrow import from_arrow
from headrace.table.dtypes import is_text
from headrace.table.lookup import RowIndex

_log = logging.getLogger(__name__)

MAX_CATALOGUE_COLUMNS = 256
"""Each new column takes memory for every item."""
_MAX_SKIPPED_SHOWN = 5


class PostedItems:
    """Rows of items whose key is the raw column `item`. A row changes only the columns that it has.

    Each value is stored with the one that it replaces in the `saved` catalogue. A later model that has yet
    another there has learnt of a change, and keeps its own.
    """

    def __init__(self, item: str, reader: RowReader, saved: Catalogue | None) -> None:
        self._item, self._reader, self._saved = item, reader, saved

    def checked(self, recommender: Recommender, rows: Sequence[Row]) -> list[Row]:
        """One row for each item, under its id as the model has it. Later rows win."""
        for place, row in enumerate(rows):
            if isinstance(row.get(self._item), bool):
                raise HeadraceError(f"`rows[{place}].{self._item}` is no id. Give a number or text.")
            if row.get(self._item) is None:
                raise unknown_column(
                    self._item, row.keys() - {self._item}, f"`rows[{place}]`, and it is the key"
                )
            if len(str(row[self._item])) > MAX_ID_LENGTH:
                raise HeadraceError(f"`rows[{place}].{self._item}` has over {MAX_ID_LENGTH:,} characters.")
        schema = pa.schema([]) if recommender.catalogue is None else recommender.catalogue.rows.schema
        held = schema.names
        new = set(chain(*rows)).difference(held)
        if odd := [name for name in new if not (name.isprintable() and 0 < len(name) <= MAX_ID_LENGTH)]:
            raise HeadraceError(f"`rows` has a column named {odd[0]!r}. Give it a short, printable name.")
        if new and len(held) + len(new) > MAX_CATALOGUE_COLUMNS:
            raise HeadraceError(
                f"With {min(new)!r} and the other new columns of `rows`, the catalogue would have more than "
                f"{MAX_CATALOGUE_COLUMNS}. Post only the columns that the model or a filter reads."
            )
        # Stored as numbers, they could give their column another type when they are read back.
        texts = {each.name for each in schema if is_text(each.type)}
        merged: dict[object, Row] = {}
        ids = json_values(self._reader.array(self._item, [row[self._item] for row in rows]))
        for item, row in zip(msgspec.to_builtins(ids), rows, strict=True):
            spelled = {name: str(each) for name, each in row.items() if name in texts and type(each) is int}
            merged.setdefault(item, {}).update(row | spelled | {self._item: item})
        return list(merged.values())

    def entries(self, rows: Sequence[Row]) -> list[Entry]:
        return [
            Entry(encode([str(row[self._item]), name]), encode({"value": value, "replaces": own.get(name)}))
            for row, own in zip(rows, self._saved_values(rows), strict=True)
            for name, value in row.items()
        ]

    def applied(self, recommender: Recommender, rows: Sequence[Row]) -> Recommender:
        """A new Recommender that has these `checked` rows."""
        by_columns: dict[frozenset[str], list[Row]] = {}
        for row in rows:
            by_columns.setdefault(frozenset(row), []).append(row)
        for alike in by_columns.values():
            ids = self._reader.array(self._item, [row[self._item] for row in alike])
            columns = {name: [row[name] for row in alike] for name in alike[0]}
            recommender = restocked(recommender, columns | {self._item: ids})
        return recommender

    def restored(self, recommender: Recommender, entries: Sequence[Entry]) -> Recommender:
        """With the state's values. Those that were posted to another model may not suit this one."""
        rows: dict[str, Row] = {}
        replaced: dict[tuple[str, str], object] = {}
        for key, stored in entries:
            item, name = msgspec.json.decode(key)
            if isinstance(value := msgspec.json.decode(stored), dict):
                value, replaced[item, name] = value["value"], value["replaces"]
            rows.setdefault(item, {self._item: item})[name] = value
        pending, skipped = [list(rows.values())], list[tuple[object, Exception]]()
        while pending:
            some = pending.pop()
            try:
                recommender = self.applied(recommender, self._in_force(some, replaced))
            except HeadraceError as error:
                if len(some) == 1:
                    skipped.append((some[0][self._item], error))
                else:
                    pending += [some[len(some) // 2 :], some[: len(some) // 2]]
        if skipped:
            shown = ", ".join(repr(item) for item, _ in skipped[:_MAX_SKIPPED_SHOWN])
            _log.error("%d posted items, such as %s, are left out. %s", len(skipped), shown, skipped[0][1])
        return recommender

    def _in_force(self, rows: Sequence[Row], replaced: dict[tuple[str, str], object]) -> list[Row]:
        """Less the values whose place in the saved catalogue has changed since they were posted."""
        return [
            {
                name: value
                for name, value in row.items()
                if own.get(name) in (None, replaced.get((str(row[self._item]), name), own.get(name)))
            }
            for row, own in zip(rows, self._saved_values(rows), strict=True)
        ]

    def _saved_values(self, rows: Sequence[Row]) -> list[dict[str, Any]]:
        """What the saved catalogue has for these items, in the columns that any of them has, as JSON."""
        if self._saved is None or not rows:
            return [{} for _ in rows]
        table, ids = self._saved.rows, self._reader.array(self._item, [row[self._item] for row in rows])
        places = self._places(ids)
        names = set(chain(*rows)).intersection(table.column_names) - {self._item}
        columns = msgspec.json.decode(encode({name: json_values(table[name].take(places)) for name in names}))
        return [{name: values[place] for name, values in columns.items()} for place in range(len(rows))]

    def _places(self, ids: pa.Array) -> pa.Array:
        """The rows of the saved catalogue that have these ids, or null."""
        found = self._index.find([from_arrow(text_keys(ids), CPU)]).numpy()
        return pa.array(found, mask=found < 0)

    @cached_property
    def _index(self) -> RowIndex:
        assert self._saved is not None
        ids = self._reader.converted(self._item, self._saved.rows[self._item].combine_chunks())
        return RowIndex([from_arrow(text_keys(ids), CPU)])
