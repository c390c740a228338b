"""Finding rows by a key of one or more columns, exactly. Null and NaN are a key like any other."""

from collections.abc import Sequence

import pyarrow as pa
import torch
from torch import Tensor

from headrace.kernels.hashing import HashIndex, Keys
from headrace.table.column import Coded, Column, Flat
from headrace.table.keys import as_keys, hash_keys, key_type

_ABSENT, _NULL = -1, -2


class RowIndex:
    """A hash index from a key of one or more columns to a row that has it.

    Each column's values get codes, and each code is then paired with the row found so far.
    """

    def __init__(self, keys: Sequence[Column]) -> None:
        self._levels: list[tuple[pa.DataType, HashIndex, HashIndex | None]] = []
        rows = None
        for column in keys:
            values = column.expanded()
            assert isinstance(values, Flat)
            dtype, present = key_type(values.dtype), values.present()
            index = HashIndex(hash_keys(as_keys(values, dtype)[0]))
            codes = (
                index.representatives
                if present is None
                else index.representatives.masked_fill(~present, _NULL)
            )
            pairs = None if rows is None and present is None else HashIndex(_paired(rows, codes))
            rows = codes if pairs is None else pairs.representatives
            self._levels.append((dtype, index, pairs))

    def find(self, keys: Sequence[Column]) -> Tensor:
        """For each row of `keys`, an int32 row of the index with the same key, or -1."""
        rows = None
        for column, (dtype, index, pairs) in zip(keys, self._levels, strict=True):
            codes = _codes(column, dtype, index)
            rows = codes.clamp(min=_ABSENT) if pairs is None else pairs.find(_paired(rows, codes))
        assert rows is not None
        return rows


def _codes(column: Column, dtype: pa.DataType, index: HashIndex) -> Tensor:
    if isinstance(column, Coded):
        return _codes(column.entries, dtype, index).index_select(0, column.codes)
    assert isinstance(column, Flat)
    if pa.null() in (dtype, column.dtype):
        codes = torch.full((len(column),), _ABSENT, dtype=torch.int32, device=column.device)
    else:
        converted, exact = as_keys(column, dtype)
        codes = index.find(hash_keys(converted))
        if exact is not None:
            codes.masked_fill_(~exact, _ABSENT)
    present = column.present()
    return codes if present is None else codes.masked_fill_(~present, _NULL)


def _paired(rows: Tensor | None, codes: Tensor) -> Keys:
    return Keys(codes.long() if rows is None else rows.long() * (1 << 32) + codes)
