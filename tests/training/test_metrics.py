import math

import numpy as np
import pytest
import torch
from sklearn.metrics import log_loss, ndcg_score, roc_auc_score

from headrace.metrics.binary import EXACT_ROWS, binary_metrics, weighted_auc
from headrace.metrics.ranking import ScoredRows, group_metrics


def measure(logits, labels, device, batch_size):
    logits, labels = torch.as_tensor(logits, device=device), torch.as_tensor(labels, device=device)
    batches = list(zip(logits.split(batch_size), labels.split(batch_size), strict=True))
    return binary_metrics(lambda: batches, len(logits), device)


def noisy_scores(rows, decimals):
    random = np.random.default_rng(0)
    labels = random.random(rows) < 0.2
    return (random.normal(size=rows) + labels - 2).round(decimals).astype(np.float32), labels


@pytest.mark.parametrize("decimals", [0, 1, 7])
@pytest.mark.parametrize("label_type", [bool, np.int8, np.float64])
def test_equal_to_scikit_learn_with_and_without_ties(device, decimals, label_type):
    logits, labels = noisy_scores(3000, decimals)
    result = measure(logits, labels.astype(label_type), device, 700)
    assert result["rows"] == 3000
    assert result["auc"] == pytest.approx(roc_auc_score(labels, logits), abs=1e-12)
    assert result["logloss"] == pytest.approx(log_loss(labels, 1 / (1 + np.exp(-logits.astype(float)))))


def test_many_rows_are_binned_closely_and_however_they_are_cut(device):
    logits, labels = noisy_scores(EXACT_ROWS + 70_000, 7)
    logits[:4] = [-1e30, 1e30, -17, 17]
    first, second = (measure(logits, labels, device, size)["auc"] for size in (50_000, 2**21))
    assert first == second == pytest.approx(roc_auc_score(labels, logits), abs=1e-6)


def test_equal_scores_are_no_better_than_chance(device):
    assert measure([0.0, -0.0, 0.0, 0.0], [0, 0, 1, 1], device, 3)["auc"] == 0.5


def test_one_class_has_a_loss_but_no_auc(device):
    result = measure([-200.0, 200.0], [1, 1], device, 2)
    assert math.isnan(result["auc"])
    assert result["logloss"] == pytest.approx(100)


@pytest.mark.parametrize(("centre", "spread"), [(-3.0, 1e-5), (40.0, 1.0)])
def test_scores_that_crowd_into_few_bins_are_still_told_apart(device, centre, spread):
    logits, labels = noisy_scores(EXACT_ROWS + 1, 7)
    logits = (centre + spread * logits).astype(np.float32)
    assert measure(logits, labels, device, 2**19)["auc"] == pytest.approx(
        roc_auc_score(labels, logits), abs=1e-4
    )


@pytest.mark.parametrize("rows", [3000, EXACT_ROWS + 1], ids=["exact", "binned"])
def test_weighted_auc(device, rows):
    logits, labels = noisy_scores(3000, 1)
    weights = np.random.default_rng(1).random(3000) * 1e-6
    batch = tuple(torch.as_tensor(each, device=device) for each in (logits, labels, weights))
    expected = roc_auc_score(labels, logits, sample_weight=weights)
    assert weighted_auc(lambda: [batch], rows, device) == pytest.approx(expected)


def test_tied_rows_of_a_group_share_their_places(device):
    logits, labels = noisy_scores(300, 0)
    columns = logits, labels.astype(float), np.ones(300), np.arange(300) % 5
    batch = ScoredRows(*(torch.as_tensor(each, device=device) for each in columns))
    by_group = labels.reshape(-1, 5).T, logits.reshape(-1, 5).T
    expected = {
        "group_auc": np.mean(list(map(roc_auc_score, *by_group))),
        "ndcg@10": ndcg_score(*by_group, k=10),
    }
    assert group_metrics(lambda: [batch]) == pytest.approx(expected)
    nothing = batch._replace(weights=batch.weights * 0)
    assert all(map(math.isnan, group_metrics(lambda: [nothing]).values()))
