"""Types of time, rows that are only queries, refusals, and what a server may add to the past."""

from datetime import date, datetime, timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch

import headrace as hr
from headrace import HeadraceError, Workflow, ops
from headrace.execution import stored_events
from headrace.table import events
from headrace.workflow.temporal import lookbacks, recent_states, states_for
from headrace.workflow.workflow import fitted_graph_of, with_states
from tests.temporal.loops import assert_same, between, expected, graph, log

SAMPLE = Path(__file__).parents[1] / "samples" / "workflow_temporal"
START = datetime(2024, 1, 1)


def rolling(windows, aggs="sum", **options):
    return ["x"] >> ops.Rolling("key", "time", windows=windows, aggs=aggs, **options)


def rows(times, x=None, key=1):
    return pa.table({"key": [key] * len(times), "time": times, "x": x or [1.0] * len(times)})


@pytest.mark.parametrize(
    "dtype", [pa.timestamp("s"), pa.timestamp("ns", "UTC"), pa.date32(), pa.date64()], ids=str
)
def test_windows_as_text(dtype, device):
    days = [date(2024, 1, day) for day in (1, 2, 8, 9, 30)]
    table = rows(pa.array(days).cast(pa.timestamp("s")).cast(dtype), [1, 2, 4, 8, 16])
    workflow = Workflow(rolling(["1w", timedelta(hours=48)], delay="1d") + ops.SinceLast("key", "time"))
    assert workflow.fit_transform(hr.Dataset(table, device=device)).to_arrow().to_pydict() == {
        "key_x_sum_1w": [0, 0, 3, 3, 0],
        "key_x_sum_2d": [0, 0, 0, 0, 0],
        "key_since_last": [None, 86_400, 6 * 86_400, 86_400, 21 * 86_400],
    }


def test_a_served_row_may_have_other_types_than_the_fit():
    times = pa.array([START, START + timedelta(hours=2)], pa.timestamp("s"))
    table = pa.table({"key": pa.array([7, 7], pa.int32()), "time": times, "x": pa.array([1, 2], pa.int8())})
    workflow = Workflow(rolling("1d") + (["x"] >> ops.History("key", "time", length=3))).fit(table)
    served = pa.table(
        {"key": ["7", "7"], "time": ["2024-01-02T01:00:00", "2024-01-02T03:00:00"], "x": [5.0, None]}
    )
    assert workflow.transform(served).to_pydict() == {
        "key_x_sum_1d": [2, 5],
        "x_history": [[1, 2], [1, 2, 5]],
    }


@pytest.mark.parametrize(
    ("fitted", "later"), [([1, 3], [4.5, 5.5]), ([1.5, 3.0], [4, 5]), ([-1.5, 0.0], [0.5, 2.5])]
)
def test_times_may_be_floats(fitted, later, device):
    workflow = Workflow(rolling(2.5, "count")).fit(rows(fitted))
    wanted = [sum(now - 2.5 <= then < now for then in fitted + later) for now in later]
    assert workflow.transform(rows(later), device=device)["key_x_count_2.5"].to_pylist() == wanted


def test_an_infinite_time_is_no_time():
    found = Workflow(rolling(5, "decayed")).fit_transform(rows([-np.inf, 0.0, 5.0, np.inf]))
    assert found[0].to_pylist() == [0, 0, 0.5, 0]


def test_a_huge_value_does_not_swamp_later_windows(device):
    values = [1e30, np.inf, *np.linspace(0.001, 1, 400).tolist()]
    table = pa.concat_tables([rows(list(range(402)), values), rows([0, 1], [0.25, 0], key=2)])
    found = (
        Workflow(rolling(100, ["sum", "decayed"])).fit_transform(hr.Dataset(table, device=device)).to_arrow()
    )
    wanted = [sum(values[row - 100 : row]) for row in range(102, 402)]
    np.testing.assert_allclose(found["key_x_sum_100"][102:402], wanted, rtol=1e-12)
    assert found["key_x_decayed_100"][-1].as_py() == pytest.approx(0.25 * 0.5**0.01)


def test_keys_that_share_a_hash_stay_apart(monkeypatch, device):
    monkeypatch.setattr(
        events, "key_words", lambda keys, _: torch.zeros(len(keys[0]), device=keys[0].device).long()
    )
    table = log(3, text_keys=True)
    assert_same(Workflow(graph()).fit_transform(hr.Dataset(table, device=device)).to_arrow(), expected(table))


def test_ops_with_the_same_key_and_time_share_one_sort(monkeypatch):
    sorts = []
    monkeypatch.setattr(
        stored_events, "in_event_order", lambda table: sorts.append(1) or events.in_event_order(table)
    )
    items = ["item"] >> ops.Categorify() >> ops.History("user", "time", length=2)
    features = graph() - "item_history" - "time_history"
    workflow = Workflow((features >> ops.FillMissing() >> ops.Normalize()) + items)
    fitted = workflow.fit_transform(hr.Dataset(log(0))).to_arrow()
    assert len(sorts) == 1
    assert workflow.transform(hr.Dataset(log(0))).to_arrow().equals(fitted)
    assert len(sorts) == 2


def test_statistics_after_the_ops_extend_even_if_a_moment_is_split():
    table = log(4, span=5).drop_null().sort_by("time")
    features = ["price"] >> ops.Rolling("user", "time", windows=2, aggs="count") >> ops.Normalize()
    in_parts = Workflow(features).fit(table[:50]).partial_fit(table[50:])
    np.testing.assert_allclose(
        in_parts.transform(table)[0], Workflow(features).fit_transform(table)[0], atol=1e-6
    )


def test_the_ops_follow_a_filter_and_each_other(device):
    table = rows([1, 2, 3, 4, 5], [1, -1, 2, 4, 8])
    sums = ["key", "time", "x"] >> ops.Filter(hr.col("x") > 0)
    lists = (
        sums["x"] >> ops.Rolling("key", "time", windows=9, aggs="sum") >> ops.History("key", "time", length=2)
    )
    found = Workflow(lists).fit_transform(hr.Dataset(table, device=device)).to_arrow()
    assert found["key_x_sum_9_history"].to_pylist() == [[], [0], [0, 1], [1, 3]]


@pytest.mark.parametrize(
    "table", [log(0)[:0], log(0)[:3].set_column(0, "user", pa.nulls(3))], ids=["no rows", "no keys"]
)
def test_a_fit_without_events_can_be_advanced(table, device):
    workflow = Workflow(graph())
    assert len(workflow.fit_transform(hr.Dataset(table, device=device)).to_arrow()) == len(table)
    assert_same(workflow.partial_fit(log(1)).transform(log(1)), expected(log(1)))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (
            lambda: Workflow(rolling("7d")).fit(rows([1])),
            r"'7d', but column 'time' is int64.*604800 if that is seconds",
        ),
        (lambda: Workflow(rolling("1h")).fit(rows([date(2024, 1, 1)])), "counts in steps of 1d"),
        (
            lambda: Workflow(rolling("99999w")).fit(rows(pa.array([1], pa.timestamp("ns")))),
            "Give a shorter one",
        ),
        (lambda: Workflow(rolling(1)).fit(rows(["noon"])), "needs timestamps, dates or numbers"),
        (lambda: Workflow(rolling(1)).fit(rows([1], ["a"])), "needs numbers, but column 'x'"),
        (lambda: Workflow(rolling(1, where="x")).transform(rows([1])), "not fitted"),
        (
            lambda: Workflow(rolling(1)).fit(rows([5, 9])).partial_fit(rows([8])),
            "key=1 at time=8: it is older",
        ),
        (lambda: Workflow(rolling(1)).fit(rows([5])).transform(pa.table({"key": [1]})), "'time'"),
        (lambda: Workflow(rolling(1)).fit(rows(pa.array([2**63], pa.uint64()))), "Subtract the earliest"),
        (lambda: rolling("1 month"), "such as '7d'"),
        (lambda: rolling(0), "must be above 0"),
        (lambda: rolling(1, delay=-1), "must not be negative"),
        (lambda: rolling(1, "median"), "Use one of 'count'"),
        (lambda: ops.History("key", "time", length=0), "length is 0"),
    ],
)
def test_refusals(attempt, message):
    with pytest.raises(HeadraceError, match=message):
        attempt()


def test_queries_against_a_table_of_events(device):
    table, queries = log(0), log(1)
    workflow = Workflow(["item"] >> ops.History("user", "time", length=3, where="real", keep_all=True))
    workflow.fit(hr.Dataset(table, device=device))
    found = workflow.transform(hr.Dataset(queries.drop_columns("real"), device=device))
    wanted = expected(table, "real", queries=queries).select(["item_history"])
    assert_same(found.to_arrow(), wanted)


def test_recent_events_count_once_and_queries_not_at_all():
    table = log(5, rows=300, span=200).drop_null()
    fitted = fitted_graph_of(Workflow(graph("real")).fit(between(table, 0, 100)[0]))
    states = recent_states(fitted, between(table, 50, 150)[0], are_new=False)
    states = recent_states(fitted, between(table, 150, 190)[0], states)
    queries = between(table, 190, 200)[0]
    found = with_states(fitted, states_for(fitted, "queries", states)).transform(queries)
    assert_same(found, expected(between(table, 0, 190)[0], "real", queries=queries))


def test_new_rows_hide_no_saved_event_of_their_own_moment():
    fitted = fitted_graph_of(Workflow(rolling(9)).fit(rows([5], [1.0])))
    found = with_states(fitted, states_for(fitted, "new")).transform(hr.Dataset(rows([5, 6], [2.0, 4.0])))
    assert found.to_arrow()[0].to_pylist() == [0, 3]


def test_lookbacks_name_raw_columns():
    items = ["x"] >> ops.Categorify() >> ops.History("key", "time", length=4)
    workflow = Workflow(rolling(["1h", "2d"], delay="1h") + items).fit(rows([START]))
    assert lookbacks(fitted_graph_of(workflow)) == [
        (("key",), "time", ("key", "time", "x"), None, timedelta(hours=49), None, START, 1),
        (("key",), "time", ("key", "time", "x"), None, None, 4, START, 1),
    ]


def test_the_saved_sample_still_opens(device):
    table = log(6)
    later = between(table, 100, 120)
    workflow = Workflow.load(SAMPLE)
    found = workflow.transform(later[0], device=device)
    assert_same(found.drop_columns(["user", "time", "level"]), expected(table).filter(later[1]))
    assert found["level"].to_pylist() == ["gold" if user == 1 else None for user in found["user"].to_pylist()]
