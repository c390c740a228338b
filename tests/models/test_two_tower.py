import copy
import math

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.nn.functional import normalize

import headrace as hr
from headrace.models import TwoTower
from headrace.models.next_item import log_sums

FIRST, IDS = 3, 40
ITEM = hr.ColumnSchema("item", pa.list_(pa.int32()), tags=["categorical"], cardinality=IDS)
WEIGHT = hr.ColumnSchema("weight", pa.list_(pa.float32()))
HISTORIES = [[3, 4, 5, 4, 9], [7], [], [2, 8, 3], [6, 6, 6], [2, 2], list(range(10, 30))]


def ragged(lists, dtype):
    values = torch.tensor([each for row in lists for each in row], dtype=dtype)
    return hr.Ragged(values, torch.tensor([0, *map(len, lists)]).cumsum(0))


def batch_of(histories, device, weights=None):
    weighted = {} if weights is None else {"weight": ragged(weights, torch.float32)}
    return hr.Batch({"item": ragged(histories, torch.int32), **weighted}).to(device)


def counted_model(device, histories=HISTORIES, **arguments):
    """Ids from 30 on have no training events."""
    torch.manual_seed(0)
    model = TwoTower(hr.Schema([ITEM, WEIGHT] if "weight" in arguments else [ITEM]), width=9, **arguments)
    users = [sum(each in row for row in histories) * (each >= FIRST) for each in range(IDS)]
    model.items.add_counts(torch.tensor(users), len(histories))
    return model.to(device)


def loss_by_a_loop(model, histories):
    weight, popularity = model.items.ids.weight, model.items.popularity
    keys, biases = normalize(weight[:, :-1]), weight[:, -1] + 0.5 * popularity.log1p()
    trained = popularity.nonzero().view(-1).tolist()

    def scores(items):
        if model.exclude_seen:
            terms = [
                keys[each] * items.count(each) ** 0.5 * (popularity[each] + 1) ** -0.15 for each in {*items}
            ]
        else:
            terms = [keys[each] for each in items]
        return keys @ normalize(sum(terms), dim=0) / model.config.temperature + biases

    total = 0
    for row in histories:
        known = [each for each in row if each >= FIRST]
        strengths = {each: known.count(each) ** (0.5 if model.exclude_seen else 1) for each in known}
        for target, strength in strengths.items():
            rest = [each for each in known if each != target]
            rest += [] if model.exclude_seen else [target] * (known.count(target) - 1)
            if rest:
                rivals = [each for each in trained if each not in (known if model.exclude_seen else [target])]
                logits = torch.cat([scores(rest)[[target]], scores(known)[rivals]])
                total -= logits.log_softmax(0)[0] * len(row) * strength / sum(strengths.values())
    return total


@pytest.mark.parametrize("exclude_seen", [False, True])
@pytest.mark.parametrize("logits_at_once", [2**24, 100])
def test_the_loss_and_its_gradient_match_a_plain_loop(device, exclude_seen, logits_at_once, monkeypatch):
    monkeypatch.setattr(log_sums, "_MAX_LOGITS", {"other": logits_at_once})
    model = counted_model(device, exclude_seen=exclude_seen)
    losses = model.losses(batch_of(HISTORIES, device))[0], loss_by_a_loop(model, HISTORIES)
    found, expected = ((loss, *torch.autograd.grad(loss, model.items.ids.weight)) for loss in losses)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-2)


def test_a_sampled_softmax_estimates_the_full_one_and_touches_only_its_rows(device):
    draw = np.random.default_rng(0)
    zipf = (shares := 1 / np.arange(1, IDS - FIRST + 1)) / shares.sum()
    histories = [(FIRST + draw.choice(len(zipf), 3, replace=False, p=zipf)).tolist() for _ in range(1600)]
    model = counted_model(
        device, histories, softmax="sampled", samples=10, temperature=1.0, exclude_seen=True
    )
    batches = [batch_of(histories[start : start + 8], device) for start in range(0, len(histories), 8)]
    with torch.no_grad():
        sampled, full = (sum(map(model.train(mode).losses, batches)) for mode in (True, False))
    assert float(sampled) == pytest.approx(float(full), rel=0.03)

    model.train().losses(batches[0]).backward()
    assert model.items.ids.weight.grad.is_sparse
    assert model.items.ids.weight.grad._nnz() <= len(batches[0]["item"].values.unique()) + 10


def test_a_weight_counts_as_so_many_events_in_any_unit(device):
    model = counted_model(device, weight="weight")
    repeated = model.query_vectors(batch_of([[3, 4, 4, 5]], device, [[1, 1, 1, 1]]))
    for weights in ([1, 2, math.nan, 0], [1e-30, 2e-30, 1e-30, 0], [1e30, 2e30, 1e30, 0]):
        torch.testing.assert_close(model.query_vectors(batch_of([[3, 4, 5, 6]], device, [weights])), repeated)
    with pytest.raises(hr.HeadraceError, match="'weight' are negative"):
        model.query_vectors(batch_of([[3]], device, [[-1]]))


def test_recency_weighs_an_event_by_its_place_from_the_end(device):
    recent, weighted = counted_model(device, recency=1), counted_model(device, weight="weight")
    histories = [[3, 4, 5], [7, 8]]
    torch.testing.assert_close(
        recent.query_vectors(batch_of(histories, device)),
        weighted.query_vectors(batch_of(histories, device, [[1 / 3, 1 / 2, 1], [1 / 2, 1]])),
    )


def test_top_k_is_the_order_of_the_dot_products(device):
    model, batch = counted_model(device, exclude_seen=True), batch_of(HISTORIES, device)
    products = model.query_vectors(batch) @ model.item_vectors().T
    for row, (ids, scores) in enumerate(zip(*model.top_k(batch, 5), strict=True)):
        unseen = [each for each in range(FIRST, IDS) if each not in HISTORIES[row]]
        assert ids.tolist() == sorted(unseen, key=lambda each: -float(products[row, each]))[:5]
        torch.testing.assert_close(scores, products[row, ids])


def test_a_history_without_a_known_item_gets_popular_items(device):
    ids, _ = counted_model(device).top_k(batch_of([[], [2, 2], [35]], device), 1)
    assert ids.tolist() == [[3], [3], [3]]


@pytest.mark.parametrize("softmax", ["full", "sampled"])
def test_an_item_without_events_is_its_features_and_plays_no_part_in_training(device, softmax):
    def described(cold_vector):
        vectors = np.random.default_rng(0).normal(size=(IDS, 2))
        vectors[30:] = cold_vector
        table = pa.table({"item": range(IDS), "vector": vectors.tolist()})
        features = hr.Workflow((["vector"] >> hr.ops.AddTags(["embedding"])) + "item")
        model = counted_model(device, softmax=softmax, item_table=features.transform(hr.Dataset(table)))
        return model, model.losses(batch_of(HISTORIES, device))

    (model, loss), (other, other_loss) = described([1, 0]), described([0, 5])
    torch.testing.assert_close(loss, other_loss)
    torch.testing.assert_close(model.item_vectors()[30], model.item_vectors()[31])
    assert not torch.allclose(model.item_vectors()[30], other.item_vectors()[30])


def test_a_step_learns_from_a_sample_of_a_long_history(device, monkeypatch):
    model, batch = counted_model(device, max_length=5), batch_of([list(range(3, 30)) * 1000], device)
    sizes, pairs_of = [], model._pairs
    monkeypatch.setattr(model, "_pairs", lambda *given: sizes.append(pairs_of(*given)) or sizes[-1])
    assert model.losses(batch).isfinite()
    assert 1 <= len(sizes[0].items) <= 15
    assert model.target_counts(batch).tolist() == [5]


def test_growing_keeps_the_old_vectors(device):
    model = counted_model(device)
    grown = copy.deepcopy(model)
    grown.grow(hr.Schema([hr.ColumnSchema("item", ITEM.dtype, tags=ITEM.tags, cardinality=IDS + 5)]))
    assert len(grown.item_vectors()) == IDS + 5
    torch.testing.assert_close(grown.item_vectors()[:IDS], model.item_vectors())


@pytest.mark.parametrize(
    "wrong",
    [
        {"width": 1},
        {"temperature": 0},
        {"softmax": "some"},
        {"recency": -1},
        {"id_dropout": 1},
        {"weight": "item"},
    ],
)
def test_a_wrong_argument_is_named(wrong):
    with pytest.raises(hr.HeadraceError, match=next(iter(wrong))):
        TwoTower(hr.Schema([ITEM]), **wrong)
