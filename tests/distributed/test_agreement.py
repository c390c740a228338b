"""Ranks that share a write, a fit or a prediction agree, or all of them refuse."""

import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace as hr
from headrace import ops
from tests.distributed import disagreeing_job
from tests.distributed.launching import torchrun

ROWS = 60_000
NAMED = {
    "constant": "the code's checksum in the workflow's op #1 on 'price'",
    "closure": "rank in the workflow's op #1 on 'price' is '0' on rank 0, but '1'",
    "mapping": "codes in the workflow's op #1 on 'item'",
    "own op": "factor in the workflow's op #1 on 'price' is '0' on rank 0",
    "given vocabulary": "the tables .* op #1 on 'item'",
    "joined text": "the tables .* op #1 on 'user'",
    "joined numbers": "the tables .* op #1 on 'user'",
    "joined sign": "the tables .* op #1 on 'user'",
    "partial_fit": "the statistics of the workflow's op #1 on 'item'",
    "seed": "the shuffle's seed is 0 on rank 0, but 1 on rank 1",
    "shuffle": "the shuffle's seed is absent on rank 0, but 0 on rank 1",
    "files": "output_files is 2 on rank 0, but 3 on rank 1",
    "path": "the path is .*never-0' on rank 0",
    "columns": "column 2 is 'item: string' on rank 0, but 'user: int64'",
    "dtypes": "int64.* on rank 0, but .*int32",
    "filters": "filters.*5.* on rank 0, but .*6",
    "text": r"decimal.*'\.'.* on rank 0, but .*','",
    "op": r"op #1 on 'price' is 'Clip\(min_value=0\)' on rank 0",
    "fit": r"op #1 on 'item' is 'Categorify\(freq_threshold=2\)' on rank 0",
    "vocabulary": "the statistics of the workflow's op #1 on 'item'",
    "statistics": "the statistics of the workflow's op #1 on 'price'",
    "keep": r"keep is \(\) on rank 0, but \('row',\)",
    "predicting": "the statistics of the workflow's op #1 on 'item'",
}


@pytest.fixture(scope="module")
def job(device, tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("ranks"), np.random.default_rng(0)
    rows = {
        "row": np.arange(ROWS),
        "user": random.integers(20_000, size=ROWS),
        "item": pa.array(random.integers(30_000, size=ROWS)).cast(pa.string()),
        "price": random.random(ROWS),
    }
    pq.write_table(pa.table(rows), folder / "rows.parquet", row_group_size=5000)
    (folder / "prices.csv").write_text("id;price\n1;2.500\n2;1.250\n")
    for rank, items in enumerate((["1", "1", "2"], ["1", "2", "2"])):
        table = pa.table({"item": items, "price": [1.0, 2.0, 3.0 + rank]})
        hr.Workflow(["item"] >> ops.Categorify()).fit(table).save(folder / f"workflow-{rank}")
        hr.Workflow(["price"] >> ops.Normalize()).fit(table).save(folder / f"prices-{rank}")
    torchrun(disagreeing_job.__file__, folder, ranks_by_node=[2], device=device)
    return folder, [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("attempt", NAMED)
def test_every_rank_refuses_and_names_the_difference(job, attempt):
    folder, ranks = job
    for found in ranks:
        assert re.search(f"Ranks 0 and 1 were given different .*{NAMED[attempt]}", found[attempt])
    assert not list(folder.glob("never*"))


def test_unlike_budgets_write_every_row_once(job):
    for found in job[1]:
        assert (found["budgets"], found["rows"]) == ("done", list(range(ROWS)))


def test_a_ranks_own_device_cache_and_rounding_are_no_difference(job):
    assert [found["own"] for found in job[1]] == ["done", "done"]
