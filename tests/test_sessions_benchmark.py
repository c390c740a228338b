"""The engines of the Sessions benchmark agree with pandas, and its check catches wrong answers."""

from importlib import import_module

import pandas as pd
import pyarrow as pa
import pytest

from benchmarks.outputs import read_output
from benchmarks.sessions.events import generate
from benchmarks.sessions.outputs import TYPES, differences
from benchmarks.sessions.run import ENGINES

ROWS = 3_000


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    return generate(tmp_path_factory.mktemp("data"), ROWS, rows_per_file=800)


@pytest.fixture(scope="module")
def expected(logs):
    events = pd.read_parquet(logs.files).sort_values("time")
    for name in ("item", "category"):
        ranked = events[name].value_counts().sort_index().sort_values(ascending=False, kind="stable").index
        events[name] = ranked.get_indexer(events[name]) + 3
    lists = {f"{name}_list": (name, lambda each: list(each)[-20:]) for name in ("item", "category", "time")}
    grouped = events.groupby("session").agg(item_count=("item", "count"), **lists).reset_index()
    return pa.Table.from_pandas(grouped, pa.schema(TYPES))


def test_sessions_have_2_to_50_events_spread_over_the_files(logs):
    events = pd.concat(pd.read_parquet(file).assign(file=file) for file in logs.files)
    grouped = events.groupby("session")
    assert len(events) == ROWS
    assert grouped.size()[:-1].between(2, 50).all()
    assert grouped["file"].nunique().median() == len(logs.files)
    assert not events.duplicated(["session", "time"]).any()


@pytest.mark.parametrize("engine", ENGINES[1:])
def test_each_peer_agrees_with_pandas(engine, logs, expected, tmp_path):
    pytest.importorskip(engine.partition("_")[0])
    import_module(f"benchmarks.sessions.with_{engine}").sessions(logs, tmp_path / "out")
    assert differences(read_output(tmp_path / "out"), expected) == []


def test_headrace_agrees_with_pandas(device, logs, expected, tmp_path):
    import_module("benchmarks.sessions.with_headrace").sessions(logs, tmp_path / "out", device=device)
    assert differences(read_output(tmp_path / "out"), expected) == []


def test_a_damaged_output_differs(expected):
    items = expected["item_list"].to_pylist()
    items[7].append(items[8].pop(0))
    moved = expected.set_column(2, "item_list", pa.array(items, TYPES["item_list"]))
    assert differences(moved, expected) == ["the values of item_list"]
    assert "sessions against" in differences(expected[1:], expected)[0]
    assert "time_list" in differences(expected.drop_columns("time_list"), expected)[0]
    assert differences(expected[::-1], expected) == []
