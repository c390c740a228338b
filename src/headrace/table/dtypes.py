"""Which Arrow types become tensors, and of what type."""

import pyarrow as pa
import torch

from headrace.schema import is_list_type

# PyTorch can hardly compute on its wide unsigned types. Two are widened; uint64 keeps its bits in an int64.
_STORAGE = {
    pa.null(): torch.int8,
    pa.bool_(): torch.bool,
    pa.int8(): torch.int8,
    pa.int16(): torch.int16,
    pa.int32(): torch.int32,
    pa.int64(): torch.int64,
    pa.uint8(): torch.uint8,
    pa.uint16(): torch.int32,
    pa.uint32(): torch.int64,
    pa.uint64(): torch.int64,
    pa.float16(): torch.float16,
    pa.float32(): torch.float32,
    pa.float64(): torch.float64,
}
_STORAGE_BY_ID = {dtype.id: storage for dtype, storage in _STORAGE.items()}
_TEXT = {pa.string().id, pa.large_string().id, pa.string_view().id}
_BINARY = {pa.binary().id, pa.large_binary().id, pa.binary_view().id}


def is_time(dtype: pa.DataType) -> bool:
    return bool(pa.types.is_temporal(dtype) and not pa.types.is_interval(dtype))


def storage_dtype(dtype: pa.DataType) -> torch.dtype | None:
    """The tensor type of a `Numbers` column, or None if `dtype` is not kept as numbers."""
    if dtype.id in _STORAGE_BY_ID:
        return _STORAGE_BY_ID[dtype.id]
    if is_time(dtype):
        return torch.int32 if dtype.bit_width == 32 else torch.int64
    return None


def is_text(dtype: pa.DataType) -> bool:
    return dtype.id in _TEXT


def is_bytes(dtype: pa.DataType) -> bool:
    """Text or binary: what a `Strings` column holds."""
    return dtype.id in _TEXT or dtype.id in _BINARY


def is_numeric(dtype: pa.DataType) -> bool:
    """Whether arithmetic makes sense. A column of nothing but nulls passes for any type."""
    return dtype.id in _STORAGE_BY_ID


def is_opaque(dtype: pa.DataType) -> bool:
    """Whether the column stays in Arrow, because it is no number, string or list of those."""
    values = dtype.value_type if is_list_type(dtype) else dtype
    return storage_dtype(values) is None and not is_bytes(values)


def bytes_per_value(dtype: pa.DataType) -> int:
    """The memory of one value, without the characters of a string."""
    storage = storage_dtype(dtype)
    return 8 if storage is None else storage.itemsize
