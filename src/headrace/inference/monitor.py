"""Watching the rows of a prediction for signs that they are not like those of training.

A model gives a plausible score even to a row whose ids it has never seen, or whose columns are empty. So a
prediction counts both, and warns once at its end.
"""

import math
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from headrace.loader import Batch, Ragged
from headrace.ops import Categorify
from headrace.schema import Schema
from headrace.table import Opaque, Table
from headrace.table.ordering import present_rows
from headrace.workflow.plan import Plan

# In fewer rows, a new user or an empty field is ordinary.
_MIN_ROWS = 10
# A rate is alarming once it has come this share of the way from what training expects to 100%.
_ALARMING_SHARE = 0.25
_SAMPLED_VALUES = 1 << 14
_NAMES_SHOWN = 12
_SHORT_LIST = 512


@dataclass
class InputCounts:
    """What some rows held, by column. Counts of different rows add up."""

    rows: int = 0
    ids: Counter[str] = field(default_factory=Counter)
    """The ids that are not null. In a long chunk they are estimated from an even sample."""
    unseen: Counter[str] = field(default_factory=Counter)
    with_values: set[str] = field(default_factory=set)

    def add(self, other: "InputCounts") -> None:
        self.rows += other.rows
        self.ids.update(other.ids)
        self.unseen.update(other.unseen)
        self.with_values |= other.with_values


class _IdColumn(NamedTuple):
    null_id: int
    unseen_ids: range
    expected_rate: float


class InputMonitor:
    """Counts unseen ids among a model's `features`, and nulls in the columns `watched`. It never changes."""

    def __init__(self, plan: Plan, features: Schema, watched: Sequence[str]) -> None:
        self._watched, self._ids = watched, dict[str, _IdColumn]()
        self._raw_behind = {name: plan.needs([name]) for name in features.names}
        for name in features.names:
            step = plan.outputs[name].origin.step
            # Where no value was frequent enough for an id, all were unseen in training too.
            if step and isinstance(step.op, Categorify) and len(step.state):
                layout = step.op.id_layout(step.state)
                unseen = range(layout.unseen_id, layout.unseen_id + layout.buckets)
                self._ids[name] = _IdColumn(layout.null_id, unseen, step.op.expected_unseen_rate(step.state))
        self._flat = tuple(name for name in self._ids if not features[name].is_list)
        self._groups = [
            (names, np.array([_bounds(self._ids[name]) for name in names]).T)
            for names in [self._flat, *[(name,) for name in self._ids if name not in self._flat]]
            if names
        ]

    def count_chunk(self, batch: Batch, chunk: Table | None) -> InputCounts:
        """Without the raw `chunk`, as after a Groupby, a column has values if a feature made from it has."""
        counts = self._count_ids(batch, batch.num_rows if chunk is None else chunk.num_rows)
        if chunk is None:
            filled = [
                name
                for name in self._raw_behind
                if (counts.ids[name] if name in self._ids else not _values(batch, name).isnan().all())
            ]
            counts.with_values = {raw for name in filled for raw in self._raw_behind[name]}
            return counts
        masks = {
            name: None if isinstance(chunk[name], Opaque) else present_rows(chunk[name])
            for name in self._watched
        }
        counts.with_values = {name for name, mask in masks.items() if mask is None and chunk.num_rows}
        if masked := {name: mask.any() for name, mask in masks.items() if mask is not None}:
            found = torch.stack(list(masked.values())).tolist()
            counts.with_values |= {name for name, has_values in zip(masked, found, strict=True) if has_values}
        return counts

    def count_frame(self, batch: Batch, arrays: Mapping[str, pa.Array], rows: int) -> InputCounts | None:
        """None for rows that are plainly ordinary, which is quick to tell."""
        if rows < _MIN_ROWS and (not self._ids or any(map(partial(self._has_known_id, batch), self._ids))):
            return None
        if (
            not self._may_have_unseen(batch)
            and all(map(_has_values, arrays.values()))
            and all(name in arrays for name in self._watched)
        ):
            return None
        counts = self._count_ids(batch, rows)
        counts.with_values = {name for name, array in arrays.items() if _has_values(array)}
        return counts

    def warn(self, counts: InputCounts) -> None:
        """In a few rows, it takes for a warning that no id at all is known."""
        is_all_unseen = 0 < counts.unseen.total() == counts.ids.total()
        if counts.rows < _MIN_ROWS and not is_all_unseen:
            return
        findings = []
        if rates := [
            f"{name!r} ({counts.unseen[name] / counts.ids[name]:.0%})"
            for name in self._ids
            if counts.ids[name] and (is_all_unseen or self._is_alarming(name, counts))
        ]:
            findings.append(f"Many ids were not seen in training: {_listed(rates)}.")
        if empty := [f"{name!r} (100%)" for name in self._watched if name not in counts.with_values]:
            findings.append(f"Some columns are null in every row: {_listed(empty)}.")
        if findings:
            warnings.warn(
                f"{' '.join(findings)} The predictions may mean little. Check that these columns hold the "
                "same kind of values as in training, or train on newer data.",
                stacklevel=4,
            )

    def _is_alarming(self, name: str, counts: InputCounts) -> bool:
        expected, ids = self._ids[name].expected_rate, counts.ids[name]
        limit = expected + _ALARMING_SHARE * (1 - expected) + 1 / math.sqrt(ids)
        return ids >= _MIN_ROWS and counts.unseen[name] / ids >= min(1.0, limit)

    def _may_have_unseen(self, batch: Batch) -> bool:
        """Only for the one list of a session's items is it quicker to tell than to count."""
        if len(self._ids) != 1 or self._flat:
            return bool(self._ids)
        ((name, column),) = self._ids.items()
        values = _values(batch, name)
        return len(values) > _SHORT_LIST or any(map(column.unseen_ids.__contains__, values.tolist()))

    def _has_known_id(self, batch: Batch, name: str) -> bool:
        column = self._ids[name]
        return any(
            each not in (0, column.null_id) and each not in column.unseen_ids
            for each in _values(batch, name).tolist()
        )

    def _count_ids(self, batch: Batch, rows: int) -> InputCounts:
        counts = InputCounts(rows)
        if not self._ids:
            return counts
        # All the flat columns are counted as one matrix, in place of several calls for each.
        for names, (null_ids, starts, stops) in self._groups:
            values = batch.stack(names) if names is self._flat else _values(batch, names[0]).unsqueeze(1)
            step = len(values) // _SAMPLED_VALUES + 1
            sample = values[::step].cpu().numpy()
            unseen, ids = (sample >= starts) & (sample < stops), (sample != 0) & (sample != null_ids)
            for counter, flags in ((counts.unseen, unseen), (counts.ids, ids)):
                counter.update(dict(zip(names, (step * flags.sum(0)).tolist(), strict=True)))
        return counts


def _bounds(column: _IdColumn) -> tuple[int, int, int]:
    return column.null_id, column.unseen_ids.start, column.unseen_ids.stop


def _has_values(array: pa.Array) -> bool:
    if isinstance(array, pa.FloatingPointArray):
        return not np.isnan(array.to_numpy(zero_copy_only=False)).all()
    return bool(array.null_count < len(array))


def _values(batch: Batch, name: str) -> Tensor:
    column = batch[name]
    return (
        column.values if isinstance(column, Ragged) else column if column.dim() == 1 else column.reshape(-1)
    )


def _listed(items: Sequence[str]) -> str:
    more = f" and {len(items) - _NAMES_SHOWN} more" if len(items) > _NAMES_SHOWN else ""
    return ", ".join(items[:_NAMES_SHOWN]) + more
