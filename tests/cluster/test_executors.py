"""One contract for the local, torchrun and Dask executors, judged by pyarrow and NumPy."""

import json

import pyarrow.compute as pc
import pytest

import headrace as hr
from headrace.execution.placement import Executor
from tests.cluster import executor_contract
from tests.distributed.launching import torchrun
from tests.execution.test_shuffle import splitmix_order

KINDS = ["LocalExecutor", "RankExecutor", "DaskExecutor"]


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def answers(kind, request, logs, tmp_path):
    """Those of each process that runs the program."""
    if kind == "RankExecutor":
        torchrun(executor_contract.__file__, logs, tmp_path, ranks_by_node=[2], device="cpu")
        return [json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in range(2)]
    client = request.getfixturevalue("client") if kind == "DaskExecutor" else None
    return [executor_contract.answers(hr.Dataset(logs, client=client), tmp_path / "out")]


def test_an_executor_keeps_the_contract(kind, answers, events):
    sums = events.group_by("user").aggregate([("click", "sum")]).sort_by("user")
    for found in answers:
        assert "Item 4 is unfit." in found.pop("failure")
        assert found == {
            "kind": kind,
            "scan": [True, len(events)],
            "map": [list(range(100, 107)), []],
            "map_rows": True,
            "call": 42,
            "aggregate": [[pc.sum(events["click"]).as_py()], [0]],
            "exchange": sums.to_pydict(),
            "write": [len(events), len(events), splitmix_order(len(events), 3)[:50].tolist()],
            "budgets": True,
        }


def test_every_executor_is_under_the_contract():
    def below(parent):
        return {name for child in parent.__subclasses__() for name in (child.__name__, *below(child))}

    assert below(Executor) == set(KINDS)
