"""What every executor must do. Run as a script, each of torchrun's ranks writes its answers to a file."""

import json
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

import headrace as hr
from headrace import ops
from headrace.dataset import lazy_table_of
from headrace.ops.conversion import numbers_of
from headrace.table import Numbers, Table

RUNS = [range(5, 70_000), range(70_010, 70_011), range(100_000, 200_001)]


class ClickCount:
    """An aggregation that is its own only combiner."""

    names, label, can_spill = ("click",), "ClickCount", False

    @property
    def combiners(self):
        return [self]

    def summarise(self, chunk):
        return [self.merge(chunk.select(["click"]))]

    def merge(self, summaries):
        total = numbers_of(summaries["click"]).values.sum().view(1)
        return Table({"click": Numbers(pa.int64(), total)}, 1, summaries.device)

    def finish(self, summary):
        return int(summary.tensor("click"))


def row_numbers(columns, worker, share):
    found = []
    for rows in share:
        with columns.start_pass(worker, rows) as scan:
            for numbers in scan.map("Reading", lambda table, _: numbers_of(table["row"]).values.tolist()):
                found += numbers
    return found


def refuse_the_last(last, worker, item):
    if item == last:
        raise hr.HeadraceError(f"Item {item} is unfit.")


def answers(dataset, out):
    table = lazy_table_of(dataset)
    executor, columns = table.executor, table.select(["row"]).columns()
    with table.select(["row"]).scan() as scan:
        chunks = list(
            scan.map(
                "Reading",
                lambda chunk, first: (first, int(numbers_of(chunk["row"]).values[0]), chunk.num_rows),
            )
        )
    with executor.job("Mapping", 100) as job:
        mapped = job.map(lambda base, worker, item: base + item, range(7))
        of_nothing = job.map(lambda base, worker, item: item, [])
    with executor.job("Reading", columns) as job:
        rows = [row for share in job.map_rows(row_numbers, columns, RUNS) for row in share]
    try:
        with executor.job("Failing", 4) as job:
            job.map(refuse_the_last, range(5))
        failure = ""
    except hr.HeadraceError as error:
        failure = str(error)
    grouping = hr.Workflow(["user", "click"] >> ops.Groupby("user", aggs={"click": "sum"}))
    grouped = grouping.fit_transform(dataset).to_arrow()
    written = dataset.select(["row"]).to_parquet(out, output_files=3, shuffle=True, seed=3).to_arrow()["row"]
    return {
        "kind": type(executor).__name__,
        "scan": [all(first == row for first, row, _ in chunks), sum(rows for *_, rows in chunks)],
        "map": [mapped, of_nothing],
        "map_rows": rows == [row for run in RUNS for row in run],
        "failure": failure,
        "call": executor.call("Calling", lambda scratch: 42),
        "aggregate": [table.aggregate(ClickCount()), table.slice(range(0)).aggregate(ClickCount())],
        "exchange": grouped.to_pydict(),
        "write": [len(written), pc.count_distinct(written).as_py(), written[:50].to_pylist()],
        "budgets": all(worker.budget.smallest > 0 for worker in executor.workers()),
    }


if __name__ == "__main__":
    logs, folder = sys.argv[1], Path(sys.argv[2])
    found = answers(hr.Dataset(logs), folder / "out")
    (folder / f"rank-{hr.init().rank}.json").write_text(json.dumps(found))
