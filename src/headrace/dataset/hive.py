"""Hive partitioning: folders such as `day=7/country=fr`, whose names hold the values of some columns."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from urllib.parse import quote, unquote

import numpy as np
import pyarrow as pa
import torch

from headrace.errors import HeadraceError
from headrace.io.fingerprint import table_digest
from headrace.io.source import ReadPath, Source, SourceView, Span
from headrace.io.views import Beside
from headrace.kernels.buffers import upload
from headrace.schema import ColumnSchema, Schema
from headrace.table import Coded, Column, Table
from headrace.table.arrow import flat_from_arrow, to_arrow
from headrace.table.casts import cast_array
from headrace.table.dtypes import is_decimal, is_text, is_uuid
from headrace.table.groups import Groups

_NULL = "__HIVE_DEFAULT_PARTITION__"
# Spark refuses a folder named `key=`, and itself writes empty text as null.
_EMPTY = "__HEADRACE_EMPTY_TEXT__"
_RESERVED = {_NULL: None, _EMPTY: ""}
# With a leading zero or a plus, two texts could become one number.
_INTEGER = re.compile(r"0|-?[1-9][0-9]*")
_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
_KEY_TYPES = (
    pa.types.is_integer,
    pa.types.is_boolean,
    pa.types.is_date32,
    pa.types.is_timestamp,
    is_text,
    is_decimal,
    is_uuid,
)

FolderKeys = dict[str, str | None]


def partition_keys(schema: Schema, partition_on: str | Sequence[str] | None) -> Schema:
    names = partition_on if isinstance(partition_on, list | tuple) else [partition_on]
    keys = schema.select([] if partition_on is None else map(str, names))
    for key in keys:
        if not any(is_kind(key.dtype) for is_kind in _KEY_TYPES):
            raise HeadraceError(
                f"partition_on cannot use column {key.name!r}, which is {key.dtype}. "
                "Use integers, decimals, booleans, text, UUIDs, dates or timestamps."
            )
        if key.name[:1] in ("", ".", "_"):
            raise HeadraceError(f"Readers would skip the folders of partition_on={key.name!r}. Rename it.")
    if len(keys) == len(schema):
        raise HeadraceError("partition_on names every column. Leave at least one for the files to hold.")
    return keys


def split_by_folder(table: Table, keys: Schema) -> Iterator[tuple[str, Table]]:
    """Each key's folder and its rows, in order and without the key's columns."""
    groups = Groups([table[name] for name in keys.names])
    levels = [_folder_names(key, groups.first(table[key.name])) for key in keys]
    stored = {name: column for name, column in table.columns.items() if name not in keys}
    for (start, stop), *names in zip(pairwise(groups.offsets.tolist()), *levels, strict=True):
        # Otherwise the few rows of each key would carry the dictionaries of all.
        columns = {name: column.take(groups.order[start:stop]).expanded() for name, column in stored.items()}
        yield "/".join(names), Table(columns, stop - start, table.device)


def _folder_names(key: ColumnSchema, values: Column) -> list[str]:
    texts = cast_array(to_arrow(values, key.dtype), pa.string()).to_pylist()
    for reserved, meaning in ((_NULL, "null"), (_EMPTY, "empty text")):
        if reserved in texts:
            raise HeadraceError(
                f"Column {key.name!r} has the value {reserved!r}, which as a folder means {meaning}. "
                "Replace it."
            )
    name = _escaped(key.name)
    return [f"{name}={_NULL if text is None else _escaped(text) or _EMPTY}" for text in texts]


def _escaped(text: str) -> str:
    """Only ASCII is percent-encoded, because Spark would take each byte of another letter for a letter."""
    return re.sub(r"[\x00-\x7f]+", lambda run: quote(run[0], safe=""), text)


def keys_in(folders: Sequence[str]) -> FolderKeys:
    pairs = (folder.partition("=") for folder in folders)
    return {unquote(name): _RESERVED.get(text, unquote(text)) for name, sign, text in pairs if name and sign}


def key_table(
    keys: Sequence[tuple[object, FolderKeys]], dtypes: Mapping[str, pa.DataType], unused: Collection[str]
) -> pa.Table:
    """A row for each (file, keys) pair. A key that is not in `dtypes` is an integer, a date or text."""
    first_file, first = keys[0]
    for file, own in keys:
        if different := sorted(own.keys() ^ first.keys()):
            raise HeadraceError(
                f"Only one of {first_file} and {file} is in a folder of the key {different[0]!r}. "
                "Read these two separately."
            )
    return pa.table(
        {
            name: _typed(name, [own[name] for _, own in keys], dtypes.get(name))
            for name in first
            if name not in unused
        }
    )


def _typed(name: str, values: list[str | None], dtype: pa.DataType | None) -> pa.Array:
    texts = pa.array(values, pa.string())
    if dtype is None:
        for form, guess in ((_INTEGER, pa.int64()), (_INTEGER, pa.uint64()), (_DATE, pa.date32())):
            if all(value is None or form.fullmatch(value) for value in set(values)):
                with suppress(pa.ArrowInvalid):
                    return texts.cast(guess)
        return texts
    try:
        return cast_array(texts, dtype)
    except pa.ArrowException as error:
        raise HeadraceError(
            f"The folders of the key {name!r} cannot be read as {dtype}: {error}. "
            "Give it a type that holds all its values in `dtypes` (--dtypes)."
        ) from error


class WithKeys(Beside):
    """A source of files' rows and their folders' keys. `values` has a row for each segment of `files`."""

    def __init__(self, files: Source, schema: Schema, values: pa.Table) -> None:
        super().__init__(files, _KeyColumns(files, schema, values))
        self._values = values

    def fingerprint(self) -> str:
        return f"{self.parent.fingerprint()} {table_digest(self._values)}"


class _KeyColumns(SourceView):
    def __init__(self, parent: Source, schema: Schema, values: pa.Table) -> None:
        super().__init__(parent)
        self.schema, self._values = schema, values

    def read(self, spans: Sequence[Span], names: Sequence[str], device: torch.device) -> Table:
        segments, lengths = [span.segment for span in spans], [span.rows for span in spans]
        codes = torch.arange(len(spans), dtype=torch.int32, device=device).repeat_interleave(
            upload(np.array(lengths, np.int64), device), output_size=sum(lengths)
        )
        entries = {name: self._values[name].take(segments).combine_chunks() for name in names}
        return Table(
            {name: Coded(codes, flat_from_arrow(entries[name], device)) for name in names}, len(codes), device
        )

    def decoded_bytes(self, spans: Sequence[Span], names: Sequence[str]) -> list[int]:
        return [span.rows * pa.int32().byte_width * len(names) for span in spans]

    def read_paths(self, names: Sequence[str], device: torch.device) -> dict[str, ReadPath]:
        return {}
