"""What ranks compare of their workflows before they share a job."""

import zlib
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.ops import Categorify
from headrace.ops.base import FittedOp
from headrace.table.dtypes import is_numeric
from headrace.workflow.graph_text import op_text
from headrace.workflow.plan import Step

_SKETCHED_IDS = 4096
_sketches: WeakKeyDictionary[Step, list[object]] = WeakKeyDictionary()


def plan_facts(steps: Sequence[Step]) -> dict[str, object]:
    """Each op with its arguments, and a sketch of its statistics."""
    facts: dict[str, object] = {}
    for step in steps:
        name = f"the workflow's op #{step.key[0]} on {', '.join(map(repr, step.key[1]))}"
        facts[name] = op_text(step.op)
        if step not in _sketches:
            _sketches[step] = _sketch(step)
        facts[f"a sketch of the statistics of {name}"] = _sketches[step]
    return facts


def _sketch(step: Step) -> list[object]:
    """It is the same on every device, which may differ in the order of groups and in a float's last bits."""
    op, state = step.op, step.state
    if isinstance(op, Categorify) and state is not None:
        ids = max(column.cardinality or 1 for column in op.describe(step.input_schema, state))
        return [
            ids,
            zlib.crc32(
                repr(
                    list(op.decode(state, np.linspace(0, ids - 1, min(ids, _SKETCHED_IDS), dtype=np.int64)))
                ).encode()
            ),
        ]
    tables = [each for field in op.arguments() if isinstance(each := getattr(op, field.name), pa.Table)]
    tables += [op.save_state(state)] if isinstance(op, FittedOp) and state is not None else []
    numbers = (
        column
        for table in tables
        for column in table.columns
        if is_numeric(column.type) and column.null_count < len(column)
    )
    return [
        *map(len, tables),
        *(pc.sum(pc.abs(column.cast(pa.float64(), safe=False))).as_py() for column in numbers),
    ]
