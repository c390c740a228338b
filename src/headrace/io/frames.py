"""Reads and returns in-memory frames: Arrow, pandas and Polars.

pandas and Polars are not imported unless the caller uses them.
"""

import hashlib
import sys
from collections.abc import Collection, Mapping, Sequence
from itertools import chain
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from headrace.errors import HeadraceError, install_hint
from headrace.io.casting import cast_column, common_schema
from headrace.io.source import ReadPath, Source, Span
from headrace.runtime.threads import on_all_cores
from headrace.schema import Schema, is_list_type
from headrace.table import Table
from headrace.table.dtypes import bytes_per_value, is_fixed_bytes, is_uuid

_SEGMENT_ROWS = 1 << 17
_MAX_PLAIN_VALUES = 128
# What Arrow infers for lists of these Python types, which takes it longer than converting a few values.
_PLAIN_TYPES = {frozenset({NoneType}): pa.null()} | {
    frozenset({kind, other}): dtype
    for kind, dtype in ((int, pa.int64()), (float, pa.float64()), (str, pa.string()), (bool, pa.bool_()))
    for other in (kind, NoneType)
}


def is_frame(candidate: object) -> bool:
    is_arrow = isinstance(candidate, pa.Table | pa.RecordBatch)
    return is_arrow or is_frame_of("pandas", candidate) or is_frame_of("polars", candidate)


def frame_to_arrow(frame: Any, names: Sequence[str] | None = None) -> pa.Table:
    """All of the frame, or those of `names` that it has."""
    present = column_names(frame)
    chosen = set(present if names is None else names)
    if len(wanted := [name for name in present if name in chosen]) < len(present):
        frame = frame[wanted] if is_frame_of("pandas", frame) else frame.select(wanted)
    if is_frame_of("polars", frame):
        return _from_polars(frame)
    if not is_frame_of("pandas", frame):
        return pa.table(frame)
    try:
        return pa.Table.from_pandas(frame, preserve_index=False).replace_schema_metadata()
    except (pa.ArrowException, ValueError, OverflowError) as error:
        raise _unreadable_frame(error) from error


def table_of_python(rows: object, names: Sequence[str] | None = None) -> pa.Table | None:
    """A dict of lists or a list of dicts as a table of all its columns, or of those of `names` that it has.

    A dict in a list is null in the keys that it lacks. For anything else the result is None.

    >>> table_of_python([{"a": 1}, {"a": 2, "b": "x"}]).to_pydict()
    {'a': [1, 2], 'b': [None, 'x']}
    """
    columns = columns_of_python(rows, names)
    return None if columns is None else pa.table(columns)


def columns_of_python(rows: object, names: Collection[str] | None) -> dict[str, Any] | None:
    """The arrays of `table_of_python`, some of which may be chunked."""
    if isinstance(rows, list | tuple) and all(isinstance(row, dict | Mapping) for row in rows):
        keys = dict.fromkeys(chain.from_iterable(rows)) if rows else names or ()
        rows = {key: [row.get(key) for row in rows] for key in keys if names is None or key in names}
    if not isinstance(rows, Mapping):
        return None
    wanted = {name: rows[name] for name in rows if names is None or name in names}
    plain = _plain_arrays(wanted)
    columns = {name: plain[name] if name in plain else _from_python(name, wanted[name]) for name in wanted}
    if len(set(map(len, columns.values()))) > 1:
        lengths = ", ".join(f"{name!r} has {len(each):,}" for name, each in columns.items())
        raise HeadraceError(f"The columns must have as many values each, but {lengths}.")
    return columns


def _plain_arrays(columns: Mapping[Any, Any]) -> dict[str, pa.Array]:
    """The short lists that hold one plain type. Those of a type are converted together and cut apart."""
    alike: dict[frozenset[type], list[str]] = {}
    for name, values in columns.items():
        if type(values) is list and len(values) <= _MAX_PLAIN_VALUES and type(name) is str:
            alike.setdefault(frozenset(map(type, values)), []).append(name)
    arrays = {}
    for kinds, names in alike.items():
        if kinds in _PLAIN_TYPES:
            values, start = [value for name in names for value in columns[name]], 0
            try:
                joined = pa.array(values, _PLAIN_TYPES[kinds], from_pandas=True)
            except (pa.ArrowException, OverflowError, UnicodeError):
                continue  # The long way says why.
            for name in names:
                arrays[name] = joined.slice(start, count := len(columns[name]))
                start += count
    return arrays


def _from_python(name: object, values: Any) -> pa.Array | pa.ChunkedArray:
    if not isinstance(name, str):
        raise HeadraceError(f"The rows have a column named {name!r}. Give every column a name of text.")
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if isinstance(values, str | bytes | Mapping | set) or not hasattr(values, "__len__"):
        raise HeadraceError(
            f"The column {name!r} is {values!r:.40}, and not a list. For one row, give a list of one dict."
        )
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError, UnicodeError) as error:
        raise HeadraceError(
            f"The column {name!r} cannot be read: {error}. Give its values one type."
        ) from error


def _from_polars(frame: Any) -> pa.Table:
    """Polars keeps UUIDs as Python objects, and would give Arrow their addresses."""
    polars = sys.modules["polars"]
    try:
        table, objects = frame.to_arrow(), polars.Object
    except pa.ArrowInvalid as error:
        # Arrow has no Int128, which Polars infers for ids from 2**63 on.
        wide = [name for name, dtype in frame.schema.items() if str(dtype) == "Int128"]
        narrow = frame.cast(dict.fromkeys(wide, polars.UInt64), strict=False)
        if not wide or not narrow.null_count().equals(frame.null_count()):
            error.args += (f"Arrow has no type for some of {wide or frame.columns}",)
            raise _unreadable_frame(error) from error
        return _from_polars(narrow)
    for place, field in enumerate(table.schema if pa.binary(8) in table.schema.types else ()):
        if frame.schema[field.name] == objects:
            try:
                table = table.set_column(place, field.name, pa.array(frame[field.name].to_list()))
            except (pa.ArrowException, OverflowError) as error:
                error.args += (f"its column {field.name!r} holds Python objects",)
                raise _unreadable_frame(error) from error
    return table


def _unreadable_frame(error: Exception) -> HeadraceError:
    cause = "; ".join(map(str, error.args))
    return HeadraceError(f"The frame cannot be read: {cause}. Give each column one name and type.")


def column_names(frame: Any) -> list[str]:
    given = frame.schema.names if isinstance(frame, pa.Table | pa.RecordBatch) else frame.columns
    names: list[str] = given.tolist() if hasattr(given, "tolist") else given
    if unnamed := [name for name in names if not isinstance(name, str)]:
        raise HeadraceError(f"The frame has a column named {unnamed[0]!r}. Give every column a name of text.")
    return names


def frame_like(model: Any, table: pa.Table) -> Any:
    """`table`, which has the rows of `model`, as the same kind of frame."""
    if is_frame_of("pandas", model):
        return arrow_to_pandas(table).set_axis(model.index.view())
    if is_frame_of("polars", model):
        return sys.modules["polars"].from_arrow(table)
    if isinstance(model, pa.RecordBatch):
        return pa.record_batch([column.combine_chunks() for column in table.columns], schema=table.schema)
    return table


def arrow_to_pandas(table: pa.Table) -> Any:
    """The table as a pandas frame. Integers with nulls get a nullable type, since floats would round them."""
    try:
        import pandas
    except ImportError as error:
        raise HeadraceError(f"This needs pandas. {install_hint('pandas')}") from error
    frame = table.to_pandas()
    for name, column in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_integer(column.type) and column.null_count:
            nullable = pandas.api.types.pandas_dtype(str(column.type).replace("u", "U").replace("int", "Int"))
            frame[name] = nullable.__from_arrow__(column)
        elif is_list_type(column.type) and (
            is_uuid(column.type.value_type) or pc.list_flatten(column).null_count
        ):
            frame[name] = pandas.Series(column.to_pylist(), dtype=object)
    return frame


def is_frame_of(library: str, candidate: object) -> bool:
    # pyarrow imports pandas on whichever thread first needs it, so the module may be only half there.
    return isinstance(candidate, getattr(sys.modules.get(library), "DataFrame", ()))


class FrameSource(Source):
    """A source whose rows are an Arrow table in memory."""

    def __init__(self, table: pa.Table, dtypes: Mapping[str, pa.DataType]) -> None:
        self.schema = common_schema([("the frame", Schema.from_arrow(table.schema))], dtypes)
        self._table = pa.table(
            {each.name: cast_column(table[each.name], each, "the frame") for each in self.schema}
        )
        starts = range(0, table.num_rows, _SEGMENT_ROWS)
        self.segment_rows = [min(_SEGMENT_ROWS, table.num_rows - start) for start in starts]

    def read(self, spans: Sequence[Span], names: Sequence[str], device: torch.device) -> Table:
        rows, table = sum(span.rows for span in spans), self._table.select(names)
        starts = np.array([_first_row(span) for span in spans])
        if (np.diff(starts) == [span.rows for span in spans[:-1]]).all():
            table = table.slice(starts[0], rows)
        else:
            table = pa.concat_tables([table.slice(_first_row(span), span.rows) for span in spans])
        return Table(Table.from_arrow(table, device).columns, rows, device)

    def decoded_bytes(self, spans: Sequence[Span], names: Sequence[str]) -> list[int]:
        def size(column: pa.ChunkedArray) -> int:
            if pa.types.is_primitive(column.type):
                return len(column) * bytes_per_value(column.type)
            return int(column.nbytes + (8 if is_fixed_bytes(column.type) else 4) * len(column))

        table = self._table.select(names)
        return [sum(map(size, table.slice(_first_row(span), span.rows).columns)) for span in spans]

    def read_paths(self, names: Sequence[str], device: torch.device) -> dict[str, ReadPath]:
        return dict.fromkeys(names, ReadPath("pyarrow", "the frame is already in memory"))

    def fingerprint(self) -> str:
        def digest(segment: int) -> bytes:
            rows = self._table.slice(segment * _SEGMENT_ROWS, _SEGMENT_ROWS).combine_chunks()
            # A serialised batch leaves out its dictionaries.
            rows = rows.cast(self.schema.to_arrow())
            return b"".join(hashlib.sha256(batch.serialize()).digest() for batch in rows.to_batches())

        return hashlib.sha256(b"".join(on_all_cores(digest, range(len(self.segment_rows))))).hexdigest()


def _first_row(span: Span) -> int:
    return span.segment * _SEGMENT_ROWS + span.start
