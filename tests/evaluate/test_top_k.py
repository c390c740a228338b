import logging
import math
import statistics
import uuid
from collections import Counter, defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import headrace as hr
from headrace import ops
from headrace.recipes.evaluate import partitions

pytestmark = pytest.mark.filterwarnings("ignore:Many ids were not seen")

CUT = 70


def log_of_events():
    """With repeats, ties, nulls, rows out of order, and users and items that come only after the cut."""
    random, rows = np.random.default_rng(0), []
    for time in random.integers(100, size=1500).tolist():
        user = int(random.integers(60 if time < CUT else 70))
        item = (user % 4 * 10 + int(random.zipf(1.4))) % (50 if time < CUT else 60)
        shop = [None, "north", "south"][random.integers(3)]
        rows.append(
            {"who": f"u{user}", "what": None if len(rows) % 97 == 0 else item, "t": time, "shop": shop}
        )
    return pa.Table.from_pylist(rows)


EVENTS = log_of_events()
PAST, LATER = EVENTS.filter(pc.less(EVENTS["t"], CUT)), EVENTS.filter(pc.greater_equal(EVENTS["t"], CUT))
COUNTS = Counter(PAST["what"].drop_null().to_pylist())
ITEMS = pa.table({"what": range(55), "kind": ["odd" if each % 2 else "even" for each in range(55)]})
ITEMS = ITEMS.append_column("price", pa.array(np.linspace(1, 9, 55)))


@pytest.fixture(scope="module", params=["two-tower", "item-knn", "next-item"])
def trained(request, device):
    common = {"item": "what", "time": "t", "split_at": CUT, "device": device, "items": ITEMS}
    if request.param == "next-item":
        return hr.train_next_item(EVENTS, session="who", epochs=1, width=8, **common)
    own = {"epochs": 1, "width": 8} if request.param == "two-tower" else {"exclude_seen": True}
    return hr.train_retrieval(EVENTS, user="who", model=request.param, **own, **common)


@pytest.fixture(scope="module")
def results(trained):
    return trained.evaluate(LATER, history=PAST, by=["shop", "KIND"])


def by_loop(lists, events):
    """The means and standard errors over the users who have both a list and a target."""
    targets, values = defaultdict(set), defaultdict(list)
    for event in events:
        if event["who"] in lists and event["what"] is not None:
            targets[event["who"]].add(event["what"])
    for user, own in targets.items():
        for k in (10, 20):
            ranks = [rank for rank, item in enumerate(lists[user][:k], 1) if item in own]
            ideal = sum(1 / math.log2(rank + 1) for rank in range(1, min(k, len(own)) + 1))
            values[f"recall@{k}"].append(len(ranks) / len(own))
            values[f"ndcg@{k}"].append(sum(1 / math.log2(rank + 1) for rank in ranks) / ideal)
            values[f"precision@{k}"].append(len(ranks) / k)
            values[f"hr@{k}"].append(float(bool(ranks)))
            values[f"mrr@{k}"].append(1 / ranks[0] if ranks else 0)
            values[f"map@{k}"].append(sum(n / rank for n, rank in enumerate(ranks, 1)) / min(k, len(own)))
    means = {"rows": len(targets)} | {name: statistics.fmean(each) for name, each in values.items()}
    return means, {name: statistics.stdev(each) / math.sqrt(len(each)) for name, each in values.items()}


def assert_measures(found, lists, events):
    for key, expected in zip(("test", "standard_errors"), by_loop(lists, events), strict=True):
        own = {name: each for name, each in found[key].items() if not name.endswith("_without_history")}
        assert len(own) >= 8
        assert own == pytest.approx({name: expected[name] for name in own}, abs=1e-7)


def lists_of(predictions):
    return dict(zip(predictions["who"].to_pylist(), predictions["items"].to_pylist(), strict=True))


def test_the_metrics_are_those_of_the_written_predictions(trained, results, tmp_path):
    written = trained.predict_to_parquet(hr.Dataset(PAST), tmp_path / "out", top_k=20)
    lists, later = lists_of(written.to_arrow()), LATER.to_pylist()
    assert_measures(results, lists, later)
    for text, shop in (("north", "north"), ("south", "south"), ("(empty)", None)):
        assert_measures(results["by"]["shop"][text], lists, [each for each in later if each["shop"] == shop])
    assert_measures(
        results["by"]["kind"]["odd"], lists, [each for each in later if each["what"] in range(1, 55, 2)]
    )
    assert_measures(results["new_items"], lists, [each for each in later if each["what"] not in COUNTS])
    strangers = sorted({each["who"] for each in later} - lists.keys())
    unknown = [{"who": each, "what": -1, "t": 0} for each in strangers]
    assert_measures(results["new_users"], lists_of(trained.predict(unknown, top_k=20)), later)
    assert results["test"]["rows_without_history"] == len(strangers) == 10


def test_the_baselines_and_the_use_of_the_catalogue(device):
    arguments = {"user": "who", "item": "what", "time": "t", "device": device, "valid": LATER, "test": LATER}
    popular = hr.train_retrieval(PAST, model="popularity", exclude_seen=True, **arguments)
    results, lists = popular.evaluate(LATER, history=PAST), lists_of(popular.predict(PAST, top_k=20))
    assert results["test"] == pytest.approx(popular.metrics["test"])
    for name in ("popularity", "item-knn", "ease"):
        assert results[name]["test"] == pytest.approx(popular.metrics.get(name, popular.metrics)["test"])
    assert results["popularity"]["standard_errors_of_difference"]["ndcg@10"] == 0
    assert results["ease"]["standard_errors_of_difference"]["ndcg@10"] > 0
    pairs = {(each["who"], each["what"]) for each in LATER.drop_columns("shop").drop_null().to_pylist()}
    pairs = [(user, item) for user, item in pairs if user in lists]
    offered = [item for user in {user for user, _ in pairs} for item in lists[user][:10]]
    bias = statistics.fmean(map(COUNTS.get, offered)) / statistics.fmean(COUNTS[item] for _, item in pairs)
    assert results["catalogue"]["coverage@10"] == pytest.approx(len(set(offered)) / len(COUNTS))
    assert results["catalogue"]["popularity_bias@10"] == pytest.approx(bias)


def test_without_a_history_the_last_event_is_predicted(trained):
    events = sorted((each for each in EVENTS.to_pylist() if each["what"] is not None), key=lambda e: e["t"])
    lasts = {each["who"]: each for each in events}
    earlier = [each for each in events if each is not lasts[each["who"]]]
    results = trained.evaluate(EVENTS)
    assert_measures(results, lists_of(trained.predict(earlier, top_k=20)), lasts.values())
    if trained.provenance.recipe == "next-item":
        assert results["test"] == pytest.approx(trained.metrics["test"])
        # Training puts a target after the items that tie with it.
        assert results["popularity"]["test"] == pytest.approx(
            trained.metrics["popularity"]["test"], abs=0.002
        )


def test_partitions_on_disk_give_the_same(trained, results, monkeypatch):
    monkeypatch.setattr(partitions, "rows_at_once", lambda rows: 400)
    history = PAST.set_column(1, "what", PAST["what"].cast(pa.float64()))
    found = trained.evaluate(LATER, history=history, by=["shop", "kind"])
    for key in ("test", "standard_errors", "catalogue"):
        assert found[key] == pytest.approx(results[key])
    assert found["by"]["shop"]["north"]["test"] == pytest.approx(results["by"]["shop"]["north"]["test"])


@pytest.mark.parametrize(
    "dtype", [pa.int16(), pa.float64(), pa.large_string(), pa.uuid(), pa.decimal128(9, 0)]
)
def test_ids_of_any_type(dtype):
    def typed(numbers):
        if dtype == pa.uuid():
            return pa.array([uuid.UUID(int=each).bytes for each in numbers], dtype)
        return pa.array(numbers, pa.int8()).cast(dtype)

    past = pa.table({"who": typed([1, 1, 2, 2]), "what": typed([7, 8, 7, 9])})
    later = pa.table({"who": typed([1, 1, 3]), "what": typed([9, 5, 7])})
    popular = hr.train_retrieval(past, user="who", item="what", model="popularity", exclude_seen=True)
    found = popular.evaluate(later, history=past, by="what")
    assert (found["test"]["recall@10"], found["test"]["ndcg@10_without_history"]) == (0.5, 1)
    assert len(found["by"]["what"]) == 2


def test_a_model_built_by_hand_on_lists():
    sessions = pa.table({"item": [["a", "b"], ["c", "a", "b"], ["a"], ["b", "z"]], "day": [1, 1, 2, 2]})
    workflow = hr.Workflow(["item"] >> ops.Categorify()).fit(sessions[:3])
    model = hr.models.Popularity(workflow.output_schema, exclude_seen=True)
    hr.Trainer(model, device="cpu").fit(workflow.transform(hr.Dataset(sessions[:3], device="cpu")))
    found = hr.Recommender(workflow, model).evaluate(sessions, by="day")
    assert (found["test"]["rows"], found["test"]["ndcg@10"]) == (3, pytest.approx(2 / 3))
    assert [each["test"]["hr@10"] for each in found["by"]["day"].values()] == [1, 0]


def test_mistakes_are_named(caplog):
    popular = hr.train_retrieval(PAST, user="who", item="what", time="t", model="popularity")
    for data, arguments, message in [
        (LATER[:0], {}, "has no rows"),
        (LATER[:1], {}, "has two events.*history="),
        (LATER.drop_columns("what"), {"history": PAST}, "no column 'what' in the frame given as data"),
        (LATER, {"history": PAST.drop_columns("t")}, "no column 't' in the frame given as history"),
        (LATER, {"by": "shoq"}, "Did you mean 'shop'"),
        (LATER, {"report": "events.csv"}, r"must name an \.html file"),
    ]:
        with pytest.raises(hr.HeadraceError, match=message):
            popular.evaluate(data, **arguments)
    with caplog.at_level(logging.WARNING):
        only_new = LATER.filter(pc.equal(LATER["who"], "u65")).drop_columns("t")
        assert popular.evaluate(only_new, history=PAST)["test"]["rows"] == 0
        assert "later than some of theirs" not in caplog.text
        popular.evaluate(LATER, history=EVENTS)
        assert "later than some of theirs" in caplog.text


def test_a_two_stage_models_targets_are_the_events_with_its_label(device):
    events = EVENTS.append_column("bought", pa.array(np.arange(len(EVENTS)) % 3 > 0))
    arguments = {"user": "who", "item": "what", "time": "t", "label": "bought", "device": device}
    model = hr.train_two_stage(events, split_at=CUT, epochs=1, **arguments)
    past, later = (events.filter(test(events["t"], CUT)) for test in (pc.less, pc.greater_equal))
    results = model.evaluate(later, history=past)
    assert results["test"] == pytest.approx(model.metrics["test"])
    bought = later.filter(later["bought"]).to_pylist()
    assert_measures(results, lists_of(model.predict(past, top_k=20)), bought)
