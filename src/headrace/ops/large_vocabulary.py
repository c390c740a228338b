"""A vocabulary that stays in spill files. Each chunk fetches the entries that it may need."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.execution.large_table import PLACE, LargeTable
from headrace.kernels.hashing import HashIndex, Keys
from headrace.ops.counts import key_names
from headrace.ops.vocabulary import Finder, Vocabulary
from headrace.runtime.device import CPU
from headrace.table import Column, Flat, Table
from headrace.table.keys import hash_keys
from headrace.table.lookup import RowIndex
from headrace.table.words import key_words


def vocabulary_within(room: int, admitted: LargeTable, waiting: LargeTable | None) -> Vocabulary:
    if admitted.nbytes <= room:
        return Vocabulary(admitted.loaded(), None, waiting)
    return LargeVocabulary(admitted, waiting)


class LargeVocabulary(Vocabulary):
    """`entries` has only the columns' types."""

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

    def _keys_in(self, table: Table) -> list[Column]:
        return [table[name] for name in self._keys]


def _places(near: Table, rows: Tensor) -> Tensor:
    places = near.tensor(PLACE)
    return torch.cat([places.new_full((1,), -1), places]).index_select(0, rows + 1)
