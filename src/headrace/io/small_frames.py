"""The fast path between Arrow arrays and frames of a few rows, such as a server's requests.

pandas and pyarrow take longer over their general conversions than a workflow takes to transform a row.
"""

import sys
from collections.abc import Container, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from importlib import import_module
from typing import Any

import numpy as np
import pyarrow as pa

from headrace.io.frames import (
    arrow_to_pandas,
    column_names,
    columns_of_python,
    frame_like,
    frame_to_arrow,
    is_frame_of,
)
from headrace.schema import ColumnSchema, Schema
from headrace.table.dtypes import is_text
from headrace.table.keys import key_type

_NUMPY_TYPES = {
    pa.type_for_alias(f"{kind}{size}").id
    for kind in "iuf"
    for size in (1, 2, 4, 8)
    if kind != "f" or size > 1
}
# Up to here, taking all of a batch's columns as a struct's fields is quicker than selecting some.
_MAX_WHOLE_COLUMNS = 256
_MAX_SMALL_ROWS = 8192


def arrays_of(frame: Any, expected: Schema | None) -> dict[str, pa.Array]:
    """The columns of `frame_to_arrow`: all, or those that are `expected`.

    Untyped nulls take the type that the frame would have given a value of the expected kind. So the
    requests to a server have one schema, and not one for each pattern of nulls.
    """
    return _with_typed_nulls(_arrays(frame, expected), frame, expected)


def arrays_of_python(rows: object, expected: Schema, others: Sequence[str]) -> dict[str, pa.Array] | None:
    """Likewise for a dict of lists or a list of dicts, with `others` too. None for anything else."""
    columns = columns_of_python(rows, dict.fromkeys([*expected.names, *others]))
    if columns is None:
        return None
    return _with_typed_nulls({name: _whole(each) for name, each in columns.items()}, None, expected)


def _with_typed_nulls(
    arrays: dict[str, pa.Array], frame: Any, expected: Schema | None
) -> dict[str, pa.Array]:
    for name, array in arrays.items():
        if isinstance(array, pa.NullArray) and expected is not None and name in expected:
            arrays[name] = pa.nulls(len(array), _inferred_type(frame, expected[name]))
    return arrays


def frame_of(model: Any, arrays: Sequence[pa.Array], schema: pa.Schema) -> Any:
    """The arrays, which have the rows of `model`, as the same kind of frame."""
    if is_frame_of("pandas", model) and (build := _block_builder()) and (blocks := _blocks(arrays)):
        return build(blocks, model.index.view(), _labels(tuple(schema.names)).view())
    return frame_like(model, pa.Table.from_arrays(arrays, schema=schema))


def like_small(model: Any, table: pa.Table, *, has_its_rows: bool) -> Any:
    """A table of a few rows as the same kind of frame as `model`, with its index if it `has_its_rows`."""
    if not is_frame_of("pandas", model):
        return frame_like(model, table)
    if (
        (build := _block_builder())
        and 0 < len(table) <= _MAX_SMALL_ROWS
        and (blocks := _blocks([*map(_whole, table.columns)]))
    ):
        index = model.index.view() if has_its_rows else sys.modules["pandas"].RangeIndex(len(table))
        return build(blocks, index, _labels(tuple(table.column_names)).view())
    return frame_like(model, table) if has_its_rows else arrow_to_pandas(table)


def _inferred_type(frame: Any, column: ColumnSchema) -> pa.DataType:
    if is_text(column.dtype) and frame is not None and _has_large_strings(frame):
        return pa.large_string()
    dtype = key_type(column.value_dtype)
    return column.with_value_dtype(dtype).dtype if column.is_list else dtype


def _has_large_strings(frame: Any) -> bool:
    return is_frame_of("polars", frame) or (is_frame_of("pandas", frame) and bool(_block_builder()))


def _arrays(frame: Any, names: Container[str] | None) -> dict[str, pa.Array]:
    if isinstance(frame, pa.Table) and len(batches := frame.to_batches()) == 1:
        frame = batches[0]
    if isinstance(frame, pa.RecordBatch) and 0 < frame.num_columns <= _MAX_WHOLE_COLUMNS:
        every = dict(zip(frame.schema.names, columns := frame.to_struct_array().flatten(), strict=True))
        if len(every) == len(columns):
            return {name: array for name, array in every.items() if names is None or name in names}
    present = column_names(frame)
    wanted = [name for name in present if names is None or name in names]
    if is_frame_of("pandas", frame) and hasattr(frame, "_iter_column_arrays") and frame.columns.is_unique:
        with suppress(pa.ArrowException, ValueError, OverflowError, TypeError):  # The long way says why.
            stored = dict(zip(present, frame._iter_column_arrays(), strict=True))
            return {name: _from_pandas(frame, name, stored[name]) for name in wanted}
    table = frame if isinstance(frame, pa.Table) and wanted == present else frame_to_arrow(frame, wanted)
    if len(set(wanted)) < len(wanted):
        Schema.from_arrow(table.schema)  # It raises, with the repeated name.
    return {name: _whole(column) for name, column in zip(wanted, table.itercolumns(), strict=True)}


def _from_pandas(frame: Any, name: str, stored: Any) -> pa.Array:
    if isinstance(stored, np.ndarray):
        return _whole(pa.array(stored, from_pandas=True))
    return _whole(stored.__arrow_array__() if hasattr(stored, "__arrow_array__") else pa.array(frame[name]))


def _whole(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    if isinstance(array, pa.ChunkedArray):
        return array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    return array


def _blocks(arrays: Sequence[pa.Array]) -> list[tuple[Any, Any]] | None:
    """The columns of each type as one matrix, with their places. None if one needs more care."""
    places: dict[int, list[int]] = {}
    blocks: list[tuple[Any, Any]] = []
    for place, array in enumerate(arrays):
        if array.type.id in _NUMPY_TYPES:
            places.setdefault(array.type.id, []).append(place)
        elif _is_plain_list(array):
            blocks.append((array.to_numpy(zero_copy_only=False).reshape(1, -1), np.array([place], np.intp)))
        elif is_text(array.type) and (text := array.to_pandas()).dtype != object:
            blocks.append((text.array, np.array([place], np.intp)))
        else:
            return None
    for alike in places.values():
        joined = pa.concat_arrays([arrays[place] for place in alike])
        if joined.null_count and pa.types.is_integer(joined.type):
            return None
        values = joined.to_numpy(zero_copy_only=False, writable=True)
        blocks.append((values.reshape(len(alike), -1), np.array(alike, np.intp)))
    return blocks


def _is_plain_list(array: pa.Array) -> bool:
    if not isinstance(array, pa.ListArray) or array.values.null_count:
        return False
    return array.type.value_type.id in _NUMPY_TYPES or is_text(array.type.value_type)


@cache
def _block_builder() -> Any:
    """None before pandas 3."""
    with suppress(ImportError):
        return import_module("pandas.api.internals").create_dataframe_from_blocks
    return None


@lru_cache(maxsize=64)
def _labels(names: tuple[str, ...]) -> Any:
    return sys.modules["pandas"].Index(names)
