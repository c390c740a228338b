"""The temporal ops on two ranks, which start as srun's tasks do."""

import pyarrow.parquet as pq
import pytest

import headrace as hr
from tests.distributed.launching import srun
from tests.temporal import ranks_job
from tests.temporal.loops import assert_same, between, expected, log, versions, with_joined


@pytest.mark.slow
def test_two_ranks_equal_a_loop(device, tmp_path):
    table = log(0, rows=400, hot=0.5)
    wanted = with_joined(expected(table), versions(), table)
    parts = {"past": between(table, 0, 80), "later": between(table, 80, 120)}
    for number in range(2):
        pq.write_table(versions(number), tmp_path / f"versions-{number}.parquet")
    for name, (rows, _) in parts.items():
        pq.write_table(rows, tmp_path / f"{name}.parquet", row_group_size=50)
    srun(ranks_job.__file__, tmp_path, tasks=2, device=device)
    for name, (_, chosen) in parts.items():
        assert_same(pq.read_table(tmp_path / name), wanted.filter(chosen))
    assert pq.read_table(tmp_path / "unlike")["item"] == wanted.filter(parts["later"][1])["held"]
    assert_same(hr.Workflow.load(tmp_path / "workflow").transform(table), wanted)
