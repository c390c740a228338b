"""The Loaders of a job's ranks give every row once, or all of them refuse."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace as hr
from tests.distributed import loader_job
from tests.distributed.launching import torchrun
from tests.distributed.loader_job import ROWS

NAMED = {
    "seed before a group": "seed is 0 on rank 0, but 1 on rank 1",
    "seed": "seed is 0 on rank 0, but 1 on rank 1",
    "merlin": "seed is 0 on rank 0, but 1 on rank 1",
    "batch_size": "batch_size is 4096 on rank 0, but 4097 on rank 1",
    "shuffle": "shuffle is True on rank 0, but False on rank 1",
    "drop_last": "drop_last is True on rank 0, but False on rank 1",
    "cache": "cache is True on rank 0, but False on rank 1",
    "shuffle_window": "shuffle_window is 5000 on rank 0, but 5001 on rank 1",
    "rows": "the number of rows is 10 on rank 0, but 11 on rank 1",
    "values": "the data's fingerprint is",
    "epoch": "the epoch is 0 on rank 0, but 1 on rank 1",
    "position": "the number of steps resumed from is 3 on rank 0, but 4 on rank 1",
}


@pytest.fixture(scope="module")
def job(device, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    pq.write_table(pa.table({"row": np.arange(ROWS)}), folder / "rows.parquet", row_group_size=20_000)
    printed = torchrun(loader_job.__file__, folder, device, ranks_by_node=[2], device=device)
    return *(json.loads((folder / f"outcomes-{rank}.json").read_text()) for rank in (0, 1)), printed, folder


@pytest.mark.parametrize(
    "case",
    [
        "limits",
        "limits before a group",
        "limits, cached",
        "limits, named ranks",
        "limits, resumed",
        "limits, one rank late",
        "limits, after one rank looked alone",
        "limits, from other lines",
        "free memory",
        "what cannot matter",
    ],
)
def test_every_row_comes_once(job, case):
    assert sorted(job[0][case] + job[1][case]) == list(range(ROWS))


def test_ranks_take_the_order_of_the_smallest_window_and_save_one_state(job, device):
    first, second, _, folder = job
    assert first["own window"] > ROWS > second["own window"]
    assert first["state"] == second["state"]
    options = {"shuffle": True, "shuffle_window": second["own window"], "rank": 0, "world_size": 2}
    alone = hr.Loader(hr.Dataset(folder / "rows.parquet", device=device), 4096, **options)
    assert first["limits"] == [row for batch in alone for row in batch["row"].tolist()]


@pytest.mark.parametrize("case", NAMED)
def test_every_rank_names_the_difference(job, case):
    assert NAMED[case] in job[0][case]
    assert job[1][case] == job[0][case]


def test_a_rank_may_iterate_alone(job):
    first, _, printed, _ = job
    assert sorted(first["alone, all rows"]) == list(range(ROWS))
    assert len(set(first["alone, its share"])) == ROWS // 2
    assert "rank=0, world_size=1" in printed


def test_a_late_rank_still_refuses_a_difference_and_says_when_it_exceeds_its_limit(job):
    _, second, printed, _ = job
    assert NAMED["seed"] in second["seed, one rank late"]
    assert "exceeds its memory_limit" in printed


def test_ranks_that_did_not_meet_are_compared_as_the_pass_ends(job):
    first, second, *_ = job
    assert NAMED["seed"] in first["seed, the early rank"]
    assert NAMED["seed"] in second["seed, from other lines"]


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({"memory_limit": "1MB"}, 1),
        ({"memory_limit": "1GB"}, 0),
        ({"memory_limit": "1MB", "shuffle_window": 99}, 0),
    ],
)
def test_ranks_that_cannot_meet_warn_of_a_window_that_their_own_limit_chose(caplog, options, count):
    rows = hr.Dataset(pa.table({"row": np.arange(50_000)}))
    with hr.Loader(rows, 64, shuffle=True, rank=1, world_size=2, **options) as loader:
        for _ in range(2):
            next(iter(loader))
    assert sum("the same shuffle_window" in message for message in caplog.messages) == count
