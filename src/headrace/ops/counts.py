"""Tables of how often keys occur: the column "value", or one for each member of a tuple, and "count"."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import pyarrow as pa
import torch
from torch import Tensor

from headrace.kernels.sorting import order_of_integers
from headrace.ops.summaries import table_of
from headrace.table import Column, Flat, Numbers, Strings, Table
from headrace.table.groups import Groups
from headrace.table.keys import as_keys, ascending_order, distinct, key_type
from headrace.table.ordering import present_rows


def counts_table(keys: Sequence[Column], counts: Tensor) -> Table:
    names = ["value"] if len(keys) == 1 else [f"value {number}" for number in range(len(keys))]
    return table_of({**dict(zip(names, keys, strict=True)), "count": Numbers(pa.int64(), counts)})


def key_names(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(name for name in names if name != "count")


def keys_of(counts: Table) -> list[Flat]:
    return [column for name, column in counts.columns.items() if name != "count" and isinstance(column, Flat)]


def rows_of(counts: Table, rows: Tensor) -> Table:
    return table_of({name: column.take(rows) for name, column in counts.columns.items()})


def count_values(column: Column) -> Table:
    """The counts of a column's values. Keys may repeat and counts may be 0, until they are `merged`."""
    values, counts = column.weighted_values()
    keys, present = as_keys(values, key_type(values.dtype))[0], values.present()
    if counts is None:
        keys, counts = distinct(keys, None if present is None else present.long())
        return counts_table([keys], counts)
    # A dictionary is nearly distinct already, so it is hashed only once, in `merged`.
    return counts_table([keys], counts if present is None else counts.mul_(present))


def count_tuples(columns: Sequence[Column]) -> Table:
    """The merged counts of the columns' tuples. A tuple of nothing but nulls does not count."""
    present = any_present(columns)
    ones = torch.ones(len(columns[0]), dtype=torch.int64, device=columns[0].device)
    return merged(counts_table(columns, ones if present is None else present.long()))


def any_present(columns: Sequence[Column]) -> Tensor | None:
    """Which rows have a value in some column, or None if all do."""
    masks = [mask for column in columns if (mask := present_rows(column)) is not None]
    return torch.stack(masks).any(0) if len(masks) == len(columns) else None


def in_key_type(column: Column) -> Flat:
    """Its values in the type that they are compared in, with null for NaN."""
    values = column.expanded()
    assert isinstance(values, Flat)
    keys = as_keys(values, key_type(values.dtype))[0]
    assert isinstance(keys, Numbers | Strings)
    return replace(keys, valid=values.present())


def merged(counts: Table) -> Table:
    """Each key that occurs, once. Tuples come in ascending order."""
    if "value" in counts.columns:
        keys, totals = distinct(keys_of(counts)[0], counts.tensor("count"))
        return counts_table([keys], totals)
    members = [column for name, column in counts.columns.items() if name != "count"]
    groups = Groups(members)
    totals = groups.add_up(counts.tensor("count").index_select(0, groups.order))
    firsts = counts_table([in_key_type(groups.first(member)) for member in members], totals)
    return rows_of(firsts, totals.nonzero().view(-1))


def sorted_by_key(counts: Table) -> Table:
    """A `merged` table in ascending order of key."""
    keys = keys_of(counts)
    return counts if len(keys) > 1 else rows_of(counts, ascending_order(keys[0]))


def by_falling_count(counts: Table, *, is_sorted: bool) -> Tensor:
    """The order of the rows of a `merged` table, with ties by ascending key. It may be `sorted_by_key`."""
    keys, totals = keys_of(counts), counts.tensor("count")
    if is_sorted or len(keys) > 1:
        return order_of_integers(-totals)
    by_value = ascending_order(keys[0])
    return by_value.index_select(0, order_of_integers(totals.index_select(0, by_value).neg_()))
