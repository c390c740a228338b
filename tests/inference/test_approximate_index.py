"""`with_index` against the exact search of the same model."""

import copy
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
import torch

import headrace as hr
from headrace.inference import approximate_index
from headrace.models import NextItemHead, quantised_items

ITEMS = 3000
MODELS = {
    "next-item": lambda schema: hr.models.NextItem(
        schema, width=16, heads=[NextItemHead(repeats=3, popularity_prior=0.1)]
    ),
    "two-tower": lambda schema: hr.models.TwoTower(schema, width=18),
}


def histories(count, seed=0):
    random = np.random.default_rng(seed)
    return pa.table({"item": [[f"i{n}" for n in random.integers(ITEMS, size=4)] for _ in range(count)]})


def recall_of(found, exact):
    pairs = zip(found["items"].to_pylist(), exact["items"].to_pylist(), strict=True)
    return np.mean([len(set(ours) & set(theirs)) / len(theirs) for ours, theirs in pairs])


@pytest.fixture(scope="module", autouse=True)
def scaled_down():
    pytest.importorskip("faiss")
    with (
        mock.patch.multiple(approximate_index, MIN_ITEMS=1000, SAMPLED_QUERIES=256),
        mock.patch.multiple(quantised_items, FREQUENT_ITEMS=20, _MAX_LISTED_ITEMS=50),
    ):
        yield


@pytest.fixture(scope="module", params=MODELS)
def pair(request, scaled_down):
    names = [f"i{number}" for number in range(ITEMS)]
    workflow = hr.Workflow(["item"] >> hr.ops.Categorify()).fit(pa.table({"item": [names]}))
    torch.manual_seed(0)
    model = MODELS[request.param](workflow.output_schema).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.1)
        (model if request.param == "next-item" else model.items).popularity.fill_(1)
    exact = hr.Recommender(workflow, model).with_items({"item": names, "shelf": np.arange(ITEMS) % 10})
    return exact, exact.with_index(recall=0.9)


def test_the_reported_recall_holds_for_other_queries(pair):
    exact, indexed = pair
    found = recall_of(indexed.predict(histories(300)), exact.predict(histories(300)))
    assert 0.9 <= indexed.index.recall < 1
    assert found == pytest.approx(indexed.index.recall, abs=0.05)
    assert found < 1
    assert exact.index is None
    stricter = exact.with_index(recall=0.99, events=histories(200, seed=1))
    assert recall_of(stricter.predict(histories(300)), exact.predict(histories(300))) >= 0.98


@pytest.mark.parametrize(
    "options",
    [
        {"exclude_seen": True},
        {"exclude_seen": False, "top_k": 200},
        {"where": [("shelf", "==", 3)], "exclude_seen": True},
        {"allow": [f"i{number}" for number in range(0, ITEMS, 50)]},
        {"allow": ["i7", "i2900", "nothing"]},
        {"block": [f"i{number}" for number in range(0, ITEMS, 2)]},
    ],
    ids=lambda options: ",".join(options),
)
def test_filters_hold_and_scores_are_exact(pair, options):
    (exact, indexed), rows = pair, histories(20)
    found, expected = indexed.predict(rows, **options), exact.predict(rows, **options)
    everything = exact.predict(rows, **options | {"top_k": ITEMS}).to_pylist()
    for ours, theirs, passing in zip(found.to_pylist(), expected.to_pylist(), everything, strict=True):
        scores = dict(zip(passing["items"], passing["scores"], strict=True))
        assert len(set(ours["items"])) == len(theirs["items"])
        assert ours["scores"] == sorted(ours["scores"], reverse=True)
        assert ours["scores"] == pytest.approx([scores[item] for item in ours["items"]], abs=1e-4)
    assert recall_of(found, expected) >= 0.85
    assert indexed.predict(rows, allow=[])["items"].to_pylist() == [[]] * 20


def test_new_items_keep_the_index_and_changed_weights_are_noticed(pair):
    _, indexed = pair
    grown = indexed.with_items({"item": ["new"], "shelf": [3]})
    assert grown.index is indexed.index
    assert grown.predict(histories(1), allow=["new"])["items"].to_pylist() == [["new"]]
    many = indexed.with_items({"item": [f"new{number}" for number in range(1000)]})
    assert many.index not in (None, indexed.index)

    changed = copy.deepcopy(indexed)
    with torch.no_grad():
        for weight in changed.model.parameters():
            weight.add_(torch.randn_like(weight))
    with pytest.warns(UserWarning, match="Call with_index again"):
        found = changed.predict(histories(5))
    assert recall_of(found, hr.Recommender(changed.workflow, changed.model).predict(histories(5))) == 1


def test_threads_with_their_own_filters_and_a_pickle_answer_alike(pair):
    _, indexed = pair

    def predict(number, recommender=indexed):
        return recommender.predict(histories(1, number), where=[("shelf", ">", number % 5)])

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(predict, range(20))) == list(map(predict, range(20)))
    assert predict(1, pickle.loads(pickle.dumps(indexed))) == predict(1)


def test_a_small_catalogue_stays_exact_and_the_unsuitable_is_refused(pair, monkeypatch):
    exact, _ = pair
    for recall in (0, 1, 95, "high"):
        with pytest.raises(hr.HeadraceError, match="above 0 and below 1"):
            exact.with_index(recall=recall)
    with pytest.raises(hr.HeadraceError, match="have 5 sessions or users"):
        exact.with_index(events=histories(5))
    popular = hr.models.Popularity(exact.workflow.output_schema)
    with pytest.raises(hr.HeadraceError, match="does not score by vectors"):
        hr.Recommender(exact.workflow, popular).with_index()
    monkeypatch.setitem(sys.modules, "faiss", None)
    with pytest.raises(hr.HeadraceError, match=r"headrace\[faiss\]"):
        exact.with_index()
    monkeypatch.setattr(approximate_index, "MIN_ITEMS", ITEMS + 1)
    assert exact.with_index().index.recall == 1
    assert exact.with_index().predict(histories(5)) == exact.predict(histories(5))
