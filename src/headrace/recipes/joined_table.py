"""The tables of items and of users, whose columns a workflow joins to each row by its key.

The join is an op of the workflow, so it is saved with it and is the same in training and in prediction.
"""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import pyarrow as pa
import torch

from headrace import ops
from headrace.dataset import Dataset, lazy_table_of
from headrace.distributed.world import is_later_rank
from headrace.inference.catalogue import Catalogue, ItemEncoder, check_magnitudes, prepared, with_column
from headrace.ops.graph import ColumnSelector, Node
from headrace.recipes.arguments import option
from headrace.recipes.checks import warn_of_surprising_roles
from headrace.recipes.distinct_keys import rows_with_keys
from headrace.recipes.features import SAMPLE_ROWS
from headrace.recipes.item_table import ItemTableOptions, RawItemTable
from headrace.recipes.reading import Reader
from headrace.recipes.roles import ColumnRole, Role
from headrace.runtime.device import CPU
from headrace.schema import Schema
from headrace.table import Table
from headrace.table.arrow import from_arrow
from headrace.table.lookup import RowIndex
from headrace.workflow import Workflow

_log = logging.getLogger(__name__)

_MIN_SHARE_FOUND = 0.9


class JoinedFeatures(NamedTuple):
    """The node that gives a table's features, if it has any; each column's role; and its raw rows."""

    node: Node | None
    roles: list[ColumnRole]
    catalogue: Catalogue


@dataclass(frozen=True)
class JoinedTable:
    """A table of items or of users. `names` gives the name that each of its columns has as a feature."""

    raw: RawItemTable
    names: Mapping[str, str]

    @classmethod
    def beside(cls, raw: RawItemTable, taken: Collection[str], prefix: str) -> "JoinedTable":
        """A column whose name is `taken` gets the prefix, as in `item_price`."""
        names: dict[str, str] = {}
        for own in raw.features.names:
            name = own
            while name in taken or (name != own and name in [*raw.features.names, *names.values()]):
                name = f"{prefix}_{name}"
            names[own] = name
        return cls(raw, names)

    @property
    def features(self) -> Schema:
        return Schema(replace(each, name=self.names[each.name]) for each in self.raw.features)

    def with_columns(self, added: pa.Table) -> "JoinedTable":
        """With further columns under their own names, from a table that has one row for each of its keys."""
        key, held = self.raw.item, self.raw.rows
        new = added.select([key]).filter(rows_with_keys(added[key], held[key]).numpy() < 0)
        rows = pa.concat_tables([held, new.cast(held.select([key]).schema)], promote_options="default")
        places = rows_with_keys(rows[key], added[key]).numpy()
        names = [name for name in added.column_names if name != key]
        for name in names:
            rows = rows.append_column(name, added[name].take(pa.array(places, mask=places < 0)))
        return JoinedTable(replace(self.raw, rows=rows), {**self.names, **{name: name for name in names}})

    def check_covers(self, train: Dataset) -> None:
        """Refuse a table that has none of the training rows' keys, and warn if it lacks many."""
        key, index = self.raw.item, RowIndex([from_arrow(self.raw.rows[self.raw.item], CPU)])

        def count(keys: pa.Table) -> int:
            return int((index.find([Table.from_arrow(keys, CPU)[key]]) >= 0).sum())

        schema = train.schema.select([key])
        with lazy_table_of(train.select([key])).scan() as scan:
            found = sum(map(count, scan.map("Matching keys", lambda table, _: table.to_arrow(schema))))
        if not found:
            raise self.raw.no_events()
        if found < _MIN_SHARE_FOUND * train.num_rows and not is_later_rank():
            _log.warning(
                "%s has the %r of only %s of the training rows. The others have its features as missing.",
                self.raw.origin,
                key,
                f"{found / train.num_rows:.0%}",
            )

    def joined(self, given: Mapping[str, Role], device: torch.device) -> JoinedFeatures:
        """`given` is by the features' names. Under torchrun every rank calls it, and encodes some text."""
        raw, key = self.raw, self.raw.item
        rows = prepared(raw.rows, raw.multi_valued)
        own = {name: given[feature] for name, feature in self.names.items() if feature in given}
        sample = rows.slice(0, SAMPLE_ROWS).drop_columns(key)
        roles = raw.roles(own, sample)[0]
        warn_of_surprising_roles(roles, own, Dataset(sample, device=CPU), sample)
        used = [each.name for each in roles if each.role != Role.IGNORE]
        quantities = [each.name for each in roles if each.role == Role.CONTINUOUS]
        for name in quantities:
            if name in raw.text:
                rows = with_column(rows, name, raw.text_vectors(name, rows[name], device))
            else:
                check_magnitudes(rows, key, name, raw.origin, f", or name the column in {option('ignore')}")
        roles = [replace(each, name=self.names[each.name], dtype=rows[each.name].type) for each in roles]
        if not used:
            return JoinedFeatures(None, roles, raw.catalogue_for_filters())
        rows = rows.select([key, *used])
        node = ([key] >> ops.JoinExternal(rows, on=key))[used]
        if renamed := {name: self.names[name] for name in used if self.names[name] != name}:
            node = node >> ops.Rename(renamed)
        # New rows need the columns that this reads, and the quantities that it gives are checked.
        reader = Workflow(ColumnSelector(rows.column_names)[[key, *quantities]]).fit(rows.slice(0, 1))
        encoder = ItemEncoder(reader, key, raw.multi_valued, raw.text, raw.text_encoder)
        return JoinedFeatures(node, roles, Catalogue(raw.rows, key, encoder))


def open_tables(
    reader: Reader, options: Sequence[ItemTableOptions], keys: Mapping[str, str], schema: Schema
) -> dict[str, JoinedTable]:
    """By "item" and "user", the tables that are given for rows with the columns `schema`."""
    tables, taken = {}, set(schema.names)
    for each in options:
        if (
            raw := each.open(reader, schema[keys[each.of_each]]) if each.data is not None else None
        ) is not None:
            tables[each.of_each] = JoinedTable.beside(raw, taken, each.of_each)
            taken |= set(tables[each.of_each].names.values())
    return tables
