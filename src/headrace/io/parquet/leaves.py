"""Maps columns onto leaves, the primitive columns that Parquet stores, and says which the kernels cover."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import pyarrow as pa

from headrace.io.parquet.spec import PHYSICAL_TYPES
from headrace.kernels.cpu.decode import BOOLEAN, STRING
from headrace.schema import Schema, is_list_type
from headrace.table.dtypes import is_bytes

_WIDTHS = {"BOOLEAN": BOOLEAN, "INT32": 4, "INT64": 8, "FLOAT": 4, "DOUBLE": 8, "BYTE_ARRAY": STRING}
_TIME_UNITS = {"ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}


@dataclass(frozen=True)
class Leaf:
    """A flat column, or a list of flat values, that the kernels can decode and encode."""

    dtype: pa.DataType
    path: tuple[str, ...]
    physical_type: int
    width: int
    max_level: int
    element_level: int
    """For a list, the definition level from which a slot is an element. 0 for a flat column."""

    @property
    def is_list(self) -> bool:
        return self.element_level > 0


@dataclass(frozen=True)
class ColumnLeaves:
    """A column's leaves among those of its file. `leaf` is None if only pyarrow can read its type."""

    indices: range
    leaf: Leaf | None


def place_columns(parquet_schema: Any, arrow_schema: pa.Schema) -> dict[str, ColumnLeaves]:
    bounds = list(accumulate((_leaf_count(field.type) for field in arrow_schema), initial=0))
    if bounds[-1] != len(parquet_schema):
        return {field.name: ColumnLeaves(range(0), None) for field in arrow_schema}
    return {
        field.name: ColumnLeaves(
            range(first, last), _leaf(field, parquet_schema.column(first)) if last == first + 1 else None
        )
        for field, first, last in zip(arrow_schema, bounds, bounds[1:], strict=False)
    }


def _leaf_count(dtype: pa.DataType) -> int:
    dtype = getattr(dtype, "storage_type", dtype)
    if not pa.types.is_nested(dtype):
        return 1
    return sum(_leaf_count(dtype.field(index).type) for index in range(dtype.num_fields))


def _leaf(field: pa.Field, column: Any) -> Leaf | None:
    (declared,) = Schema.from_arrow(pa.schema([field]))
    dtype = declared.value_dtype
    element_level, max_level = 0, int(field.nullable)
    if is_list_type(field.type):
        element_level = max_level + 1
        max_level = element_level + field.type.value_field.nullable
    same_levels = (column.max_definition_level, column.max_repetition_level) == (max_level, declared.is_list)
    if not same_levels or not _stored_as_it_is(dtype, column):
        return None
    path = (field.name, *column.path[len(field.name) :].split(".")[1:])
    physical = column.physical_type
    return Leaf(dtype, path, PHYSICAL_TYPES[physical], _WIDTHS[physical], max_level, element_level)


def _stored_as_it_is(dtype: pa.DataType, column: Any) -> bool:
    """Whether the file's values are the Arrow values, with no change of unit or representation."""
    physical = column.physical_type
    if is_bytes(dtype):
        return bool(physical == "BYTE_ARRAY")
    if pa.types.is_integer(dtype) or pa.types.is_date32(dtype) or pa.types.is_duration(dtype):
        return bool(physical == ("INT64" if dtype.bit_width == 64 else "INT32"))
    if pa.types.is_timestamp(dtype) or pa.types.is_time(dtype):
        same_unit = _TIME_UNITS.get(dtype.unit, "no such unit") in str(column.logical_type)
        return same_unit and physical == f"INT{dtype.bit_width}"
    return (physical, dtype) in (("BOOLEAN", pa.bool_()), ("FLOAT", pa.float32()), ("DOUBLE", pa.float64()))
