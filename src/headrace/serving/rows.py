"""From the JSON rows of many requests to Arrow columns, and from Arrow values back to JSON.

Each column gets one type, whichever JSON types the requests spelled its values in. So a batch needs no new
plan, and no request changes how another is read.
"""

import base64
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from itertools import accumulate, chain
from types import NoneType
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from headrace.errors import HeadraceError
from headrace.schema import Schema, is_list_type
from headrace.serving.messages import Row
from headrace.table.casts import CAST_ERRORS, cast_array
from headrace.table.dtypes import is_bytes, is_numeric, is_text, is_time
from headrace.table.keys import key_type
from headrace.workflow import Workflow, fitted_graph_of
from headrace.workflow.input_types import Conversion, in_type

_PYTHON_TYPES: dict[pa.DataType, set[type]] = {
    pa.int64(): {int, NoneType},
    pa.uint64(): {int, NoneType},
    pa.float64(): {int, float, NoneType},
    pa.string(): {str, NoneType},
    pa.bool_(): {bool, NoneType},
}
_ERRORS = (*CAST_ERRORS, ValueError, OverflowError)


class RowReader:
    """Reads the raw columns of a workflow by the rules of `predict`. Threads may share it.

    An integer column takes fractions, unless it holds ids or is among `whole`. `value_types` has the type
    that each column's values are given.
    """

    def __init__(self, workflow: Workflow, whole: Collection[str] = ()) -> None:
        self._fitted, self.schema = fitted_graph_of(workflow), workflow.input_schema
        self._whole = self._fitted.plan_for(self.schema).id_inputs.union(whole)
        self.value_types = {column.name: widest_type(column.value_dtype) for column in self.schema}
        self._lists = {column.name for column in self.schema if column.is_list}
        self._python_types = {name: _PYTHON_TYPES.get(each, set()) for name, each in self.value_types.items()}
        self._parsers: dict[str, Conversion | None] = {}

    def arrays(self, rows: Sequence[Row], names: Iterable[str]) -> dict[str, pa.Array]:
        """A row is null in the columns that it lacks."""
        return {
            name: (self._list_array if name in self._lists else self.array)(
                name, [row.get(name) for row in rows]
            )
            for name in names
        }

    def array(self, name: str, values: Sequence[Any]) -> pa.Array:
        """Single values of a column, or of its lists."""
        kinds, dtype = set(map(type, values)), self.value_types[name]
        if kinds <= self._python_types[name]:
            with suppress(*_ERRORS):
                return pa.array(values, dtype)
        if list in kinds:
            raise HeadraceError(f"Column {name!r} is {dtype}, and not a list. Give one value in each row.")
        kinds.discard(NoneType)
        if not kinds or dtype == pa.null():
            return pa.nulls(len(values), dtype)
        parts = [
            self._read(name, [each if type(each) is kind else None for each in values]) for kind in kinds
        ]
        try:
            return parts[0] if len(parts) == 1 else pc.coalesce(*parts)
        except _ERRORS as error:
            raise self._unreadable(name, error) from error

    def converted(self, name: str, array: pa.Array) -> pa.Array:
        """Single values of any Arrow type, in the column's own."""
        dtype = self.value_types[name]
        try:
            if is_text(array.type) and (parser := self._parser(name)) is not None:
                array = parser.convert(array, parser.target.value_dtype)
            return in_type(array, dtype)
        except _ERRORS as error:
            if pa.types.is_integer(dtype) and pa.types.is_floating(array.type) and name not in self._whole:
                return array.cast(pa.float64())
            raise self._unreadable(name, error) from error

    def _read(self, name: str, values: list[Any]) -> pa.Array:
        """Values of one Python type."""
        dtype = self.value_types[name]
        try:
            if is_binary(dtype):
                return pa.array(from_base64(values), dtype)
            is_huge = any(type(each) is int and not -(2**63) <= each < 2**63 for each in values)
            array = pa.array([each if each is None else str(each) for each in values] if is_huge else values)
        except (*_ERRORS, TypeError) as error:
            raise self._unreadable(name, error) from error
        return self.converted(name, array)

    def _list_array(self, name: str, lists: Sequence[Any]) -> pa.Array:
        if not {list, NoneType}.issuperset(map(type, lists)):
            raise HeadraceError(f"Column {name!r} is {self.schema[name].dtype}. Give a list in each row.")
        offsets = pa.array(accumulate((len(each or ()) for each in lists), initial=0), pa.int32())
        values = self.array(name, list(chain.from_iterable(filter(None, lists))))
        return pa.ListArray.from_arrays(offsets, values, mask=pa.array([each is None for each in lists]))

    def _parser(self, name: str) -> Conversion | None:
        """It knows the conventions of any text files that the fit read."""
        if name not in self._parsers:
            as_text = Schema([self.schema[name].with_value_dtype(pa.string())])
            self._parsers[name] = self._fitted.conversions_for(as_text).get(name)
        return self._parsers[name]

    def _unreadable(self, name: str, error: Exception) -> HeadraceError:
        dtype = self.schema[name].value_dtype
        form = "base64" if is_binary(dtype) else dtype
        if is_time(dtype):
            form = f"text in ISO 8601 {'with' if getattr(dtype, 'tz', None) else 'without'} a time zone"
        return HeadraceError(
            f"Column {name!r} was {dtype} in training, and a value cannot be read so: "
            f"{str(error).rstrip('.'):.200}. Give it as {form}, or null where there is no value."
        )


def widest_type(dtype: pa.DataType) -> pa.DataType:
    return key_type(dtype) if is_numeric(dtype) or is_text(dtype) else dtype


def is_binary(dtype: pa.DataType) -> bool:
    """JSON has no bytes, so such values travel as base64."""
    return (is_bytes(dtype) and not is_text(dtype)) or bool(pa.types.is_fixed_size_binary(dtype))


def from_base64(values: Iterable[Any]) -> list[bytes | None]:
    return [each if each is None else base64.b64decode(each, validate=True) for each in values]


def json_values(array: pa.Array | pa.ChunkedArray) -> list[Any]:
    """Values that a request could give again. msgspec writes bytes, decimals and UUIDs as text by itself."""
    if is_time(array.type):
        array = array.cast(pa.string())
    elif is_list_type(array.type) and is_time(array.type.value_type):
        array = array.cast(pa.list_(pa.string()))
    return list(array.to_pylist())


def text_keys(ids: pa.Array) -> pa.Array:
    """The bytes under which the state holds these ids. So 7 and "7" are one user, whatever the model."""
    return (ids if is_binary(ids.type) else cast_array(ids, pa.string())).cast(pa.large_binary())


def unused_values(dtype: pa.DataType, count: int) -> pa.Array:
    """Distinct values, in ascending order, that no real id is likely to be."""
    if pa.types.is_integer(dtype):
        first = 2**64 - 2**20 if dtype == pa.uint64() else -(2**62)
        return pa.array(range(first, first + count), dtype)
    if pa.types.is_floating(dtype):
        return pa.array(range(-(2**23), count - 2**23), dtype)
    if is_bytes(dtype):
        return pa.array([f"\x01{each:04}" for each in range(count)]).cast(dtype)
    if is_time(dtype):
        return pa.array(range(count), pa.int32() if dtype.bit_width == 32 else pa.int64()).view(dtype)
    if pa.types.is_decimal(dtype):
        return cast_array(pa.array(range(1 - 10 ** min(18, dtype.precision - dtype.scale), 0)[:count]), dtype)
    width = dtype.byte_width
    return pa.array([(2**width + each).to_bytes(width) for each in range(count)], pa.binary(width)).cast(
        dtype
    )
