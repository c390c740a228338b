"""The tensors of the Open Inference Protocol, as JSON or in the binary form of Triton."""

import base64
import math
import struct
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
from msgspec import Meta, Struct, field

from headrace.errors import HeadraceError
from headrace.serving.messages import Scalar

MAX_VALUES = 1 << 21
"""In all the tensors of a request."""

_NUMPY_TYPES = {
    "BOOL": np.dtype("?"),
    **{f"INT{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"UINT{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
}
_JSON_TYPES: dict[str, set[type]] = {"BO": {bool}, "IN": {int}, "UI": {int}, "FP": {int, float}, "BY": {str}}
_LENGTH = struct.Struct("<I")

Parameters = dict[str, Scalar]


class InputTensor(Struct):
    """Its `data` are flat or in rows. Without `data`, the parameter `binary_data_size` counts its bytes."""

    name: str
    shape: Annotated[list[Annotated[int, Meta(ge=0, le=MAX_VALUES)]], Meta(max_length=2)]
    datatype: str
    data: list[Scalar | list[Scalar]] | None = None
    parameters: Parameters = field(default_factory=dict)


def values_of(tensor: InputTensor, binary: memoryview | None, *, holds_bytes: bool) -> list[Any]:
    """Its values, flat, as JSON would give them. NaN is None."""
    if tensor.datatype not in (*_NUMPY_TYPES, "BYTES"):
        raise _refusal(
            tensor, f"has the datatype {tensor.datatype!r}. Use BYTES or one of {list(_NUMPY_TYPES)}"
        )
    if binary is None:
        values = _from_json(tensor)
    elif tensor.datatype == "BYTES":
        try:
            values = [(base64.b64encode(each) if holds_bytes else each).decode() for each in _split(binary)]
        except (struct.error, ValueError) as error:
            raise _refusal(tensor, f"is not texts in UTF-8, each after its length: {error}") from None
    elif len(binary) % (dtype := _NUMPY_TYPES[tensor.datatype]).itemsize:
        raise _refusal(tensor, f"has {len(binary):,} bytes, which is no whole number of {tensor.datatype}")
    elif len(binary) // dtype.itemsize != math.prod(tensor.shape):
        raise _refusal(tensor, f"has the shape {tensor.shape}, but {len(binary):,} bytes")
    else:
        array = np.frombuffer(binary, dtype)
        if dtype.kind == "f" and np.isinf(array).any():
            raise _refusal(tensor, "holds infinity. Give NaN where there is no value")
        values = pa.array(array.astype(float) if dtype.kind == "f" else array, from_pandas=True).to_pylist()
    if len(values) != math.prod(tensor.shape):
        raise _refusal(tensor, f"has the shape {tensor.shape}, but {len(values):,} values")
    return values


def datatype_for(dtype: pa.DataType) -> str:
    """Whatever is no number travels as text."""
    if pa.types.is_integer(dtype):
        return "UINT64" if dtype == pa.uint64() else "INT64"
    return "FP64" if pa.types.is_floating(dtype) else "BOOL" if dtype == pa.bool_() else "BYTES"


def binary_of(datatype: str, values: Sequence[Any]) -> bytes:
    if datatype != "BYTES":
        return np.array(values, _NUMPY_TYPES[datatype]).tobytes()
    texts = [each if isinstance(each, bytes) else str(each).encode() for each in values]
    return b"".join(_LENGTH.pack(len(each)) + each for each in texts)


def _from_json(tensor: InputTensor) -> list[Any]:
    if tensor.data is None:
        raise _refusal(tensor, "has neither `data` nor the parameter `binary_data_size`")
    values = [value for each in tensor.data for value in (each if isinstance(each, list) else [each])]
    if wrong := set(map(type, values)) - _JSON_TYPES[tensor.datatype[:2]] - {type(None)}:
        raise _refusal(tensor, f"is {tensor.datatype}, but holds a value of type {wrong.pop().__name__}")
    return values


def _split(binary: memoryview) -> list[bytes]:
    texts, start = [], 0
    while start < len(binary):
        stop = start + _LENGTH.size + _LENGTH.unpack_from(binary, start)[0]
        if stop > len(binary):
            raise ValueError("the last is cut short")
        texts.append(bytes(binary[start + _LENGTH.size : stop]))
        start = stop
    return texts


def _refusal(tensor: InputTensor, problem: str) -> HeadraceError:
    return HeadraceError(f"The input {tensor.name!r} {problem}.")
