"""`train_two_stage` and what it returns, as a user meets them."""

import copy
import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import headrace as hr
from benchmarks.retrieval.protocols import measured
from headrace.models.item_ids import ItemIds
from headrace.models.two_stage import sources
from tests.cli.conftest import headrace  # noqa: F401

COLUMNS = {"user": "user", "item": "item", "time": "time"}
CUT, SAMPLE = pd.Timestamp("2024-03-20"), Path(__file__).parents[1] / "samples" / "two_stage_v1"


def shop(users=120, items=90, events=4000, seed=0):
    """A customer looks at the items of one of three departments, and buys only those with even numbers."""
    random = np.random.default_rng(seed)
    who = random.integers(users, size=events)
    what = 3 * random.integers(items // 3, size=events) + who % 3
    time = pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(90 * 24, size=events), "h")
    bought = (what % 2 == 0) & (random.random(events) < 0.7)
    return pd.DataFrame({"user": who, "item": [f"i{n}" for n in what], "time": time, "bought": bought})


def numbers(items):
    return np.array([int(item[1:]) for item in items])


def lists_of(frame):
    return dict(zip(frame["user"], map(list, frame["items"]), strict=True))


EVENTS = shop()
PAST, LATER = EVENTS[EVENTS.time < CUT], EVENTS[EVENTS.time >= CUT]
# Nobody has seen the last three.
ITEMS = pd.DataFrame({"item": [f"i{n}" for n in range(93)], "department": [f"d{n % 3}" for n in range(93)]})
ITEMS = ITEMS.assign(price=np.arange(93) % 7 + 0.5, tags=[["a", "b"][: n % 5] for n in range(93)])
USERS = pd.DataFrame(
    {"user": range(130), "town": [f"t{n % 3}" for n in range(130)], "age": np.arange(130) / 2}
)


@pytest.fixture(autouse=True)
def without_reports(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)


@pytest.fixture(scope="module")
def trained(device):
    tables = {"items": ITEMS, "users": USERS}
    return hr.train_two_stage(
        EVENTS, **COLUMNS, **tables, label="bought", split_at=CUT, epochs=6, device=device
    )


def test_the_commands_metrics_are_those_of_its_written_predictions(headrace):  # noqa: F811
    EVENTS.to_csv("events.csv", index=False)
    PAST.to_csv("past.csv", index=False)
    flags = "--user user --item item --time time --exclude-seen --horizon 10d --epochs 3"
    outcome = headrace(f"train two-stage events.csv {flags} --split-at 2024-03-20 --out model")
    assert not outcome.status, outcome.err
    assert not headrace("predict model past.csv --top-k 20 --out top").status
    lists, metrics = lists_of(pd.read_parquet("top")), json.loads(Path("model/metrics.json").read_text())
    for k in (10, 20):
        expected = measured(lists, LATER, k)
        assert {name: metrics["test"][f"{name}@{k}"] for name in expected} == pytest.approx(expected)
    assert metrics["valid"]["ndcg@20"] > 1.5 * metrics["recent-popularity"]["valid"]["ndcg@20"]
    for user, seen in PAST.groupby("user").item:
        assert len(set(lists[user]) - set(seen)) == 20

    # The run repeats from its config, and the events after the cut played no part in it.
    changed = pd.concat([PAST, LATER.assign(item=LATER.item.to_numpy()[::-1])])
    changed.to_csv("events.csv", index=False)
    assert not headrace("train two-stage --config model/run.toml --out again").status
    again = lists_of(hr.Recommender.load("again", device="cpu").predict(PAST, top_k=20))
    assert np.mean([again[user][:5] == lists[user][:5] for user in lists]) > 0.9


def test_it_ranks_for_the_label_and_beats_each_source(trained):
    for user, items in lists_of(trained.predict(PAST, top_k=5)).items():
        assert set(numbers(items) % 6) == {[0, 4, 2][user % 3]}
    for source in sources.SOURCES:
        assert trained.metrics["valid"]["recall@20"] >= trained.metrics[source]["valid"]["recall@20"]
    expected = measured(lists_of(trained.predict(PAST)), LATER[LATER.bought], 10)
    assert trained.metrics["test"]["ndcg@10"] == pytest.approx(expected["ndcg"])


def test_a_user_without_history_gets_what_their_segment_likes(trained):
    strangers = pd.DataFrame({"user": [126, 127, 128, 999], "item": "unknown", "time": CUT, "bought": None})
    lists = lists_of(trained.predict(strangers, top_k=5))
    assert len(lists.pop(999)) == 5
    assert np.mean([numbers(items) % 3 == user % 3 for user, items in lists.items()]) > 0.8


@pytest.mark.filterwarnings("ignore:Many ids")
def test_without_tables_they_get_the_recently_popular_items(device):
    model = hr.train_two_stage(EVENTS, **COLUMNS, horizon="7d", epochs=1, device=device)
    weights = 0.5 ** ((EVENTS.time.max() - EVENTS.time) / pd.Timedelta(days=7))
    (found,) = model.predict([{"user": 999, "item": "unknown", "time": CUT}])["items"].to_pylist()
    assert found == list(weights.groupby(EVENTS.item).sum().nlargest(10).index)


@pytest.mark.parametrize("exclude_seen", [False, True])
def test_filters_apply_before_the_top_k_and_change_no_score(trained, exclude_seen):
    history = PAST[PAST.user < 3]
    whole = trained.predict(history, top_k=1000, exclude_seen=exclude_seen)
    filters = {"allow": ITEMS.item[10:], "block": ["i14", "i21"], "where": [("price", "<", 1)]}
    some = trained.predict(history, top_k=4, exclude_seen=exclude_seen, **filters)
    for every, own in zip(whole.itertuples(), some.itertuples(), strict=True):
        seen = set(history.item[history.user == own.user]) if exclude_seen else set()
        assert set(every.items) == set(ITEMS.item) - seen
        passes = (numbers(every.items) % 7 == 0) & (numbers(every.items) > 21)
        assert list(own.items) == list(every.items[passes][:4])
        np.testing.assert_allclose(own.scores, every.scores[passes][:4], atol=1e-4)
    assert [len(each) for each in trained.predict(history, allow=[])["items"]] == [0, 0, 0]


def test_an_answer_depends_on_no_other_user_no_order_of_rows_and_no_block(trained, monkeypatch):
    fresh = pd.concat([PAST, LATER[LATER.user == 1]])
    expected = trained.predict(PAST).query("user != 1")
    monkeypatch.setattr(sources, "_NUMBERS_AT_ONCE", {"cpu": 50_000, "cuda": 50_000})
    found = trained.predict(fresh.sample(frac=1, random_state=0)).query("user != 1")
    np.testing.assert_allclose(np.stack(found.scores), np.stack(expected.scores), atol=1e-4)


def test_times_in_another_unit_give_the_same_answer(trained):
    history = PAST[PAST.user < 3].assign(time=PAST.time.dt.floor("D"))
    expected = np.stack(trained.predict(history).scores)
    for times in (
        history.time.astype("datetime64[ns]"),
        history.time.astype("datetime64[s]"),
        history.time.dt.date,
        history.time.astype(str),
    ):
        np.testing.assert_allclose(
            np.stack(trained.predict(history.assign(time=times)).scores), expected, atol=1e-4
        )
    with pytest.raises(hr.HeadraceError, match="Give it as timestamp"):
        trained.predict(history.assign(time=5))


def test_a_new_item_is_ranked_and_compared_by_its_features(trained):
    rows = [{"item": f"i{n}", "department": f"d{n % 3}", "price": 2.5, "tags": ["a"]} for n in (99, 100, 101)]
    wider = trained.with_items(rows)
    lists = lists_of(wider.predict(PAST, top_k=1, allow=["i99", "i100", "i101"]))
    assert np.mean([numbers(items)[0] % 3 == user % 3 for user, items in lists.items()]) > 0.9
    old, new, unknown = wider.similar_items(["i1", "i101", "none"], top_k=3)["items"].to_pylist()
    assert (set(numbers(old) % 3), set(numbers(new) % 3), unknown) == ({1}, {2}, [])
    assert "i101" not in new
    assert trained.predict(PAST[:1], allow=["i99"])["items"][0].size == 0


def test_it_is_saved_with_its_tables(trained, device, tmp_path):
    trained.save(tmp_path / "model")
    rows = pa.Table.from_pandas(PAST)
    assert hr.Recommender.load(tmp_path / "model", device=device).predict(rows) == trained.predict(rows)


def test_daily_updates_give_the_counts_of_one_fit_and_recommend_new_items(device):
    events = EVENTS.assign(item=EVENTS.item.mask((EVENTS.time >= CUT) & (EVENTS.index % 3 == 0), "i999"))
    arguments = {**COLUMNS, "label": "bought", "users": USERS, "horizon": "7d", "epochs": 1, "device": device}
    whole = hr.train_two_stage(events, **arguments)
    first = model = hr.train_two_stage(events[events.time < CUT], **arguments)
    before = copy.deepcopy(first.model.state_dict())
    later = events[events.time >= CUT].astype({"time": "datetime64[s]"})
    for day, rows in later.groupby((later.time - CUT).dt.days // 4):
        old, model = model, model.update(rows, epochs=None if day else 2)
        assert model.metrics["update"]["before"]["rows"] > 10
        assert torch.equal(old.model.ranker.direct.weight, model.model.ranker.direct.weight) == bool(day)
    torch.testing.assert_close(first.model.state_dict(), before, rtol=0, atol=0)

    def by_item(recommender):
        ids = ItemIds(recommender.workflow, "item").ids_of(pa.array(events.item.unique())).long()
        return recommender.model.counts.features()[ids], recommender.model.retrieval.weights[ids - 3][
            :, ids - 3
        ]

    torch.testing.assert_close(by_item(model), by_item(whole), atol=1e-5, rtol=1e-4)
    assert all("i999" in items for items in model.predict(events, top_k=30)["items"])


def test_a_ranker_that_validates_badly_gives_way_to_the_best_source(device, monkeypatch):
    def train_badly(ranker, examples, settings):
        ranker.direct.weight.data.fill_(-1)

    monkeypatch.setattr("headrace.tasks.two_stage.fit.train_ranker", train_badly)
    favourites = EVENTS.assign(item=EVENTS.user.where(EVENTS.index % 4 > 0, EVENTS.index % 120))
    model = hr.train_two_stage(favourites, **COLUMNS, device=device)
    assert model.metrics["test"]["ndcg@10"] >= 0.98 * model.metrics["own-past"]["test"]["ndcg@10"]
    assert all(items == [user] for user, items in lists_of(model.predict(favourites, top_k=1)).items())


def test_a_log_beyond_the_budget_is_sampled_by_user_and_counted_in_full(device, monkeypatch):
    monkeypatch.setattr("headrace.tasks.two_stage.log._MAX_EVENTS", {"cpu": 2000, "cuda": 2000})
    model = hr.train_two_stage(EVENTS, **COLUMNS, retrieval="item-knn", epochs=3, device=device)
    assert model.model.counts.counts[:, 0].sum() == len(EVENTS)
    assert 1000 < model.model.retrieval.popularity.sum() < 2000
    assert all(
        set(numbers(items) % 3) == {user % 3} for user, items in lists_of(model.predict(EVENTS)).items()
    )


@pytest.mark.parametrize(
    "as_time",
    [
        lambda time: time.dt.strftime("%Y-%m-%dT%H:%M:%SZ"),
        lambda time: time.dt.date,
        lambda time: (time.astype("int64") / 1e9).where(time.dt.hour > 0),
        lambda time: (time > CUT).astype("int8"),
    ],
    ids=["text", "dates", "floats with nulls", "two days"],
)
def test_times_of_any_type(device, as_time):
    events = shop(12, 9, 200)
    events = events.assign(time=as_time(events.time), user=events.user.map("u{}".format))
    lists = lists_of(hr.train_two_stage(events, **COLUMNS, epochs=1, device=device).predict(events, top_k=1))
    assert all(numbers(items) % 3 == int(user[1:]) % 3 for user, items in lists.items())


@pytest.mark.parametrize(
    ("changes", "arguments", "message"),
    [
        ({"time": 5}, {}, "All events have the same time"),
        ({"time": "2024/05/09"}, {}, "cannot be read as a time"),
        ({"time": np.where(np.arange(200) % 9, 1.0, np.inf)}, {}, "must be finite"),
        ({"user": range(200)}, {}, "No user .* has two events"),
        ({"bought": 3}, {"label": "bought"}, "must be 0 or 1"),
        ({"bought": 0}, {"label": "bought"}, "is 0 in every event"),
        ({}, {"label": "bought,sold"}, "no column 'sold'"),
        ({}, {"label": "time"}, "given to both time= and label="),
        ({"time": range(200)}, {"horizon": "7d"}, "has no unit"),
        ({}, {"users": USERS.assign(user=USERS.user + 500)}, "No 'user' of .* occurs in the events"),
        ({}, {"retrieval": "als"}, "must be one of"),
        ({}, {"ignore": "price"}, "Give items= or users="),
    ],
)
def test_bad_input_is_refused_by_name(changes, arguments, message):
    with pytest.raises(hr.HeadraceError, match=message):
        hr.train_two_stage(shop(12, 9, 200).assign(**changes), **COLUMNS, **arguments, device="cpu")


def test_a_model_of_the_first_format_gives_its_recommendations_and_is_updated(device):
    known = json.loads((SAMPLE / "recommended.json").read_text())
    recommender = hr.Recommender.load(SAMPLE, device=device)
    top = recommender.predict(known["events"], top_k=3).to_pydict()
    np.testing.assert_allclose(top.pop("scores"), known["top"].pop("scores"), atol=1e-4)
    assert top == known["top"]
    later = recommender.update(pa.table({"user": [1], "item": ["new"], "day": [100], "bought": [1]}))
    assert later.predict(known["events"], allow=["new"])["items"][0].as_py() == ["new"]
