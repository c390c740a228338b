"""What ranks compare of their workflows before they share a job."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from headrace.distributed.user_code import settings_of
from headrace.kernels.hashing import Keys
from headrace.ops import Categorify
from headrace.ops.base import Op, StatefulOp
from headrace.ops.temporal import JoinAsOf, TemporalOp
from headrace.runtime.device import CPU
from headrace.schema import is_list_type
from headrace.table.arrow import from_arrow
from headrace.table.dtypes import is_opaque
from headrace.table.events import TIME, WORD
from headrace.table.keys import as_keys, buckets, hash_keys, key_type
from headrace.workflow.graph_text import op_text
from headrace.workflow.plan import Step
from headrace.workflow.saved_functions import functions_of

_MAX_COMPARED_IDS = 1 << 18
_SKETCHED_ROWS = 1 << 16
_PRIME = 2**31 - 1
_sketches: WeakKeyDictionary[Step, list[object]] = WeakKeyDictionary()


def plan_facts(steps: Sequence[Step]) -> dict[str, object]:
    """Each op with its arguments and any code of the user's, and a sketch of its tables and statistics."""
    facts: dict[str, object] = {}
    for step in steps:
        op, name = step.op, f"the workflow's op #{step.key[0]} on {', '.join(map(repr, step.key[1]))}"
        # The arguments of a user's op may print as an address or with a device.
        facts[name] = op_text(op) if _is_built_in(op) else type(op).__name__
        facts |= {f"{setting} in {name}": value for setting, value in _user_settings(op).items()}
        if step not in _sketches:
            _sketches[step] = (
                [_sketch_of_versions(op)]
                if isinstance(op, JoinAsOf)
                else list(map(_sketch, _tables_of(step)))
            )
        facts[f"a sketch of the tables and the statistics of {name}"] = _sketches[step]
    return facts


def _is_built_in(op: Op) -> bool:
    return type(op).__module__.startswith("headrace.")


def _user_settings(op: Op) -> dict[str, str]:
    code: list[object] = [*functions_of(op)]
    if not _is_built_in(op):
        code += [op, *([type(op).transform] if hasattr(type(op), "transform") else [])]  # type: ignore[attr-defined]
    return {name: value for each in code for name, value in settings_of(each).items()}


def _tables_of(step: Step) -> list[pa.Table]:
    """Where the order of a table's rows gives ids, the table has their numbers too."""
    op, state, given = step.op, step.state, []
    for value in (getattr(op, field.name) for field in op.arguments()):
        values = [value[key] for key in sorted(value, key=str)] if isinstance(value, dict) else [value]
        given += [each for each in values if isinstance(each, pa.Table)]
    if isinstance(op, TemporalOp) and state is not None:
        first = op.save_state(state).select([WORD, TIME, *op.stored_names]).slice(0, _MAX_COMPARED_IDS)
        return [first, pa.table({"events": [len(state)]})]
    if not isinstance(op, Categorify):
        return given + ([op.save_state(state)] if isinstance(op, StatefulOp) and state is not None else [])
    tables = [table.append_column("\0id", [np.arange(len(table))]) for table in given]
    if state is not None and len(state):
        places = np.linspace(0, len(state) - 1, min(len(state), _MAX_COMPARED_IDS), dtype=np.int64)
        columns = [places + op.id_layout(state).first_id, *state.keys_at(places)]
        tables.append(pa.table(columns, names=list(map(str, range(len(columns))))))
    return tables


def _sketch_of_versions(op: JoinAsOf) -> list[object]:
    """It is the same whether a rank's budget lets it hold the table, or it has sorted it on disk."""
    table = op.table if isinstance(op.table, pa.Table) else op.table.to_arrow()
    sketches: list[Any] = []
    for first in range(0, len(table), _SKETCHED_ROWS):
        rows = table.slice(first, _SKETCHED_ROWS)
        # Those that match nothing are left out, as the sort may have dropped them.
        can_match = np.ones(len(rows), np.bool_)
        for name in op.also_reads():
            can_match &= ~rows[name].is_null(nan_is_null=True).to_numpy()
        if pa.types.is_floating(rows[op.time].type):
            can_match &= np.isfinite(rows[op.time].to_numpy())
        sketches.append(_sketch(rows, can_match))
    return [sum(each) for each in zip(*sketches, strict=True)]


def _sketch(table: pa.Table, counted: NDArray[np.bool_] | None = None) -> list[object]:
    """It is the same on every device, which may differ in the order of groups and in a float's last bits.

    Each row's other values give it a hash, which weighs its floats. The sketches of a table's parts add
    up to its own.
    """
    hashes, floats = np.ones(len(table), np.int64), []
    for column in table.columns if len(table) else ():
        values, rows = column.combine_chunks(), np.arange(len(table))
        if is_list_type(values.type):
            values, rows = values.flatten(), rows.repeat(pc.list_value_length(values).fill_null(0).to_numpy())
        values = values.dictionary_decode() if isinstance(values, pa.DictionaryArray) else values
        if pa.types.is_floating(values.type):
            numbers = values.cast(pa.float64()).to_numpy(zero_copy_only=False)
            floats.append((np.nan_to_num(numbers, posinf=1, neginf=-1), rows))
        elif not (is_opaque(values.type) or pa.types.is_nested(values.type)):
            if not values.null_count and not is_list_type(column.type):
                hashes += _hashes(values)
            elif values.null_count < len(values):
                present = rows[values.is_valid().to_numpy(zero_copy_only=False)]
                np.add.at(hashes, present, _hashes(values.drop_null()))
            hashes = (hashes % _PRIME) ** 2 % _PRIME
    counted = np.ones(len(table), np.bool_) if counted is None else counted
    weights = (1 + hashes / _PRIME) * counted
    # A plain sum could cancel, and magnitudes alone would hide a sign.
    sums = (float(weights[rows] @ (np.abs(numbers) + numbers / 2)) for numbers, rows in floats)
    return [int(counted.sum()), int(hashes[counted].sum()), *sums]


def _hashes(values: pa.Array) -> NDArray[np.int64]:
    keys = as_keys(from_arrow(values, CPU).expanded(), key_type(values.type))[0]  # type: ignore[arg-type]
    return buckets(Keys(hash_keys(keys).words), _PRIME).numpy()
