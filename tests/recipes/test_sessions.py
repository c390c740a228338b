"""Which events a next-item model is trained on and asked about: none from the future, and none incomplete."""

from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import headrace as hr
from headrace import ops
from headrace.dataset import lazy_table_of
from headrace.recipes.next_item.sessions import Sessions
from tests.released import cases

SMALL = {"session": "s", "item": "i", "time": "t", "width": 8, "epochs": 1}


def histories():
    """Each user has events all through 120 days."""
    random = np.random.default_rng(0)
    sizes = {"s": 12, "i": 15, "t": 120}
    frame = pd.DataFrame({name: random.integers(size, size=200) for name, size in sizes.items()})
    return frame.assign(price=random.random(200))


@pytest.fixture
def fitted_on(monkeypatch):
    """The sessions of each call of Trainer.fit."""
    calls, fit = [], hr.Trainer.fit

    def recording(trainer, train, **arguments):
        calls.append(train.to_arrow().to_pydict())
        return fit(trainer, train, **arguments)

    monkeypatch.setattr(hr.Trainer, "fit", recording)
    return calls


def sessions_of(frame, device, **more_aggs):
    aggs = {"i": "list", "t": ["list", "min"], **more_aggs}
    graph = (["i"] >> ops.Categorify()) + ["s", "t", *more_aggs] >> ops.Groupby("s", sort_cols="t", aggs=aggs)
    return hr.Workflow(graph).fit_transform(hr.Dataset(frame, device=device))


@pytest.mark.parametrize("time", ["t_list", "t_min"])
def test_each_window_holds_exactly_its_own_events(device, time):
    frame = histories()
    windows = hr.time_windows(sessions_of(frame, device), time, 30)
    assert list(windows) == ["0", "30", "60", "90"]
    for start, window in windows.items():
        own = frame[frame["t"] // 30 == int(start) // 30].groupby("s")["t"].agg(sorted)
        found = window.to_arrow().to_pydict()
        assert dict(zip(found["s"], found["t_list"], strict=True)) == own[own.map(len) > 1].to_dict()


def test_what_cannot_be_cut_at_a_windows_end_is_warned_of(device, caplog):
    sessions = sessions_of(histories(), device, price="mean")
    hr.time_windows(sessions.select(["i_list", "t_min"]), "t_min", 30)
    hr.time_windows(sessions, "t_list", 30)
    assert "'t_min' has one time for each session" in caplog.messages[0]
    assert "keep the whole session's" in caplog.messages[1]
    assert "'price_mean'" in caplog.messages[1]


def test_no_training_event_is_later_than_the_start_of_the_window_that_is_tested(device, fitted_on):
    frame, first = histories(), datetime(1970, 1, 1)
    frame["t"] = [first + timedelta(day) for day in frame["t"].tolist()]
    trained = hr.train_next_item(frame, **SMALL, window="30d", device=device)
    starts = list(map(datetime.fromisoformat, trained.metrics["windows"]))
    assert starts == [first + timedelta(day) for day in (30, 60, 90)]
    for sessions, start in zip(fitted_on, starts, strict=True):
        assert start - timedelta(5) < max(map(max, sessions["t"])) < start


def test_nothing_that_is_fitted_depends_on_the_test_window(device):
    frame = histories()
    other = frame.copy()
    other.loc[frame["t"] >= 90, ["i", "price"]] += 10
    items = pa.table({"i": range(25), "weight": np.arange(25) ** 2.0})
    one, two = (
        hr.train_next_item(each, **SMALL, features="price", items=items, window=30, device=device)
        for each in (frame, other)
    )
    torch.testing.assert_close(one.model.state_dict(), two.model.state_dict(), equal_nan=True)
    assert one.workflow.transform(other.pipe(pa.table)) == two.workflow.transform(other.pipe(pa.table))
    assert one.metrics["test"] != two.metrics["test"]


def with_one_long_session(events, short=300):
    session = np.concatenate([np.zeros(events, int), 1 + np.arange(5 * short) // 5])
    return pa.table({"s": session, "i": np.arange(len(session)) % 20, "t": np.arange(len(session))})


def test_the_estimate_for_a_long_sessions_events_is_in_proportion(device):
    for length in (1000, 100_000):
        sessions = sessions_of(with_one_long_session(length), device)
        events = Sessions.of(sessions, None).events()
        source, table = lazy_table_of(events).source, events.to_arrow()
        assert table["t_list"].to_pylist() == list(range(length + 1500))
        assert (
            sum(source.decoded_bytes(source.spans(range(len(table))), events.schema.names)) < 3 * table.nbytes
        )


@pytest.mark.slow
@pytest.mark.parametrize("more", [{}, {"model": "gru", "exclude_seen": True}, {"window": 6200}])
def test_a_long_session_is_learnt_in_steps_that_fit_the_budget(device, fitted_on, monkeypatch, more):
    events, steps, losses = with_one_long_session(12_000), [], hr.models.NextItem.losses

    def counting(model, batch):
        steps.append(len(batch["i"].values))
        return losses(model, batch)

    monkeypatch.setattr(hr.models.NextItem, "losses", counting)
    trained = hr.train_next_item(events, **SMALL, max_length=8, memory_limit="100MB", device=device, **more)
    assert max(steps) < 3000
    assert max(len(items) for each in fitted_on for items in each["i"]) == 512
    times = [time for each in fitted_on for times in each["t"] for time in times if time < 12_000]
    assert times == list(range(12_000 if "window" in more else 11_998))
    raw = hr.Dataset(events, device=device, memory_limit="100MB")
    assert trained.predict_to_parquet(raw, "top").num_rows == 301


def with_strays(events, **strays):
    """The events, and after them a copy of the first for each column, with that column's stray value."""
    first = events.slice(0, 1).to_pylist()[0]
    late = {name: 10**6 for name in ("t", "time") if name in first}
    rows = [first | late | {name: value} for name, value in strays.items()]
    return pa.concat_tables([pa.Table.from_pylist(rows, events.schema), events])


def assert_strays_are_left_out(recommender, events, device, **strays):
    expected = recommender.predict(events).to_pydict()
    for number, (name, value) in enumerate(strays.items()):
        asked = with_strays(events, **{name: value})
        assert recommender.predict(asked).to_pydict() == expected, name
        written = recommender.predict_to_parquet(hr.Dataset(asked, device=device), f"top-{number}").to_arrow()
        assert written["items"].to_pylist() == expected["items"], name
        assert recommender.predict(asked.slice(0, 1)).num_rows == 0


def test_prediction_leaves_out_the_events_that_training_left_out(device):
    events = pa.table(histories().astype({"t": float, "i": float}))
    hr.train_next_item(events, **SMALL, context="price", device=device, out="run")
    recommender = hr.Recommender.load("run", device=device)
    assert_strays_are_left_out(recommender, events, device, s=None, i=None, t=np.nan)
    for strays in ({"t": None}, {"i": np.nan}):
        assert recommender.workflow.transform(
            with_strays(events, **strays)
        ) == recommender.workflow.transform(events)


def test_so_does_prediction_with_a_model_of_the_first_release(device):
    recommender = hr.Recommender.load(cases.COMMANDS / "next-item" / "model", device=device)
    events = cases.events().select(recommender.workflow.input_schema.names).slice(0, 18)
    assert_strays_are_left_out(recommender, events, device, session=None, item=None, time=None)
