"""Reads a Parquet file by the schema of its table, which may have changed since the file was written.

A column is found by its field id or by the name that it is stored under, and so is each field of a struct.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from headrace.errors import HeadraceError
from headrace.io.parquet.footer import ParquetFile, ParquetLayout
from headrace.schema import ColumnSchema, Schema, is_list_type
from headrace.table.casts import cast_array

FIELD_ID = b"PARQUET:field_id"

_PLAIN_TYPES = {
    pa.large_string(): pa.string(),
    pa.string_view(): pa.string(),
    pa.large_binary(): pa.binary(),
    pa.binary_view(): pa.binary(),
}


class Stored(NamedTuple):
    """How files hold a field: under `id` if they have ids, and else under one of `names`.

    `names` is None if a file must have ids. `default` is the value in a file that lacks the field.
    """

    id: int | None
    names: Sequence[str] | None
    default: Any = None


@dataclass(frozen=True)
class Field:
    """A column of a table, or a part of a nested one."""

    name: str
    dtype: pa.DataType
    stored: Stored
    children: tuple[Field, ...]

    @staticmethod
    def of(field: pa.Field, stored_as: Callable[[pa.Field], Stored]) -> Field:
        """The type loses its metadata, and all its parts may be null."""
        dtype = field.type
        parts = [dtype.field(index) for index in range(dtype.num_fields)]
        parts = [dtype.key_field, dtype.item_field] if pa.types.is_map(dtype) else parts
        children = tuple(Field.of(part, stored_as) for part in parts)
        if pa.types.is_struct(dtype):
            dtype = pa.struct([(child.name, child.dtype) for child in children])
        elif children:
            dtype = (pa.map_ if pa.types.is_map(dtype) else pa.list_)(*(child.dtype for child in children))
        return Field(field.name, _PLAIN_TYPES.get(dtype, dtype), stored_as(field), children)


class Declared(NamedTuple):
    """What a table's log says of one file: its columns, and the values of some that it may lack."""

    fields: Sequence[Field]
    constants: Mapping[str, Any]


def projected(parquets: Sequence[ParquetFile], declared: Sequence[Declared | None]) -> list[ParquetFile]:
    """The files, of which those that belong to a table now go by its names."""
    layouts: dict[tuple[ParquetLayout, int], ParquetLayout] = {}

    def project(parquet: ParquetFile, table: Declared) -> ParquetFile:
        if (key := (parquet.layout, id(table.fields))) not in layouts:
            layouts[key] = _layout(parquet, table.fields)
        names, obstacles = layouts[key].stored_names, parquet.obstacles
        return replace(
            parquet,
            layout=layouts[key],
            obstacles={name: obstacles[stored] for name, stored in names.items() if stored in obstacles},
            constants={
                field.name: pa.scalar(value, field.dtype)
                for field in table.fields
                if field.name not in names
                and (value := table.constants.get(field.name, field.stored.default)) is not None
            },
        )

    return [project(each, table) if table else each for each, table in zip(parquets, declared, strict=True)]


def _layout(parquet: ParquetFile, fields: Sequence[Field]) -> ParquetLayout:
    layout, origin = parquet.layout, str(parquet.file)
    names = _stored_names(fields, list(layout.arrow), origin)
    declared = {field.name: ColumnSchema(field.name, field.dtype) for field in fields}
    own, columns, reshapes = [], {}, {}
    for field in filter(lambda field: field.name in names, fields):
        name = field.name
        stored, leaves = replace(layout.schema[names[name]], name=name), layout.columns[names[name]]
        if _has_struct(field):
            stored, reshapes[name] = declared[name], partial(_reshaped, field=field, origin=origin)
        elif _is_alike(stored, declared[name]):
            # The kernels give the table's type as readily as the file's.
            stored = declared[name] = replace(stored, dtype=field.dtype)
            leaves = replace(leaves, leaf=leaves.leaf and replace(leaves.leaf, dtype=stored.value_dtype))
        own.append(stored)
        columns[name] = leaves
    return replace(
        layout,
        schema=Schema(own),
        columns=columns,
        int96=frozenset(name for name, stored in names.items() if stored in layout.int96),
        declared=Schema(declared.values()),
        stored_names=names,
        reshapes=reshapes,
    )


def _is_alike(stored: ColumnSchema, wanted: ColumnSchema) -> bool:
    """Whether Parquet stores the two types in the same way."""
    return stored.is_list == wanted.is_list and (
        _PLAIN_TYPES.get(stored.value_dtype, stored.value_dtype) == wanted.value_dtype
    )


def _has_struct(field: Field) -> bool:
    return pa.types.is_struct(field.dtype) or any(map(_has_struct, field.children))


def _stored_names(fields: Sequence[Field], stored: Sequence[pa.Field], origin: str) -> dict[str, str]:
    """For each of the fields that a file has, its name there."""
    by_id = {int(each.metadata[FIELD_ID]): each.name for each in stored if FIELD_ID in (each.metadata or {})}
    all_names = {each.name for each in stored}
    without_id, by_lower_case = all_names - set(by_id.values()), {name.casefold(): name for name in all_names}
    found = {}
    for field in fields:
        field_id, names, _ = field.stored
        if field_id in by_id:
            found[field.name] = by_id[field_id]
        elif names is None and not by_id:
            raise HeadraceError(
                f"{origin} has no field ids, by which its table finds columns, and the table has no name "
                "mapping. Rewrite the file with the tool that wrote the table."
            )
        for name in () if field.name in found else names or ():
            if name in (all_names if field_id is None else without_id):
                found[field.name] = name
            elif field_id is None and name.casefold() in by_lower_case:
                raise HeadraceError(
                    f"{origin} has a column {by_lower_case[name.casefold()]!r}, which its table calls "
                    f"{name!r}. Export the table as Parquet with the tool that wrote it."
                )
    return found


def _reshaped(array: Any, field: Field, origin: str) -> Any:
    """A nested array in the type of `field`. A cast would match the fields of structs by name."""
    if isinstance(array, pa.ChunkedArray):
        return pa.chunked_array([_reshaped(chunk, field, origin) for chunk in array.chunks], field.dtype)
    if not _has_struct(field):
        return cast_array(array, field.dtype)
    if pa.types.is_struct(field.dtype):
        names = _stored_names(field.children, list(array.type), origin)
        parts = [
            _reshaped(array.field(names[child.name]), child, origin)
            if child.name in names
            else pa.repeat(pa.scalar(child.stored.default, child.dtype), len(array))
            for child in field.children
        ]
        return pa.StructArray.from_arrays(parts, fields=list(field.dtype), mask=array.is_null())
    is_list = is_list_type(field.dtype)
    array = array.cast(pa.list_(array.type.value_field)) if is_list else array
    stored = [array.values] if is_list else [array.keys, array.items]
    parts = [_reshaped(part, child, origin) for part, child in zip(stored, field.children, strict=True)]
    kind = pa.ListArray if is_list else pa.MapArray
    return kind.from_arrays(array.offsets.to_numpy(), *parts, type=field.dtype, mask=array.is_null())
