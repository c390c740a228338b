"""All that `headrace inspect` shows, in the form of its JSON."""

import statistics
from collections.abc import Sequence
from typing import Any

import torch

from headrace.dataset import Dataset
from headrace.formats.source import SourceView
from headrace.insight.columns import describe_columns
from headrace.runtime.memory import Budget, budget_for
from headrace.runtime.threads import core_count


def inspected(dataset: Dataset) -> dict[str, Any]:
    """`dataset` reads files, without filters."""
    source: Any = dataset._source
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
    def described(device: torch.device, name: str, budget: Budget) -> dict[str, Any]:
        return {
            "device": str(device),
            "name": name,
            "budget_bytes": budget.device,
            "host_budget_bytes": budget.host,
        }

    if dataset._cluster:
        with dataset._cluster.job("Inspecting", None) as job:
            return [described(place.device, place.address, place.budget) for place in job.places()]
    device = dataset.device
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{core_count()} cores"
    return [described(device, name, budget_for(device, dataset.memory_limit))]
