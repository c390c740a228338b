"""All that `headrace inspect` shows, in the form of its JSON."""

import statistics
from collections.abc import Sequence
from typing import Any

from headrace.dataset import Dataset, lazy_table_of
from headrace.io.source import SourceView
from headrace.reporting.columns import describe_columns


def inspected(dataset: Dataset) -> dict[str, Any]:
    """`dataset` reads files, without filters."""
    source: Any = lazy_table_of(dataset).source
    while isinstance(source, SourceView):
        source = source.parent
    rows_by_file = dict.fromkeys(source.files, 0)
    for file, rows in zip(source.segment_files, source.segment_rows, strict=True):
        rows_by_file[file] += rows
    return {
        "rows": dataset.num_rows,
        "bytes": sum(file.size for file in rows_by_file),
        "files": _spread(list(rows_by_file.values())),
        "row_groups": _spread(source.segment_rows),
        "columns": describe_columns(dataset),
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
