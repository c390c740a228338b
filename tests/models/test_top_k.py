"""The top-k search against brute force in NumPy."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.kernels import top_k as kernels
from headrace.loader import Ragged
from headrace.loader.replay import replaying
from headrace.models import top_k
from headrace.models.skipped_items import Boosts
from headrace.models.top_k import NO_ITEM, ItemIndex, top_k_of_scores
from tests.inference.paths import graphs_on


@pytest.fixture(params=["fastest", "plain"])
def place(request, device, monkeypatch):
    """The device, once with its fastest kernels and once as an older processor or card would run."""
    monkeypatch.setattr(top_k, "_MAX_UNSEARCHED_SCORES", 0)
    if request.param == "plain":
        monkeypatch.setattr(kernels, "_triton_kernels", lambda device: None)
        monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    return device


def ragged(lists, device, dtype=torch.int64):
    values = torch.tensor([value for row in lists for value in row], dtype=dtype, device=device)
    return Ragged(values, torch.tensor(np.cumsum([0, *map(len, lists)]), device=device))


def vectors_of(kind, random, count, width):
    """But for "normal", every product is exact in float32, and most vectors are not in 16 bits."""
    if kind == "ties":
        return random.integers(-1, 2, (count, width))
    if kind == "near":
        return 4096 + random.integers(-3, 4, (count, width))
    if kind == "uneven":
        return random.integers(-999, 1000, (count, width)) * 2.0 ** random.integers(-30, 8, (count, 1))
    return random.normal(size=(count, width))


def brute_force(scores, k, allowed, excluded):
    scores = np.where(allowed, scores, -np.inf)
    for row, ids in enumerate(excluded):
        scores[row, [each for each in ids if 0 <= each < scores.shape[1]]] = -np.inf
    ids = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    best = np.take_along_axis(scores, ids, 1)
    return np.where(best == -np.inf, NO_ITEM, ids), best, scores


@settings(max_examples=60)
@given(
    kind=st.sampled_from(["ties", "near", "uneven", "normal"]),
    items=st.sampled_from([1, 5, 33, 1024, 1500, 70_000]),
    width=st.sampled_from([3, 64, 300]),
    rows=st.sampled_from([1, 40, 150]),
    k=st.sampled_from([1, 10, 100, 2000]),
    share_allowed=st.sampled_from([None, 0.0, 0.002, 0.5]),
    excludes=st.booleans(),
    is_boosted=st.booleans(),
    seed=st.integers(0, 99),
)
def test_it_equals_brute_force(place, kind, items, width, rows, k, share_allowed, excludes, is_boosted, seed):
    random, items = np.random.default_rng(seed), min(items, 5_000_000 // max(width, rows))
    vectors = vectors_of(kind, random, items, width).astype(np.float32)
    queries = vectors_of("normal" if kind == "normal" else "ties", random, rows, width).astype(np.float32)
    exact = queries.astype(np.float64) @ vectors.T
    allowed = random.random(items) < (1 if share_allowed is None else share_allowed)
    # A user's own items are usually the best ones.
    excluded = [
        [*np.argsort(-row)[: random.integers(80)], -1, items, 0, 0] if excludes else [] for row in exact
    ]
    boosted = [
        random.choice(items, min(items, random.integers(6) * is_boosted), replace=False) for _ in exact
    ]
    values = [random.integers(-50, 50, len(ids)) * (kind != "uneven") for ids in boosted]
    for row, ids, added in zip(exact, boosted, values, strict=True):
        row[ids] += added
    filters = {
        "allowed": None if share_allowed is None else torch.tensor(allowed, device=place),
        "excluded": ragged(excluded, place) if excludes else None,
    }
    boosts = None
    if is_boosted:
        added = ragged(values, place, torch.float32).to_padded()
        boosts = Boosts(ragged(boosted, place).to_padded(value=NO_ITEM).long(), added)
    index = ItemIndex(torch.tensor(vectors, device=place))
    ids, scores = index.top_k(torch.tensor(queries, device=place), k, boosts=boosts, **filters)
    expected_ids, expected_scores, filtered = brute_force(exact, k, allowed, excluded)
    if kind == "normal":
        # Two scores within float32's rounding may come in either order.
        own = np.take_along_axis(filtered, ids.cpu().numpy(), 1)
        for found in (scores.cpu().numpy(), np.where(ids.cpu() == NO_ITEM, -np.inf, own)):
            np.testing.assert_allclose(found, expected_scores, atol=1e-4)
        assert all(len(set(row) - {NO_ITEM}) == sum(each != NO_ITEM for each in row) for row in ids.tolist())
        return
    dense = top_k_of_scores(torch.tensor(exact, dtype=torch.float32, device=place), k, **filters)
    with graphs_on(place), replaying():
        replayed = index.top_k(torch.tensor(queries, device=place), k, boosts=boosts, **filters)
    for found_ids, found_scores in ((ids, scores), dense, replayed):
        assert found_ids.tolist() == expected_ids.tolist()
        assert found_scores.tolist() == expected_scores.tolist()


@pytest.mark.parametrize("width", [16, 256])
def test_no_score_is_above_its_blocks_bound(place, width):
    """Every value rounds down by nearly half a step, and every query points along the errors."""
    generator, unit = torch.Generator().manual_seed(0), torch.finfo(kernels.coarse_type(place)).eps / 2
    vectors = 2.0 ** torch.randint(-1, 1, (2048, width), generator=generator) * (1 + 0.99 * unit)
    vectors[:32] = 1 + 0.99 * unit
    index, queries = ItemIndex(vectors.to(place)), vectors[:200].to(place) * 3e-7
    bounds, scales = index._bounds(queries, index._is_item, False)
    best = (queries.double() @ index.vectors.double().T).view(200, -1, kernels.BLOCK).amax(2) * scales[
        :, None
    ]
    assert (best <= bounds).all()
    assert (bounds < 1.03 * best.amax(1, keepdim=True)).all()


def test_the_result_does_not_depend_on_how_the_queries_are_cut(place, monkeypatch):
    generator = torch.Generator().manual_seed(0)
    index = ItemIndex(torch.randn(5000, 24, generator=generator).to(place))
    queries = torch.randn(300, 24, generator=generator).to(place)
    excluded = ragged(
        [row[: number % 90] for number, row in enumerate(index.top_k(queries, 90)[0].tolist())], place
    )
    whole = index.top_k(queries, 7, excluded=excluded)
    monkeypatch.setattr(top_k, "_MAX_QUERIES", {place.type: 70})
    monkeypatch.setattr(top_k, "_CANDIDATES_AT_ONCE", {place.type: 30_000})
    assert all(map(torch.equal, index.top_k(queries, 7, excluded=excluded), whole))


def test_what_is_not_finite_gives_nan_and_spoils_no_other_query(place):
    vectors, queries = (
        torch.eye(3, device=place),
        torch.tensor([[0, torch.nan, 1], [0, 1, 2.0]], device=place),
    )
    ids, scores = ItemIndex(vectors).top_k(queries, 2)
    assert (scores[0].isnan().all(), ids[1].tolist()) == (True, [2, 1])
    assert top_k_of_scores(queries.clone(), 1)[1].isnan().tolist() == [[True], [False]]
    vectors[0, 0] = torch.inf
    assert ItemIndex(vectors).top_k(queries, 2)[1].isnan().all()


def test_no_queries_and_no_items(place):
    for rows, items in ((0, 4), (2, 0)):
        ids, scores = ItemIndex(torch.ones(items, 3, device=place)).top_k(
            torch.ones(rows, 3, device=place), 2
        )
        dense = top_k_of_scores(torch.ones(rows, items, device=place), 2)
        assert {each.shape for each in (ids, scores, *dense)} == {(rows, min(2, items))}
