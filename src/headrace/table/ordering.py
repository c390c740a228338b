"""Sorting rows by several columns of any type, in as few sorts of 64-bit words as their ranges allow."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from headrace.kernels.hashing import HashIndex
from headrace.kernels.sorting import order_of_integers
from headrace.table.column import Coded, Column, Flat, Lists, Numbers, Strings
from headrace.table.keys import SIGN_BIT, as_keys, ascending_order, hash_keys, key_type

_WORD_BITS = 63
_INT64 = pa.int64().id
# Up to here, packing the fields takes longer than sorting by each in turn.
_FEW_ROWS = 512


def present_rows(column: Column) -> Tensor | None:
    """Which rows are neither null nor NaN, or None if all are."""
    if isinstance(column, Flat):
        return column.present()
    if isinstance(column, Coded):
        present = column.entries.present()
        return None if present is None else present.index_select(0, column.codes)
    assert isinstance(column, Lists)
    return column.valid


def ordered_words(column: Column) -> Tensor:
    """An int64 for each row that compares as its value does. Those of strings hold only within the column."""
    if isinstance(column, Coded):
        return ordered_words(column.entries).index_select(0, column.codes)
    if isinstance(column, Strings):
        return _ranks(column)
    assert isinstance(column, Numbers)
    if column.dtype.id == _INT64:
        return column.values
    words = hash_keys(as_keys(column, key_type(column.dtype))[0]).words
    if column.values.is_floating_point():
        return torch.where(words < 0, words ^ ~SIGN_BIT, words)
    return words ^ SIGN_BIT if column.dtype == pa.uint64() else words


def sort_fields(column: Column, *, ascending: bool = True) -> list[Tensor]:
    """The int64 sort keys of a column, most significant first. Nulls and NaN are equal, and always last."""
    words, present = ordered_words(column), present_rows(column)
    words = words if ascending else ~words
    if present is None or len(words) == 0:
        return [words]
    # Borrowing a real value for the nulls keeps the range narrow.
    some_value = words.index_select(0, present.view(torch.uint8).argmax(0, keepdim=True))
    return [(~present).long(), torch.where(present, words, some_value)]


def order_by(fields: Sequence[Tensor]) -> Tensor:
    """The rows (int32) in ascending order of some int64 fields. Rows that tie keep their order."""
    if fields[0].shape[0] <= _FEW_ROWS and not fields[0].is_cuda:
        return torch.from_numpy(np.lexsort([field.numpy() for field in reversed(fields)]).astype(np.int32))
    order = None
    for words in reversed(_packed(fields)):
        by_word = order_of_integers(words if order is None else words.index_select(0, order)).int()
        order = by_word if order is None else order.index_select(0, by_word)
    if order is None:
        return torch.arange(len(fields[0]), dtype=torch.int32, device=fields[0].device)
    return order


def _packed(fields: Sequence[Tensor]) -> list[Tensor]:
    """Fields side by side in words, each in the bits that its range needs."""
    if len(fields[0]) == 0:
        return []
    ranges = torch.stack([bound for field in fields for bound in torch.aminmax(field)]).view(-1, 2).tolist()
    words: list[Tensor] = []
    free_bits = 0
    for field, (lowest, highest) in zip(fields, ranges, strict=True):
        bits = (highest - lowest).bit_length()
        if bits > free_bits:
            words.append(field if bits > _WORD_BITS else field - lowest)
            free_bits = max(0, _WORD_BITS - bits)
        elif bits:
            words[-1].mul_(1 << bits).add_(field - lowest)
            free_bits -= bits
    return words


def _ranks(strings: Strings) -> Tensor:
    """Only the distinct strings are sorted."""
    representatives = HashIndex(hash_keys(strings)).representatives
    rows = torch.arange(len(strings), device=strings.device)
    distinct = (representatives == rows).nonzero().view(-1)
    in_order = distinct.index_select(0, ascending_order(strings.take(distinct)))
    return (
        torch.empty_like(rows)
        .index_copy_(0, in_order, rows[: len(distinct)])
        .index_select(0, representatives)
    )
