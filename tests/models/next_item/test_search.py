"""NextItem's search of its catalogue: filters, vectors, and an index that is kept but never stale."""

import copy
import pickle

import pyarrow as pa
import pytest
import torch
from torch.nn.functional import normalize

import headrace as hr
from headrace.models import NextItemHead
from headrace.models.next_item import top_k
from tests.models.next_item.sessions import (
    MISS,
    all_scores,
    assert_close,
    batch_of,
    item_table,
    random_lists,
    schema_of,
    stirred_model,
    train,
)

COUNTS = [0, 0, 0, 9, 0, 4, 4, 1, 7, 0, 2, 3, 1, 1, 0, 5, 1, 2, 8, 1]
LISTS = [[3, 5, 3], [2, 2], [], [4], [7, 8, 9, 10, 11, 12, 13, 15], [18]]


@pytest.fixture(autouse=True, params=["all scores", "index"])
def each_way(request, monkeypatch):
    if request.param == "index":
        monkeypatch.setattr(top_k, "_MAX_SCORES_WITHOUT_INDEX", (0, 0))


def counted_model(device, **arguments):
    model = stirred_model(device, **arguments)
    model.popularity.copy_(torch.tensor(COUNTS))
    return model


@pytest.mark.parametrize("exclude_seen", [False, True])
@pytest.mark.parametrize("kept", [[], [0, 2, 4], [3, 4, 5, 9, 14, 18], range(20)])
def test_allowed_items_keep_their_order_and_scores(device, exclude_seen, kept):
    model = counted_model(device, heads=[NextItemHead(repeats=4)], exclude_seen=exclude_seen)
    batch, allowed = batch_of(LISTS, device), torch.isin(torch.arange(20), torch.tensor(kept))
    ids, scores = model.top_k(batch, 5, allowed=allowed)
    for row, (every_id, every_score) in enumerate(zip(*model.top_k(batch, 17), strict=True)):
        places = [at for at, each in enumerate(every_id.tolist()) if each in kept and each >= 0][:5]
        assert ids[row].tolist() == every_id[places].tolist() + [-1] * (5 - len(places))
        assert_close(scores[row, : len(places)], every_score[places])
        assert (scores[row, len(places) :] == -torch.inf).all()
    with pytest.raises(hr.HeadraceError, match="allowed must be a tensor of 20 bools"):
        model.top_k(batch, 5, allowed=torch.tensor([3, 4]))


@pytest.mark.parametrize("described", [False, True])
def test_the_vectors_dot_products_are_the_scores(device, described):
    head = NextItemHead(popularity_prior=0.5, session_mean=0.3, cold_start=True)
    model = counted_model(device, heads=[head], item_table=item_table(20) if described else None)
    batch = batch_of(LISTS, device)
    products = model.query_vectors(batch) @ model.item_vectors().T
    assert_close(products[:, 3:], all_scores(model, batch)[:, 3:])


@pytest.mark.parametrize("exclude_seen", [False, True])
def test_ranks_within_a_limit_equal_those_from_all_scores(device, monkeypatch, exclude_seen):
    monkeypatch.setattr(top_k, "_MIN_ITEMS_PER_RANK", 1)
    model = counted_model(device, heads=[NextItemHead(repeats=4)], exclude_seen=exclude_seen)
    batch = batch_of([*random_lists([2, 3, 9, 1] * 15), [2, 5], [2, 6], [3, 2], []], device)
    ranks, limited = model.target_ranks(batch), model.target_ranks(batch, limit=5)
    assert limited.clamp(max=6).tolist() == ranks.clamp(max=6).tolist()
    assert (limited == MISS).sum() > (ranks == MISS).sum()
    assert (ranks <= 5).sum() > 10


def test_session_mean_turns_the_query_towards_the_known_items_of_the_session(device):
    plain, drawn = (counted_model(device, heads=[NextItemHead(session_mean=each)]) for each in (0, 0.5))
    batch, keys = batch_of([[7], [18, 3, 5, 4, 2, 3, 8]], device), plain.item_vectors()[:, :16]
    queries = plain.query_vectors(batch)[:, :16]
    means = torch.stack([keys[7], keys[[3, 5, 3, 8]].mean(0)])
    expected = normalize(normalize(queries) + 0.5 * normalize(means)) * queries.norm(dim=1, keepdim=True)
    assert_close(drawn.query_vectors(batch)[:, :16], expected)


def fit(model, batch):
    raw = hr.Dataset(pa.table({"item": random_lists([5] * 64)}))
    rows = hr.Workflow(["item"] >> hr.ops.Categorify(vocabs={"item": range(3, 20)})).fit_transform(raw)
    hr.Trainer(model, epochs=2, batch_size=8, device=model.popularity.device).fit(rows, valid=rows)


CHANGES = {
    "fused optimiser": lambda model, batch: train(model, batch, 1, 0.1),
    "Trainer": fit,
    "uncounted write": lambda model, batch: model.items.ids.weight.data.neg_(),
    "load_state_dict": lambda model, batch: model.load_state_dict(
        {name: each.flip(0) for name, each in model.state_dict().items()}
    ),
    "counts": lambda model, batch: model.popularity[3:5].zero_(),
    "grow": lambda model, batch: model.grow(schema_of(cardinality=25)),
    "to": lambda model, batch: model.to(torch.bfloat16).to(torch.float32),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_index_is_made_once_for_each_state_of_the_weights(device, monkeypatch, change):
    made, original = [], top_k.ItemSearch.__init__
    monkeypatch.setattr(top_k.ItemSearch, "__init__", lambda *given: made.append(original(*given)))
    model, batch = counted_model(device), batch_of(LISTS, device)
    before = all_scores(model, batch)
    assert torch.equal(all_scores(model.train(), batch), before)
    assert len(made) == 1

    CHANGES[change](model, batch)
    after = all_scores(model, batch)
    assert not torch.equal(after, before)
    for fresh in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(all_scores(fresh, batch), after)
