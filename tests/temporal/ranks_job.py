"""Fits the temporal ops on every rank, writes their outputs, advances them, and saves the workflow."""

import sys
from pathlib import Path

import headrace as hr
from tests.temporal.loops import graph

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    assert hr.init().world_size == 2
    workflow = hr.Workflow(graph())
    workflow.fit_transform(hr.Dataset(folder / "past.parquet")).to_parquet(folder / "past")
    later = hr.Dataset(folder / "later.parquet")
    workflow.partial_fit(later).transform(later).to_parquet(folder / "later")
    workflow.save(folder / "workflow")
