"""The ledger: a record of the data that a model has learnt from, by which an update knows it again.

It has an entry for each *delivery*, which is the data of the training or of one update. An entry describes
the rows' values, so a file's name, format and division into parts make no difference:

- The number of rows and the sum of their hashes tell the same rows in any order.
- With a time, the latest one tells any overlap, and hashes tell apart the rows that share that time.
- Without one, a bottom-k sketch of the hashes of rows, and of runs of consecutive rows, tells an overlap.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.dataset import Dataset, lazy_table_of
from headrace.errors import HeadraceError
from headrace.kernels.hashing import Keys
from headrace.schema import Schema, Tags
from headrace.table import Column, Numbers, Table
from headrace.table.arrow import from_arrow, to_arrow
from headrace.table.dtypes import is_numeric, is_opaque
from headrace.table.keys import ODD_MULTIPLIER, buckets
from headrace.table.numbers import quantities_of
from headrace.table.words import key_words
from headrace.workflow import Workflow, fitted_graph_of

Hashes = NDArray[np.int64]

FORMAT_VERSION = 1
_DETAILS = b"headrace.ledger"
_HASHES = 2**63 - 1
RUN_LENGTHS = (1, 8, 64)
_SKETCH_SIZE, MAX_TIES, _MAX_DELIVERIES = 1024, 65_536, 1000
# Rows that agree in so many columns are the same, and training need not read a wide log a second time.
_MAX_COLUMNS = 8
# Unix times are larger, and positions or milliseconds within a session are smaller.
_MIN_CLOCK = 10**8


class Delivery(NamedTuple):
    """One entry of the ledger.

    `sketches` has the smallest hashes, with their repeats, for each of RUN_LENGTHS.
    """

    rows: int
    total: int
    sketches: Sequence[Hashes]


class Survey(NamedTuple):
    """What one pass over some rows finds, beside a ledger.

    `latest` is an array of one time or of none, and `ties` has the smallest hashes of the rows that have it.
    The rest compares them with the ledger: the rows that are `older` than its latest time, and their
    earliest; the rows that have that time; how many of those it has sampled, and how many it might have;
    and which hashes of its sketches they share.
    """

    delivery: Delivery
    latest: pa.Array
    ties: Hashes
    older: int
    earliest: pa.Array
    comparable_ties: int
    known_ties: int
    shared: Hashes


@dataclass(frozen=True)
class Ledger:
    """The deliveries so far, oldest first. It never changes.

    Attributes:
        columns: Those that are hashed, in the types that they are hashed in.
        time: The column of times, if there is one.
        may_restart: Whether its values may be positions within a session, and not those of a clock.
        latest: The latest time so far, as an array of one or of none.
        ties: The smallest hashes of the rows that have that time.
    """

    columns: Schema
    time: str | None
    may_restart: bool
    deliveries: Sequence[Delivery]
    latest: pa.Array
    ties: Hashes

    @classmethod
    def blank(cls, workflow: Workflow, raw: Schema, time: str | None) -> Ledger:
        """For rows like `raw`. Columns with many values go first, since they tell rows apart best."""
        plan = fitted_graph_of(workflow).plan_for(workflow.input_schema)
        variety: dict[str, float] = {}
        for column in plan.output_schema:
            for name in plan.needs([column.name]):
                size = 2 if Tags.TARGET in column.tags else column.cardinality or 1000
                variety[name] = max(variety.get(name, 0), size)
        usable = [name for name in variety if name in raw and not is_opaque(raw[name].dtype)]
        names = sorted(usable, key=lambda name: (raw[name].is_list, -variety[name]))
        names = list(dict.fromkeys([*filter(None, [time]), *names]))[:_MAX_COLUMNS]
        may_restart = any(Tags.SESSION_ID in column.tags for column in plan.output_schema)
        columns = Schema.from_arrow(raw.select(names).to_arrow())
        return cls(columns, time, may_restart, [], pa.nulls(0), _smallest([], 0))

    @property
    def has_clock(self) -> bool:
        """Whether all new rows must come at or after `latest`."""
        if not len(self.latest):
            return False
        return not (self.may_restart and is_numeric(self.latest.type) and self.latest[0].as_py() < _MIN_CLOCK)

    def hashes(self, table: Table) -> Tensor:
        """A hash of each row. Saved ledgers depend on it, so it must never change."""
        words = torch.zeros(table.num_rows, dtype=torch.int64, device=table.device)
        for column in self.columns:
            own = _words(table[column.name], column.name, column.value_dtype, column.is_list)
            words = _mixed(words * ODD_MULTIPLIER + own)
        return words

    def compared(self, table: Table) -> tuple[Tensor, Tensor]:
        """Which rows are older than `latest`, and which have that time."""
        times = to_arrow(table[str(self.time)])
        try:
            found = [compare(times, self.latest[0]).fill_null(False) for compare in (pc.less, pc.equal)]
        except pa.ArrowException as error:
            raise HeadraceError(
                f"The times in {self.time!r} are {times.type}, and cannot be compared with those that the "
                f"model has learnt from, which are {self.latest.type}. Give them in that type."
            ) from error
        older, tied = (torch.tensor(each.to_numpy(False), device=table.device) for each in found)
        return older, tied

    def survey(self, rows: Dataset) -> Survey:
        known = np.unique(_smallest([each for own in self.deliveries for each in own.sketches], None))

        def of_chunk(table: Table, first_row: int) -> Survey:
            return self._survey(table, known)

        whole = None
        with lazy_table_of(rows.select(self.columns.names)).scan() as scan:
            for part in scan.map("Recording the rows", of_chunk):
                whole = part if whole is None else _merged(whole, part)
        assert whole is not None
        return whole

    def with_delivery(self, found: Survey) -> Ledger:
        latest, ties = _later((self.latest, self.ties), (found.latest, found.ties))
        grown = replace(self, latest=latest, ties=ties)
        own = found.delivery._replace(sketches=[]) if grown.has_clock else found.delivery
        # The first is the training data, which is the likeliest to be given again.
        deliveries = [*self.deliveries[:1], *[*self.deliveries[1:], own][1 - _MAX_DELIVERIES :]]
        return replace(grown, deliveries=deliveries)

    def to_arrow(self) -> pa.Table:
        """A row for each delivery. Only the last has `latest` and `ties`."""
        earlier = len(self.deliveries) - 1
        details = {"format": FORMAT_VERSION, "columns": self.columns.to_json()}
        details |= {"time": self.time, "may_restart": self.may_restart}
        hashes = pa.list_(pa.int64())
        columns = {
            "rows": pa.array([each.rows for each in self.deliveries], pa.int64()),
            "total": pa.array([each.total for each in self.deliveries], pa.int64()),
            "sketches": pa.array([list(each.sketches) for each in self.deliveries], pa.list_(hashes)),
            "latest": self.latest.take(pa.array([None] * earlier + [0 if len(self.latest) else None], "i4")),
            "ties": pa.array([None] * earlier + [self.ties], hashes),
        }
        return pa.table(columns, metadata={_DETAILS: json.dumps(details)})

    @classmethod
    def from_arrow(cls, saved: pa.Table) -> Ledger:
        details = json.loads(saved.schema.metadata[_DETAILS])
        if details["format"] > FORMAT_VERSION:
            raise HeadraceError("The model was saved by a newer Headrace. Upgrade Headrace to update it.")
        deliveries = [
            Delivery(rows.as_py(), total.as_py(), [each.values.to_numpy() for each in sketches])
            for rows, total, sketches in zip(saved["rows"], saved["total"], saved["sketches"], strict=True)
        ]
        latest, ties = saved["latest"].combine_chunks().drop_null(), saved["ties"][-1].values.to_numpy()
        columns = Schema.from_json(details["columns"])
        return cls(columns, details["time"], details["may_restart"], deliveries, latest, ties)

    def _survey(self, table: Table, known: Hashes) -> Survey:
        hashes, device = self.hashes(table), table.device
        runs = _runs(hashes) if self.time is None or self.may_restart else []
        sketches = [_bottom(each, _SKETCH_SIZE) for each in runs]
        shared = [each[is_among(each, torch.tensor(known, device=device))].unique() for each in runs]
        latest = earliest = pa.nulls(0)
        ties, counts = _smallest([], 0), (0, 0, 0)
        if self.time is not None:
            times = to_arrow(table[self.time])
            earliest, latest = (pa.array([each]).drop_null() for each in pc.min_max(times).values())
            if len(latest):
                is_latest = pc.equal(times, latest[0]).fill_null(False).to_numpy(False)
                ties = _bottom(hashes[torch.tensor(is_latest, device=device)], MAX_TIES)
        if self.has_clock:
            is_older, is_tied = self.compared(table)
            tied = hashes[is_tied & self.is_comparable(hashes)]
            is_known = is_among(tied, torch.tensor(self.ties, device=device))
            counts = (int(is_older.sum()), len(tied), int(is_known.sum()))
        delivery = Delivery(table.num_rows, int(hashes.sum()), sketches)
        found = _smallest([each.cpu().numpy() for each in shared], None)
        return Survey(delivery, latest, ties, counts[0], earliest, counts[1], counts[2], found)

    def is_comparable(self, hashes: Tensor) -> Tensor:
        """Which hashes `ties` would have, had their rows been among those at the latest time."""
        return hashes <= (int(self.ties[-1]) if len(self.ties) == MAX_TIES else _HASHES)


def is_among(words: Tensor, ascending: Tensor) -> Tensor:
    """`torch.isin`, without sorting the words."""
    if not len(ascending):
        return torch.zeros_like(words, dtype=torch.bool)
    return ascending[torch.searchsorted(ascending, words).clamp_(max=len(ascending) - 1)] == words


def _words(column: Column, name: str, dtype: pa.DataType, is_list: bool) -> Tensor:
    """The same for a value in CSV as in Parquet, whose types differ in width and unit."""
    if is_list:
        lists: Any = column
        sums = _mixed(_words(lists.elements, name, dtype, False)).cumsum(0)
        return torch.nn.functional.pad(sums, (1, 0))[lists.offsets].diff()
    if pa.types.is_floating(dtype):
        numbers = quantities_of(column, name)
        column = Numbers(pa.float32(), numbers.values.float(), numbers.valid)
    elif pa.types.is_temporal(dtype) and getattr(column, "dtype", None) != dtype:
        column = from_arrow(to_arrow(column).cast(dtype, safe=False), column.device)
    return key_words([column], [dtype])


def _mixed(words: Tensor) -> Tensor:
    return buckets(Keys(words), _HASHES)


def _runs(hashes: Tensor) -> list[Tensor]:
    """For each of RUN_LENGTHS, the hash of each run of so many consecutive rows."""
    found, length = [], 1
    while length <= RUN_LENGTHS[-1]:
        if length in RUN_LENGTHS:
            found.append(_mixed(hashes + length))
        hashes, length = hashes[:-length] * (ODD_MULTIPLIER + 2 * length) + hashes[length:], 2 * length
    return found


def _bottom(hashes: Tensor, size: int) -> Hashes:
    found: Hashes = hashes.topk(min(size, len(hashes)), largest=False).values.cpu().numpy()
    return found


def _smallest(parts: Sequence[Hashes], size: int | None) -> Hashes:
    return np.sort(np.concatenate([np.zeros(0, np.int64), *parts]))[:size]


def _later(*pairs: tuple[pa.Array, Hashes]) -> tuple[pa.Array, Hashes]:
    """The later of two times, and the hashes of the rows that have it."""
    (first, first_ties), (second, second_ties) = pairs
    if not len(first) or not len(second):
        return pairs[bool(len(second))]
    if pc.equal(first, second)[0].as_py():
        return first, _smallest([first_ties, second_ties], MAX_TIES)
    return pairs[pc.less(first, second)[0].as_py()]


def _merged(first: Survey, second: Survey) -> Survey:
    ours, theirs = first.delivery, second.delivery
    total = (ours.total + theirs.total + 2**63) % 2**64 - 2**63
    sketches = [_smallest(pair, _SKETCH_SIZE) for pair in zip(ours.sketches, theirs.sketches, strict=True)]
    earliest = pa.concat_arrays(
        [each.earliest for each in (first, second) if len(each.earliest)] or [first.earliest]
    )
    return Survey(
        Delivery(ours.rows + theirs.rows, total, sketches),
        *_later((first.latest, first.ties), (second.latest, second.ties)),
        first.older + second.older,
        earliest.sort()[:1],
        first.comparable_ties + second.comparable_ties,
        first.known_ties + second.known_ties,
        np.union1d(first.shared, second.shared),
    )
