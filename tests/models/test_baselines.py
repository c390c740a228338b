"""Popularity, item-kNN and EASE against plain NumPy, and their limits, choices and saved form."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch

import headrace as hr
from headrace.kernels import cooccurrence
from headrace.models import EASE, ItemKNN, Popularity
from headrace.models.retrieval import baseline
from headrace.tasks import baselines
from headrace.tasks.baselines import BASELINES, check_size, fit_baseline, is_cheap

FIRST, IDS = 3, 70
SAMPLES = Path(__file__).parents[1] / "samples" / "baselines_v1"
MODELS = {
    "popularity": (Popularity, {}),
    "item-knn": (ItemKNN, {"neighbours": 5, "shrinkage": 2}),
    "ease": (EASE, {"penalty": 3}),
}


def encoded(lists, device, ids=IDS, memory_limit=None, **others):
    """Rows whose items are ids already."""
    table = pa.table({"item": pa.array(lists, pa.list_(pa.int32())), **others})
    rows = hr.dataset.lazy_table_of(hr.Dataset(table, device=device, memory_limit=memory_limit))
    item = hr.ColumnSchema("item", table["item"].type, tags={"categorical", "item_id"}, cardinality=ids)
    schema = hr.Schema([item, *rows.schema.excluding_by_name(["item"])])
    return hr.dataset.dataset_of(rows.derive(schema, list, lambda table, names: table.select(names)))


def histories(users, seed):
    """They have repeats, unknown items (2) and empty lists. Ids 20 and from 60 on have no event."""
    random = np.random.default_rng(seed)
    lists = [2 + (58 * random.random(random.integers(9)) ** 2).astype(int) for _ in range(users)]
    lists = [each[each != 20].tolist() for each in lists]
    return lists, [random.choice([0, 0.5, 1, 7], len(each)).tolist() for each in lists]


def matrix_of(lists, weights=None):
    totals = np.zeros((len(lists), IDS))
    for row, items in enumerate(lists):
        np.add.at(totals[row], items, weights[row] if weights else 1)
    totals[:, :FIRST] = 0
    return np.log2(1 + totals).astype(np.float32).astype(float)


def nearest(matrix, neighbours, shrinkage):
    products = matrix.T @ matrix
    norms = np.sqrt(products.diagonal())
    similar = (products / (np.outer(norms, norms) + shrinkage)).astype(np.float32)
    np.fill_diagonal(similar, 0)
    np.put_along_axis(similar, np.argsort(-similar, stable=True)[:, neighbours:], 0, axis=1)
    return similar


def regressions(matrix, penalty):
    """One ridge regression for each item, from all the others."""
    weights = np.zeros((IDS, IDS))
    for item in range(IDS):
        others = matrix * (np.arange(IDS) != item)
        normal = others.T @ others + penalty * np.eye(IDS)
        weights[:, item] = np.linalg.solve(normal, others.T @ matrix[:, item])
    return weights


def scores_of(name, train, queries):
    if name == "popularity":
        return np.tile(train.sum(0), (len(queries), 1))
    return queries @ (nearest if name == "item-knn" else regressions)(train, **MODELS[name][1])


def assert_best(found, expected, popularity, k):
    """`expected` is minus infinity for what may not be given."""
    for ids, scores, own in zip(*(each.cpu().numpy() for each in found), expected, strict=True):
        order = np.lexsort((-popularity * (own == 0), -own))[:k]
        order = order[own[order] > -np.inf]
        given = ids[: len(order)]
        assert len(set(given)) == len(order)
        assert (ids[len(order) :] == -1).all()
        np.testing.assert_allclose(scores[: len(order)], own[order], rtol=1e-5, atol=1e-6)
        np.testing.assert_allclose(own[given], own[order], rtol=1e-5, atol=1e-6)
        assert given[own[order] == 0].tolist() == order[own[order] == 0].tolist()


def batch_of(rows):
    with hr.Loader(rows, rows.num_rows) as loader:
        return next(iter(loader))


def fitted(name, rows, **arguments):
    kind, settings = MODELS[name]
    model = kind(rows.schema, **settings, **arguments)
    assert hr.Trainer(model, device=rows.device).fit(rows) == {"rows": rows.num_rows}
    return model


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("is_weighted", [False, True])
def test_recommendations_are_those_of_numpy(name, is_weighted, device, monkeypatch):
    monkeypatch.setitem(baselines._BATCH_ROWS, device.type, 64)
    monkeypatch.setitem(baseline._SCORES_AT_ONCE, device.type, 400)
    (lists, weights), (asked, asked_weights) = histories(150, 0), histories(30, 1)
    asked, asked_weights = [[20, 65], [], [2], *asked], [[1.0, 1.0], [], [1.0], *asked_weights]
    if is_weighted:
        model = fitted(name, encoded(lists, device, weight=weights), weight="weight")
    else:
        model, weights = fitted(name, encoded(lists, device)), None
    train, batch = matrix_of(lists, weights), batch_of(encoded(asked, device, weight=asked_weights))
    expected = scores_of(name, train, matrix_of(asked, weights and asked_weights))
    popularity, ids = train.sum(0).astype(np.float32), np.arange(IDS)
    for k, exclude_seen, allowed in [
        (4, False, None),
        (12, True, None),
        (8, True, ids % 3 == 0),
        (99, True, None),
    ]:
        is_given = np.tile((ids >= FIRST) & (True if allowed is None else allowed), (len(asked), 1))
        if exclude_seen:
            is_given &= matrix_of(asked) == 0
        mask = None if allowed is None else torch.tensor(allowed, device=device)
        found = model.top_k(batch, k, exclude_seen=exclude_seen, allowed=mask)
        assert_best(found, np.where(is_given, expected, -np.inf), popularity, k)
    assert_best(model.top_k(batch.slice(1, 2), 3, exclude_seen=True), expected[1:2], popularity, 3)
    assert (model.top_k(batch, 3, allowed=torch.tensor(ids < 0, device=device))[0] == -1).all()

    similar = np.where((ids >= FIRST) & (ids != ids[:, None]), scores_of(name, train, np.eye(IDS)), -np.inf)
    assert_best(model.similar_items(torch.tensor(ids, device=device), 7), similar, popularity, 7)


@pytest.mark.parametrize("max_pairs", [1, 50, 10**6])
def test_the_gpus_way_of_counting_gives_the_same_in_any_number_of_runs(max_pairs, device):
    dense = matrix_of(histories(40, 2)[0])
    sparse = torch.tensor(dense, dtype=torch.float32, device=device)
    offsets = torch.nn.functional.pad(sparse.count_nonzero(1).cumsum(0), (1, 0))
    matrix = cooccurrence.SparseRows(offsets, sparse.nonzero()[:, 1].int(), sparse[sparse > 0])
    columns, products = matrix.transposed(IDS), sparse.new_zeros(IDS, IDS).double()
    cooccurrence.add_listed_products(products, matrix, columns, max_pairs)
    np.testing.assert_allclose(products.cpu(), dense.T @ dense, rtol=1e-12)

    norms = products.diagonal().sqrt()
    ids, similarities = matrix.ids.new_zeros(IDS, 4), sparse.new_zeros(IDS, 4)
    cooccurrence.nearest_listed_columns(ids, similarities, matrix, columns, norms, 1.0, max_pairs)
    kept = torch.zeros_like(products).float().scatter_add_(1, ids.long(), similarities)
    np.testing.assert_allclose(kept.cpu(), nearest(dense, 4, 1.0), rtol=1e-6)
    own = cooccurrence.nearest_columns(matrix, norms, 4, 1.0, max_pairs=max_pairs)
    torch.testing.assert_close(own, (ids, similarities))


@pytest.mark.parametrize("name", MODELS)
def test_items_added_after_the_fit_change_no_other_score(name, device):
    lists, _ = histories(50, 0)
    model, rows = fitted(name, encoded(lists, device)), encoded([[4, 5], [71]], device, ids=IDS + 2)
    before = model.top_k(batch_of(encoded([[4, 5], []], device)), 10)
    model.grow(rows.schema)
    copy = type(model).from_saved(model.schema, model.saved_arguments()).to(device)
    copy.load_state_dict(model.state_dict())
    torch.testing.assert_close(copy.top_k(batch_of(rows), 10), before)
    assert copy.top_k(batch_of(rows), 99)[0][1, -5:].tolist() == [70, 71, -1, -1, -1]


def tastes(users, device):
    """Each user has a few items of one of six groups, and one more of it as a target."""
    random = np.random.default_rng(0)
    lists = [(FIRST + 10 * (user % 6) + random.permutation(10)[:4]).tolist() for user in range(users)]
    noisy = [[*each[:3], *random.integers(FIRST, IDS, 5).tolist()] for each in lists]
    return encoded(noisy, device, target_items=[each[3:] for each in lists])


@pytest.mark.parametrize("name", ["item-knn", "ease"])
def test_validation_improves_on_the_rule_and_a_later_fit_keeps_its_choice(name, device):
    rows = tastes(400, device)
    train = rows.slice(0, 120)
    by_rule = fit_baseline(name, train, item="item", exclude_seen=True)
    chosen = fit_baseline(name, train, item="item", exclude_seen=True, valid=rows.slice(100, 400))
    scores = [hr.Trainer(each, device=device).evaluate(rows.slice(100, 400)) for each in (by_rule, chosen)]
    assert scores[1]["ndcg@20"] > scores[0]["ndcg@20"]
    too_few = fit_baseline(name, train, item="item", exclude_seen=True, valid=rows.slice(100, 200))
    assert too_few.settings == by_rule.settings != chosen.settings

    given = BASELINES[name](chosen.schema, exclude_seen=True, **chosen.settings)
    assert hr.Trainer(given, device=device).fit(train, valid=rows.slice(100, 400)) == pytest.approx(scores[1])
    for model in (chosen, given):
        hr.Trainer(model, device=device).fit(rows)
    assert chosen.settings == given.settings
    torch.testing.assert_close(chosen.state_dict(), given.state_dict())


@pytest.mark.parametrize(
    ("name", "ids", "refusal"),
    [
        ("ease", 3003, r"EASE needs 144.0MB for 3,000 items .* is 50.0MB.*--model item-knn.*--memory-limit"),
        ("item-knn", 10**5, r"Item-kNN needs 160.1MB for 3,000 items .*--model two-tower"),
        ("popularity", 3 * 10**6, r"Popularity needs 72.0MB"),
    ],
)
def test_a_size_past_the_limit_is_refused_before_the_work(name, ids, refusal, device, monkeypatch):
    monkeypatch.delattr(baselines.BaselineTask, "_solve")
    rows = encoded(np.arange(3, 3003).reshape(-1, 3).tolist(), device, ids, memory_limit="50MB")
    with pytest.raises(hr.HeadraceError, match=refusal):
        fit_baseline(name, rows, item="item")
    with pytest.raises(hr.HeadraceError, match=refusal):
        check_size(BASELINES[name](rows.schema), rows)


def test_only_items_with_events_count_towards_the_size_of_ease(device):
    model = fit_baseline("ease", encoded([[5, 99_000]], device, 10**5, memory_limit="50MB"), item="item")
    assert model.top_k(batch_of(encoded([[5]], device, 10**5)), 1)[0].tolist() == [[99_000]]


def test_what_is_cheap_follows_from_the_size_and_the_budget(device):
    assert all(is_cheap(name, 1000, 10**5, 2000, device, 10**9) for name in BASELINES)
    assert [is_cheap(name, 10**6, 10**7, 10**5, device, 10**9) for name in BASELINES] == [True, True, False]
    assert not is_cheap("ease", 1000, 10**5, 2000, device, 10**7)
    assert not is_cheap("item-knn", 1000, 10**7, 10**5, device, 10**11)


def test_mistakes_are_refused_with_their_fix(device):
    rows = encoded([[3, 4], [3, 4]], device)
    for mistake, message in [
        (lambda: EASE(rows.schema, penalty=0), "penalty must be a number above 0"),
        (lambda: ItemKNN(rows.schema, shrinkage=float("nan")), "shrinkage must be a number of at least 0"),
        (lambda: ItemKNN(rows.schema, neighbours=0), "neighbours"),
        (lambda: EASE(rows.schema).to(device).top_k(batch_of(rows), 1), "not fitted. Call hr.Trainer"),
        (lambda: hr.Trainer(EASE(rows.schema), epochs=2, device=device).fit(rows), "Leave out epochs"),
        (lambda: fit_baseline("ease", rows, item="item", valid=rows), "need a column 'target_items'"),
        (lambda: fit_baseline("ease", encoded([[], [2]], device), item="item"), "has an event to learn from"),
        (
            lambda: hr.Trainer(EASE(rows.schema, penalty=1e-300), device=device).fit(rows.slice(0, 1)),
            "too small",
        ),
    ]:
        with pytest.raises(hr.HeadraceError, match=message):
            mistake()


@pytest.mark.parametrize("name", MODELS)
def test_a_model_that_an_earlier_version_saved_recommends_the_same(name, device):
    known = json.loads((SAMPLES / "recommended.json").read_text())
    top = hr.Recommender.load(SAMPLES / name, device=device).predict(pa.table(known["users"]), top_k=3)
    assert top["items"].to_pylist() == known[name]["items"]
    np.testing.assert_allclose(top["scores"].to_pylist(), known[name]["scores"], atol=1e-6)


@pytest.mark.parametrize("name", MODELS)
def test_a_recommender_filters_finds_similar_items_and_takes_new_ones(name, device, tmp_path):
    recommender, user = (
        hr.Recommender.load(SAMPLES / name, device=device),
        {"item": [["pen"]], "minutes": [[1.0]]},
    )

    def best(recommender, **filters):
        return recommender.predict(pa.table(user), **filters)["items"][0].as_py()

    ranked = best(recommender)
    assert best(recommender, block=ranked[:1], top_k=2) == ranked[1:3]
    assert best(recommender, allow=["pen", ranked[-1], "kite"]) == ranked[-1:]
    assert recommender.similar_items(["pen"])["items"].to_pylist() == [ranked]

    recommender.with_items(pa.table({"item": ["kite", "gas"], "stock": [1, 1]})).save(tmp_path / "run")
    grown = hr.Recommender.load(tmp_path / "run", device=device)
    assert set(best(grown, where=[("stock", ">", 0)])) == {"gas", "kite"}
    assert [item for item in best(grown) if item != "kite"] == ranked == best(recommender)
    with pytest.raises(hr.HeadraceError, match="vectors"):
        recommender.item_vectors()
