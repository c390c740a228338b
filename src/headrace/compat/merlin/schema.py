"""Merlin's Schema and ColumnSchema. They extend Headrace's, so its loaders and models take them too."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import pyarrow as pa

import headrace.schema as core
from headrace.compat.merlin.core import get_lib
from headrace.compat.names import Advising, complete
from headrace.errors import HeadraceError
from headrace.ops.embedding_sizes import embedding_size
from headrace.schema import Tags, as_dtype, with_compounds

__all__ = ["ColumnSchema", "Schema", "Tags"]

_EXCLUSIVE = frozenset({Tags.CATEGORICAL, Tags.CONTINUOUS})
_FROM_CARDINALITY = ("domain", "embedding_sizes")
_FROM_DOMAIN: Any = object()
_MEMBERS = {str(tag): tag for tag in Tags}


class Domain(NamedTuple):
    """The lowest and the highest id, or length."""

    min: int | None = None
    max: int | None = None
    name: str | None = None


class ColumnSchema(core.ColumnSchema, Advising):
    """A column with Merlin's arguments. Its `dtype` is an Arrow type, which is null while it is unknown.

    A cardinality also shows as the properties "domain" and "embedding_sizes".
    """

    def __init__(
        self,
        name: str,
        tags: Any = None,
        properties: Mapping[str, Any] | None = None,
        dtype: Any = None,
        is_list: bool | None = None,
        is_ragged: bool | None = None,
        *,
        cardinality: int | None = _FROM_DOMAIN,
    ) -> None:
        known, tags = dict(properties or {}), with_compounds(listed(tags))
        dtype = pa.null() if dtype is None else as_dtype(dtype, f"The column {name!r}")
        if (is_list or is_ragged or "value_count" in known) and not core.is_list_type(dtype):
            dtype = pa.list_(dtype)
        if is_ragged is False and (length := known.get("value_count", {}).get("max")) is not None:
            known["value_count"] = {"min": length, "max": length}
        if cardinality is _FROM_DOMAIN:
            highest = known.get("domain", {}).get("max") if Tags.CATEGORICAL in tags else None
            cardinality = None if highest is None else int(highest) + 1
        elif cardinality is None and "embedding_sizes" in known:
            known = _without_cardinality(known)
        if cardinality is not None:
            known["domain"] = {"min": 0, "max": cardinality - 1, "name": name}
            known["embedding_sizes"] = {"cardinality": cardinality, "dimension": embedding_size(cardinality)}
        super().__init__(name, dtype, frozenset(tags), cardinality, known)
        # Scripts read a tag's `value` and `name`.
        object.__setattr__(self, "tags", frozenset(_MEMBERS.get(tag, tag) for tag in self.tags))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, core.ColumnSchema) and plain(self) == plain(other)

    def __hash__(self) -> int:
        return hash(plain(self))

    def __str__(self) -> str:
        return self.name

    @property
    def is_ragged(self) -> bool:
        return self.is_list and self.fixed_length is None

    @property
    def int_domain(self) -> Domain | None:
        return Domain(**self.properties["domain"]) if "domain" in self.properties else None

    @property
    def value_count(self) -> Domain | None:
        known = self.properties.get("value_count", {"min": self.fixed_length or 0, "max": self.fixed_length})
        return Domain(**known) if self.is_list else None

    def with_name(self, name: str) -> ColumnSchema:
        return replace(self, name=name)

    def with_tags(self, *tags: Any) -> ColumnSchema:
        """It takes tags, or lists of them. "categorical" and "continuous" replace each other."""
        added = {tag for each in tags for tag in listed(each)}
        return ColumnSchema(self.name, overridden(self.tags, added), self.properties, self.dtype)

    def with_properties(self, properties: Mapping[str, Any]) -> ColumnSchema:
        return ColumnSchema(self.name, self.tags, {**self.properties, **properties}, self.dtype)

    def with_dtype(
        self, dtype: Any, is_list: bool | None = None, is_ragged: bool | None = None
    ) -> ColumnSchema:
        is_list = self.is_list if is_list is None else is_list
        return ColumnSchema(self.name, self.tags, self.properties, dtype, is_list, is_ragged)


class Schema(core.Schema, Advising):
    """Columns, from a list of names or of ColumnSchemas, or from a dict of those by name.

    When a column is assigned to, `on_change` gets the schema as it was and as it will be.
    """

    on_change: Callable[[Schema, Schema], None] | None = None

    def __init__(self, column_schemas: Any = None) -> None:
        given = column_schemas.values() if isinstance(column_schemas, Mapping) else listed(column_schemas)
        self._by_name = {column.name: column for column in map(_as_column, given)}
        super().__init__(self._by_name.values())

    def __reduce__(self) -> tuple[Any, ...]:
        return Schema, (list(self),)

    @property
    def column_schemas(self) -> dict[str, ColumnSchema]:
        return _Columns(self)

    @property
    def first(self) -> ColumnSchema:
        if not self:
            raise HeadraceError("The schema has no columns, and so no first. Check the tags that select it.")
        return next(iter(self))

    def __iter__(self) -> Iterator[ColumnSchema]:
        return iter(self._by_name.values())

    def __getitem__(self, name: Any) -> Any:
        return Schema(super().select(name)) if isinstance(name, list | tuple) else super().__getitem__(name)

    def __setitem__(self, name: str, column: core.ColumnSchema) -> None:
        changed = Schema({**self._by_name, name: column})
        if self.on_change:
            self.on_change(self, changed)
        Schema.__init__(self, changed)

    def __add__(self, other: core.Schema | None) -> Schema:
        """The columns of both. One that both have gets the tags and properties of both."""

        def merged(column: ColumnSchema) -> ColumnSchema:
            if (own := self.get(column.name)) is None:
                return column
            dtype = own.dtype if pa.types.is_null(column.dtype) else column.dtype
            properties = {**own.properties, **column.properties}
            return ColumnSchema(column.name, overridden(own.tags, column.tags), properties, dtype)

        return Schema([*(self - other), *map(merged, Schema(other))])

    def __radd__(self, other: core.Schema | None) -> Schema:
        return Schema(other) + self

    def __sub__(self, other: core.Schema | None) -> Schema:
        return self.excluding_by_name(Schema(other).names)

    def get(self, col_name: str, default: ColumnSchema | None = None) -> ColumnSchema | None:
        return self._by_name.get(col_name, default)

    def copy(self) -> Schema:
        return Schema(self)

    def select(self, selector: Any) -> Schema:
        """The columns of a ColumnSelector, or those with these names."""
        if not hasattr(selector, "tags"):
            return Schema(self if selector is None else super().select(selector))
        return (
            self if selector.all else self.select_by_name(selector.names) + self.select_by_tag(selector.tags)
        )

    def excluding(self, selector: Any) -> Schema:
        return self if selector is None else self - self.select(selector)

    def select_by_name(self, names: str | Iterable[str]) -> Schema:
        """As in Merlin, a name that is not here is passed over."""
        return Schema(self[name] for name in listed(names) if name in self)

    def select_by_tag(self, tags: Any, pred_fn: Callable[[Iterable[bool]], bool] = any) -> Schema:
        """As in Merlin, a compound tag among several stands for each of its parts."""
        wanted = listed(tags)
        if len(wanted) > 1:
            wanted = [part for tag in wanted for part in with_compounds([tag]) - {tag} or [tag]]
        return Schema(column for column in self if pred_fn(tag in column.tags for tag in wanted))

    def excluding_by_name(self, col_names: str | Iterable[str]) -> Schema:
        return Schema(super().excluding_by_name(col_names))

    def excluding_by_tag(self, tags: Any, pred_fn: Callable[[Iterable[bool]], bool] = any) -> Schema:
        return self - self.select_by_tag(tags, pred_fn)

    apply, apply_inverse, remove_by_tag = select, excluding, excluding_by_tag
    without = remove_col = excluding_by_name

    def to_pandas(self) -> Any:
        facts = ("name", "tags", "dtype", "is_list", "is_ragged", "properties")
        return get_lib().json_normalize([{fact: getattr(column, fact) for fact in facts} for column in self])


class _Columns(dict[str, ColumnSchema]):
    """A schema's columns by name. Assigning to one changes the schema."""

    def __init__(self, schema: Schema) -> None:
        super().__init__((column.name, column) for column in schema)
        self._schema = schema

    def __setitem__(self, name: str, column: ColumnSchema) -> None:
        self._schema[name] = column
        super().__setitem__(name, column)


def plain(column: core.ColumnSchema) -> core.ColumnSchema:
    """The column as Headrace keeps it."""
    known = column.properties if column.cardinality is None else _without_cardinality(column.properties)
    return core.ColumnSchema(column.name, column.dtype, column.tags, column.cardinality, known)


def overridden(tags: Iterable[str], added: Iterable[str]) -> set[str]:
    """Both sets of tags. If `added` says whether the column is categorical or continuous, that decides."""
    return (set(tags) if _EXCLUSIVE.isdisjoint(added) else set(tags) - _EXCLUSIVE) | set(added)


def listed(given: Any) -> list[Any]:
    """Nothing, one name or tag, or several, as a list."""
    return [] if given is None else [given] if isinstance(given, str) else list(given)


def _as_column(given: object) -> ColumnSchema:
    if isinstance(given, str):
        return ColumnSchema(given)
    if not isinstance(given, core.ColumnSchema):
        raise HeadraceError(f"A Schema is made of names or of ColumnSchemas, not of {given!r}.")
    return ColumnSchema(given.name, given.tags, given.properties, given.dtype, cardinality=given.cardinality)


def _without_cardinality(properties: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in properties.items() if name not in _FROM_CARDINALITY}


complete(__name__)
