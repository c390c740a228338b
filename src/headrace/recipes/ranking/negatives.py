"""Negative sampling: for a log of positives only, rows that pair each event with other items.

A negative is a copy of its positive with another item, drawn uniformly. The draw is a hash of the seed and
the row's number, so it is the same for any chunking, device or number of ranks, and no row is stored.

A copy would give itself away by a column that belongs to the positive's item, such as its category. So such
a column moves to the item table, and one that may only exist for positives, such as a rating, is left out.
"""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

from headrace.dataset import Dataset, LazyTable, dataset_of, lazy_table_of
from headrace.dataset.recounted import RowChange
from headrace.errors import HeadraceError
from headrace.execution.row_keys import ROW_KEY, WithRowKey
from headrace.io.source import Source
from headrace.kernels.hashing import Keys
from headrace.models.ranking.mmoe import Targets
from headrace.recipes.arguments import option
from headrace.recipes.distinct_keys import first_rows
from headrace.recipes.splits import Split
from headrace.runtime.device import CPU
from headrace.runtime.prepared import Prepared
from headrace.schema import ColumnSchema, Schema
from headrace.table import Column, Numbers, Table
from headrace.table.arrow import from_arrow
from headrace.table.dtypes import is_decimal, is_numeric
from headrace.table.groups import Groups
from headrace.table.keys import buckets
from headrace.table.lookup import RowIndex
from headrace.table.numbers import quantities_of
from headrace.table.ordering import present_rows

EVENT = "headrace_event"
"""The label of a log that has none: true for its own rows, and false for the sampled ones."""
MAX_NEGATIVES = 1000

# SplitMix64's step, which the hash behind `buckets` is made for.
_STEP = 0x9E3779B97F4A7C15 - (1 << 64)
_MIN_PAIRS, _MAX_PAIRS = 20, 2000
# Taking a column for the item's costs little if that is wrong, whereas copying it could give the label away.
_MIN_AGREEMENT = {"item": 0.5, "user": 0.95}


@dataclass(frozen=True, eq=False)
class NegativeSampler:
    """Follows each row with `count` copies that have another of `items`, a table of one column.

    The first label is true in the log's own rows. In the copies all labels are 0, and regression targets
    null. A row without an item is left out.
    """

    items: pa.Table
    targets: Targets
    count: int
    seed: int
    _prepared: Prepared = field(default_factory=Prepared, init=False, repr=False)

    @property
    def item(self) -> str:
        return str(self.items.column_names[0])

    def with_items_of(self, rows: Dataset) -> "NegativeSampler":
        """One that also draws the items of these rows, which would otherwise only ever be positives."""
        own = first_rows(rows.select([self.item]), self.item)
        both = pa.concat_tables([self.items, own], promote_options="permissive")
        return replace(self, items=first_rows(Dataset(both, device=CPU), self.item))

    def sampled(self, positives: Split) -> Split:
        """All of the rows' items must be among `items`."""
        if self.items.num_rows < 2:
            raise HeadraceError(
                f"{option('negatives')} needs other items to draw, but {self.item!r} has fewer than two "
                f"values in {positives.origin}. Check that {option('item')} names the right column."
            )
        raw = lazy_table_of(positives.dataset)
        types = dict.fromkeys(self.targets.names, pa.float64()) | {self.targets.names[0]: pa.bool_()}
        types[self.item] = self.items.schema.types[0]
        copied = [each for each in raw.schema if each.name not in types]
        schema = Schema([*copied, *(ColumnSchema(name, dtype) for name, dtype in types.items())])
        label = f"{self.count} negatives among {self.items.num_rows} items, with the seed {self.seed}"
        # Another part of the data, or another day's, gets other draws.
        start = int.from_bytes(hashlib.sha256(f"{label} {raw.num_rows}".encode()).digest()[:8], signed=True)
        numbered = raw.with_source(Schema([*raw.schema, ROW_KEY]), partial(_numbered, raw))
        change = RowChange(label, schema, [self.item], self._repeats, self._needs, partial(self._rows, start))
        return replace(positives, dataset=dataset_of(numbered.change_rows(change).made_from(raw, label)))

    def _repeats(self, table: Table) -> torch.Tensor:
        present = present_rows(table[self.item])
        repeats = torch.full((table.num_rows,), self.count + 1, device=table.device)
        return repeats if present is None else repeats * present

    def _needs(self, names: Sequence[str]) -> list[str]:
        stored = [name for name in names if name not in (self.item, self.targets.names[0])]
        return [self.item, *stored, ROW_KEY.name]

    def _rows(self, start: int, table: Table, names: Sequence[str]) -> Table:
        size, device = self.count + 1, table.device
        kept = self._repeats(table).nonzero()[:, 0]
        origins = kept.repeat_interleave(size)
        places = torch.arange(size, device=device).repeat(len(kept))
        is_positive = places == 0

        def column(name: str) -> Column:
            if name == self.targets.names[0]:
                return Numbers(pa.bool_(), is_positive)
            if name == self.item:
                items, index = self._prepared.get("items", device, partial(self._indexed, device))
                own = index.find([table[name]]).index_select(0, origins)
                numbers = table.tensor(ROW_KEY.name).index_select(0, origins) * size + places
                drawn = buckets(Keys(numbers * _STEP + start), len(items) - 1)
                return items.take(torch.where(is_positive, own, drawn + (drawn >= own)))
            if name not in self.targets.names:
                return table[name].take(origins)
            stored = quantities_of(table[name], name).take(origins)
            values, present = stored.as_float64(), stored.present()
            values = values if present is None else values.where(present, torch.nan)
            otherwise = 0.0 if name in self.targets.labels else torch.nan
            return Numbers(pa.float64(), values.where(is_positive, otherwise))

        return Table({name: column(name) for name in names}, len(origins), device)

    def _indexed(self, device: torch.device) -> tuple[Column, RowIndex]:
        items = from_arrow(self.items[self.item], device).expanded()
        return items, RowIndex([items])


def with_true_label(raw: Split, label: str) -> Split:
    """The rows with a further column `label`, which is true in all."""
    rows = lazy_table_of(raw.dataset)

    def needs(names: Sequence[str]) -> list[str]:
        return [name for name in names if name != label] or rows.schema.names[:1]

    def compute(table: Table, names: Sequence[str]) -> Table:
        ones = Numbers(pa.bool_(), torch.ones(table.num_rows, dtype=torch.bool, device=table.device))
        return Table(table.columns | {label: ones}, table.num_rows, table.device).select(names)

    labelled = rows.derive(Schema([*rows.schema, ColumnSchema(label, pa.bool_())]), needs, compute)
    return replace(raw, dataset=dataset_of(labelled.made_from(rows, f"{label} is true")))


class ColumnOwners(NamedTuple):
    """The columns of a log that describe its item, and those that describe its user."""

    of_item: list[str]
    of_user: list[str]


def column_owners(sample: pa.Table, names: Collection[str], item: str, user: str | None) -> ColumnOwners:
    """By how well two rows of one key agree. `sample` is in a random order."""
    by_user = [] if user is None else _described(sample, names, user, _MIN_AGREEMENT["user"])
    exactly = _described(sample, by_user, item, _MIN_AGREEMENT["user"])
    others = [name for name in names if name not in by_user or name in exactly]
    by_item = _described(sample, others, item, _MIN_AGREEMENT["item"])
    return ColumnOwners(by_item, [name for name in by_user if name not in by_item])


def _described(sample: pa.Table, names: Collection[str], key: str, least: float) -> list[str]:
    keys = from_arrow(sample[key], CPU)
    groups, present = Groups([keys]), present_rows(keys)
    is_pair = groups.ids[1:] == groups.ids[:-1]
    if present is not None:
        is_pair &= present[groups.order[1:]]
    lefts, rights = groups.order[:-1][is_pair], groups.order[1:][is_pair]
    if len(lefts) < _MIN_PAIRS:
        return []
    chosen = lefts.argsort()[:_MAX_PAIRS]
    left, right = (sample.select(names).take(rows[chosen].numpy()) for rows in (lefts, rights))
    return [name for name in names if _agreement(left[name], right[name]) >= least]


def _agreement(left: pa.ChunkedArray, right: pa.ChunkedArray) -> float:
    """1 if the pairs are equal, and 0 if they are no more alike than any two rows.

    That is Cohen's kappa or, for numbers that are close without being equal, their rank correlation.
    """
    texts = [repr(value) for side in (left, right) for value in side.to_pylist()]
    _, codes, counts = np.unique(np.array(texts, object), return_inverse=True, return_counts=True)
    if len(counts) == 1:
        return 0.0
    chance = float(((counts / len(texts)) ** 2).sum())
    kappa = (float(np.mean(np.equal(*codes.reshape(2, -1)))) - chance) / (1 - chance)
    if not (is_numeric(left.type) or is_decimal(left.type)):
        return kappa
    values = np.concatenate([side.cast(pa.float64(), safe=False).to_numpy() for side in (left, right)])
    ranks = np.sort(values).searchsorted(values).reshape(2, -1)
    return max(kappa, float(torch.from_numpy(ranks).corrcoef()[0, 1])) if ranks.std(1).all() else kappa


def _numbered(rows: LazyTable) -> Source:
    return WithRowKey(rows.source, rows.schema)
