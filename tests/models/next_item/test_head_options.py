"""NextItemHead's options: repeats, the popularity prior, cold items and sparse gradients."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.nn.functional import log_softmax

import headrace as hr
from headrace.models import NextItemHead
from headrace.models.next_item import softmax
from headrace.tasks.next_item import NextItemTask
from headrace.training.early_stopping import best_validation
from headrace.training.step import TrainStep
from tests.models.next_item.sessions import (
    Operations,
    all_scores,
    assert_close,
    batch_of,
    item_table,
    new_model,
    random_lists,
    schema_of,
    stirred_model,
)


def encoded(lists, ids, device):
    """The items are ids already, and this vocabulary leaves them as they are."""
    same = hr.ops.Categorify(vocabs={"item": pa.array(range(3, ids))})
    return hr.Workflow(["item"] >> same).fit_transform(hr.Dataset(pa.table({"item": lists}), device=device))


def fitted(device, rows, head, *, item_table=None, **settings):
    model = new_model(schema=rows.schema, heads=[head], item_table=item_table)
    trainer = hr.Trainer(model, device=device, **settings)
    trainer.fit(rows)
    return trainer


@pytest.mark.parametrize("body", ["transformer", "gru"])
@pytest.mark.parametrize(("kind", "tolerance"), [("full", 1e-4), ("sampled", 2e-3)])
def test_the_loss_is_the_cross_entropy_of_the_scores_of_top_k(device, body, kind, tolerance):
    head = NextItemHead(repeats=4, popularity_prior=0.7, softmax=kind, samples=50_000, temperature=0.5)
    model = stirred_model(device, schema_of(cardinality=8), heads=[head], body=body, max_length=12)
    model.popularity[3:] = torch.arange(1, 6) ** 3
    lists = [*random_lists([9, 1, 0, 2, 12], cardinality=8), [3, 2, 3, 3, 2, 4]]
    cases = [each[:stop] for each in lists for stop in range(2, len(each) + 1) if each[stop - 1] >= 3]
    scores = all_scores(model, batch_of([each[:-1] for each in cases], device))[:, 3:]
    logs, prior = log_softmax(scores, 1), (model.popularity[3:].cpu() + 1) ** 0.7
    of_targets = logs[range(len(cases)), [each[-1] - 3 for each in cases]]
    with torch.no_grad():
        loss = model.train().losses(batch_of(lists, device, slack=5))
        # Smoothing spreads its share by the prior, and without the boosts.
        model.repeat_boost = None
        boosts = scores - all_scores(model, batch_of([each[:-1] for each in cases], device))[:, 3:]
    expected = -(0.8 * of_targets + 0.2 * (logs - boosts) @ (prior / prior.sum())).sum()
    assert float(loss) == pytest.approx(float(expected), rel=tolerance)
    for row, each in zip(boosts.abs() > 1e-4, cases, strict=True):
        assert {int(at) + 3 for at in row.nonzero()} == set(each[:-1][-4:]) - {2}


def test_the_gradients_of_rivals_equal_autograds(device, monkeypatch):
    monkeypatch.setattr(softmax, "_LOGITS_AT_ONCE", {"other": 1})
    monkeypatch.setattr(softmax, "_MIN_ROWS", 4)
    torch.manual_seed(0)
    inputs = [torch.randn(shape).to(device).requires_grad_() for shape in ((9, 5), (11, 5), (9,), (9, 3))]
    queries, keys, own, rivals = inputs
    columns, counted = torch.rand(9, 11).argsort(1)[:, :4].to(device), torch.arange(9, device=device) != 2
    targets, others = softmax.Targets(columns[:, 0], counted, 0.0), softmax.Rivals(columns[:, 1:], rivals)
    ours = softmax.cross_entropy(queries, keys, keys.new_zeros(11), targets, own, others)
    logits = (queries @ keys.T).scatter(1, columns, torch.cat([own.unsqueeze(1), rivals], 1))
    expected = torch.nn.functional.cross_entropy(logits[counted], columns[counted, 0], reduction="sum")
    assert_close(ours, expected)
    assert_close(torch.autograd.grad(ours, inputs), torch.autograd.grad(expected, inputs))


def test_a_boost_learns_to_go_back_two_events_in_sessions_that_training_never_saw(device):
    def rows(seed):
        return encoded([each * 2 for each in random_lists([2] * 256, 100, seed)], 100, device)

    def hits(repeats):
        trainer = fitted(
            device, rows(0), NextItemHead(repeats=repeats), epochs=2, batch_size=16, learning_rate=0.03
        )
        return trainer.evaluate(rows(1), evaluation=hr.Evaluation(ks=[1]))["hr@1"]

    assert hits(4) > 0.9 > 0.5 > hits(0)


def test_with_a_prior_one_pass_over_a_long_tail_does_as_well_as_popularity(device):
    """Without one, the items' keys have to learn their popularity, and most have too few events for that."""
    lists = (20_000 ** np.random.default_rng(0).random((1000, 8))).astype(int) + 2
    rows, ndcg = encoded(lists.tolist(), 20_003, device), {}
    for prior in (0.0, 1.0):
        head = NextItemHead(popularity_prior=prior, softmax="sampled", samples=128, temperature=1.0)
        trainer = fitted(device, rows.slice(0, 500), head, epochs=1, batch_size=32)
        ndcg[prior] = trainer.evaluate(rows.slice(500, 1000))["ndcg@10"]
    popularity = trainer.evaluate(rows.slice(500, 1000), evaluation=hr.Evaluation(by_popularity=True))
    assert ndcg[1.0] > 0.9 * popularity["ndcg@10"] > 2 * ndcg[0.0]


@pytest.mark.parametrize("kind", ["full", "sampled"])
def test_items_without_events_compete_on_their_features(device, kind):
    """Sessions keep to even or to odd ids, which the features tell apart. Ids from 40 have no events."""
    lists = [[each // 2 * 2 + row % 2 for each in ids] for row, ids in enumerate(random_lists([6] * 200, 39))]
    rows = encoded([[max(each, 4 + each % 2) for each in ids] for ids in lists], 60, device)
    head = NextItemHead(cold_start=True, softmax=kind, samples=16, sparse=True)
    model = fitted(device, rows, head, item_table=item_table(60), epochs=5, batch_size=16).model
    batch = batch_of([[4, 8, 20], [5, 9, 21]], device)
    ids, scores = model.top_k(batch, 28)
    assert [{each % 2 for each in row} for row in ids.tolist()] == [{0}, {1}]
    assert (ids[:, :20] >= 40).any(1).all()

    # Neither their ids' vectors, which were never trained, nor they as negatives play a part.
    with torch.no_grad():
        before = model.eval().losses(batch)
        model.items.ids.weight[40:].normal_()
        assert_close(model.top_k(batch, 28)[1], scores)
        model.items.columns()["price"][40:] = 5
        assert_close(model.losses(batch), before)


def test_a_sparse_step_touches_nothing_of_the_catalogues_size(monkeypatch):
    ids, sizes, step = 50_000, [], TrainStep.__call__

    class Reads(Operations):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            result = super().__torch_dispatch__(function, types, arguments, keywords)
            name = function.__name__.partition(".")[0]
            parts = [
                each for part in (*arguments, result) for each in (part if isinstance(part, list) else [part])
            ]
            if name not in ("embedding", "index", "searchsorted", "select", "detach"):
                sizes[-1] += [each.numel() for each in parts if torch.is_tensor(each) and not each.is_sparse]
            return result

    def recorded(self, *batches):
        sizes.append([])
        with Reads():
            step(self, *batches)

    monkeypatch.setattr(TrainStep, "__call__", recorded)
    head = NextItemHead(
        softmax="sampled", samples=32, sparse=True, repeats=4, popularity_prior=1, cold_start=True
    )
    rows, untrained = (
        encoded(random_lists([5] * 24, 100), ids, "cpu"),
        new_model(schema=schema_of(cardinality=ids)),
    )
    rules = hr.Optimization(clip_norm=1.0, average_decay=0.9)
    model = fitted("cpu", rows, head, epochs=1, batch_size=8, optimization=rules).model
    assert len(sizes) == 3
    assert 0 < max(sizes[1] + sizes[2]) < ids
    moved = (model.items.ids.weight != untrained.items.ids.weight).any(1)
    assert torch.equal(moved, model.popularity > 0)


def test_a_sparse_fit_resumes_to_the_same_weights(tmp_path):
    rows = encoded(random_lists([5] * 40), 20, "cpu")
    head = NextItemHead(softmax="sampled", samples=8, sparse=True, repeats=3, popularity_prior=1.0)
    settings = {"batch_size": 8, "optimization": hr.Optimization(average_decay=0.5, schedule="constant")}
    whole = fitted("cpu", rows, head, epochs=3, **settings).model
    fitted("cpu", rows, head, epochs=1, checkpoint_dir=tmp_path, **settings)
    model = new_model(schema=rows.schema, heads=[head])
    hr.Trainer(model, epochs=3, device="cpu", checkpoint_dir=tmp_path, **settings).fit(rows, resume=True)
    torch.testing.assert_close(model.state_dict(), whole.state_dict(), rtol=0, atol=0)

    rebuilt = type(model).from_saved(model.schema, model.saved_arguments())
    rebuilt.load_state_dict(model.state_dict())
    assert rebuilt.config == model.config
    assert torch.equal(all_scores(rebuilt, batch_of([[3, 4]])), all_scores(whole, batch_of([[3, 4]])))


@pytest.mark.parametrize(("repeats", "best"), [(0, 0), (4, 1)])
def test_with_a_boost_the_hit_rate_counts_in_early_stopping(repeats, best):
    task = NextItemTask(new_model(heads=[NextItemHead(repeats=repeats)]), torch.device("cpu"), None)
    history = [{"ndcg@10": ndcg, "hr@20": hits} for ndcg, hits in ((0.25, 0.5), (0.24, 0.55), (0.1, 0.56))]
    assert best_validation(history, task.criterion) == best


def test_a_stored_model_with_every_option_predicts_as_it_did(device):
    sample = Path(__file__).parents[2] / "samples" / "next_item_head_options"
    stored = json.loads(sample.with_suffix(".json").read_text())
    found = hr.Recommender.load(sample, device=device).predict(pa.table(stored["rows"]), top_k=3).to_pydict()
    assert found["items"] == stored["predictions"]["items"]
    np.testing.assert_allclose(found["scores"], stored["predictions"]["scores"], atol=1e-4)
