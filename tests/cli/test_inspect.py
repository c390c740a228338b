import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

ROWS = 120_000


def test_the_figures_equal_pandas(headrace, device):
    random, row = np.random.default_rng(0), np.arange(ROWS)
    table = pa.table(
        {
            "user": random.integers(200_000, size=ROWS),
            "city": pa.array(row % 300, mask=row % 7 == 0).cast(pa.string()),
            "price": np.where(row % 10 == 0, np.nan, row % 50 / 4),
            "seen": [None, [], [1, 2, 3], [3]] * (ROWS // 4),
            "place": [{"x": 1}, None] * (ROWS // 2),
        }
    )
    for day, rows in enumerate((table[:20_000], table[:0], table[20_000:])):
        Path(f"logs/day={day}").mkdir(parents=True)
        pq.write_table(rows, f"logs/day={day}/0.parquet", row_group_size=40_000)
    found = json.loads(headrace("inspect logs --json --memory-limit 60MB").out)

    assert found["rows"] == ROWS
    assert found["files"] == {
        "count": 3,
        "min_rows": 0,
        "median_rows": 20_000,
        "max_rows": 100_000,
        "skew": 2.5,
    }
    assert (found["row_groups"]["count"], found["row_groups"]["max_rows"]) == (4, 40_000)
    assert [(each["device"], each["budget_bytes"]) for each in found["devices"]] == [
        (str(device), 60 * 10**6)
    ]
    columns, frame = {column["name"]: column for column in found["columns"]}, table.to_pandas()
    assert {name: columns[name]["nulls"] for name in frame} == frame.isna().sum().to_dict()
    assert [columns[name]["cardinality"] for name in ("city", "price", "seen", "place", "day")] == [
        300,
        45,
        3,
        None,
        2,
    ]
    assert columns["user"]["cardinality"] == pytest.approx(frame["user"].nunique(), rel=0.02)
    assert [name for name in columns if not columns[name]["cardinality_is_exact"]] == ["user"]
    assert columns["seen"]["list_lengths"] == {"min": 0, "max": 3, "mean": 1}
    assert [columns[name]["decoder"] for name in ("user", "place")] == [
        "cpu" if device.type == "cpu" else "gpu",
        "pyarrow",
    ]
    assert "0 to 3, mean 1.0" in headrace("inspect logs").out


def test_names_stay_text_in_a_terminal_and_flags_settle_a_file(headrace):
    Path("logs.csv").write_text("\x1b[2J[red]a;day\n1;01/02/2024\n")
    refused = headrace("inspect logs.csv")
    assert (refused.status, "--day-first" in refused.err) == (2, True)
    shown = headrace("inspect logs.csv --day-first").out
    assert r"\x1b[2J[red]a" in shown
    assert "\x1b" not in shown
    assert (
        json.loads(headrace("inspect logs.csv --month-first --json").out)["columns"][0]["name"]
        == "\x1b[2J[red]a"
    )


def test_a_file_without_rows(headrace):
    Path("logs.csv").write_text("a,b\n")
    assert "0 rows and 2 columns" in headrace("inspect logs.csv").out
