import math
import random

import pytest
import torch

from headrace.loader import Ragged
from headrace.metrics.retrieval import mean_metrics, user_metrics

FIRST, UNKNOWN = 3, 2


def by_a_loop(lists, targets, k):
    recalls, ndcgs = [], []
    for listed, own in zip(lists, targets, strict=True):
        if count := len(set(own) - {UNKNOWN}) + own.count(UNKNOWN):
            places = [place for place, item in enumerate(listed[:k]) if item in own]
            recalls.append(len(places) / count)
            ideal = sum(1 / math.log2(place + 2) for place in range(min(k, count)))
            ndcgs.append(sum(1 / math.log2(place + 2) for place in places) / ideal)
    return len(recalls), sum(recalls) / len(recalls), sum(ndcgs) / len(ndcgs)


@pytest.mark.parametrize("k", [1, 4, 20])
def test_metrics_match_a_plain_loop(device, k):
    draw = random.Random(k)
    lengths = [draw.randint(0, 6) for _ in range(200)]
    lists = [draw.sample(range(FIRST, 15), length) + [-1] * (6 - length) for length in lengths]
    targets = [draw.choices(range(UNKNOWN, 15), k=draw.randint(0, 9)) for _ in lists]
    offsets = torch.tensor([0, *map(len, targets)]).cumsum(0)
    ragged = Ragged(torch.tensor([item for own in targets for item in own], dtype=torch.int32), offsets)

    totals = user_metrics(torch.tensor(lists, device=device), ragged.to(device), FIRST, [k]).sum(0)

    found = mean_metrics(totals, [k])
    assert (found["rows"], found[f"recall@{k}"], found[f"ndcg@{k}"]) == pytest.approx(
        by_a_loop(lists, targets, k)
    )
