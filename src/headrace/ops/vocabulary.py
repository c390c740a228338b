"""The state of Categorify: values in the order of their ids, in memory or on disk."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.execution.dask.tasks import SentOnce
from headrace.execution.large_table import PLACE, LargeTable
from headrace.kernels.buffers import upload
from headrace.kernels.hashing import HashIndex, IndexStack, Keys
from headrace.ops.counts import counts_table, in_key_type, key_names, keys_of, merged, rows_of
from headrace.ops.summaries import table_of
from headrace.runtime.device import CPU
from headrace.runtime.memory import Budget, budget_in_force
from headrace.runtime.prepared import Prepared
from headrace.table import Column, Flat, Numbers, Table
from headrace.table.arrow import to_arrow
from headrace.table.casts import cast_array
from headrace.table.groups import Groups
from headrace.table.keys import hash_keys, key_type
from headrace.table.lookup import RowIndex
from headrace.table.words import key_words

_DETAILS = b"headrace.vocabulary"
# With its index, a vocabulary takes about three times its own size.
_SHARE_OF_GPU = 0.25
_ORDER, _BEFORE_ANY_COUNT = "\0order", 2**62


class IdLayout(NamedTuple):
    """The id ranges of a column.

    Unseen values get one of `buckets` ids from `unseen_id` on, and the vocabulary starts at `first_id`.
    """

    null_id: int
    unseen_id: int
    buckets: int
    first_id: int
    table_size: int = 0
    """The ids of all the columns together, if they share one table."""

    @classmethod
    def standard(cls, buckets: int, offset: int = 0) -> IdLayout:
        return cls(offset + 1, offset + 2, buckets, offset + 2 + buckets)

    def cardinality(self, values: int) -> int:
        return max(self.first_id + values, self.unseen_id + self.buckets, self.table_size)


class Finder(Protocol):
    """An index that gives the position of each key, or -1."""

    def find(self, queries: Keys) -> Tensor: ...


class _OnHost:
    """Finds a GPU's keys in an index that is in the host's memory."""

    def __init__(self, index: Finder) -> None:
        self._index = index

    def find(self, queries: Keys) -> Tensor:
        words, data, offsets = queries
        on_host = Keys(words.cpu(), *(None if each is None else each.cpu() for each in (data, offsets)))
        return self._index.find(on_host).to(words.device)


class Vocabulary(SentOnce):
    """Values in the order of their ids, with a hash index on each device that asks for one.

    It never changes, so whatever was transformed with it keeps its ids.

    Args:
        entries: A table of counts, in the order of the ids.
        layout: None for the standard one.
        waiting: The counts of values that are still too rare for an id. They stay on the host or on disk.
    """

    def __init__(
        self, entries: Table, layout: IdLayout | None = None, waiting: pa.Table | LargeTable | None = None
    ) -> None:
        self.entries, self.layout, self.waiting = entries, layout, waiting
        self.dtypes = [key_type(keys.dtype) for keys in keys_of(entries)]
        self._prepared = Prepared()

    def __len__(self) -> int:
        return self.entries.num_rows

    def __reduce__(self) -> tuple[Any, ...]:
        return Vocabulary.from_arrow, (self.to_arrow(),)

    def by_reference(self) -> tuple[Any, ...] | None:
        if self.is_in_memory:
            return None
        return _with_parts, (self.entries.to_arrow(), self.layout, self.waiting)

    def prepare(self, device: torch.device) -> None:
        if len(self.dtypes) == 1 and len(self):
            self.index(device)

    def host_index(self) -> NDArray[Any] | None:
        index = self.index(CPU) if len(self.dtypes) == 1 else None
        return index.slots.numpy() if isinstance(index, HashIndex) else None

    def use_host_index(self, index: NDArray[Any]) -> None:
        keys = keys_of(self._on(CPU))[0]
        self._prepared.get("values", CPU, lambda: HashIndex(hash_keys(keys), upload(index, CPU)))

    @property
    def is_in_memory(self) -> bool:
        return not isinstance(self.waiting, LargeTable)

    def with_layout(self, layout: IdLayout | None) -> Vocabulary:
        """A copy with another layout, which shares the indexes."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), layout=layout)
        return twin

    def index(self, device: torch.device) -> Finder:
        """The index of a vocabulary of single values."""

        def build() -> Finder:
            is_away = device != CPU and self.entries.device == CPU
            if is_away and self.entries.nbytes > budget_in_force(device).device * _SHARE_OF_GPU:
                return _OnHost(self.index(CPU))
            return HashIndex(hash_keys(keys_of(self._on(device))[0]))

        return self._prepared.get("values", device, build)

    def keys_at(self, places: NDArray[np.int64]) -> list[pa.Array]:
        """The values at some places, or each member of the tuples there."""
        rows = torch.from_numpy(places).to(self.entries.device)
        return [to_arrow(keys.take(rows)) for keys in keys_of(self.entries)]

    def find_tuples(self, members: Sequence[Column]) -> Tensor:
        """The place of each tuple, or -1."""
        device = members[0].device
        return self._prepared.get("tuples", device, lambda: RowIndex(keys_of(self._on(device)))).find(members)

    def with_counts(self, counts: Table) -> tuple[Table, Table]:
        """The entries with `counts` added, and the merged counts of all the values that are not among them.

        It raises an Arrow error or ValueError if the vocabulary's type cannot hold the new keys.
        """
        device, known = counts.device, self
        if [each.dtype for each in keys_of(counts)] != self.dtypes:
            saved, counts = _in_one_type(self.to_arrow(), counts)
            known = Vocabulary.from_arrow(saved)
        entries, keys = known._on(device), keys_of(counts)
        places = known.find_tuples(keys) if len(keys) > 1 else known.index(device).find(hash_keys(keys[0]))
        found = (places >= 0).nonzero().view(-1)
        totals = entries.tensor("count").index_add(
            0, places.index_select(0, found), counts.tensor("count").index_select(0, found)
        )
        others = rows_of(counts, (places < 0).nonzero().view(-1))
        if known.waiting is not None:
            others = merged(Table.concat([Table.from_arrow(known.waiting, device), others]))
        return counts_table(keys_of(entries), totals), others

    def with_counts_on_disk(self, counts: pa.Table, device: torch.device, budget: Budget) -> LargeTable:
        """The two tables of `with_counts` end to end, the second by falling count and then by value."""
        saved, known = self.to_arrow().replace_schema_metadata(), len(self)
        types = _common_types(saved.schema, counts.schema)

        def numbered(rows: pa.Table, first_row: int) -> pa.Table:
            # Negative for an entry and 0 for any other row, so that both add up, and entries sort first.
            places = np.arange(first_row, first_row + len(rows))
            return _cast_exactly(rows, types).append_column(
                _ORDER, pa.array(np.where(places < known, places - _BEFORE_ANY_COUNT, 0))
            )

        both, keys = (
            LargeTable.of("Categorify", [saved, counts], device, budget, numbered),
            key_names(types.names),
        )
        return both.merged(keys, _added_up).sorted_by(
            lambda part: part.tensor(_ORDER).where(part.tensor(_ORDER) < 0, -part.tensor("count")),
            keys,
            without=[_ORDER],
        )

    def with_values(self, values: pa.Array | pa.ChunkedArray) -> Vocabulary:
        """A copy in which these distinct values, none of which has an id, have one and a count of 0."""
        types, waiting = self.entries.slice(0, 0).to_arrow().schema, self.waiting
        added = pa.table([cast_array(values, types.types[0]), np.zeros(len(values), np.int64)], schema=types)
        # One that stays among the waiting values on disk does no harm: its counts go to its entry.
        if isinstance(waiting, pa.Table):
            waiting = waiting.filter(pc.invert(pc.is_in(waiting.column(0), added.column(0).combine_chunks())))
        return self._with_entries(added, waiting).with_layout(self.layout)

    def _with_entries(self, added: pa.Table, waiting: pa.Table | LargeTable | None) -> Vocabulary:
        return _with_parts(pa.concat_tables([self.entries.to_arrow(), added]), None, waiting)

    def to_arrow(self) -> pa.Table:
        """The entries, and after them the waiting values."""
        waiting = self.waiting.to_arrow() if isinstance(self.waiting, LargeTable) else self.waiting
        rows = pa.concat_tables([self._entries_in_arrow(), *([] if waiting is None else [waiting])])
        return rows.replace_schema_metadata(
            {_DETAILS: json.dumps({"size": len(self), "layout": self.layout})}
        )

    @classmethod
    def from_arrow(cls, saved: pa.Table) -> Vocabulary:
        rows, (size, layout) = saved.replace_schema_metadata(), saved_details(saved.schema, len(saved))
        return _with_parts(rows.slice(0, size), layout, rows.slice(size) if size < len(rows) else None)

    def _entries_in_arrow(self) -> pa.Table:
        return self.entries.to_arrow()

    def _on(self, device: torch.device) -> Table:
        at_home = device == self.entries.device
        return self.entries if at_home else Table.from_arrow(self.entries.to_arrow(), device)


def saved_details(saved: pa.Schema, rows: int) -> tuple[int, IdLayout | None]:
    """How many of the saved rows have ids, and their layout."""
    if "count" not in saved.names or len(saved) < 2:
        raise ValueError("it holds no vocabulary")
    details = json.loads((saved.metadata or {}).get(_DETAILS, "{}"))
    return details.get("size", rows), (layout := details.get("layout")) and IdLayout(*layout)


def _with_parts(
    entries: pa.Table, layout: IdLayout | None, waiting: pa.Table | LargeTable | None
) -> Vocabulary:
    return Vocabulary(Table.from_arrow(entries, CPU), layout, waiting)


def _in_one_type(saved: pa.Table, counts: Table) -> tuple[pa.Table, Table]:
    """Both in the types of `saved`, or in those of `counts` where it has seen only nulls."""
    given = counts.to_arrow()
    types = _common_types(saved.schema, given.schema)
    converted = Table.from_arrow(_cast_exactly(given, types), counts.device)
    return saved.cast(types.with_metadata(saved.schema.metadata)), converted


def _common_types(saved: pa.Schema, given: pa.Schema) -> pa.Schema:
    return pa.schema([new if old.type == pa.null() else old for old, new in zip(saved, given, strict=True)])


def _cast_exactly(rows: pa.Table, types: pa.Schema) -> pa.Table:
    converted = rows.cast(types)
    for before, after in zip(rows.columns, converted.columns, strict=True):
        if before.type not in (pa.null(), after.type) and not after.cast(before.type).equals(before):
            raise ValueError(f"a value would change as {after.type}")
    return converted


def _added_up(counts: Table) -> Table:
    """Each key once, even if its count is 0."""
    keys = [name for name in key_names(counts.columns) if name != _ORDER]
    groups = Groups([counts[name] for name in keys])
    sums = {
        name: Numbers(pa.int64(), groups.add_up(counts.tensor(name).index_select(0, groups.order)))
        for name in ("count", _ORDER)
    }
    return table_of({**{name: in_key_type(groups.first(counts[name])) for name in keys}, **sums})


def vocabulary_within(room: int, admitted: LargeTable, waiting: LargeTable | None) -> Vocabulary:
    """The vocabulary in memory if it takes at most `room` bytes, and otherwise on disk."""
    if admitted.nbytes <= room:
        return Vocabulary(admitted.loaded(), None, waiting)
    return LargeVocabulary(admitted, waiting)


class LargeVocabulary(Vocabulary):
    """A vocabulary that stays in spill files. Each chunk fetches the entries that it may need.

    Its `entries` are empty, and give only the types of the columns.
    """

    def __init__(self, stored: LargeTable, waiting: LargeTable | None) -> None:
        super().__init__(Table.from_arrow(stored.slice(0, 0).to_arrow(), CPU), None, waiting)
        self._stored, self._keys = stored, list(key_names(stored.schema.names))
        self._index = stored.index(lambda table: key_words(self._keys_in(table), self.dtypes), self._keys)

    def __len__(self) -> int:
        return len(self._stored)

    def by_reference(self) -> tuple[Any, ...]:
        return object.__new__, (LargeVocabulary,), vars(self)

    @property
    def is_in_memory(self) -> bool:
        return False

    def index(self, device: torch.device) -> Finder:
        return self

    def find(self, queries: Keys) -> Tensor:
        near = Table.from_arrow(self._index.matching(queries.words), queries.words.device)
        (values,) = self._keys_in(near)
        assert isinstance(values, Flat)
        return _places(near, HashIndex(hash_keys(values)).find(queries))

    def find_tuples(self, members: Sequence[Column]) -> Tensor:
        near = Table.from_arrow(self._index.matching(key_words(members, self.dtypes)), members[0].device)
        return _places(near, RowIndex(self._keys_in(near)).find(members))

    def keys_at(self, places: NDArray[np.int64]) -> list[pa.Array]:
        return list(self._stored.take(places).select(self._keys).columns)

    def _entries_in_arrow(self) -> pa.Table:
        return self._stored.to_arrow()

    def _with_entries(self, added: pa.Table, waiting: pa.Table | LargeTable | None) -> Vocabulary:
        assert not isinstance(waiting, pa.Table)
        stored = self._stored
        grown = LargeTable.of(stored.label, [stored.to_arrow(), added], stored.device, stored.budget)
        return LargeVocabulary(grown, waiting)

    def _keys_in(self, table: Table) -> list[Column]:
        return [table[name] for name in self._keys]


def _places(near: Table, rows: Tensor) -> Tensor:
    places = near.tensor(PLACE)
    return torch.cat([places.new_full((1,), -1), places]).index_select(0, rows + 1)


class FusedVocabularies:
    """The vocabularies of several columns that are concatenated."""

    def __init__(self, vocabularies: Sequence[Vocabulary]) -> None:
        self.dtypes, self.layout = vocabularies[0].dtypes, vocabularies[0].layout
        self._vocabularies = vocabularies
        self._indexes: dict[torch.device, IndexStack] = {}

    def index(self, device: torch.device) -> IndexStack:
        if device not in self._indexes:
            self._indexes[device] = IndexStack([each.index(device) for each in self._vocabularies])
        return self._indexes[device]
