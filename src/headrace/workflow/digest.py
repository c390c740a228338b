"""A digest of all that a plan's outputs depend on: its ops, their wiring and their statistics."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from headrace.errors import HeadraceError
from headrace.io.fingerprint import fields_of, table_digest
from headrace.io.fingerprint_v1 import op_arguments
from headrace.ops.base import FittedOp, Op
from headrace.ops.temporal.past import Past
from headrace.runtime.device import device_scope
from headrace.workflow.graph_text import op_text
from headrace.workflow.plan import Plan, Step, Value
from headrace.workflow.saved_functions import digests_of, functions_of
from headrace.workflow.saved_ops import OpWriter


def plan_digest(
    plan: Plan, device: torch.device, describe_user_code: Callable[[Op], object] = lambda op: None
) -> str | None:
    """None if the plan runs a user's code, which may change under one name, unless that is described."""
    with device_scope(device):
        steps = [_described(step, describe_user_code) for step in plan.steps]
    if None in steps:
        return None
    outputs = [_origin(value) for value in plan.outputs.values()]
    return hashlib.sha256(json.dumps([steps, outputs], default=str).encode()).hexdigest()


def _described(step: Step, describe_user_code: Callable[[Op], object]) -> list[Any] | None:
    # An argument that is a node needs no place here: its columns are among the step's inputs.
    op, writer = step.op, OpWriter(defaultdict(int))
    saved: Any = _built_in(op, writer) or describe_user_code(op)
    if saved is None:
        return None
    tables = writer.tables + ([op.save_state(step.state)] if isinstance(op, FittedOp) else [])
    # The rows of a fit have no past but each other.
    if isinstance(past := step.state, Past) and not op.binding.on_fitted_rows:
        saved = [saved, past.given, [events.checksum() for events in (past.saved, *past.recent)]]
    return [step.key, saved, op.binding, list(map(_origin, step.inputs)), list(map(table_digest, tables))]


def by_name_or_source(op: Op) -> object:
    """What can be imported is known by its name, and another function by its source and captured values."""
    digests = [digest for function in functions_of(op) for _, digest in digests_of(function)]
    return [op_text(op), digests] if digests else op_text(op)


def _built_in(op: Op, writer: OpWriter) -> dict[str, Any] | None:
    if not type(op).__module__.startswith("headrace.") or functions_of(op):
        return None
    try:
        saved = writer.to_json(op)
    except HeadraceError:
        return None
    kept = op_arguments(saved["op"], fields_of(op)) if op.arguments() else {}
    return saved | {
        "arguments": {name: saved["arguments"][name] for name in kept if name in saved["arguments"]}
    }


def _origin(value: Value) -> list[Any]:
    return [value.step and value.step.key, value.name, value.schema.dtype]
