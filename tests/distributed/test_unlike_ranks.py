"""Ranks that differ either train as one process does, or all stop with the difference named."""

import json

import pyarrow.parquet as pq
import pytest

from tests.distributed import unlike_ranks_job as job
from tests.distributed.launching import torchrun

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def reports(device, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unlike")
    pq.write_table(job.numbered(job.ROWS), folder / "rows.parquet", row_group_size=10_000)
    torchrun(job.__file__, folder, ranks_by_node=[2], device=device)
    return json.loads((folder / "report.json").read_text())


@pytest.mark.parametrize(("case", "epochs"), [("small first", 1), ("small second", 2), ("default batch", 1)])
def test_unlike_memory_limits_see_every_row_once_in_each_pass(reports, case, epochs):
    assert [report[case] for report in reports] == [[[epochs], [1]]] * 2


def test_parameters_that_only_some_batches_use_end_as_in_one_process(reports, device):
    alone = job.partly_used_weights(device)
    assert {name for name, values in alone.items() if set(values) == {1.0}} == {
        "weights.never",
        "tables.dense_never.weight",
        "tables.sparse_never.weight",
    }
    assert reports[0]["weights"] == reports[1]["weights"]
    for name, values in alone.items():
        assert reports[0]["weights"][name] == pytest.approx(values, rel=1e-5), name


def test_every_rank_names_what_differs(reports):
    assert reports[0]["refusals"] == reports[1]["refusals"]
    unnamed = {name: error for name, error in reports[0]["refusals"].items() if name not in error}
    assert unnamed == {}
    assert all("were given different" in error for error in reports[0]["refusals"].values())
