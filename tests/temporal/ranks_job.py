"""Fits the temporal ops on every rank, writes their outputs, advances them, and saves the workflow."""

import sys
from pathlib import Path

import pytest

import headrace as hr
from tests.temporal.loops import graph, joined, joins

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    world = hr.init()
    assert world.world_size == 2
    workflow = hr.Workflow(graph() + joins(folder / "versions-0.parquet"))
    workflow.fit_transform(hr.Dataset(folder / "past.parquet")).to_parquet(folder / "past")
    later = hr.Dataset(folder / "later.parquet")
    workflow.partial_fit(later).transform(later).to_parquet(folder / "later")
    workflow.save(folder / "workflow")

    # Budgets may differ, so that one rank holds a table and the other does not. The tables may not.
    unlike = joined(folder / "versions-0.parquet", on_disk=world.rank == 1)
    hr.Workflow(unlike).transform(later).to_parquet(folder / "unlike")
    other = joined(folder / f"versions-{world.rank}.parquet", on_disk=True)
    with pytest.raises(hr.HeadraceError, match="a sketch of the tables"):
        hr.Workflow(other).transform(later).to_parquet(folder / "other")
