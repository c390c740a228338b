"""Finds one type for a column that files or frames store in different ways, and casts to it exactly."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from headrace.errors import HeadraceError, unknown_column
from headrace.schema import ColumnSchema, Schema
from headrace.table.casts import CAST_ERRORS, cast_array
from headrace.table.dtypes import is_decimal, is_text


def cast_column(array: pa.ChunkedArray, column: ColumnSchema, origin: str) -> pa.ChunkedArray:
    if array.type == column.dtype or array.type == pa.dictionary(_index_type(array.type), column.dtype):
        return array
    try:
        return (
            booleans_of(array)
            if column.dtype == pa.bool_() and is_text(array.type)
            else cast_array(array, column.dtype)
        )
    except CAST_ERRORS as error:
        raise HeadraceError(
            f"Column {column.name!r} of {origin} cannot be read as {column.dtype}: {error}. "
            "Give it a type that holds all its values in `dtypes` (--dtypes)."
        ) from error


def booleans_of(text: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """From 0 and 1, true and false, or yes and no, in any case. Other text raises ArrowInvalid."""
    text = pc.utf8_lower(text)  # pyarrow 27's ascii_lower garbles a slice.
    for word, short in (("^(yes|y|t)$", "1"), ("^(no|n|f)$", "0")):
        text = pc.replace_substring_regex(text, word, short)
    return text.cast(pa.bool_())


def _index_type(dtype: pa.DataType) -> pa.DataType:
    return getattr(dtype, "index_type", pa.int32())


def common_schema(schemas: Iterable[tuple[str, Schema]], dtypes: Mapping[str, pa.DataType]) -> Schema:
    """The schema that holds all of the (origin, schema) pairs, with `dtypes` in place of their types."""
    (first_origin, first), *others = schemas
    for name in dtypes:
        if name not in first:
            raise unknown_column(name, first.names, first_origin)
    columns = {column.name: replace(column, dtype=dtypes.get(column.name, column.dtype)) for column in first}
    typed_by = dict.fromkeys(columns, first_origin)
    for origin, schema in others:
        if different := sorted(set(schema.names) ^ set(columns)):
            raise HeadraceError(
                f"Only one of {first_origin} and {origin} has the column {different[0]!r}. "
                "The files of a dataset need the same columns: read these two separately."
            )
        for column in schema:
            known = columns[column.name]
            dtype = known.dtype if column.name in dtypes else _common_type(known.dtype, column.dtype)
            if dtype is None:
                raise HeadraceError(
                    f"Column {column.name!r} is {known.dtype} in {typed_by[column.name]} but {column.dtype} "
                    f"in {origin}. Choose one type for it in `dtypes` (--dtypes)."
                )
            if dtype != known.dtype:
                typed_by[column.name] = origin
            cardinalities = (known.cardinality, column.cardinality)
            cardinality = None if None in cardinalities else max(filter(None, cardinalities))
            columns[column.name] = replace(
                known, dtype=dtype, tags=known.tags & column.tags, cardinality=cardinality
            )
    return Schema(columns.values())


def _common_type(left: pa.DataType, right: pa.DataType) -> pa.DataType | None:
    if left == right or pa.types.is_null(right) or (is_text(left) and is_text(right)):
        return left
    if pa.types.is_null(left):
        return right
    if pa.types.is_floating(left) and pa.types.is_floating(right):
        return left if left.bit_width > right.bit_width else right
    kinds = (pa.types.is_integer, is_decimal, pa.types.is_timestamp)
    if any(is_kind(left) and is_kind(right) for is_kind in kinds):
        if getattr(left, "tz", None) != getattr(right, "tz", None):
            return None
        both = [pa.schema([("", left)]), pa.schema([("", right)])]
        return pa.unify_schemas(both, promote_options="permissive").field(0).type
    left_column, right_column = ColumnSchema("", left), ColumnSchema("", right)
    if left_column.is_list and right_column.is_list:
        values = _common_type(left_column.value_dtype, right_column.value_dtype)
        return None if values is None else pa.list_(values)
    return None
