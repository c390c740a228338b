"""The tensors of the Open Inference Protocol, as JSON or in the binary form of Triton."""

import base64
import math
import struct
from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
from msgspec import Meta, Struct, field

from headrace.errors import HeadraceError, repeated_name
from headrace.serving.messages import MAX_LIST_LENGTH, MAX_ROWS, Row, Scalar

MAX_VALUES = 1 << 21
"""In all the tensors of a request."""

_NUMPY_TYPES = {
    "BOOL": np.dtype("?"),
    **{f"INT{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"UINT{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
}
_JSON_TYPES: dict[str, set[type]] = {"BO": {bool}, "IN": {int}, "UI": {int}, "FP": {int, float}, "BY": {str}}
_VALUES, _OFFSETS, _NULLS = "__values", "__offsets", "__nulls"
_LENGTH = struct.Struct("<I")

Parameters = dict[str, Scalar]


class InputTensor(Struct):
    """Its `data` are flat or in rows. Without `data`, the parameter `binary_data_size` counts its bytes."""

    name: str
    shape: Annotated[list[Annotated[int, Meta(ge=0, le=MAX_VALUES)]], Meta(max_length=2)]
    datatype: str
    data: list[Scalar | list[Scalar]] | None = None
    parameters: Parameters = field(default_factory=dict)


def flat_values(
    inputs: Sequence[InputTensor], binary: memoryview, hold_bytes: Collection[str]
) -> dict[str, list[Any]]:
    """Each tensor's values, as JSON would give them. `binary` is what follows the JSON in the body."""
    if sum(math.prod(each.shape) for each in inputs) > MAX_VALUES:
        raise HeadraceError(f"The `inputs` have more than {MAX_VALUES:,} values. Send several requests.")
    if name := repeated_name(each.name for each in inputs):
        raise HeadraceError(f"Two of the `inputs` are named {name!r}. Give each once.")
    flat = {}
    for tensor in inputs:
        size, own = tensor.parameters.get("binary_data_size"), None
        if size is not None:
            if type(size) is not int or not 0 <= size <= len(binary):
                raise _refusal(tensor, "has a binary_data_size that is not within the body")
            own, binary = binary[:size], binary[size:]
        flat[tensor.name] = _values_of(
            tensor, own, holds_bytes=tensor.name.removesuffix(_VALUES) in hold_bytes
        )
    if len(binary):
        raise HeadraceError(f"The body has {len(binary):,} bytes that no input's binary_data_size counts.")
    return flat


def rows_of(inputs: Sequence[InputTensor], flat: dict[str, list[Any]], lists: Collection[str]) -> list[Row]:
    """The raw rows in those `flat_values`. A tensor of [rows, 1] holds lists only if it is among `lists`."""
    columns: dict[str, list[Any]] = {}
    for tensor in inputs:
        name, shape = tensor.name.removesuffix(_VALUES), tensor.shape
        if (values := flat.get(tensor.name)) is None or tensor.name.endswith((_OFFSETS, _NULLS)):
            continue
        offsets, nulls = flat.get(name + _OFFSETS, []), flat.get(name + _NULLS)
        if (len(offsets) - 1 if name != tensor.name else max(shape[:1], default=1)) > MAX_ROWS:
            raise _refusal(tensor, f"has more than {MAX_ROWS:,} rows. Send several requests")
        if name != tensor.name:
            values = _lists(name, values, offsets)
        elif len(shape) == 2 and (shape[1] != 1 or name in lists):
            values = _lists(name, values, [row * shape[1] for row in range(shape[0] + 1)])
        if nulls is None:
            nulls = [each == "" for each in values]
        if len(nulls) != len(values):
            raise HeadraceError(f"The input {name + _NULLS!r} must have a value for each row of {name!r}.")
        columns[name] = [None if is_null else each for is_null, each in zip(nulls, values, strict=True)]
    if len(lengths := {len(values): name for name, values in columns.items()}) > 1:
        described = ", ".join(f"{name!r} has {length:,}" for length, name in lengths.items())
        raise HeadraceError(f"The inputs must have as many rows each, but {described}.")
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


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


def _values_of(tensor: InputTensor, binary: memoryview | None, *, holds_bytes: bool) -> list[Any]:
    """NaN is None."""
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


def _lists(name: str, values: list[Any], offsets: list[Any]) -> list[list[Any]]:
    if set(map(type, offsets)) != {int} or (offsets[0], offsets[-1], offsets) != (
        0,
        len(values),
        sorted(offsets),
    ):
        raise HeadraceError(
            f"The input {name + _OFFSETS!r} must rise from 0 to the length of {name + _VALUES!r}."
        )
    if any(stop - start > MAX_LIST_LENGTH for start, stop in pairwise(offsets)):
        raise HeadraceError(f"The input {name!r} has a list of more than {MAX_LIST_LENGTH:,} values.")
    return [values[start:stop] for start, stop in pairwise(offsets)]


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
