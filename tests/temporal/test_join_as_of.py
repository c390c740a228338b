"""JoinAsOf against a plain loop."""

from datetime import date, datetime

import pyarrow as pa
import pytest

import headrace as hr
from headrace import HeadraceError, Workflow, ops
from tests.temporal.loops import log


def latest(table, row):
    if row["user"] is None or row["time"] is None:
        return None
    own = [each for each in table if each["user"] == row["user"] and each["time"] is not None]
    before = sorted((each for each in own if each["time"] <= row["time"]), key=lambda each: each["time"])
    return before[-1]["item"] if before else None


@pytest.mark.parametrize("seed", range(3))
def test_it_equals_a_loop(seed, device, tmp_path):
    table, rows = (log(each, span=30, text_keys=seed == 1) for each in (seed, seed + 50))
    if seed == 2:
        rows = rows.set_column(1, "time", pa.compute.divide(rows["time"], 2.0))
    joined = ["user", "time"] >> ops.JoinAsOf(table.select(["user", "time", "item"]), on="user", time="time")
    Workflow(joined + "user" + "price").fit(rows).save(tmp_path / "workflow")
    workflow, wanted = (
        Workflow.load(tmp_path / "workflow"),
        [latest(table.to_pylist(), row) for row in rows.to_pylist()],
    )
    found = workflow.transform(hr.Dataset(rows, device=device)).to_arrow()
    assert found.column_names == ["user", "time", "item", "price"]
    assert found["item"].to_pylist() == wanted
    assert workflow.transform(rows[7:8], device=device)["item"].to_pylist() == wanted[7:8]


def test_times_in_other_units_are_compared_exactly():
    days, moments = (
        [date(2024, 1, 2)],
        [datetime(2024, 1, 1, 23, 59), datetime(2024, 1, 2), datetime(2024, 1, 2, 0, 1)],
    )

    def joined(own, given):
        table = pa.table({"key": [1] * len(own), "time": own, "row": range(len(own))})
        graph = ["key", "time"] >> ops.JoinAsOf(table, on="key", time="time")
        return (
            Workflow(graph).transform(pa.table({"key": [1] * len(given), "time": given}))["row"].to_pylist()
        )

    assert joined(days, moments) == [None, 0, 0]
    assert joined(moments, days) == [1]
    with pytest.raises(HeadraceError, match="is int64, but in JoinAsOf's table it is date32"):
        joined(days, [5])
