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
_DECIMAL = {pa.decimal32(1).id, pa.decimal64(1).id, pa.decimal128(1).id, pa.decimal256(1).id}
_SPARK_VECTOR_FIELDS = ["type", "size", "indices", "values"]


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
    """Text or binary of any length."""
    return dtype.id in _TEXT or dtype.id in _BINARY


def is_decimal(dtype: pa.DataType) -> bool:
    return dtype.id in _DECIMAL


def is_uuid(dtype: pa.DataType) -> bool:
    return isinstance(dtype, pa.UuidType)


def is_fixed_bytes(dtype: pa.DataType) -> bool:
    """Decimals, UUIDs and binary of a fixed length, which a `Strings` column holds too."""
    # In pyarrow, a decimal type is a fixed-size binary type.
    return isinstance(dtype, pa.FixedSizeBinaryType | pa.UuidType) and dtype.byte_width > 0


def is_spark_vector(dtype: pa.DataType) -> bool:
    """Whether it is the struct in which Spark ML stores dense and sparse vectors."""
    return (
        isinstance(dtype, pa.StructType)
        and dtype.names == _SPARK_VECTOR_FIELDS
        and pa.types.is_integer(dtype["type"].type)
        and is_list_type(dtype["values"].type)
    )


def is_numeric(dtype: pa.DataType) -> bool:
    """Whether arithmetic makes sense. A column of nothing but nulls passes for any type."""
    return dtype.id in _STORAGE_BY_ID


def is_opaque(dtype: pa.DataType) -> bool:
    """Whether the column stays in Arrow, because it is no number, string, fixed bytes or list of those."""
    values = dtype.value_type if is_list_type(dtype) else dtype
    return storage_dtype(values) is None and not is_bytes(values) and not is_fixed_bytes(values)


def bytes_per_value(dtype: pa.DataType) -> int:
    """The memory of one value, without the characters of a string."""
    storage = storage_dtype(dtype)
    if storage is None:
        return 8 + stored_width(dtype) if is_fixed_bytes(dtype) else 8
    return storage.itemsize


def stored_width(dtype: pa.DataType) -> int:
    """The bytes of each value of a fixed-bytes column. Narrow decimals are widened to 128 bits."""
    return int(max(dtype.byte_width, 16) if is_decimal(dtype) else dtype.byte_width)
