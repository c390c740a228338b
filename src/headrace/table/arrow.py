"""Columns to and from Arrow arrays. On the CPU, numbers and string bytes are not copied."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.kernels.buffers import numpy_dtype, upload
from headrace.schema import is_list_type
from headrace.table.column import Coded, Column, Flat, Lists, Numbers, Opaque, Strings
from headrace.table.dtypes import (
    is_bytes,
    is_decimal,
    is_fixed_bytes,
    is_opaque,
    is_text,
    is_uuid,
    storage_dtype,
    stored_width,
)

# For so few, a conversion in NumPy takes less time than a call to PyTorch.
_FEW_ROWS = 1024
_NUMPY_TYPES = {
    pa.from_numpy_dtype(np.dtype(code)).id: np.dtype(code)
    for code in ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
}


def from_arrow(array: pa.Array | pa.ChunkedArray, device: torch.device) -> Column:
    if isinstance(array, pa.IntegerArray | pa.FloatingPointArray | pa.StringArray | pa.LargeStringArray):
        return flat_from_arrow(array, device)
    if isinstance(array, pa.ChunkedArray):
        array = _in_one_piece(array)
    if isinstance(array, pa.DictionaryArray):
        return _coded(array, device)
    if is_list_type(array.type) and isinstance(array.type.value_type, pa.DictionaryType):
        array = array.cast(pa.list_(array.type.value_type.value_type))
    if is_opaque(array.type):
        return Opaque(array)
    return _lists(array, device) if is_list_type(array.type) else flat_from_arrow(array, device)


def flat_from_arrow(array: pa.Array, device: torch.device) -> Flat:
    if is_bytes(array.type):
        return _strings(array, device)
    storage = storage_dtype(array.type)
    if storage is None:
        return _fixed_bytes(array, device)
    if pa.types.is_null(array.type):
        values = np.zeros(len(array), np.int8)
    elif pa.types.is_boolean(array.type):
        values = _bits(array.buffers()[1], array.offset, len(array))
    else:
        values = _items(array.buffers()[1], _numpy_type(array.type), array.offset, len(array))
    stored = values.view(np.int64) if values.dtype == np.uint64 else values
    return Numbers(
        array.type, upload(stored.astype(numpy_dtype(storage), copy=False), device), _valid(array, device)
    )


def to_arrow(column: Column, dtype: pa.DataType | None = None) -> pa.Array:
    """Strings and lists come with 64-bit offsets, unless `dtype` asks for another form."""
    array = _to_arrow(column.expanded())
    return array if dtype is None or array.type == dtype else array.cast(dtype)


def _to_arrow(column: Column) -> pa.Array:
    if isinstance(column, Opaque):
        return column.array
    if isinstance(column, Lists):
        elements = _to_arrow(column.elements)
        buffers = [_bitmap(column.valid), _buffer(column.offsets)]
        return pa.Array.from_buffers(pa.large_list(elements.type), len(column), buffers, children=[elements])
    if isinstance(column, Strings):
        strings = column.trimmed()
        if is_fixed_bytes(column.dtype):
            return _fixed_bytes_to_arrow(strings)
        dtype = pa.large_string() if is_text(column.dtype) else pa.large_binary()
        buffers = [_bitmap(strings.valid), _buffer(strings.offsets), _buffer(strings.data)]
        return pa.Array.from_buffers(dtype, len(column), buffers)
    assert isinstance(column, Numbers)
    if pa.types.is_null(column.dtype):
        return pa.nulls(len(column))
    if pa.types.is_boolean(column.dtype):
        data = _bitmap(column.values)
    else:
        data = pa.py_buffer(column.values.cpu().numpy().astype(_numpy_type(column.dtype), copy=False))
    return pa.Array.from_buffers(column.dtype, len(column), [_bitmap(column.valid), data])


def _in_one_piece(array: pa.ChunkedArray) -> pa.Array:
    if array.num_chunks == 1:
        return array.chunk(0)
    if is_bytes(array.type) and array.nbytes >= 2**31:
        array = array.cast(pa.large_string() if is_text(array.type) else pa.large_binary())
    return array.combine_chunks()


def _coded(array: pa.DictionaryArray, device: torch.device) -> Column:
    entries = array.dictionary
    if is_opaque(entries.type) or is_list_type(entries.type):
        return from_arrow(array.dictionary_decode(), device)
    if is_bytes(entries.type):
        entries = _with_offsets(entries)
    if len(entries) > len(array):
        return flat_from_arrow(entries.take(array.indices), device)
    codes = array.indices.cast(pa.int32())
    if codes.null_count:
        codes = codes.fill_null(len(entries))
        entries = pa.concat_arrays([entries, pa.nulls(1, entries.type)])
    return Coded(upload(codes.to_numpy(), device), flat_from_arrow(entries, device))


def _lists(array: pa.Array, device: torch.device) -> Lists:
    offsets = np.zeros(len(array) + 1, np.int64)
    np.cumsum(pc.list_value_length(array).fill_null(0).to_numpy(), out=offsets[1:])
    return Lists(upload(offsets, device), flat_from_arrow(array.flatten(), device), _valid(array, device))


def _strings(array: pa.Array, device: torch.device) -> Strings:
    dtype = array.type
    array = _with_offsets(array)
    _, offsets_buffer, data_buffer = array.buffers()
    large = pa.types.is_large_string(array.type) or pa.types.is_large_binary(array.type)
    offsets = np.zeros(1, np.int64)
    if len(array):
        offsets = _items(offsets_buffer, np.dtype("i8" if large else "i4"), array.offset, len(array) + 1)
    first, last = int(offsets[0]), int(offsets[-1])
    data = upload(_items(data_buffer, np.dtype("u1"), first, last - first), device)
    wide_offsets = upload(offsets.astype(np.int64) if len(offsets) <= _FEW_ROWS else offsets, device).long()
    return Strings(dtype, data, wide_offsets - first if first else wide_offsets, _valid(array, device))


def _fixed_bytes(array: pa.Array, device: torch.device) -> Strings:
    dtype, width = array.type, stored_width(array.type)
    array = array.cast(_stored_type(dtype))
    data = _items(array.buffers()[1], np.dtype("u1"), array.offset * width, len(array) * width)
    if is_decimal(dtype):
        # With the high byte first and the sign bit flipped, bytes sort as the numbers do.
        data = _reversed(data, width)
        data[::width] ^= 0x80
    offsets = torch.arange(len(array) + 1, device=device) * width
    return Strings(dtype, upload(data, device), offsets, _valid(array, device))


def _fixed_bytes_to_arrow(strings: Strings) -> pa.Array:
    dtype, width, data = strings.dtype, stored_width(strings.dtype), strings.data.cpu().numpy()
    assert len(data) == len(strings) * width
    if is_decimal(dtype):
        data = _reversed(data, width)
        data[width - 1 :: width] ^= 0x80
    buffers = [_bitmap(strings.valid), pa.py_buffer(data)]
    return pa.Array.from_buffers(_stored_type(dtype), len(strings), buffers).cast(dtype)


def _stored_type(dtype: pa.DataType) -> pa.DataType:
    if is_decimal(dtype) and dtype.byte_width < stored_width(dtype):
        return pa.decimal128(dtype.precision, dtype.scale)
    return dtype.storage_type if is_uuid(dtype) else dtype


def _reversed(data: NDArray[np.uint8], width: int) -> NDArray[np.uint8]:
    """A copy with the bytes of each value in the opposite order."""
    words = data.view(">u8").reshape(-1, width // 8)[:, ::-1]
    return words.astype("<u8", order="C").reshape(-1).view(np.uint8)


def _with_offsets(array: pa.Array) -> pa.Array:
    if pa.types.is_string_view(array.type):
        return array.cast(pa.large_string())
    return array.cast(pa.large_binary()) if pa.types.is_binary_view(array.type) else array


def _numpy_type(dtype: pa.DataType) -> np.dtype[Any]:
    """Of a number or a time."""
    return _NUMPY_TYPES[dtype.id] if dtype.id in _NUMPY_TYPES else np.dtype(f"i{dtype.byte_width}")


def _items(buffer: pa.Buffer | None, dtype: np.dtype[Any], first: int, count: int) -> NDArray[Any]:
    if buffer is None or count == 0:
        return np.empty(0, dtype)
    return np.frombuffer(buffer, dtype, count, first * dtype.itemsize)


def _bits(buffer: pa.Buffer | None, first: int, count: int) -> NDArray[Any]:
    skipped = first % 8
    packed = _items(buffer, np.dtype("u1"), first // 8, (skipped + count + 7) // 8 if count else 0)
    return np.unpackbits(packed, bitorder="little")[skipped : skipped + count].view(np.bool_)


def _valid(array: pa.Array, device: torch.device) -> Tensor | None:
    if pa.types.is_null(array.type):
        return torch.zeros(len(array), dtype=torch.bool, device=device)
    return upload(_bits(array.buffers()[0], array.offset, len(array)), device) if array.null_count else None


def _bitmap(flags: Tensor | None) -> pa.Buffer | None:
    return None if flags is None else pa.py_buffer(np.packbits(flags.cpu().numpy(), bitorder="little"))


def _buffer(tensor: Tensor) -> pa.Buffer:
    return pa.py_buffer(tensor.cpu().numpy())
