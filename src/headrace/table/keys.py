"""Treats values as keys: compares them across types, and hashes, counts and sorts them, all exactly."""

from dataclasses import replace

import pyarrow as pa
import torch
from torch import Tensor

from headrace.kernels import hashing, sorting
from headrace.kernels.buffers import upload
from headrace.table.arrow import flat_from_arrow, to_arrow
from headrace.table.casts import cast_or_null
from headrace.table.column import Flat, Numbers, Strings
from headrace.table.dtypes import (
    is_bytes,
    is_decimal,
    is_fixed_bytes,
    is_numeric,
    is_text,
    is_uuid,
    stored_width,
)

SIGN_BIT = -(1 << 63)
ODD_MULTIPLIER = 0x2545F4914F6CDD1D


def key_type(dtype: pa.DataType) -> pa.DataType:
    """The type in which values are compared, so that their width makes no difference."""
    if is_bytes(dtype):
        return pa.string() if is_text(dtype) else pa.binary()
    if pa.types.is_floating(dtype):
        return pa.float64()
    if pa.types.is_integer(dtype):
        return dtype if dtype == pa.uint64() else pa.int64()
    if is_decimal(dtype):
        return pa.decimal128(38, dtype.scale) if dtype.byte_width <= 16 else pa.decimal256(76, dtype.scale)
    return pa.binary() if pa.types.is_fixed_size_binary(dtype) else dtype


def comparable(left: pa.DataType, right: pa.DataType) -> bool:
    """Whether `as_keys` can look for values of one type among keys of the other."""
    return (
        all(is_numeric(each) or is_decimal(each) for each in (left, right))
        or key_type(left) == key_type(right)
        or pa.null() in (left, right)
        or (
            all(is_uuid(each) or is_bytes(key_type(each)) for each in (left, right))
            and any(map(is_uuid, (left, right)))
        )
    )


def as_keys(values: Flat, dtype: pa.DataType) -> tuple[Flat, Tensor | None]:
    """`values` in the key type `dtype`, and which of them it holds exactly (None for all)."""
    if (is_fixed_bytes(dtype) or is_fixed_bytes(values.dtype)) and key_type(values.dtype) != dtype:
        return _cast_keys(values, dtype)
    if isinstance(values, Strings):
        return Strings(dtype, values.data, values.offsets), None
    assert isinstance(values, Numbers)
    stored, own_type = values.values, key_type(values.dtype)
    if dtype == pa.float64():
        # Adding zero turns -0.0 into 0.0.
        keys = values.as_float64() + 0.0
        return Numbers(dtype, keys), None if own_type == dtype else _integers(keys, own_type) == stored
    if own_type == dtype:
        return Numbers(dtype, stored.long() if dtype == pa.int64() else stored), None
    if own_type == pa.float64():
        integers = _integers(stored.double(), dtype)
        exact = Numbers(dtype, integers).as_float64() == stored
    else:
        integers = stored.long()
        exact = integers >= 0
        if pa.uint64() not in (own_type, dtype):
            exact = torch.ones_like(exact)
    return Numbers(dtype, integers), exact


def _cast_keys(values: Flat, dtype: pa.DataType) -> tuple[Flat, Tensor]:
    """Decimals or UUIDs from or to another type, which takes a trip to the host."""
    cast = cast_or_null(to_arrow(values), dtype)
    keys = flat_from_arrow(cast, values.device)
    assert isinstance(keys, Numbers | Strings)
    return replace(keys, valid=None), upload(cast.is_valid().to_numpy(zero_copy_only=False), values.device)


def _integers(floats: Tensor, dtype: pa.DataType) -> Tensor:
    """Floats cut to int64 or uint64 bits. Those out of range become 0, since devices disagree on them."""
    if dtype == pa.uint64():
        floats = torch.where((floats >= 2.0**63) & (floats < 2.0**64), floats - 2.0**64, floats)
    return torch.where((floats >= -(2.0**63)) & (floats < 2.0**63), floats, 0.0).long()


def hash_keys(keys: Flat) -> hashing.Keys:
    if isinstance(keys, Strings):
        if is_decimal(keys.dtype) and stored_width(keys.dtype) == 16:
            return hashing.Keys(_decimal_words(keys), keys.data, keys.offsets)
        return hashing.string_keys(keys.data, keys.offsets)
    assert isinstance(keys, Numbers)
    return hashing.Keys(keys.values.view(torch.int64) if keys.dtype == pa.float64() else keys.values.long())


def _decimal_words(decimals: Strings) -> Tensor:
    """Digits that fit in an int64 are their own word, so a decimal id gets the bucket of that integer."""
    rows = decimals.data.view(-1, 16).index_select(0, decimals.offsets[:-1] // 16)
    low, high = rows.flip(1).view(torch.int64).unbind(1)
    return low + ((high ^ SIGN_BIT) - (low >> 63)) * ODD_MULTIPLIER


def distinct(keys: Flat, counts: Tensor | None) -> tuple[Flat, Tensor]:
    """Each key whose counts add up to more than 0, once, and that total."""
    totals = hashing.histogram(hashing.HashIndex(hash_keys(keys)).representatives, len(keys), counts)
    rows = totals.nonzero().view(-1)
    return keys.take(rows), totals.index_select(0, rows)


def ascending_order(keys: Flat) -> Tensor:
    """Strings sort by their bytes."""
    if isinstance(keys, Strings):
        return sorting.order_of_strings(keys.data, keys.offsets)
    words = hash_keys(keys).words
    if keys.dtype == pa.float64():
        words = torch.where(words < 0, words ^ ~SIGN_BIT, words)
    return sorting.order_of_integers(words ^ SIGN_BIT if keys.dtype == pa.uint64() else words)


def buckets(keys: hashing.Keys, count: int) -> Tensor:
    """A bucket below `count` for each key. Stored models rely on this hash, so it must never change."""
    bits = keys.words
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ _shift_right(bits, shift)) * (multiplier - (1 << 64))
    return _shift_right(bits ^ _shift_right(bits, 31), 1) % count


def _shift_right(bits: Tensor, shift: int) -> Tensor:
    return (bits >> shift) & ((1 << 64 - shift) - 1)
