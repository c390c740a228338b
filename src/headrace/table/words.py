"""Hashes a key of one or more columns to an int64 word. Equal keys have equal words; others rarely do."""

from collections.abc import Sequence

import pyarrow as pa
import torch
from torch import Tensor

from headrace.table.column import Coded, Column, Flat
from headrace.table.keys import ODD_MULTIPLIER, as_keys, hash_keys, key_type


def key_words(columns: Sequence[Column], dtypes: Sequence[pa.DataType]) -> Tensor:
    """The words that the keys have in the types `dtypes`. Those of one column are its `hash_keys`."""
    words, *others = (_words(column, key_type(dtype)) for column, dtype in zip(columns, dtypes, strict=True))
    for other in others:
        words = words * ODD_MULTIPLIER + other
    return words


def _words(column: Column, dtype: pa.DataType) -> Tensor:
    if isinstance(column, Coded):
        return _words(column.entries, dtype).index_select(0, column.codes)
    assert isinstance(column, Flat)
    if pa.null() in (dtype, column.dtype):
        return torch.zeros(len(column), dtype=torch.int64, device=column.device)
    words, present = hash_keys(as_keys(column, dtype)[0]).words, column.present()
    return words if present is None else words.masked_fill(~present, 0)
