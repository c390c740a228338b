"""Exchanges by key, which the ranks of a test job share, and which one process then repeats alone."""

import os
from contextlib import ExitStack
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import headrace as hr
from headrace import ops
from headrace.distributed.lockstep import in_lockstep
from headrace.execution import rank_exchange, rank_files
from headrace.execution.exchange_tasks import ExchangeTasks

ROWS = 30_000
GRAPHS = {
    "lists": lambda: ["user", "time", "item"] >> ops.Groupby("user", sort_cols="time", aggs={"item": "list"}),
    "sums": lambda: ["user", "time"] >> ops.Groupby("user", aggs={"time": ["sum", "count"]}),
    "lags": lambda: (["time"] >> ops.DifferenceLag("item")) + ["user"],
    "history": lambda: ["item"] >> ops.History("user", "time", length=2),
}
# Under the smallest budget, the rows of the huge key do not fit the last rank.
CASES = {"lists": None, "sums": "2MB", "lags": "4MB", "history": "4MB"}


def write_events(folder):
    """One user has most of the rows, some are null, and times tie."""
    random = np.random.default_rng(1)
    users = np.where(random.random(ROWS) < 0.7, 40, random.integers(0, 500, ROWS))
    columns = {
        "user": pa.array(users, mask=random.random(ROWS) < 0.02),
        "time": random.integers(0, 5000, ROWS),
        "item": [f"item {item}" for item in random.integers(0, 90, ROWS)],
    }
    pq.write_table(pa.table(columns), folder / "events.parquet", row_group_size=7000)


def transformed(folder, name, memory_limit=None, device=None):
    raw = hr.Dataset(folder / "events.parquet", memory_limit=memory_limit, device=device)
    return hr.Workflow(GRAPHS[name]()).fit_transform(raw)


def run_cases(folder, this, failure_of):
    """Write each case, and report the rows that this rank partitioned. The last rank is on its own disk."""
    is_last, partitioned, report = this.rank == this.world_size - 1, [], {}
    partition, link = ExchangeTasks.partition, os.link

    def counted(tasks, worker, rows, bounds):
        partitioned.append(len(rows))
        return partition(tasks, worker, rows, bounds)

    def link_within_a_disk(source, target):
        if ("apart" in source.parts) != ("apart" in target.parts):
            raise FileNotFoundError(source)
        link(source, target)

    def note(name, result=None):
        report[name], partitioned[:] = {"partitioned": list(partitioned), "result": result}, []

    temporary = folder / ("apart" if is_last else "together")
    temporary.mkdir(exist_ok=True)
    with ExitStack() as patches:
        patches.enter_context(mock.patch.dict(os.environ, TMPDIR=str(temporary)))
        patches.enter_context(mock.patch.object(rank_files, "os", mock.Mock(link=link_within_a_disk)))
        patches.enter_context(mock.patch.object(rank_files, "_MAX_PIECE_BYTES", 50_001))
        patches.enter_context(mock.patch.object(rank_exchange, "MIN_SHARED_ROWS", 1))
        patches.enter_context(mock.patch.object(ExchangeTasks, "partition", counted))
        for name, limit in CASES.items():
            rows = transformed(folder, name, limit if is_last else None)
            rows.to_parquet(folder / name, output_files=4)
            note(name, rows.to_arrow().equals(hr.Dataset(folder / name).to_arrow()))
        hr.Dataset(folder / "events.parquet").to_parquet(folder / "shuffled", shuffle=True, output_files=4)
        note("shuffled")

        rows = transformed(folder, "sums")
        if is_last:
            rows.head()
        rows.to_parquet(folder / "after one rank")
        note("after one rank")

        rows = transformed(folder, "lists", "2MB")
        note("refused", failure_of(lambda: rows.to_parquet(folder / "never")))
        rows = transformed(folder, "sums")
        note("failed", failure_of(lambda: in_lockstep(lambda: 1 / (not is_last) * rows.num_rows)))
    return report
