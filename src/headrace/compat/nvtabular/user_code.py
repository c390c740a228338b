"""Turns a script's lambdas and operators into Headrace's ops, by what they do with a sample of the rows."""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from types import FunctionType
from typing import Any

import pyarrow as pa

from headrace.compat.merlin.dag import ColumnSelector, Operator, PendingOperator, StatOperator
from headrace.compat.merlin.io import Dataset
from headrace.compat.merlin.schema import Schema, plain
from headrace.compat.nvtabular import calls
from headrace.dataset import LazyTable, dataset_of
from headrace.errors import HeadraceError
from headrace.io.frames import arrow_to_pandas
from headrace.ops import AddMetadata, FrameOp, GroupedFrameOp, LambdaOp
from headrace.ops.functions import column_of_result, known_type
from headrace.ops.graph import Apply, Join, Node, Select
from headrace.ops.mixins.user_code import ChunkProbe
from headrace.runtime.device import CPU
from headrace.schema import ColumnSchema, is_list_type
from headrace.table import Table
from headrace.workflow import Workflow
from headrace.workflow.fitted_graph import not_fitted
from headrace.workflow.function_source import nested_code
from headrace.workflow.plan import Resolution
from headrace.workflow.sample import Sample
from headrace.workflow.saved_functions import UnsavedError, function_to_json, import_name

OnFrame = Callable[[Any], Any]


class UserCode:
    """Settles the script's code in a graph over `table`. Without `may_fit`, a StatOperator is refused."""

    def __init__(self, table: LazyTable, may_fit: bool) -> None:
        self._rows, self._sample, self._may_fit = table, Sample(table), may_fit

    def of_lambda(self, node: Apply[LambdaOp]) -> Node:
        """As in NVTabular, the results have the types that the function gives them."""
        op, outputs = node.op, self._columns_at(node)
        if not outputs or (rows := self._sample.inputs_of(node)) is None:
            return node
        function = partial(calls.each_column, op.f, op.takes_frame, outputs.names)
        dtypes = {column.name: column.dtype for column in outputs}
        dtypes |= _types_of(function, rows, outputs.names, {} if op.dtype is None else dtypes)
        if not _needs_other_rows(function, dtypes, rows):
            return replace(node, op=replace(op, dtype=dtypes))
        label = f"LambdaOp({op.label or getattr(op.f, '__name__', '')}) on {', '.join(map(repr, dtypes))}"
        made = _on_all_rows(self._with_dependencies(node), rows.column_names[0], function, dtypes, label)
        return made >> AddMetadata(op.tags or (), op.properties)

    def of_operator(self, node: Apply[PendingOperator]) -> Node:
        operator, inputs = node.op.operator, self._with_dependencies(node)
        schema, groups = (
            self._columns_at(inputs),
            Resolution(inputs, self._rows.schema).groups_at(node.parent),
        )
        own = ColumnSelector(
            [[each.name for each in group] if group[1:] else group[0].name for group in groups]
        )
        selector = operator.compute_selector(
            schema, own, own, ColumnSelector(schema.without(own.names).names)
        )
        if isinstance(operator, StatOperator):
            self._fit_operator(operator, selector, inputs)
        outputs = [plain(column) for column in operator.compute_output_schema(schema, selector, None)]
        function = partial(calls.transformed, operator, selector.grouped_names)
        given = {column.name: column.dtype for column in outputs if not pa.types.is_null(column.value_dtype)}
        dtypes = {
            each.name: schema[each.name].dtype if each.name in schema else pa.float64() for each in outputs
        }
        dtypes |= given
        if (rows := self._sample.inputs_of(Apply(inputs, FrameOp(function, dtypes)))) is not None:
            _refuse_other_rows(function, rows, operator.label)
            dtypes |= _types_of(function, rows, list(dtypes), given)
        if rows is not None and _needs_other_rows(function, dtypes, rows):
            return annotated(_on_all_rows(inputs, schema.names[0], function, dtypes, operator.label), outputs)
        return annotated(inputs >> FrameOp(function, dtypes), outputs)

    def _columns_at(self, node: Node) -> Schema:
        return Schema(value.schema for value in Resolution(node, self._rows.schema).values_at(node))

    def _with_dependencies(self, node: Apply[Any]) -> Node:
        if not isinstance(wanted := node.op.also_reads(), Node):
            own = self._columns_at(node.parent)
            wanted = Select(node.parent.rows_from, tuple(name for name in wanted if name not in own))
        return Join((node.parent, wanted))

    def _fit_operator(self, operator: StatOperator, selector: ColumnSelector, inputs: Node) -> None:
        if not self._may_fit:
            raise not_fitted(f": {operator.label} needs statistics")
        rows = Workflow(inputs).fit_transform(dataset_of(self._rows, like=Dataset.__new__(Dataset)))
        operator.clear()
        statistics = operator.fit(selector, rows.repartition(partition_size="256MB").to_ddf())
        operator.fit_finalize(import_module("dask").compute(statistics, scheduler="synchronous")[0])


def annotated(node: Node, columns: Sequence[ColumnSchema]) -> Node:
    """These columns of the node, with their tags and properties added."""
    return Join(tuple(node[each.name] >> AddMetadata(list(each.tags), each.properties) for each in columns))


def portable(node: Node) -> Node:
    """The node, with an operator's class and attributes as functions and values that can be saved."""
    if (arguments := _arguments_to(calls.transformed, node)) is None:
        return node
    assert isinstance(node, Apply)
    operator, selected = arguments
    kind = type(operator)
    base = next(each for each in kind.__mro__ if import_name(each) and issubclass(each, Operator))
    for name, value in vars(operator).items():
        try:
            function_to_json(partial(id, value))
        except UnsavedError as error:
            raise HeadraceError(
                f"The operator {operator.label} cannot be saved: its attribute {name!r} is a "
                f"{type(value).__name__} that is not plain data. Keep numbers, text, lists, dicts, arrays or "
                "Series in it, and join a table with JoinExternal."
            ) from error
    members = _members_to_save([each for each in kind.__mro__ if each not in base.__mro__])
    parts = partial(calls.transformed_by_parts, kind.__name__, base, members, vars(operator), selected)
    return replace(node, op=replace(node.op, f=parts))


def refuse_saved_statistics(node: Node) -> None:
    if (arguments := _arguments_to(calls.transformed_by_parts, node)) and issubclass(
        arguments[1], StatOperator
    ):
        raise HeadraceError(
            f"The loaded workflow has only the transform of {arguments[0]}, and so cannot be fitted again. "
            "Build its graph anew, and fit that."
        )


def _arguments_to(call: Callable[..., Any], node: Node) -> tuple[Any, ...] | None:
    function = getattr(node.op, "f", None) if isinstance(node, Apply) else None
    return function.args if isinstance(function, partial) and function.func is call else None


def _members_to_save(classes: Sequence[type]) -> calls.Members:
    """All but those that only describe or fit the operator, unless the others name them."""
    members: dict[str, tuple[Any, Any]] = {}
    for name, member in ((name, each) for kind in reversed(classes) for name, each in vars(kind).items()):
        if isinstance(member, property):
            members[name] = property, member.fget
        elif isinstance(member, staticmethod | classmethod):
            members[name] = type(member), member.__func__
        elif not (name.startswith("__") or inspect.isdatadescriptor(member)):
            members[name] = None, member
    kept = [name for name in members if name == "transform" or not hasattr(StatOperator, name)]
    for name in kept:
        if isinstance(function := members[name][1], FunctionType):
            named = {each for code in nested_code(function.__code__) for each in code.co_names}
            kept += sorted(named & members.keys() - set(kept))
    return {name: members[name] for name in kept}


def _refuse_other_rows(function: OnFrame, rows: pa.Table, label: str) -> None:
    count = len(rows)
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        count = function(arrow_to_pandas(rows).copy()).shape[0]
    if count != len(rows):
        raise HeadraceError(
            f"{label}'s transform gave {count} rows for {len(rows)}, and must give one for each. Drop rows "
            "with Filter, combine them with Groupby, and add them with JoinExternal."
        )


def _types_of(
    function: OnFrame, rows: pa.Table, names: Sequence[str], given: Mapping[str, pa.DataType]
) -> dict[str, pa.DataType]:
    """The `given` type of each result that fits it, and else its own. The real pass reports any failure."""
    found = {}
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        result = function(arrow_to_pandas(rows).copy())
        for name in names:
            array = column_of_result(result[name], len(rows), "", name)
            if (dtype := known_type(array)) is None:
                continue
            found[name] = dtype
            if (wanted := given.get(name)) is not None:
                with suppress(pa.ArrowException):
                    wanted = pa.list_(wanted) if is_list_type(dtype) and not is_list_type(wanted) else wanted
                    found[name] = array.cast(wanted).type
    return found


def _needs_other_rows(function: OnFrame, dtypes: Mapping[str, pa.DataType], rows: pa.Table) -> bool:
    compute = partial(FrameOp(function, dtypes).apply, state=None)
    with warnings.catch_warnings(action="ignore"):
        return ChunkProbe().finds_dependence(None, Table.from_arrow(rows, CPU), compute)


def _on_all_rows(
    inputs: Node, any_column: str, function: OnFrame, dtypes: Mapping[str, pa.DataType], label: str
) -> Node:
    warnings.warn(
        f"The result of {label} for one row depends on the others. So it gets all the rows at once, in "
        "memory, as if NVTabular had one partition. In other data, a row gets another value.",
        stacklevel=2,
    )
    key = inputs[any_column] >> FrameOp(calls.one_key, {calls.ONE_KEY: pa.int8()})
    return (inputs + key) >> GroupedFrameOp(function, dtypes, by=calls.ONE_KEY)
