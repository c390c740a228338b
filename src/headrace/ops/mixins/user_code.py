"""The mixin of ops that run a user's function, and the check that the function treats each row on its own.

A function sees one chunk at a time. If it uses other rows, as `c - c.min()` does, its result changes with
the chunking, and a served row gets another value than it had in training.
"""

import math
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import suppress
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import pyarrow as pa
import torch

from headrace.ops.base import Op
from headrace.ops.graph import Node
from headrace.table import Column, Numbers, Opaque, Table
from headrace.table.ordering import present_rows

Compute = Callable[[Table], dict[str, Column]]

# In sorted data one chunk may hold a single day or key, so a few later ones add to the sample.
_SAMPLED_CHUNKS = (1, 2, 8, 64)
_ROWS_PER_CHUNK = 32


class ChunkProbe:
    """Runs a function on a small sample, whole and in parts, and says once if the results differ."""

    def __init__(self) -> None:
        self._chunks: Counter[Hashable] = Counter()
        self._samples: dict[Hashable, pa.Table] = {}
        self._has_found = False
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return ChunkProbe, ()

    def finds_dependence(self, unit: Hashable, chunk: Table, compute: Compute) -> bool:
        if self._has_found or not chunk.num_rows or self._chunks[unit] >= _SAMPLED_CHUNKS[-1]:
            return False
        with self._lock:
            self._chunks[unit] += 1
            if self._chunks[unit] not in _SAMPLED_CHUNKS:
                return False
            sample = _sample_of(chunk)
            if (earlier := self._samples.get(unit)) is not None and earlier.schema == sample.schema:
                sample = pa.concat_tables([earlier, sample])
            self._samples[unit] = sample
        if not _depends_on_other_rows(sample, compute, chunk.device):
            return False
        with self._lock:
            is_first, self._has_found = not self._has_found, True
        return is_first


_probes: WeakKeyDictionary[Node, ChunkProbe] = WeakKeyDictionary()


class RunsUserCode(Op):
    """An op that gives chunks to a user's function, and warns if the result depends on the chunk."""

    _probe: ChunkProbe | None = None

    def share_probe_of(self, node: Node) -> None:
        """All the bound copies of a node's op share one probe, so that there is one warning."""
        self._settle("_probe", _probes.setdefault(node, ChunkProbe()))

    def _warn_if_chunk_matters(self, inputs: Table, compute: Compute, label: str | None = None) -> None:
        if self._probe and self._probe.finds_dependence(self.binding.columns, inputs, compute):
            warnings.warn(
                f"The result of {type(self).__name__}{f'({label})' if label else ''} on "
                f"{', '.join(map(repr, self.binding.columns))} depends on the chunk: a row gets another "
                "value among other rows. The function sees one chunk at a time, never the whole column, so "
                "its results change with the size of the data and when serving. Compute a statistic such as "
                "a minimum beforehand and use it as a constant, or use an op that sees all rows, such as "
                "Normalize, JoinGroupby, Groupby, DifferenceLag or a FittedTensorOp.",
                stacklevel=2,
            )


def _sample_of(chunk: Table) -> pa.Table:
    """Evenly spaced rows, with a null and the extremes of each column: functions often fill or clip those."""
    count = min(chunk.num_rows, _ROWS_PER_CHUNK)
    spaced = torch.arange(count, device=chunk.device) * (chunk.num_rows - 1) // max(1, count - 1)
    masks = [present_rows(each) for each in chunk.columns.values() if not isinstance(each, Opaque)]
    nulls = [mask.byte().argmin().view(1) for mask in masks if mask is not None]
    numbers = [
        each.values.double().nan_to_num() for each in chunk.columns.values() if isinstance(each, Numbers)
    ]
    extremes = [torch.stack([each.argmin(), each.argmax()]) for each in numbers]
    rows = torch.cat([torch.cat([spaced, *nulls]).unique(), *extremes])
    columns = {name: column.take(rows).expanded() for name, column in chunk.columns.items()}
    return Table(columns, len(rows), chunk.device).to_arrow()


def _depends_on_other_rows(sample: pa.Table, compute: Compute, device: torch.device) -> bool:
    def results(rows: pa.Table) -> list[Any] | None:
        # A function may reject a sample that it would never be given, such as one of nulls only.
        with suppress(Exception):
            outputs = Table(compute(Table.from_arrow(rows, device)), len(rows), device).to_arrow()
            return list(zip(*map(_plain_values, outputs.columns), strict=True))
        return None

    # With every row twice, it also shows functions that count values or drop duplicates.
    doubled, size = pa.concat_tables([sample, sample]), len(sample)
    if (whole := results(doubled)) is None:
        return False
    half = size // 2
    parts = [
        (0, half),
        (half, size),
        (size, size + 1),
        (size + half, size + half + 1),
        (2 * size - 1, 2 * size),
    ]
    found = ((results(doubled[start:stop]), whole[start:stop]) for start, stop in parts if start < stop)
    pairs = chain([(whole[:size], whole[size:])], found)
    differs = any(part is not None and not _are_close(part, expected) for part, expected in pairs)
    # A random function differs from itself too, which says nothing about chunks.
    return differs and _are_close(results(doubled), whole)


def _plain_values(column: pa.ChunkedArray) -> list[Any]:
    is_nanoseconds = getattr(column.type, "unit", None) == "ns"
    return list((column.cast(pa.int64()) if is_nanoseconds else column).to_pylist())


def _are_close(left: Any, right: Any) -> bool:
    if isinstance(left, list | tuple) and isinstance(right, list | tuple):
        return len(left) == len(right) and all(map(_are_close, left, right))
    if (
        isinstance(left, float)
        and isinstance(right, float)
        and math.isclose(left, right, rel_tol=1e-5, abs_tol=1e-6)
    ):
        return True
    return bool(left == right) or all(each is None or each != each for each in (left, right))
