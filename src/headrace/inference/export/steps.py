"""A fitted workflow as the few kinds of steps in export.json, which a program without Headrace can follow."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace import ops
from headrace.errors import HeadraceError
from headrace.ops.aggregates import AGGREGATIONS
from headrace.ops.arguments import setting_for
from headrace.ops.calculation import result_type
from headrace.ops.conversion import exact_in
from headrace.ops.expressions import Expression, col
from headrace.ops.mixins.ids import KeepsIds
from headrace.ops.mixins.numbers import AsNumbers
from headrace.ops.temporal import TemporalOp
from headrace.runtime.device import CPU
from headrace.schema import Schema, dtype_from_json, is_list_type
from headrace.table import Table
from headrace.table.arrow import to_arrow
from headrace.table.dtypes import is_numeric, is_text
from headrace.table.groups import Groups
from headrace.workflow.evaluation import inputs_in_use, outputs_in_use
from headrace.workflow.plan import Step, Value, steps_behind, values_behind

TABLES = "tables"

_LOGIC = {"&": "and_kleene", "|": "or_kleene", "not": "invert", "is_null": "is_null"}
_COMPARISONS = {
    "==": "equal",
    "!=": "not_equal",
    "<": "less",
    "<=": "less_equal",
    ">": "greater",
    ">=": "greater_equal",
}
_ELSEWHERE = "Compute that column before the rows reach Headrace and train again, or use `headrace serve`."


class _UnsupportedError(Exception):
    """No step expresses an op, or its `setting` for one `output`."""

    def __init__(self, setting: str = "", output: Value | None = None) -> None:
        self.setting, self.output = setting, output


class ExportedSteps:
    """The `steps` that make some values of a plan from its `raw` columns, and their `tables` by file name.

    `examples` are typical values of raw columns, as tables whose rows belong together.
    """

    def __init__(self, wanted: Sequence[Value]) -> None:
        self._in_use = values_behind(wanted)
        self.raw = [value for value in self._in_use if value.step is None]
        self.steps: list[dict[str, Any]] = []
        self.tables: dict[str, pa.Table] = {}
        self.examples: list[pa.Table] = []
        self.vector_lengths: dict[str, int] = {}
        self.group_keys: list[str] = []
        self._names = {value: value.name for value in self.raw}
        self._taken = set(self._names.values())
        steps = steps_behind(wanted, self._in_use)
        for step in steps:
            if isinstance(step.op, TemporalOp):
                raise HeadraceError(
                    f"The workflow's {type(step.op).__name__} cannot be exported: it looks at earlier "
                    "events, which an exported model does not follow. Use `headrace serve`, or train without "
                    "such features (--no-time-features)."
                )
        for step in steps:
            self._translate(step)

    def name_of(self, value: Value) -> str:
        """A raw column has its own name. A step's output has a new one, as several may share theirs."""
        if value not in self._names:
            names = (f"{value.name}@{number}" for number in range(1, len(self._taken) + 2))
            self._names[value] = name = next(each for each in names if each not in self._taken)
            self._taken.add(name)
        return self._names[value]

    def _translate(self, step: Step) -> None:
        outputs = []
        for value in outputs_in_use(step, self._in_use):
            origin = step.inputs[0] if isinstance(step.op, AsNumbers) else step.origin_of(value)
            if origin is not None and not step.op.changes_rows and not isinstance(step.op, ops.ListSlice):
                self._names[value] = self.name_of(origin)
            else:
                outputs.append(value)
        if not outputs:
            return
        try:
            if type(step.op) not in _TRANSLATORS:
                raise _UnsupportedError
            _TRANSLATORS[type(step.op)](self, step, outputs)
        except _UnsupportedError as error:
            setting = f" with {error.setting}" if error.setting else ""
            raise HeadraceError(
                f"The workflow's {type(step.op).__name__}{setting}, which "
                f"makes {(error.output or outputs[0]).name!r}, cannot be exported. {_ELSEWHERE}"
            ) from None

    def _add(self, op: str, inputs: Sequence[Value], outputs: Sequence[Value], **settings: Any) -> None:
        names = {"inputs": list(map(self.name_of, inputs)), "outputs": list(map(self.name_of, outputs))}
        self.steps.append({"op": op, **names, **settings})

    def _table(self, table: pa.Table) -> str:
        self.tables[name := f"{TABLES}/{len(self.tables)}.parquet"] = table
        return name

    def _lookup_table(self, keys: Sequence[Any], values: Sequence[Any]) -> str:
        names = [
            f"{kind}_{at}" for kind, each in (("key", keys), ("value", values)) for at in range(len(each))
        ]
        return self._table(pa.table([*keys, *values], names))

    def _note_examples(self, values: Sequence[Value], columns: Sequence[Any]) -> None:
        pairs = ((_raw_name(value), column) for value, column in zip(values, columns, strict=True))
        self.examples.append(pa.table({name: column for name, column in pairs if name is not None}))

    def _categorify(self, step: Step, outputs: list[Value]) -> None:
        op: Any = step.op
        layout, size = op.id_layout(step.state), len(step.state)
        if layout.buckets > 1:
            raise _UnsupportedError("num_buckets")
        keys = step.state.to_arrow().slice(0, size).drop_columns("count").columns
        table = self._lookup_table(
            [pa.chunked_array([*each.chunks, pa.nulls(1, each.type)]) for each in keys],
            [np.append(np.arange(size) + layout.first_id, layout.null_id)],
        )
        for value in outputs:
            self._add("lookup", value.sources, [value], table=table, defaults=[layout.unseen_id])
            self._note_examples(value.sources, keys)

    def _target_encoding(self, step: Step, outputs: list[Value]) -> None:
        op: Any = step.op
        sources = outputs[0].sources
        summary = Table.from_arrow(step.state.all_rows(), CPU)
        keys = [summary[name] for name in op.summary_keys(summary)[: len(sources)]]
        groups = Groups(keys)
        distinct = {each.name: groups.first(key).expanded() for each, key in zip(sources, keys, strict=True)}
        rates = op.apply(Table(distinct, len(groups.offsets) - 1, CPU), step.state)
        means = dict(
            zip(
                rates, (op.findings(step.state)[f"mean of {each}"] for each in op.binding.others), strict=True
            )
        )
        columns = [to_arrow(each) for each in distinct.values()]
        table = self._lookup_table(columns, [to_arrow(rates[value.name]) for value in outputs])
        defaults = [means[value.name] if op.target_mean is None else op.target_mean for value in outputs]
        self._add("lookup", sources, outputs, table=table, defaults=defaults)
        self._note_examples(sources, columns)

    def _join(self, step: Step, outputs: list[Value]) -> None:
        op: Any = step.op
        if op.changes_rows:
            raise _UnsupportedError("how='inner' or a key that its table repeats")
        sources = [inputs_in_use(step, self._in_use)[name] for name in op.on]
        keys, values = [op.df_ext[name] for name in op.on_ext], [op.df_ext[each.name] for each in outputs]
        # Parquet cannot hold a null among lists of a fixed size.
        values = [
            each.cast(pa.large_list(each.type.value_type)) if is_list_type(each.type) else each
            for each in values
        ]
        self._add(
            "lookup", sources, outputs, table=self._lookup_table(keys, values), defaults=[None] * len(values)
        )
        self._note_examples(sources, keys)

    def _normalize(self, step: Step, outputs: list[Value]) -> None:
        self._scale(step, outputs, step.state.mean, step.state.std or 1.0)

    def _normalize_min_max(self, step: Step, outputs: list[Value]) -> None:
        op: Any = step.op
        lowest, highest = (op.findings(step.state)[end] or 0 for end in ("min", "max"))
        if lowest == highest:
            raise _UnsupportedError("a constant column")
        self._scale(step, outputs, lowest, highest - lowest)

    def _scale(self, step: Step, outputs: list[Value], centre: float, spread: float) -> None:
        dtype = f"float{outputs[0].schema.value_dtype.bit_width}"
        self._add("scale", step.inputs, outputs, subtract=centre, divide=spread, type=dtype)
        if step.inputs[0].origin.step is None:
            self._note_examples(step.inputs, [centre + spread * np.linspace(-2, 2, 17)])

    def _clip(self, step: Step, outputs: list[Value]) -> None:
        op: Any = step.op
        self._add("clip", step.inputs, outputs, min=op.min_value, max=op.max_value)

    def _log(self, step: Step, outputs: list[Value]) -> None:
        self._add("log1p", step.inputs, outputs)

    def _fill(self, step: Step, outputs: list[Value]) -> None:
        op: Any = step.op
        filler = op.findings(step.state)["median"] if isinstance(op, ops.FillMedian) else op.fill_val
        for value in outputs:
            if value.name != step.inputs[0].name:
                self._compute(step.inputs, value, col(step.inputs[0].name).is_null())
            elif filler is None:
                self._names[value] = self.name_of(step.inputs[0])
            else:
                self._add("fill", step.inputs, [value], value=filler)

    def _quantile_bins(self, step: Step, outputs: list[Value]) -> None:
        bounds = step.state.rows["lowest"]
        self._bin(outputs, bounds, 0)

    def _bucketize(self, step: Step, outputs: list[Value]) -> None:
        op: Any = step.op
        self._bin(outputs, pa.array(setting_for(op.boundaries, outputs[0].name), pa.float64()), None)

    def _bin(self, outputs: list[Value], bounds: Any, missing: int | None) -> None:
        sources = outputs[0].sources
        self._add("bin", sources, outputs, table=self._table(pa.table({"bound": bounds})), missing=missing)
        if sources[0].origin.step is None:
            self._note_examples(sources, [bounds.filter(pc.is_finite(bounds))])

    def _vector(self, step: Step, outputs: list[Value]) -> None:
        op: Any = step.op
        self._add("vector", step.inputs, outputs, length=op.length)
        if (origin := step.inputs[0].origin).step is None:
            self.vector_lengths[origin.name] = op.length

    def _slice(self, step: Step, outputs: list[Value]) -> None:
        op: Any = step.op
        if op.pad:
            raise _UnsupportedError("pad=True")
        start, end = (0, op.start) if op.end is None and op.start > 0 else (op.start, op.end)
        self._add("slice", step.inputs, outputs, start=start, end=end)

    def _derive(self, step: Step, outputs: list[Value]) -> None:
        op: Any = step.op
        for value in outputs:
            self._compute(value.sources, value, op.columns[value.name])

    def _compute(self, inputs: Sequence[Value], output: Value, expression: Expression) -> None:
        self._add(
            "compute", inputs, [output], expression=_calls(expression, Schema(each.schema for each in inputs))
        )

    def _filter(self, step: Step, outputs: list[Value]) -> None:
        inputs = inputs_in_use(step, self._in_use)
        if not isinstance(step.op, ops.Filter):
            keeps: Any = reduce(Expression.__and__, (col(name).is_not_null() for name in inputs))
        elif not isinstance(keeps := step.op.f, Expression):
            raise _UnsupportedError("a function")
        # A column that only the condition reads has no output in the plan.
        made = {value.name: value for value in outputs}
        kept = [made.get(name) or Value(value.schema) for name, value in inputs.items()]
        expression = _calls(keeps, Schema(value.schema for value in inputs.values()))
        self._add("filter", list(inputs.values()), kept, expression=expression)

    def _group(self, step: Step, outputs: list[Value]) -> None:
        op: Any = step.op
        inputs = inputs_in_use(step, self._in_use)
        if not op.ascending and op.sort_cols:
            raise _UnsupportedError("ascending=False")
        places, aggregates = {name: at for at, name in enumerate(inputs)}, []
        made = {f"{name}{op.name_sep}{how}": (name, how) for name in inputs for how in AGGREGATIONS}
        for value in outputs:
            column, how = (value.name, "first") if value.name in op.groupby_cols else made[value.name]
            if how not in ("list", "first", "last", "count", "mean"):
                raise _UnsupportedError(f"the aggregation {how!r}", value)
            aggregates.append([places[column], how])
        keys, order = ([places[name] for name in names] for names in (op.keys(), op.sort_cols or ()))
        self._add("group", list(inputs.values()), outputs, keys=keys, order=order, aggregates=aggregates)
        self.group_keys += [name for key in op.keys() if (name := _raw_name(inputs[key]))]  # noqa: SIM118


_TRANSLATORS: dict[type, Callable[[ExportedSteps, Step, list[Value]], None]] = {
    ops.AsVector: ExportedSteps._vector,
    ops.Bucketize: ExportedSteps._bucketize,
    ops.Categorify: ExportedSteps._categorify,
    ops.Clip: ExportedSteps._clip,
    ops.Derive: ExportedSteps._derive,
    ops.Dropna: ExportedSteps._filter,
    ops.FillMedian: ExportedSteps._fill,
    ops.FillMissing: ExportedSteps._fill,
    ops.Filter: ExportedSteps._filter,
    ops.Groupby: ExportedSteps._group,
    ops.JoinExternal: ExportedSteps._join,
    ops.ListSlice: ExportedSteps._slice,
    ops.LogOp: ExportedSteps._log,
    ops.Normalize: ExportedSteps._normalize,
    ops.NormalizeMinMax: ExportedSteps._normalize_min_max,
    ops.QuantileBins: ExportedSteps._quantile_bins,
    ops.TargetEncoding: ExportedSteps._target_encoding,
}


def _raw_name(value: Value) -> str | None:
    """The raw column whose values it holds, with missing ones filled or not."""
    value = value.origin
    if value.step is not None and isinstance(value.step.op, KeepsIds):
        return _raw_name(value.sources[0])
    return value.name if value.step is None else None


def _calls(expression: Any, inputs: Schema) -> Any:
    """An expression as nested calls of Arrow's compute functions, where those mean just the same."""
    if not isinstance(expression, Expression):
        return expression
    operation, operands = expression.operation, expression.operands
    if operation == "col":
        if inputs[expression.setting].is_list:
            raise _UnsupportedError(f"an expression of the list {expression.setting!r}")
        return {"input": inputs.names.index(expression.setting)}
    call: dict[str, Any] = {"arguments": [_calls(each, inputs) for each in operands]}
    types = [result_type(each, inputs) for each in operands if isinstance(each, Expression)]
    if operation in _LOGIC:
        return {"call": _LOGIC[operation], **call}
    if (
        operation == "cast"
        and pa.types.is_floating(dtype := dtype_from_json(expression.setting))
        and is_numeric(types[0])
    ):
        return {"call": "cast", "type": f"float{dtype.bit_width}", **call}
    if operation in _COMPARISONS and len(types) == 1:
        (constant,) = (each for each in operands if not isinstance(each, Expression))
        if is_text(types[0]) if isinstance(constant, str) else exact_in(types[0], constant):
            return {"call": _COMPARISONS[operation], **call}
    raise _UnsupportedError(f"the expression {expression}")
