"""All that `headrace inspect` shows, in the form of its JSON, from one pass in bounded memory.

Distinct values are counted with a k-minimum-values sketch. Each column keeps the smallest hashes of its
values. While those are all of them the count is exact, and after that the largest one kept says how densely
the values fill the hash's range.
"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.dataset import Dataset, lazy_table_of
from headrace.io.lakehouse.source import TableSource
from headrace.io.source import ReadPath, SourceView
from headrace.ops.counts import count_values, keys_of, merged
from headrace.runtime.threads import spread_on
from headrace.table import Column, Lists, Opaque, Table
from headrace.table.dtypes import is_opaque
from headrace.table.keys import buckets, hash_keys
from headrace.table.ordering import present_rows

EXACT_VALUES = 1 << 15
_HASHES = 1 << 62
_HIVE_KEY = ReadPath("folders")


@dataclass(frozen=True)
class _Tally:
    nulls: int = 0
    hashes: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
    lengths: tuple[int, ...] = ()
    """Of lists: the shortest and the longest."""
    elements: int = 0

    def __add__(self, other: "_Tally") -> "_Tally":
        lengths = self.lengths + other.lengths
        return _Tally(
            self.nulls + other.nulls,
            np.union1d(self.hashes, other.hashes)[: EXACT_VALUES + 1],
            (min(lengths), max(lengths)) if lengths else (),
            self.elements + other.elements,
        )


def inspected(dataset: Dataset) -> dict[str, Any]:
    """`dataset` reads files, without filters."""
    source: Any = lazy_table_of(dataset).source
    while isinstance(source, SourceView) and not isinstance(source, TableSource):
        source = source.parent
    # A table without rows may have no files.
    rows_by_file = dict.fromkeys(getattr(source, "files", ()), 0)
    for file, rows in zip(source.segment_files if rows_by_file else (), source.segment_rows, strict=True):
        rows_by_file[file] += rows
    return {
        **({"version": version} if (version := lazy_table_of(dataset).table_version) else {}),
        "rows": dataset.num_rows,
        "bytes": sum(file.size for file in rows_by_file),
        "files": _spread(list(rows_by_file.values())),
        "row_groups": _spread(source.segment_rows),
        "columns": _describe_columns(dataset),
        "devices": _devices(dataset),
    }


def _spread(rows: Sequence[int]) -> dict[str, float]:
    """`skew` is the largest over the mean."""
    return {
        "count": len(rows),
        "min_rows": min(rows, default=0),
        "median_rows": statistics.median_low(rows or [0]),
        "max_rows": max(rows, default=0),
        "skew": max(rows) * len(rows) / sum(rows) if any(rows) else 1.0,
    }


def _devices(dataset: Dataset) -> list[dict[str, Any]]:
    return [
        {
            "device": str(worker.device),
            "name": worker.name,
            "budget_bytes": worker.budget.device,
            "host_budget_bytes": worker.budget.host,
        }
        for worker in lazy_table_of(dataset).executor.workers()
    ]


def _describe_columns(dataset: Dataset) -> list[dict[str, Any]]:
    names, rows = dataset.schema.names, dataset.num_rows
    totals = [_Tally()] * len(names)

    def tally(table: Table, first_row: int) -> list[_Tally]:
        return spread_on(table.device, _tally, [table[name] for name in names])

    with lazy_table_of(dataset).scan() as scan:
        for tallies in scan.map("Inspecting", tally):
            totals = [total + more for total, more in zip(totals, tallies, strict=True)]
    paths, described = dataset.read_paths(), []
    for column, total in zip(dataset.schema, totals, strict=True):
        is_exact, path = len(total.hashes) <= EXACT_VALUES, paths.get(column.name, _HIVE_KEY)
        count = len(total.hashes) if is_exact else round(EXACT_VALUES * _HASHES / int(total.hashes[-1]))
        lengths = dict(zip(("min", "max"), total.lengths, strict=False))
        described.append(
            {
                "name": column.name,
                "type": str(column.dtype),
                "nulls": total.nulls,
                "cardinality": None if is_opaque(column.dtype) else count,
                "cardinality_is_exact": is_exact,
                "list_lengths": lengths | {"mean": total.elements / rows} if lengths else None,
                "decoder": path.decoder,
                "decoder_reason": path.reason,
            }
        )
    return described


def _tally(column: Column) -> _Tally:
    if isinstance(column, Opaque):
        return _Tally(column.array.null_count)
    present, (values,) = present_rows(column), keys_of(merged(count_values(column)))
    nulls = 0 if present is None else int((~present).sum())
    hashes = buckets(hash_keys(values), _HASHES)
    smallest = (
        hashes.topk(min(len(hashes), EXACT_VALUES + 1), largest=False, sorted=False).values.cpu().numpy()
    )
    if not isinstance(column, Lists):
        return _Tally(nulls, smallest)
    lengths = column.offsets.diff()
    return _Tally(nulls, smallest, (int(lengths.min()), int(lengths.max())), int(lengths.sum()))
