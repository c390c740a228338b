"""Ops that change the schema and leave the values alone."""

from collections.abc import Sequence
from dataclasses import dataclass

from headrace.errors import HeadraceError
from headrace.ops.base import Op
from headrace.schema import Schema
from headrace.table import Column, Table


@dataclass(frozen=True)
class AddTags(Op):
    """Add tags, such as "target", by which models and later selections find columns."""

    tags: Sequence[str] = ()

    keeps_values = True

    def __post_init__(self) -> None:
        tags = self.tags if isinstance(self.tags, list | tuple | set | frozenset) else [self.tags]
        if not all(isinstance(tag, str) for tag in tags):
            raise HeadraceError(f"AddTags needs a list of text tags, not {self.tags!r}.")
        object.__setattr__(self, "tags", tuple(sorted(map(str, tags))))

    def describe(self, inputs: Schema, state: None) -> Schema:
        return Schema(column.with_tags(*self.tags) for column in inputs)

    def apply(self, inputs: Table, state: None) -> dict[str, Column]:
        return inputs.columns
