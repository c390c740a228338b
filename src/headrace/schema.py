"""Schemas: the names, Arrow types, tags and cardinalities of columns."""

from __future__ import annotations

import base64
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

import numpy as np
import pyarrow as pa

from headrace.errors import HeadraceError, unknown_column

_DECIMAL_NAME = re.compile(r"decimal(32|64|128|256)?\((\d+), ?(\d+)\)")


class Tags(StrEnum):
    """The tags that Headrace acts on, and the rest of Merlin's. Any other string is a valid tag too."""

    CATEGORICAL = "categorical"
    CONTINUOUS = "continuous"
    TARGET = "target"
    LIST = "list"
    ID = "id"
    USER = "user"
    USER_ID = "user_id"
    ITEM = "item"
    ITEM_ID = "item_id"
    SESSION = "session"
    SESSION_ID = "session_id"
    CONTEXT = "context"
    SEQUENCE = "sequence"
    TIME = "time"
    TEXT = "text"
    TOKENIZED = "tokenized"
    TEXT_TOKENIZED = "text_tokenized"
    EMBEDDING = "embedding"
    REGRESSION = "regression"
    CLASSIFICATION = "classification"
    BINARY = "binary"
    BINARY_CLASSIFICATION = "binary_classification"
    MULTI_CLASS = "multi_class"
    MULTI_CLASS_CLASSIFICATION = "multi_class_classification"


_COMPOUND_TAGS: dict[str, set[str]] = {
    Tags.USER_ID: {Tags.USER, Tags.ID},
    Tags.ITEM_ID: {Tags.ITEM, Tags.ID},
    Tags.SESSION_ID: {Tags.SESSION, Tags.ID},
    Tags.TEXT_TOKENIZED: {Tags.TEXT, Tags.TOKENIZED},
}


def with_compounds(tags: Iterable[str]) -> set[str]:
    """The tags and those that they imply. As in Merlin, "item_id" means the same as "item" and "id"."""
    given = set(tags)
    implied = (
        {compound, *parts}
        for compound, parts in _COMPOUND_TAGS.items()
        if compound in given or parts <= given
    )
    return given.union(*implied)


@dataclass(frozen=True)
class ColumnSchema:
    """The description of one column: its name, Arrow type, tags and properties.

    `cardinality` is the number of ids, reserved ones included, once the column is encoded.
    """

    name: str
    dtype: pa.DataType
    tags: frozenset[str] = frozenset()
    cardinality: int | None = None
    properties: Mapping[str, Any] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "tags", frozenset(map(str, self.tags)))

    @property
    def is_list(self) -> bool:
        return is_list_type(self.dtype)

    @property
    def value_dtype(self) -> pa.DataType:
        """The type of a list's elements, or of the column itself if it is flat."""
        return self.dtype.value_type if self.is_list else self.dtype

    @property
    def fixed_length(self) -> int | None:
        """The length of every list, if its type or its property "value_count" says that there is one."""
        lengths = self.properties.get("value_count") if self.is_list else None
        if (
            isinstance(lengths, Mapping)
            and lengths.get("max") is not None
            and lengths.get("min") == lengths["max"]
        ):
            return int(lengths["max"])
        return getattr(self.dtype, "list_size", None)

    def with_tags(self, *tags: str) -> ColumnSchema:
        return replace(self, tags=self.tags | set(tags))

    def with_properties(self, properties: Mapping[str, Any]) -> ColumnSchema:
        return replace(self, properties={**self.properties, **properties})

    def with_value_dtype(self, dtype: pa.DataType) -> ColumnSchema:
        """The same column holding other values. Lists stay lists, and keep a fixed length."""
        if dtype == self.value_dtype:
            return self
        if self.is_list:
            dtype = pa.list_(dtype, getattr(self.dtype, "list_size", -1))
        return replace(self, dtype=dtype)

    def as_continuous(self, dtype: pa.DataType) -> ColumnSchema:
        tags = self.tags - {Tags.CATEGORICAL} | {Tags.CONTINUOUS}
        return replace(self.with_value_dtype(dtype), tags=tags, cardinality=None)

    def as_categorical(self, dtype: pa.DataType, cardinality: int | None) -> ColumnSchema:
        tags = self.tags - {Tags.CONTINUOUS} | {Tags.CATEGORICAL}
        return replace(self.with_value_dtype(dtype), tags=tags, cardinality=cardinality)


class Schema:
    """The columns of a dataset, in order. Index it by name; iterating gives `ColumnSchema` objects.

    >>> item = ColumnSchema("item", pa.int32(), {Tags.CATEGORICAL}, cardinality=100)
    >>> schema = Schema([item, ColumnSchema("price", pa.float32())])
    >>> schema.names
    ['item', 'price']
    >>> schema.tagged(Tags.CATEGORICAL)
    Schema(
      item: int32 [categorical] cardinality=100
    )
    """

    def __init__(self, columns: Iterable[ColumnSchema] = ()) -> None:
        self._columns: dict[str, ColumnSchema] = {}
        for column in columns:
            if column.name in self._columns:
                raise HeadraceError(f"Two columns are named {column.name!r}. Rename or drop one of them.")
            self._columns[column.name] = column

    @property
    def names(self) -> list[str]:
        return list(self._columns)

    def select(self, names: Iterable[str]) -> Schema:
        return Schema(self[name] for name in names)

    def tagged(self, tag: str) -> Schema:
        return Schema(column for column in self if tag in column.tags)

    # Merlin's spellings, which take one name or tag or several.

    column_names = names

    def select_by_name(self, names: str | Iterable[str]) -> Schema:
        return self.select(_several(names))

    def select_by_tag(self, tags: str | Iterable[str]) -> Schema:
        wanted = _several(tags)
        return Schema(column for column in self if not column.tags.isdisjoint(wanted))

    def excluding_by_name(self, names: str | Iterable[str]) -> Schema:
        unwanted = _several(names)
        return Schema(column for column in self if column.name not in unwanted)

    def excluding_by_tag(self, tags: str | Iterable[str]) -> Schema:
        return self.excluding_by_name(self.select_by_tag(tags).names)

    def __getitem__(self, name: str) -> ColumnSchema:
        if name not in self._columns:
            raise unknown_column(name, self._columns)
        return self._columns[name]

    def __contains__(self, name: object) -> bool:
        return name in self._columns

    def __iter__(self) -> Iterator[ColumnSchema]:
        return iter(self._columns.values())

    def __len__(self) -> int:
        return len(self._columns)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schema) and list(self) == list(other)

    def __repr__(self) -> str:
        def line(column: ColumnSchema) -> str:
            tags = f" [{', '.join(sorted(column.tags))}]" if column.tags else ""
            ids = f" cardinality={column.cardinality}" if column.cardinality is not None else ""
            properties = "".join(f" {name}={value!r}" for name, value in column.properties.items())
            return f"  {column.name}: {column.dtype}{tags}{ids}{properties}\n"

        return f"Schema(\n{''.join(map(line, self))})"

    @classmethod
    def from_arrow(cls, schema: pa.Schema) -> Schema:
        return cls(ColumnSchema(each.name, _without_dictionary(each.type)) for each in schema)

    def to_arrow(self) -> pa.Schema:
        return pa.schema([(column.name, column.dtype) for column in self])

    def empty_table(self) -> pa.Table:
        # pyarrow's own `empty_table` fails on lists of UUIDs.
        return pa.Table.from_arrays([pa.nulls(0, column.dtype) for column in self], schema=self.to_arrow())

    def to_json(self) -> list[dict[str, Any]]:
        return [
            {
                "name": column.name,
                "dtype": dtype_to_json(column.dtype),
                "tags": sorted(column.tags),
                "cardinality": column.cardinality,
            }
            | ({"properties": dict(column.properties)} if column.properties else {})
            for column in self
        ]

    @classmethod
    def from_json(cls, columns: Iterable[dict[str, Any]]) -> Schema:
        return cls(
            ColumnSchema(
                item["name"],
                dtype_from_json(item["dtype"]),
                item["tags"],
                item["cardinality"],
                item.get("properties", {}),
            )
            for item in columns
        )


def is_list_type(dtype: pa.DataType) -> bool:
    return isinstance(dtype, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def as_dtype(dtype: object, argument: str) -> pa.DataType:
    """Read a type given as an Arrow, NumPy or PyTorch type, a Python type, or a name."""
    if isinstance(dtype, pa.DataType):
        return dtype
    try:
        if dtype is str or dtype == "str":
            return pa.string()
        if isinstance(dtype, str) and dtype in ("uuid", str(pa.uuid())):
            return pa.uuid()
        if isinstance(dtype, str) and (found := _DECIMAL_NAME.fullmatch(dtype)):
            return getattr(pa, f"decimal{found[1] or 128}")(int(found[2]), int(found[3]))
        if isinstance(dtype, type | np.dtype) or dtype in ("int", "float"):
            return pa.from_numpy_dtype(np.dtype(dtype))
        return pa.type_for_alias(str(dtype).removeprefix("torch."))
    except (ValueError, TypeError, NotImplementedError):
        raise HeadraceError(
            f"{argument} has the unknown type {dtype!r}. Use a name such as 'int64', 'float32' or 'string'."
        ) from None


def dtype_to_json(dtype: pa.DataType) -> str | dict[str, Any]:
    if isinstance(dtype, pa.ListType):
        return {"list": dtype_to_json(dtype.value_type)}
    try:
        if pa.type_for_alias(str(dtype)) == dtype:
            return str(dtype)
    except ValueError:
        pass
    return {"arrow": base64.b64encode(pa.schema([("", dtype)]).serialize()).decode()}


def dtype_from_json(saved: str | dict[str, Any]) -> pa.DataType:
    if isinstance(saved, str):
        return pa.type_for_alias(saved)
    if "list" in saved:
        return pa.list_(dtype_from_json(saved["list"]))
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(saved["arrow"]))).field(0).type


def _several(given: str | Iterable[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def _without_dictionary(dtype: pa.DataType) -> pa.DataType:
    # A dictionary is a way to store values, and two files may store one column differently.
    if isinstance(dtype, pa.DictionaryType):
        return dtype.value_type
    if is_list_type(dtype) and isinstance(dtype.value_type, pa.DictionaryType):
        return pa.list_(dtype.value_type.value_type)
    return dtype
