"""Posted items: from the rows of a request to the state's values, and from those to a model's catalogue."""

import logging
from collections.abc import Sequence
from itertools import chain

import msgspec

from headrace.errors import HeadraceError, unknown_column
from headrace.inference import Recommender
from headrace.inference.recommender import restocked
from headrace.serving.messages import MAX_ID_LENGTH, Row, encode
from headrace.serving.rows import RowReader, json_values
from headrace.serving.state.store import Entry

_log = logging.getLogger(__name__)

MAX_CATALOGUE_COLUMNS = 256
"""Each new column takes memory for every item."""
_MAX_SKIPPED_SHOWN = 5


class PostedItems:
    """Rows of items whose key is the raw column `item`. A row changes only the columns that it has."""

    def __init__(self, item: str, reader: RowReader) -> None:
        self._item, self._reader = item, reader

    def checked(self, recommender: Recommender, rows: Sequence[Row]) -> list[Row]:
        """One row for each item, under its id as the model has it. Later rows win."""
        for place, row in enumerate(rows):
            if row.get(self._item) is None:
                raise unknown_column(
                    self._item, row.keys() - {self._item}, f"`rows[{place}]`, and it is the key"
                )
            if len(str(row[self._item])) > MAX_ID_LENGTH:
                raise HeadraceError(f"`rows[{place}].{self._item}` has over {MAX_ID_LENGTH:,} characters.")
        held = () if recommender.catalogue is None else recommender.catalogue.rows.column_names
        new = set(chain(*rows)).difference(held)
        if odd := [name for name in new if not (name.isprintable() and 0 < len(name) <= MAX_ID_LENGTH)]:
            raise HeadraceError(f"`rows` has a column named {odd[0]!r}. Give it a short, printable name.")
        if new and len(held) + len(new) > MAX_CATALOGUE_COLUMNS:
            raise HeadraceError(
                f"With {min(new)!r} and the other new columns of `rows`, the catalogue would have more than "
                f"{MAX_CATALOGUE_COLUMNS}. Post only the columns that the model or a filter reads."
            )
        merged: dict[object, Row] = {}
        ids = json_values(self._reader.array(self._item, [row[self._item] for row in rows]))
        for item, row in zip(msgspec.to_builtins(ids), rows, strict=True):
            merged.setdefault(item, {}).update(row | {self._item: item})
        return list(merged.values())

    def entries(self, rows: Sequence[Row]) -> list[Entry]:
        return [
            Entry(encode([str(row[self._item]), name]), encode(value))
            for row in rows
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
        for key, value in entries:
            item, name = msgspec.json.decode(key)
            rows.setdefault(item, {self._item: item})[name] = msgspec.json.decode(value)
        pending, skipped = [list(rows.values())], list[tuple[object, Exception]]()
        while pending:
            some = pending.pop()
            try:
                recommender = self.applied(recommender, some)
            except HeadraceError as error:
                if len(some) == 1:
                    skipped.append((some[0][self._item], error))
                else:
                    pending += [some[len(some) // 2 :], some[: len(some) // 2]]
        if skipped:
            shown = ", ".join(repr(item) for item, _ in skipped[:_MAX_SKIPPED_SHOWN])
            _log.error("%d posted items, such as %s, are left out. %s", len(skipped), shown, skipped[0][1])
        return recommender
