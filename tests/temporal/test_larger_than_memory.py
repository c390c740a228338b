"""The temporal ops where neither the rows, nor one key's rows, nor the saved state fit in memory."""

from contextlib import suppress

import pyarrow as pa
import pytest

import headrace as hr
from headrace import Workflow, ops
from headrace.execution import exchange, stored_events
from headrace.execution.stored_events import StoredEvents
from headrace.ops.temporal.versions import LargeVersions
from headrace.workflow.workflow import fitted_graph_of
from tests.ops.harness import chunks_of
from tests.temporal.loops import assert_same, between, expected, graph, log

LIMIT = "2MB"


def stored(workflow):
    return sum(isinstance(state.saved, StoredEvents) for state in fitted_graph_of(workflow).states.values())


@pytest.fixture
def tiny_blocks(monkeypatch):
    """Everything goes to disk, in blocks of eight rows."""
    monkeypatch.setattr(exchange, "_in_memory", lambda *_: None)
    monkeypatch.setattr(stored_events, "_SHARE_FOR_HELD", 0)
    monkeypatch.setattr(stored_events, "_block_rows", lambda *_: 8)


@pytest.mark.slow
@pytest.mark.usefixtures("tiny_blocks")
@pytest.mark.parametrize("seed", range(2))
def test_blocks_of_a_few_rows_equal_a_loop(seed, device):
    span, where = [150, 6, 30][seed % 3], [None, "real"][seed % 2]
    table = log(seed, rows=200, keys=4, span=span, hot=0.5, text_keys=seed % 4 == 1)
    wanted, workflow = expected(table, where), Workflow(graph(where))
    with chunks_of(40):
        for start in range(0, span, span // 3):
            rows, chosen = between(table, start, start + span // 3)
            dataset = hr.Dataset(rows, device=device)
            found = workflow.transform(dataset) if start else workflow.fit_transform(dataset)
            assert_same(found.to_arrow(), wanted.filter(chosen))
            workflow = workflow.partial_fit(dataset) if start else workflow
    assert stored(workflow) == 4
    for row in range(0, len(table), 20):
        with suppress(hr.HeadraceError):  # An older row is right or refused.
            assert_same(workflow.transform(table.slice(row, 1), device=device), wanted.slice(row, 1))
    assert_same(workflow.transform(table, device=device), wanted)


@pytest.mark.slow
def test_a_small_budget_changes_nothing(device, tmp_path):
    """The results in memory are checked against loops elsewhere."""
    span, where = 150, "real"
    table = log(span, rows=12_000, keys=400, span=span, hot=0.6, text_keys=True)
    wanted = Workflow(graph(where)).fit_transform(table)
    (past, is_past), (later, is_later) = between(table, 0, span * 2 // 3), between(table, span * 2 // 3, span)
    past, later = (hr.Dataset(rows, device=device, memory_limit=LIMIT) for rows in (past, later))
    workflow = Workflow(graph(where))
    assert_same(workflow.fit_transform(past).to_arrow(), wanted.filter(is_past))
    assert stored(workflow)
    assert_same(workflow.transform(later).to_arrow(), wanted.filter(is_later))

    workflow.partial_fit(later).save(tmp_path / "workflow")
    workflow = Workflow.load(tmp_path / "workflow", memory_limit=LIMIT)
    assert stored(workflow)
    users = table["user"].unique()[:40]
    rows = pa.table({"user": users, "time": [span + 1] * len(users)})
    assert_same(workflow.transform(rows, device=device), Workflow(graph(where)).fit(table).transform(rows))


def test_a_joined_table_may_stay_on_disk(device, tmp_path):
    table, rows = (
        log(0, rows=12_000, keys=400, hot=0.6, text_keys=True),
        log(1, 500, 500, hot=0.1, text_keys=True),
    )
    table = table.append_column("tags", pa.array([[row] * (row % 3) for row in range(len(table))]))

    def joined(versions):
        return Workflow(["user", "time"] >> ops.JoinAsOf(versions, on="user", time="time"))

    wanted = joined(table).transform(rows)
    workflow = joined(hr.Dataset(table, device=device, memory_limit=LIMIT))
    workflow.save(tmp_path / "workflow")
    loaded = Workflow.load(tmp_path / "workflow", memory_limit=LIMIT)
    assert all(isinstance(fitted_graph_of(each).graph.op.table, LargeVersions) for each in (workflow, loaded))
    assert_same(
        workflow.transform(hr.Dataset(rows, device=device)).to_parquet(tmp_path / "out").to_arrow(), wanted
    )
    for each in (loaded, Workflow.load(tmp_path / "workflow")):
        assert_same(each.transform(rows, device=device), wanted)
