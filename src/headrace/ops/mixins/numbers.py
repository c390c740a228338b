"""The mixin of ops that compute with their inputs, and the step that gives them decimals as numbers."""

from headrace.ops.base import Op, Unit
from headrace.ops.mixins.ids import KeepsIds
from headrace.schema import Schema
from headrace.table import Column, Table
from headrace.table.numbers import as_numbers, number_schema


class ReadsNumbers(Op):
    """An op that gets decimals as int64 or float64, and Spark's vectors as lists."""

    def number_columns(self, own: Schema, others: Unit) -> Unit:
        """Which inputs of one unit to convert, among its `own` and the `others` that it also reads."""
        return tuple(own.names)


class AsNumbers(KeepsIds):
    """The step that a plan puts before such an op, for each column that needs it."""

    def describe(self, inputs: Schema, state: None) -> Schema:
        return Schema(map(number_schema, inputs))

    def apply(self, inputs: Table, state: None) -> dict[str, Column]:
        return {name: as_numbers(column, name, inputs.device) for name, column in inputs.columns.items()}
