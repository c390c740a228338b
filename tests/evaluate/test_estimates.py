import math

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from headrace.metrics.estimates import Auc, Ratio


def drawn(rows, seed, decimals=9):
    random = np.random.default_rng(seed)
    scores = random.random(rows).round(decimals).astype(np.float32)
    return random.integers(3, size=rows), scores, random.random(rows) < scores, random.random(rows) + 0.1


def auc_of(columns, device, batch=50, **limit):
    auc = Auc(4, device, **limit)
    for start in range(0, len(columns[0]), batch):
        auc.add(*(torch.tensor(each[start : start + batch], device=device) for each in columns))
    return auc


@pytest.mark.parametrize("decimals", [1, 9])
def test_auc_is_scikit_learns_and_its_error_is_delongs(decimals, device):
    slices, scores, labels, weights = drawn(600, 0, decimals)
    weighted = auc_of((slices, scores, labels, weights), device).estimates()
    plain = auc_of((slices, scores, labels, np.ones(600)), device).estimates()
    for number in range(3):
        own = slices == number
        expected = roc_auc_score(labels[own], scores[own], sample_weight=weights[own])
        assert weighted[number].value == pytest.approx(expected)
        wins = (np.sign(scores[own & labels, None] - scores[own & ~labels]) + 1) / 2
        variance = sum(wins.mean(axis).var(ddof=1) / wins.shape[1 - axis] for axis in (0, 1))
        assert plain[number] == pytest.approx((wins.mean(), math.sqrt(variance)))
    assert math.isnan(plain[3].value)


def test_auc_in_bounded_memory_is_close_and_does_not_depend_on_the_batches(device):
    columns = drawn(20_000, 1)
    exact, small, large = (
        np.array(auc_of(columns, device, batch, max_scores=limit).estimates()[:3])
        for batch, limit in ((5000, 10**6), (700, 3000), (20_000, 3000))
    )
    assert small == pytest.approx(large, abs=1e-12)
    assert 0 < abs(small - exact).max() < 2e-4


def test_the_curves_of_a_calibrated_score(device):
    curves = auc_of(drawn(30_000, 2), device, 30_000).curves(1, bins=5)
    false, true = np.array(curves["roc"]).T
    assert np.trapezoid(true, false) == pytest.approx(5 / 6, abs=0.01)
    assert np.array(curves["calibration"]) == pytest.approx(
        np.arange(0.1, 1, 0.2).repeat(2).reshape(5, 2), abs=0.03
    )


def test_a_ratios_error_is_its_spread_over_samples(device):
    random = np.random.default_rng(3)
    weights = random.exponential(size=(1000, 200))
    ratio, samples = Ratio(1000, device), np.arange(1000).repeat(200)
    columns = samples, (weights * random.normal(5, 2, weights.shape)).ravel(), weights.ravel()
    ratio.add(*(torch.tensor(each, device=device) for each in columns))
    values, errors = np.array(ratio.estimates()).T
    assert (values.mean(), errors.mean()) == pytest.approx((5, values.std()), rel=0.06)
