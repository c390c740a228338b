"""The loss and the top items, which are worked out in blocks, against the whole table of logits."""

from dataclasses import replace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.functional import cross_entropy, normalize

from headrace.models import NextItemHead
from headrace.models.next_item import softmax
from headrace.models.next_item.heads import ItemKeys, ItemStatistics
from headrace.models.next_item.items import ItemVectors
from headrace.models.next_item.packing import PackedSessions
from tests.models.next_item.sessions import (
    MISS,
    Operations,
    all_scores,
    assert_close,
    batch_of,
    new_model,
    random_lists,
    schema_of,
    stirred_model,
)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(softmax, "_LOGITS_AT_ONCE", {"other": 1})
    monkeypatch.setattr(softmax, "_MIN_ROWS", 7)


class Problem:
    def __init__(self, device, ids, **head):
        torch.manual_seed(0)
        self.head = NextItemHead(**head)
        items = ItemVectors(ids, 8, "sum", None).to(device)
        self.table = torch.nn.init.normal_(items.ids.weight, std=0.5)
        self.states = torch.randn(30, 8, device=device, requires_grad=True)
        self.targets = (torch.arange(30, device=device) * 7) % ids
        self.statistics = ItemStatistics(self.head, torch.arange(ids, device=device) ** 2, 3, described=False)
        self.items, self.sessions = items, PackedSessions(batch_of([self.targets.tolist()], device), "item")

    def ours(self, *, sampled=False):
        head = replace(self.head, softmax="sampled" if sampled else "full")
        keys = ItemKeys(head, self.items, self.statistics, 3, None, training=True)
        events = torch.arange(30, device=self.states.device)
        return self._with_gradients(keys.loss(self.states, self.sessions, events))

    def expected(self):
        states, table = (normalize(each) if self.head.cosine else each for each in (self.states, self.table))
        logits, counted = states @ table[3:].T / self.head.temperature, self.targets >= 3
        smoothing = self.head.label_smoothing
        return self._with_gradients(
            cross_entropy(
                logits[counted], self.targets[counted] - 3, reduction="sum", label_smoothing=smoothing
            )
        )

    def _with_gradients(self, loss):
        return loss.detach(), *torch.autograd.grad(loss * 0.3, [self.states, self.table])


def assert_near(actual, expected, share):
    for one, other in zip(actual, expected, strict=True):
        assert (one - other).norm() < share * other.norm()


@pytest.mark.parametrize("ids", [24, 37])
@pytest.mark.parametrize("cosine", [True, False])
@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_the_loss_and_its_gradients_equal_cross_entropy(device, small_blocks, ids, cosine, smoothing):
    problem = Problem(device, ids, cosine=cosine, temperature=0.3, label_smoothing=smoothing)
    assert_close(problem.ours(), problem.expected())
    with torch.autocast(device.type, torch.bfloat16):
        rounded = problem.ours()
    assert_near(rounded, problem.expected(), 0.03)


@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_a_large_sample_gives_the_full_loss_and_gradients(device, small_blocks, smoothing):
    problem = Problem(device, 37, temperature=0.3, label_smoothing=smoothing, samples=200_000)
    assert_near(problem.ours(sampled=True), problem.expected(), 0.002)


def test_small_samples_average_near_the_full_loss_though_popular_items_are_drawn_more(device):
    problem = Problem(device, 200, temperature=1.0, samples=64)
    draws = [problem.ours(sampled=True) for _ in range(100)]
    means = [torch.stack(each).mean(0) for each in zip(*draws, strict=True)]
    assert_near(means[:1], problem.expected()[:1], 0.01)
    assert_near(means, problem.expected(), 0.1)
    ids = problem.statistics.sampler.draw(64).ids
    assert (ids >= 100).sum() > 48


@pytest.mark.parametrize("exclude_seen", [False, True])
def test_top_k_and_ranks_equal_a_full_sort(device, small_blocks, exclude_seen):
    model, lists = stirred_model(device), random_lists([2, 3, 9, 30, 5] * 4)
    earlier = [each[:-1] for each in lists]
    scores = torch.cat([all_scores(model, batch_of([each], device)) for each in earlier])
    for row, items in enumerate(earlier if exclude_seen else []):
        scores[row, items] = -torch.inf
    best, order = scores.sort(descending=True)

    model.exclude_seen = exclude_seen
    ids, found = model.top_k(batch_of(earlier, device), 9)
    assert ids.tolist() == order.where(best > -torch.inf, -1)[:, :9].tolist()
    assert_close(found, best[:, :9])
    assert (ids == -1).any() == exclude_seen
    assert model.target_ranks(batch_of(lists, device)).tolist() == [
        MISS if exclude_seen and each[-1] in each[:-1] else row.index(each[-1]) + 1
        for each, row in zip(lists, order.tolist(), strict=True)
    ]


def test_a_session_of_unknown_items_gets_popular_ones(device):
    model = stirred_model(device, schema_of(cardinality=9))
    model.popularity.copy_(torch.tensor([0, 50, 50, 1, 7, 0, 9, 7, 2]))
    ids, scores = model.top_k(batch_of([[2, 2], [], [1], [5], [4, *[2] * 6], [4, 2]], device), 6)
    assert ids[:5].tolist() == [[6, 4, 7, 8, 3, 5]] * 5
    assert_close(scores[0], torch.tensor([10.0, 8, 8, 3, 2, 1]).log())
    assert not torch.allclose(scores[5], scores[0])
    assert ids[5, -1] == 5, "An item without a training event goes last."
    assert model.top_k(batch_of([[5, 2]], device), 6, exclude_seen=True)[0].tolist() == [[6, 4, 7, 8, 3, -1]]

    batch = batch_of([[3, 6], [3, 4], [3, 7], [6, 8], [3, 2]], device)
    assert model.target_ranks(batch, by_popularity=True).tolist() == [1, 3, 3, 4, MISS]
    assert model.target_ranks(batch, by_popularity=True, exclude_seen=True).tolist() == [1, 3, 3, 3, MISS]


@pytest.mark.parametrize(("kind", "most"), [("auto", 16 * 10**6), ("full", 32 * 10**6)])
def test_the_loss_over_a_million_items_holds_few_logits(kind, most):
    with FakeTensorMode(allow_non_fake_inputs=True):
        model = new_model(schema=schema_of(cardinality=10**6), heads=[NextItemHead(softmax=kind)])
        with Operations() as operations:
            model.losses(batch_of([[3] * 10] * 20)).sum().backward()
    assert operations.largest <= most


def test_top_k_of_a_million_items_holds_few_scores():
    model = new_model(schema=schema_of(cardinality=10**6), width=4)
    with Operations() as operations:
        ids, _ = model.top_k(batch_of(random_lists([3] * 70)), 10)
    assert ids.shape == (70, 10)
    assert operations.largest <= 32 * 10**6
