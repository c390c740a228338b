import json
import math
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import headrace as hr
from headrace.models.item_ids import ItemIds
from headrace.recipes.retrieval import splits as splits_module
from headrace.recipes.retrieval.events import UserEventColumns
from headrace.recipes.retrieval.splits import RetrievalSplits
from headrace.recipes.retrieval.synthetic import shop
from headrace.tasks.retrieval import TARGETS
from headrace.tasks.two_tower import HistoryCounts, TwoTowerTask, default_arguments

EVENTS, ITEMS = (table.to_pandas() for table in shop(240, seed=0))
KEYS = {"user": "user_id", "item": "item_id"}
QUICK = KEYS | {"width": 16, "epochs": 4, "batch_size": 16}


def department(item):
    return item.split("-")[0]


def divided(events, device, time=None, seed=0, memory_limit=None):
    """The splits, and a function from their rows to lists of the original items."""
    columns = UserEventColumns("user_id", "item_id", time)
    dataset = hr.Dataset(events[columns.names], device=device, memory_limit=memory_limit)
    workflow = columns.histories_workflow().fit(dataset)
    catalogue = ItemIds(workflow, "item_id")
    names = events.item_id.unique().tolist()
    name_of = dict(zip(catalogue.ids_of(pa.chunked_array([names])).tolist(), names, strict=True))

    def lists(rows, column="item_id"):
        return [[name_of[each] for each in row] for row in rows.to_arrow()[column].to_pylist()]

    return RetrievalSplits.of(workflow, dataset, columns, {}, seed=seed, exclude_seen=True), lists


def test_a_random_split_uses_each_event_once_and_keeps_targets_out_of_histories(device):
    events = EVENTS.assign(item_id=EVENTS.user_id.astype(str) + " " + EVENTS.item_id)
    splits, lists = divided(events, device)
    train = [item for row in lists(splits.train.rows) for item in row]
    valid, test = (
        [each for row in lists(splits.held_out[part].rows, TARGETS) for each in row]
        for part in ("valid", "test")
    )
    assert Counter([*train, *valid, *test]) == Counter(events.item_id)
    assert len({*train, *valid, *test}) == len(set(train)) + len(set(valid)) + len(set(test))
    assert 0.07 < len(valid) / len(events) < 0.13
    assert 0.07 < len(test) / len(events) < 0.13
    assert splits.train.rows.num_rows == events.user_id.nunique()
    assert lists(divided(events, "cpu", memory_limit="4MB")[0].train.rows) == lists(splits.train.rows)
    assert lists(divided(events, device, seed=1)[0].train.rows) != lists(splits.train.rows)


@pytest.mark.parametrize("as_text", [False, True])
def test_with_times_the_latest_of_all_events_are_held_out(device, monkeypatch, as_text):
    monkeypatch.setattr(splits_module, "MIN_USERS_TO_CHOOSE", 50)
    events = EVENTS.assign(item_id=EVENTS.time.rank(method="dense").astype(int))
    if as_text:
        events["time"] = events.time.dt.strftime("%Y/%m/%dT%H:%M:%S+02:00").astype("category")
    splits, lists = divided(events.sample(frac=1, random_state=0), device, "time")
    train = [each for row in lists(splits.train.rows) for each in row]
    valid, test = (
        [each for row in lists(splits.held_out[part].rows, TARGETS) for each in row]
        for part in ("valid", "test")
    )
    assert max(train) < min(valid) < max(valid) < min(test)
    assert sorted([*train, *valid, *test]) == events.item_id.tolist()
    assert len(test) == pytest.approx(len(events) / 10, abs=2)


def test_if_few_users_outlast_the_cut_each_gives_their_latest_events(device):
    splits, lists = divided(EVENTS, device, "time")
    test = splits.held_out["test"].rows
    whole = sorted(EVENTS.groupby("user_id").item_id.agg(list))
    assert (
        sorted(past + future for past, future in zip(lists(test), lists(test, TARGETS), strict=True)) == whole
    )
    assert all(lists(test))


def test_the_trend_is_up_for_recent_items_and_down_for_old_ones(device):
    third = len(EVENTS) // 3
    events = EVENTS[: 3 * third].assign(item_id=np.repeat(["a old", "b middling", "c new"], third))
    old, middling, new = divided(events, device, "time")[0].whole.trend(6)[3:].tolist()
    weights = (0.5 ** (np.linspace(1, 0, 3 * third) / 0.3)).reshape(3, third).mean(1)
    assert [old, middling, new] == pytest.approx(np.log(weights / weights.mean()), abs=0.01)


def recomputed(recommender, history, test, k):
    top = recommender.predict(history, top_k=k).set_index("user_id")["items"]
    recalls, ndcgs = [], []
    for user, targets in test[test.user_id.isin(top.index)].groupby("user_id").item_id.agg(set).items():
        places = [place for place, item in enumerate(top[user]) if item in targets]
        ideal = sum(1 / math.log2(place + 2) for place in range(min(k, len(targets))))
        recalls.append(len(places) / len(targets))
        ndcgs.append(sum(1 / math.log2(place + 2) for place in places) / ideal)
    return len(recalls), np.mean(recalls), np.mean(ndcgs)


@pytest.mark.slow
def test_the_metrics_of_a_test_file_are_those_of_the_saved_models_predictions(device, tmp_path):
    past, future = EVENTS[:2000], EVENTS[2000:][["user_id", "item_id"]]
    odd = pd.DataFrame({"user_id": [0, 0, 0, 9999], "item_id": ["gone-1", "gone-1", "gone-2", "toys-0"]})
    test = pd.concat([future, odd], ignore_index=True)
    hr.train_retrieval(
        past, **QUICK, time="time", test=test, exclude_seen=True, out=tmp_path / "run", device=device
    )

    metrics = json.loads((tmp_path / "run" / "metrics.json").read_text())["test"]
    expected = recomputed(hr.Recommender.load(tmp_path / "run", device=device), past, test, 20)
    assert (metrics["rows"], metrics["recall@20"], metrics["ndcg@20"]) == pytest.approx(expected, rel=1e-6)
    assert metrics["rows_without_history"] == test[~test.user_id.isin(past.user_id)].user_id.nunique()
    assert metrics["recall@20"] > 0.4


@pytest.mark.slow
@pytest.mark.parametrize("most_in_full", [10_000, 10])
def test_new_users_get_their_department_and_items_without_events_are_among_them(
    device, most_in_full, monkeypatch
):
    monkeypatch.setattr("headrace.tasks.two_tower._MAX_ITEMS_IN_FULL", {device.type: most_in_full})
    recommender = hr.train_retrieval(
        EVENTS, **QUICK, items=ITEMS, ignore="new", exclude_seen=True, device=device
    )
    assert recommender.model.config.softmax == ("full" if most_in_full > 10 else "sampled")
    # The second history is of an item that training never saw.
    histories = pd.DataFrame({"user_id": [-2, -2, -1], "item_id": ["music-1", "music-2", "toys-39"]})
    music, toys = recommender.predict(histories, top_k=38)["items"]
    assert {department(each) for each in music[:20]} == {"music"}
    assert {department(each) for each in toys[:20]} == {"toys"}
    assert {"music-36", "music-37", "music-38", "music-39"} <= set(music)
    assert not {"music-1", "music-2"} & set(music)


def test_the_model_that_is_kept_has_counted_every_event_once(device):
    recommender = hr.train_retrieval(EVENTS, **QUICK | {"epochs": 1}, device=device)
    expected = sorted(EVENTS.groupby("item_id").user_id.nunique())
    assert sorted(recommender.model.items.popularity[3:].tolist()) == expected


@pytest.mark.slow
@pytest.mark.parametrize("dies_after", [20, 70, -3])
def test_a_run_that_is_stopped_in_any_fit_resumes_to_the_same_model(tmp_path, monkeypatch, dies_after):
    monkeypatch.setattr(splits_module, "MIN_USERS_TO_CHOOSE", 50)
    monkeypatch.setattr("headrace.recipes.retrieval.fits.MIN_USERS_TO_CHOOSE", 50)
    arguments = QUICK | {"time": "time", "device": "cpu"}
    calls, losses = [], TwoTowerTask.losses
    with monkeypatch.context() as patch:
        patch.setattr(TwoTowerTask, "losses", lambda *given: calls.append(given[0]) or losses(*given))
        whole = hr.train_retrieval(EVENTS, **arguments)
    assert len(set(calls)) >= 3, "It tries other temperatures, and then fits on all the events."
    steps = iter(range(dies_after % len(calls), -1, -1))
    with monkeypatch.context() as patch:
        patch.setattr(TwoTowerTask, "losses", lambda *given: 1 / next(steps) and losses(*given))
        with pytest.raises(ZeroDivisionError):
            hr.train_retrieval(EVENTS, **arguments, out=tmp_path / "run")
    resumed = hr.train_retrieval(EVENTS, **arguments, out=tmp_path / "run", resume=True)
    assert resumed.metrics == whole.metrics
    assert resumed.model.item_vectors().equal(whole.model.item_vectors())


@pytest.mark.parametrize("best", [0.06, 0.111, 0.15, 0.21, 0.5])
def test_the_temperature_moves_toward_the_one_that_validates_best(monkeypatch, best):
    def measure(task, batches, rows):
        quality = 1 / (1 + abs(math.log(task._model.config.temperature / best)))
        return {"rows": 1000} | {f"{name}@{k}": quality for name in ("recall", "ndcg") for k in (10, 20)}

    monkeypatch.setattr(TwoTowerTask, "measure", measure)
    monkeypatch.setattr("headrace.recipes.retrieval.recipe.BASELINES", {})
    arguments = KEYS | {"valid": EVENTS, "test": EVENTS, "epochs": 1, "batch_size": 256, "exclude_seen": True}
    found = hr.train_retrieval(EVENTS, **arguments, width=4, device="cpu").model.config.temperature
    assert found == pytest.approx(np.clip(best, 0.15 / 1.35**2, 0.15 * 1.35**2), rel=0.05)


def test_the_default_temperature_falls_with_the_items_in_common_use_and_with_repeats():
    def temperature(popularity, repeats=1, exclude_seen=False):
        counts = HistoryCounts(1000, repeats * sum(popularity), torch.tensor(popularity))
        return default_arguments(counts, torch.device("cpu"), 2**30, exclude_seen=exclude_seen)["temperature"]

    few, many = [1000] * 1000, [1000] * 20_000
    assert temperature(many) < temperature(few) == temperature(few + [1] * 50_000)
    assert temperature(few, 2) < temperature(few, 2, exclude_seen=True) == temperature(few)


def test_events_of_weight_0_are_neither_learnt_nor_targets(device):
    weighted = EVENTS.assign(stars=(EVENTS.item_id.map(department) != "toys") * 5)
    recommender = hr.train_retrieval(
        weighted, **QUICK | {"epochs": 1}, weight="stars", test=weighted, device=device
    )
    assert recommender.metrics["test"]["rows"] == weighted[weighted.stars > 0].user_id.nunique()
    top = recommender.predict(weighted, top_k=200)["items"]
    assert "toys" not in {department(each) for row in top for each in row}


@pytest.mark.parametrize("name", ["popularity", "item-knn", "ease"])
def test_a_baseline_is_saved_as_the_model_that_is_shown_beside_the_others(device, name, tmp_path):
    past, future = EVENTS[:2000], EVENTS[2000:]
    arguments = KEYS | {"test": future, "exclude_seen": True, "device": device}
    own = hr.train_retrieval(past, **arguments, model=name)
    own.save(tmp_path / "run")
    shown = hr.train_retrieval(past, **arguments, model="ease" if name != "ease" else "item-knn").metrics[
        name
    ]
    assert shown == {part: own.metrics[part] for part in ("valid", "test")}
    expected = recomputed(hr.Recommender.load(tmp_path / "run", device=device), past, future, 10)
    assert [shown["test"][each] for each in ("rows", "recall@10", "ndcg@10")] == pytest.approx(expected)


@pytest.mark.parametrize("dtype", [pa.int64(), pa.bool_(), pa.decimal128(21, 1)])
def test_a_weight_may_be_any_kind_of_number_and_a_missing_one_is_1(dtype):
    def trained(weights):
        times = pa.array(range(400)).cast(pa.decimal128(21, 1))
        events = pa.table(EVENTS[:400].drop(columns="time")).append_column("time", times)
        arguments = QUICK | {"epochs": 1, "valid": events, "test": events, "time": "time", "device": "cpu"}
        return hr.train_retrieval(events.append_column("n", weights), weight="n", **arguments).model

    given, plain = trained(pa.array([1, None] * 200).cast(dtype)), trained(pa.array([1.0] * 400))
    assert given.item_vectors().equal(plain.item_vectors())


def test_a_few_events_train_without_being_measured():
    events = pd.DataFrame({"user_id": [1, 1, 2, 2], "item_id": ["a", "b", "b", "c"]})
    recommender = hr.train_retrieval(events, **KEYS, exclude_seen=True, epochs=1, device="cpu")
    assert [list(each) for each in recommender.predict(events)["items"]] == [["c"], ["a"]]


@pytest.mark.parametrize(
    ("events", "arguments", "message"),
    [
        (EVENTS, {"user": "usr_id"}, "no column 'usr_id'.*user= names it.*'user_id'"),
        (EVENTS, {"time": "user_id"}, "'user_id' is given to both user= and time="),
        (EVENTS, {"weight": "time"}, "weight= names 'time', which is timestamp"),
        (EVENTS.assign(stars=-1.5), {"weight": "stars"}, "negative or infinite, such as -1.5"),
        (EVENTS.assign(stars=0), {"weight": "stars"}, "Every 'stars'.* is 0"),
        (EVENTS.assign(time="5/9/2016"), {"time": "time"}, "time= names 'time'"),
        (EVENTS.assign(user_id=range(len(EVENTS))), {}, "two events to train on.*user="),
        (EVENTS[:0], {}, "has no events"),
        (EVENTS, {"test": EVENTS.assign(user_id=-1)}, "further events of the same users"),
        (EVENTS, {"ignore": "price"}, "ignore= names columns of an item table"),
        (EVENTS, {"model": "ease", "epochs": 2}, "epochs= is for the two-tower model"),
        (EVENTS, {"temperature": 0}, "temperature must be a number of at least"),
        (EVENTS, {"model": "als"}, "model= must be one of"),
        (EVENTS.rename(columns={"user_id": "items"}), {"user": "items"}, "own column 'items'"),
    ],
)
def test_mistakes_are_named(events, arguments, message):
    with pytest.raises(hr.HeadraceError, match=message):
        hr.train_retrieval(events, **KEYS | arguments, device="cpu")


def test_a_model_of_the_first_format_gives_its_recommendations(device):
    sample = Path(__file__).parents[1] / "samples" / "two_tower_v1"
    known = json.loads((sample / "recommended.json").read_text())
    events = pd.DataFrame(known["events"]).astype({"time": "datetime64[s]"})
    recommender = hr.Recommender.load(sample, device=device)
    for name, options in (("top", {"top_k": 3}), ("new", {"top_k": 2, "where": [("new", "==", True)]})):
        top = recommender.predict(pa.table(events), **options).to_pydict()
        np.testing.assert_allclose(top.pop("scores"), known[name].pop("scores"), atol=1e-4)
        assert top == known[name]
