"""Ops that change the schema and leave the values alone."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from headrace.errors import HeadraceError, unknown_column, whole_number
from headrace.ops.arguments import names_in, properties_in
from headrace.ops.base import Op, Unit
from headrace.ops.buckets import Bucketize, HashBucket, HashedCross
from headrace.ops.categorify import Categorify
from headrace.ops.mixins.fusion import Fusable
from headrace.ops.mixins.revision import Revised
from headrace.schema import ColumnSchema, Schema, Tags, with_compounds
from headrace.table import Column, Table


class _SchemaOp(Fusable):
    """An op whose outputs are its inputs."""

    keeps_values = True

    def apply(self, inputs: Table, state: None) -> dict[str, Column]:
        return inputs.columns


class _Annotation(_SchemaOp):
    """An op that adds `own_tags`, and the `tags` and `properties` that a subclass has as arguments."""

    own_tags: ClassVar[Sequence[str]] = ()

    def __post_init__(self) -> None:
        name = type(self).__name__
        self._settle("tags", tuple(sorted(names_in(f"{name}'s tags", getattr(self, "tags", ())))))
        self._settle("properties", properties_in(f"{name}'s properties", getattr(self, "properties", {})))

    def describe(self, inputs: Schema, state: None) -> Schema:
        tags, properties = with_compounds([*self.own_tags, *vars(self)["tags"]]), vars(self)["properties"]
        return Schema(column.with_tags(*tags).with_properties(properties) for column in inputs)


@dataclass(frozen=True)
class AddMetadata(_Annotation):
    """AddTags and AddProperties in one."""

    tags: Sequence[str] = ()
    properties: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class AddTags(_Annotation):
    """Add tags, such as "target", by which models and later selections find columns."""

    tags: Sequence[str] = ()


@dataclass(frozen=True)
class AddProperties(_Annotation):
    """Add entries to `schema[name].properties`. They must be plain JSON values."""

    properties: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class _Tagging(_Annotation):
    """An op that adds its `own_tags` and the user's `tags`."""

    tags: Sequence[str] = ()


@dataclass(frozen=True)
class TagAsUserID(_Tagging):
    """Tag columns as `user_id`, `user` and `id`, and with any further `tags`."""

    own_tags = (Tags.USER_ID,)


@dataclass(frozen=True)
class TagAsItemID(_Tagging):
    """Tag columns as `item_id`, `item` and `id`, and with any further `tags`."""

    own_tags = (Tags.ITEM_ID,)


@dataclass(frozen=True)
class TagAsUserFeatures(_Tagging):
    """Tag columns as `user`, and with any further `tags`."""

    own_tags = (Tags.USER,)


@dataclass(frozen=True)
class TagAsItemFeatures(_Tagging):
    """Tag columns as `item`, and with any further `tags`."""

    own_tags = (Tags.ITEM,)


@dataclass(frozen=True)
class DropLowCardinality(_SchemaOp, Revised):
    """Drop the categorical columns whose highest id is below `min_cardinality`, as NVTabular does.

    By default that is a Categorify column with fewer than two values, since ids 0 to 2 are reserved.
    As in NVTabular, HashBucket counts its buckets, and Bucketize and HashedCross columns always stay.

    >>> import pyarrow as pa
    >>> from headrace import Workflow
    >>> rows = pa.table({"same": ["a", "a"], "varied": ["a", "b"]})
    >>> Workflow(["same", "varied"] >> Categorify() >> DropLowCardinality()).fit_transform(rows).column_names
    ['varied']
    """

    min_cardinality: int = 4

    revision = 2

    def __post_init__(self) -> None:
        argument = "DropLowCardinality's min_cardinality"
        self._settle("min_cardinality", whole_number(argument, self.min_cardinality, minimum=0))

    def describe(self, inputs: Schema, state: None) -> Schema:
        return Schema(column for column in inputs if not self._is_low(column))

    def _is_low(self, column: ColumnSchema) -> bool:
        op, state = self._producer
        if column.cardinality is None:
            return False
        # Revision 1 compared the number of ids for every column.
        if self.revision == 1 or isinstance(op, HashBucket):
            return column.cardinality < self.min_cardinality
        if isinstance(op, Bucketize | HashedCross):
            return False
        ids = op.own_ids(state) if isinstance(op, Categorify) else column.cardinality
        return ids - 1 < self.min_cardinality


@dataclass(frozen=True)
class Rename(Op):
    """Name columns by the first that is given of: a function or dict `f`, a `postfix`, or one `name`."""

    f: Callable[[str], str] | Mapping[str, str] | None = None
    postfix: str | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.f, Mapping):
            self._settle("f", dict(self.f))
        elif self.f is not None and not callable(self.f):
            raise HeadraceError(
                f"Rename's f must be a function or a dict, not {self.f!r}. Try name= or postfix=."
            )
        if (self.f, self.postfix, self.name) == (None, None, None):
            raise HeadraceError("Rename has no new name. Give f, postfix or name.")

    def units(self, groups: Sequence[Unit]) -> list[Unit]:
        units = super().units(groups)
        names = [name for (name,) in units]
        if isinstance(self.f, dict) and (strangers := [name for name in self.f if name not in names]):
            raise unknown_column(strangers[0], names, "the input of Rename")
        if len({self._renamed(name) for name in names}) < len(set(names)):
            raise HeadraceError(f"Rename gives two of the columns {names} one name. Rename them one by one.")
        return units

    def origin(self, output: str) -> str:
        return self.binding.columns[0]

    def describe(self, inputs: Schema, state: None) -> Schema:
        return Schema(replace(column, name=self._renamed(column.name)) for column in inputs)

    def apply(self, inputs: Table, state: None) -> dict[str, Column]:
        return {self._renamed(name): column for name, column in inputs.columns.items()}

    def _renamed(self, name: str) -> str:
        if self.f is not None:
            renamed: object = self.f(name) if callable(self.f) else self.f.get(name, name)
        else:
            renamed = self.name if self.postfix is None else f"{name}{self.postfix}"
        if not isinstance(renamed, str) or not renamed:
            raise HeadraceError(f"Rename turns {name!r} into {renamed!r}. Give it a name of text.")
        return renamed
