"""The features and the examples of a moment, against plain loops, and their blindness to later events."""

import math

import numpy as np
import pyarrow as pa
import pytest
import torch

import headrace as hr
from headrace.models.two_stage import sources
from headrace.models.two_stage.events import UserEvents
from headrace.models.two_stage.model import TwoStage
from headrace.models.two_stage.pairs import MIN_AGE, MIN_COUNT, PairCounts
from headrace.tasks.two_stage.examples import earlier_moments, queries_of
from headrace.tasks.two_stage.fit import walk_forward
from headrace.tasks.two_stage.log import merged

USERS, IDS, HORIZON = 25, 40, 6.0
SCHEMA = hr.Schema(
    [
        hr.ColumnSchema("item", pa.list_(pa.int32()), tags={"categorical"}, cardinality=IDS),
        hr.ColumnSchema("time", pa.list_(pa.int64())),
        hr.ColumnSchema("bought", pa.list_(pa.float32())),
        hr.ColumnSchema("town", pa.int32(), tags={"categorical"}, cardinality=6),
    ]
)


def random_log(seed, start=0, stop=50):
    """Rows of user, time, item and label, with many ties. The user 0 has none."""
    random = np.random.default_rng(seed)
    return random.integers([1, start, 3, 0], [USERS, stop, IDS, 2], size=(300, 4)).tolist()


def events_of(log, device):
    users, times, items, labels = torch.tensor(sorted(log), device=device).T.contiguous()
    keys = torch.arange(USERS, device=device)
    offsets = torch.searchsorted(users, torch.arange(USERS + 1, device=device))
    return UserEvents(offsets, items, times.double(), labels.bool()[:, None], keys, 3 + keys[:, None] % 3)


def walked(log, device, moments, **arguments):
    model = TwoStage(SCHEMA, time="time", labels=["bought"], segments=["town"], **arguments).to(device)
    model.counts.horizon.fill_(HORIZON)
    events = events_of(log, device)
    return model, walk_forward(model, events, lambda: events.blocks(7, 1000), moments, 1 << 30)


@pytest.mark.parametrize("moment", [45, 60])
def test_a_pairs_features_equal_a_plain_loop(device, moment):
    log, scalars = random_log(moment), torch.tensor([moment, HORIZON], dtype=torch.float64, device=device)
    ids = torch.arange(IDS, device=device).expand(USERS, -1)
    found = torch.cat(PairCounts(events_of(log, device), *scalars).features(ids), 2).tolist()
    for user, item in np.ndindex(USERS, IDS):
        features = dict(zip(PairCounts.names(1), found[user][item], strict=True))
        visits = sorted({time for who, time, _, _ in log if who == user}, reverse=True)
        now = max([moment, *visits])
        own = sorted((time, label) for who, time, what, label in log if (who, what) == (user, item))
        counts = {
            "count": len(own),
            "count_4": sum(0.5 ** ((now - time) / (4 * HORIZON)) for time, _ in own),
            "count_2_visits": sum(0.5 ** (visits.index(time) / 2) for time, _ in own),
            "label_0_count": sum(label for _, label in own),
        }
        expected = {f"pair_{name}": math.log1p(count / MIN_COUNT) for name, count in counts.items()}
        for name, place in {"last": -1, "previous": -min(2, len(own)), "first": 0}.items():
            expected[f"pair_since_{name}"] = math.log((now - own[place][0]) / HORIZON + MIN_AGE) if own else 0
        expected["user_visits_count"] = math.log1p(len(visits))
        expected["user_items"] = math.log1p(len({what for who, _, what, _ in log if who == user}))
        assert {name: features[name] for name in expected} == pytest.approx(expected, abs=1e-5)


def test_an_items_counts_equal_a_plain_loop_however_they_were_advanced(device):
    log = random_log(0)
    counts = walked(log, device, [10, 11, 30], retrieval="ease")[0].counts
    now, segments = (
        max(time for _, time, _, _ in log),
        dict(zip(counts.segment_keys.tolist(), counts.segment_counts.tolist(), strict=True)),
    )
    for item in range(3, IDS):
        own = [
            (who, time, 0.5 ** ((now - time) / (4 * HORIZON)), label)
            for who, time, what, label in log
            if what == item
        ]
        users, times, weights, labels = np.array(own).T
        assert counts.counts[item, [0, 3, -2, -1]].tolist() == pytest.approx(
            [len(own), weights.sum(), labels.sum(), weights @ labels]
        )
        assert counts.firsts[item, 0] == len(set(users))
        assert counts.ends[item].tolist() == [times.min(), times.max()]
        assert segments.get((4 << 32) + item, 0) == pytest.approx(weights[users % 3 == 1].sum())


@pytest.mark.parametrize("retrieval", ["ease", "item-knn"])
@pytest.mark.parametrize("exclude_seen", [False, True])
def test_later_events_change_the_targets_of_a_moment_and_nothing_else(device, retrieval, exclude_seen):
    past = random_log(0, stop=30)
    one, other = (
        walked(
            past + random_log(seed, start=30), device, [29], retrieval=retrieval, exclude_seen=exclude_seen
        )[1][0]
        for seed in (1, 2)
    )
    assert torch.equal(one.ids, other.ids)
    torch.testing.assert_close(one.features, other.features)
    assert not torch.equal(one.hits, other.hits)


def test_followers_equal_a_plain_loop(device):
    log, expected = sorted(random_log(4)), torch.zeros(IDS, IDS)
    followers = walked(log, device, [20], retrieval="ease")[0].followers.cpu()
    for place, (user, time, item, _) in enumerate(log):
        events = sum(row[2] == item for row in log)
        for lag, (who, later, other, label) in enumerate(log[place + 1 : place + 4], 1):
            if who == user and later > time and other != item:
                expected[item, other] += (1 if label else 0.25) / lag / (events + 2)
    torch.testing.assert_close(followers.similarities, expected.topk(24).values)
    torch.testing.assert_close(followers.similarities, expected.gather(1, followers.neighbour_ids.long()))


def test_item_knn_has_the_plain_cosines_and_the_own_past_gives_the_most_had(device, monkeypatch):
    log = random_log(5)
    model, events = walked(log, device, [20], retrieval="item-knn")[0], events_of(log, device)
    weights = [
        [1 if label else 0.25 for who, _, _, label in sorted(log) if who == user] for user in range(USERS)
    ]
    items = [[item for who, _, item, _ in sorted(log) if who == user] for user in range(USERS)]
    matrix = torch.zeros(USERS, IDS, dtype=torch.float64)
    for user in range(USERS):
        matrix[user].index_add_(
            0, torch.tensor(items[user], dtype=torch.int64), matrix.new_tensor(weights[user])
        )
    matrix = (matrix + 1).log2()
    norms = matrix.norm(dim=0)
    cosines = (matrix.T @ matrix / (norms.outer(norms) + norms.square().sum() / (IDS - 3))).fill_diagonal_(0)
    found = torch.zeros(IDS, IDS).scatter_add_(
        1, model.retrieval.neighbour_ids.long().cpu(), model.retrieval.similarities.cpu()
    )
    torch.testing.assert_close(found, cosines.float())

    monkeypatch.setitem(sources._SIZES, False, sources._Sizes(3, 0, 0, 0, 0))
    proposed = model.sources().candidates(events, 1, exclude_seen=False).ids.tolist()
    for user in range(1, USERS):
        counts = PairCounts(events.take(events.keys[user, None]), model.counts.moment, model.counts.horizon)
        by_item = dict(
            zip(
                counts.pairs.items.tolist(),
                (counts.counts[:, 3] * counts.strengths / counts.counts[:, 0]).tolist(),
                strict=True,
            )
        )
        assert sorted(by_item[item] for item in proposed[user]) == sorted(by_item.values())[-3:]


def test_a_querys_history_ends_before_its_targets_begin(device):
    log = [row for row in random_log(3) if row[0] % 2 or row[1] > 20]
    histories, following, is_returning = queries_of(events_of(log, device), 20, 40, most=100, seed=0)
    assert not is_returning.all()
    for row, user in enumerate(histories.keys.tolist()):
        before, after = (part.times[part.rows == row].tolist() for part in (histories, following))
        assert before + after == sorted(time for who, time, _, _ in log if who == user and time <= 40)
        assert max([20, *before]) < min(after)
        assert bool(is_returning[row]) == (min(before + after) <= 20)


def test_moments_follow_the_horizon_and_leave_events_after_them(device):
    events = events_of(random_log(0), device)
    assert earlier_moments(events, 10) == ([0, 9, 19, 29, 39], 10)
    moments, horizon = earlier_moments(events, None)
    assert len(moments) == 8
    assert 49 - 2 * horizon <= moments[-1] < 49


def test_merging_gives_the_new_users_all_their_events_in_order(device):
    old, new = random_log(0, stop=30), [row for row in random_log(1, start=30) if row[0] % 2]
    active = torch.arange(USERS - 2, 0, -2, device=device)
    both, is_new = merged(events_of(old, device), events_of(new, device).take(active))
    found = zip(both.keys[both.rows].tolist(), both.times.tolist(), both.items.tolist(), strict=True)
    assert list(found) == sorted(tuple(row[:3]) for row in old + new if row[0] % 2)
    assert torch.equal(is_new, both.times >= 30)
