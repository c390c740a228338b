"""The memory benchmark's checks pass right outputs, and can fail."""

import pyarrow.parquet as pq
import pytest

import headrace as hr
from benchmarks.memory.cases import CASES
from benchmarks.memory.events import generate
from benchmarks.memory.run import Figures, misses, wrong_columns


@pytest.mark.parametrize("name", CASES)
def test_a_case_is_right_and_rows_out_of_order_are_not(device, tmp_path, name):
    events, out = generate(tmp_path, 40_000), tmp_path / "out"
    CASES[name].run(hr.Dataset(events, device=device, memory_limit="3MB"), out)
    assert wrong_columns(name, events, out) == []
    table = pq.read_table(out)
    wrong = table.sort_by("time") if name == "shuffle" else table.take(list(reversed(range(len(table)))))
    pq.write_table(wrong, tmp_path / "wrong.parquet")
    assert wrong_columns(name, events, tmp_path / "wrong.parquet")


def test_each_target_can_be_missed():
    assert misses(Figures(1.0, 12.0, 125, 125, 999, 100, 100), 100, 1.25) == []
    assert misses(Figures(1.0, 12.1, 126, 126, 0, 100, 126), 100, 1.25) == [
        "MISSED host memory",
        "MISSED GPU memory",
        "MISSED growth",
        "MISSED time",
    ]
