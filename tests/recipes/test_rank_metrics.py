import numpy as np
import pytest
import torch
from sklearn.metrics import ndcg_score, top_k_accuracy_score

import headrace as hr
from headrace.metrics.top_k import metrics_of, rank_counts


def test_metrics_worked_by_hand(device):
    counts = rank_counts(torch.tensor([1, 3, 4, 2**40], device=device), [3])
    expected = {"hr@3": 2 / 4, "recall@3": 2 / 4, "precision@3": 2 / 12, "ndcg@3": (1 + 1 / 2) / 4}
    expected |= {"map@3": (1 + 1 / 3) / 4, "mrr@3": (1 + 1 / 3) / 4, "rows": 4}
    assert metrics_of(counts, [3]) == pytest.approx(expected)


def test_metrics_equal_scikit_learns(device):
    random = np.random.default_rng(0)
    scores, targets = random.random((300, 40)), random.integers(40, size=300)
    ranks = (scores >= scores[np.arange(300), targets, None]).sum(1)
    metrics = metrics_of(rank_counts(torch.from_numpy(ranks).to(device), [10, 20]), [10, 20])
    for k in (10, 20):
        assert metrics[f"hr@{k}"] == pytest.approx(
            top_k_accuracy_score(targets, scores, k=k, labels=range(40))
        )
        assert metrics[f"ndcg@{k}"] == pytest.approx(ndcg_score(np.eye(40)[targets], scores, k=k))


@pytest.mark.parametrize("ks", [[], [0], [2.5], "10", [10**7]])
def test_unfit_ks_are_refused(ks):
    with pytest.raises(hr.HeadraceError, match="ks must be"):
        hr.Evaluation(ks=ks)
