"""Ops that compute columns from the user's expressions and functions."""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from headrace.errors import HeadraceError
from headrace.io.frames import arrow_to_pandas
from headrace.ops.arguments import columns_in, dtypes_in, names_in, properties_in
from headrace.ops.base import JointOp, Unit
from headrace.ops.calculation import calculate, result_type
from headrace.ops.expressions import Expression
from headrace.ops.graph import Columns, Node, op_for
from headrace.ops.mixins.user_code import RunsUserCode
from headrace.schema import ColumnSchema, Schema, as_dtype, is_list_type
from headrace.table import Column, Table
from headrace.table.arrow import from_arrow
from headrace.table.dtypes import is_bytes, is_fixed_bytes, is_opaque, is_time


@dataclass(frozen=True, eq=False, init=False)
class Derive(JointOp):
    """New columns from expressions, by keyword or in a dict: `Derive(area=hr.col("w") * hr.col("h"))`.

    >>> from headrace import Workflow, col
    >>> rows = pa.table({"w": [2, 3], "h": [4, None]})
    >>> Workflow(["w", "h"] >> Derive(area=col("w") * col("h"))).transform(rows).to_pydict()
    {'area': [8, None]}
    """

    columns: Mapping[str, Expression]

    def __init__(
        self, columns: Mapping[str, Expression] | Expression | None = None, **named: Expression
    ) -> None:
        # An output may be named "columns" too.
        given = (
            {**columns, **named}
            if isinstance(columns, Mapping)
            else named
            if columns is None
            else {"columns": columns, **named}
        )
        if not given or not all(
            isinstance(name, str) and isinstance(each, Expression) for name, each in given.items()
        ):
            raise HeadraceError(
                f"Derive needs named expressions, such as Derive(y=hr.col('x') + 1), not {given}."
            )
        self._settle("columns", given)

    def also_reads(self) -> Unit:
        return tuple(name for each in self.columns.values() for name in each.columns)

    def sources(self, output: str, inputs: Unit) -> Unit:
        return self.columns[output].columns

    def describe(self, inputs: Schema, state: None) -> Schema:
        return Schema(ColumnSchema(name, result_type(each, inputs)) for name, each in self.columns.items())

    def apply(self, inputs: Table, state: None) -> dict[str, Column]:
        return {
            name: calculate(each, inputs)
            for name, each in self.columns.items()
            if all(column in inputs.columns for column in each.columns)
        }


@dataclass(frozen=True, eq=False)
class LambdaOp(RunsUserCode):
    """Apply a function to each column, on the host. An expression in Derive is much faster.

    Args:
        f: It gets some rows of one column as a pandas Series, and if it takes two arguments also the
            frame of all the op's columns. It returns a value for each row, and must treat each row on its
            own: there is a warning if its result is found to depend on the chunk.
        dependency: More columns for that frame.
        label: A name for the op.
        dtype: The type of the result, or a dict of them by column. By default, the one that `f` gives on
            made-up rows, or on a sample of the fit's rows if those results do not fit it.
        tags, properties: Added to the result.

    >>> from headrace import Workflow
    >>> rows = pa.table({"name": ["Mug", "CUP"]})
    >>> Workflow(["name"] >> LambdaOp(lambda names: names.str.lower())).transform(rows).to_pydict()
    {'name': ['mug', 'cup']}
    """

    f: Callable[..., Any]
    dependency: "Columns | None" = None
    label: str | None = None
    dtype: Any = None
    tags: Sequence[str] | None = None
    properties: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if not callable(self.f) or _required_arguments(self.f) > 2:
            raise HeadraceError(
                f"LambdaOp needs a function of a column, or of a column and a frame, not {self.f!r}. "
                "An expression goes in ops.Derive."
            )
        self._settle("dependency", columns_in("LambdaOp's dependency", self.dependency))
        if isinstance(self.dtype, Mapping):
            self._settle("dtype", dtypes_in("LambdaOp's dtype", self.dtype))
        elif self.dtype is not None:
            self._settle("dtype", as_dtype(self.dtype, "LambdaOp's dtype"))
        self._settle("tags", names_in("LambdaOp's tags", self.tags))
        self._settle("properties", properties_in("LambdaOp's properties", self.properties))

    def units(self, groups: Sequence[Unit]) -> list[Unit]:
        units = super().units(groups)
        return [tuple(dict.fromkeys(name for (name,) in units))] if self.takes_frame else units

    def also_reads(self) -> Node | Unit:
        assert isinstance(self.dependency, Node | tuple)
        return self.dependency

    def describe(self, inputs: Schema, state: None) -> Schema:
        # As in NVTabular, a dependency is not an output even if it is among the op's columns.
        own = inputs.select(name for name in self.binding.columns if name not in self.binding.others)
        outputs = Schema(
            replace(column, dtype=self._result_type(column, inputs), cardinality=None)
            .with_tags(*self.tags or ())
            .with_properties(self.properties or {})
            for column in own
        )
        self._settle("_outputs", outputs)
        return outputs

    def apply(self, inputs: Table, state: None) -> dict[str, Column]:
        outputs = self._computed(inputs)
        self._warn_if_chunk_matters(inputs, self._computed, self.label or getattr(self.f, "__name__", None))
        return outputs

    def tells_apart(self, inputs: Schema, name: str, dtype: pa.DataType) -> bool:
        """Whether the same whole number in another `dtype` gives another result, as `astype(str)` does."""
        sample = pa.table({each.name: _made_up(each.dtype) for each in inputs})
        other = sample.set_column(sample.column_names.index(name), name, _made_up(dtype))
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            first, second = (
                [self._call(arrow_to_pandas(rows), column.name) for column in vars(self)["_outputs"]]
                for rows in (sample, other)
            )
            return any(is_bytes(one.type) and one != two for one, two in zip(first, second, strict=True))
        return False

    def types_on(
        self, rows: pa.Table, names: Sequence[str], *, only_misfits: bool = False
    ) -> dict[str, pa.DataType]:
        """The types of the results for some columns of real rows, where those show one.

        `only_misfits` leaves out the results that fit the type which the op would give them anyway.
        """
        frame, inputs, found = arrow_to_pandas(rows), Schema.from_arrow(rows.schema), {}
        for name in names:
            with suppress(Exception), warnings.catch_warnings(action="ignore"):
                array = self._call(frame, name)
                fits = self._cast(array, name, self._result_type(inputs[name], inputs)) is not None
                if not (fits and only_misfits) and (dtype := known_type(array)) is not None:
                    found[name] = dtype
        return found

    def _computed(self, inputs: Table) -> dict[str, Column]:
        frame, outputs = as_pandas(inputs), {}
        for column in vars(self)["_outputs"]:
            array = self._call(frame, column.name) if inputs.num_rows else pa.array([], column.dtype)
            if (cast := self._cast(array, column.name, column.dtype)) is None:
                raise HeadraceError(
                    f"LambdaOp's function gave {array.type} for {column.name!r}, which does not fit the "
                    f"type {column.dtype}. Give the right one with LambdaOp(f, dtype=...)."
                )
            outputs[column.name] = from_arrow(cast, inputs.device)
        return outputs

    @property
    def takes_frame(self) -> bool:
        return _required_arguments(self.f) == 2

    def _call(self, frame: Any, name: str) -> pa.Array:
        result = self.f(frame[name].copy(), frame.copy()) if self.takes_frame else self.f(frame[name].copy())
        return column_of_result(result, len(frame), "LambdaOp's function", name)

    def _given_type(self, name: str) -> pa.DataType | None:
        return self.dtype.get(name) if isinstance(self.dtype, dict) else self.dtype

    def _cast(self, array: pa.Array, name: str, dtype: pa.DataType) -> pa.Array | None:
        """The array in `dtype`, or None. An inferred type may not change the kind, as text to numbers."""
        found, wanted = (_column_of(each).value_dtype for each in (array.type, dtype))
        alike = all(is_kind(found) == is_kind(wanted) for is_kind in (is_bytes, is_time, pa.types.is_boolean))
        may_cast = alike or self._given_type(name) is not None or found == pa.null()
        try:
            return array.cast(dtype) if may_cast else None
        except pa.ArrowException:
            return None

    def _result_type(self, column: ColumnSchema, inputs: Schema) -> pa.DataType:
        if (given := self._given_type(column.name)) is not None:
            return given
        sample = pa.table({each.name: _made_up(each.dtype) for each in inputs})
        # The function may well reject made-up values. If it is at fault, the real rows will show that.
        for rows in (sample, sample[:0]):
            with suppress(Exception), warnings.catch_warnings(action="ignore"):
                if (dtype := known_type(self._call(arrow_to_pandas(rows), column.name))) is not None:
                    return dtype
        return column.dtype


op_for.register(Callable, LambdaOp)  # type: ignore[call-overload]


def as_pandas(table: Table) -> Any:
    return arrow_to_pandas(table.to_arrow())


def column_of_result(result: Any, rows: int, culprit: str, name: str) -> pa.Array:
    """What a user's function gave for a frame of so many rows, in the order of that frame's index."""
    if hasattr(result, "sort_index"):
        result = result.sort_index()
    try:
        array = pa.array(result, from_pandas=True)
    except (pa.ArrowException, TypeError, OverflowError) as error:
        raise HeadraceError(
            f"{culprit} gave no column for {name!r}: {error}. Return a Series of one type."
        ) from error
    if len(array) != rows:
        raise HeadraceError(
            f"{culprit} gave {len(array)} values for {rows} rows of column {name!r}. "
            "Return one for each row, and drop rows with ops.Filter."
        )
    return array


def known_type(array: pa.Array) -> pa.DataType | None:
    """The type of a column that holds the array, or None if it has only untyped nulls."""
    column = _column_of(array.type)
    return None if pa.types.is_null(column.value_dtype) else column.dtype


def _column_of(dtype: pa.DataType) -> ColumnSchema:
    return Schema.from_arrow(pa.schema([("result", dtype)]))["result"]


def _required_arguments(function: Callable[..., Any]) -> int:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return 1
    return sum(each.kind <= each.POSITIONAL_OR_KEYWORD and each.default is each.empty for each in parameters)


def _made_up(dtype: pa.DataType, rows: int = 2) -> pa.Array:
    if is_opaque(dtype) or is_fixed_bytes(_column_of(dtype).value_dtype) or pa.types.is_null(dtype):
        return pa.nulls(rows, dtype)
    if is_list_type(dtype):
        return pa.FixedSizeListArray.from_arrays(_made_up(dtype.value_type, 2 * rows), 2)
    if is_time(dtype):
        return pa.array([0] * rows, f"int{dtype.bit_width}").view(dtype)
    return pa.array(["1" if is_bytes(dtype) else 1] * rows).cast(dtype)
