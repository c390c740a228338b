"""The baseline, the warning of leaks and the importance of features, which a ranking run reports."""

import numpy as np
import pyarrow as pa
import pytest

import headrace as hr

QUICK = {"epochs": 2, "search": False, "batch_size": 128}


def clicks(rows=6000):
    random = np.random.default_rng(0)
    shop, hour, price = (
        random.integers(50, size=rows),
        random.integers(5, size=rows),
        random.normal(size=rows),
    )
    logit = random.normal(0, 1.5, 50)[shop] + 0.7 * price
    return pa.table(
        {
            "hour": hour,
            "price": price,
            "shop_id": shop,
            "click": random.random(rows) < 1 / (1 + np.exp(-logit)),
        }
    )


@pytest.fixture(scope="module")
def trained():
    return hr.train_ranking(clicks(), label="click", **QUICK, device="cpu")


def test_the_baseline_is_level_with_scikit_learns(trained):
    linear_model, metrics = map(pytest.importorskip, ("sklearn.linear_model", "sklearn.metrics"))
    log = clicks()
    inputs = np.column_stack([np.eye(50)[log["shop_id"]], np.eye(5)[log["hour"]], log["price"]])
    labels = log["click"].to_numpy()
    found = (
        linear_model.LogisticRegression().fit(inputs[:4800], labels[:4800]).predict_proba(inputs[5400:])[:, 1]
    )
    own = trained.metrics["linear"]["test"]
    assert own["auc"] == pytest.approx(metrics.roc_auc_score(labels[5400:], found), abs=0.01)
    assert own["logloss"] == pytest.approx(metrics.log_loss(labels[5400:], found), abs=0.015)


def test_importance_is_the_rise_in_loss_when_a_raw_column_is_shuffled(trained):
    metrics, valid = pytest.importorskip("sklearn.metrics"), clicks().slice(4800, 600)
    random, importance = np.random.default_rng(0), trained.metrics["importance"]

    def loss(name):
        rows = {
            each: valid[each].take(random.permutation(600)) if each == name else valid[each]
            for each in importance
        }
        return metrics.log_loss(valid["click"], trained.predict(pa.table(rows))["score"])

    assert list(importance) == ["shop_id", "price", "hour"]
    for name, rise in importance.items():
        assert rise == pytest.approx(np.mean([loss(name) for _ in range(5)]) - loss(None), rel=0.25, abs=0.02)


def test_features_that_give_a_target_away_are_named_before_training(device, caplog):
    log, noise = clicks(1500), np.random.default_rng(1).random(1500)
    is_click = log["click"].to_numpy()
    log = log.append_column("dwell", pa.array(noise, mask=~is_click))
    log = log.append_column("spent", pa.array(noise * 10)).append_column("tax", pa.array(noise + 3))
    log = log.append_column("w", pa.array(np.arange(1500) % 3))
    found = hr.train_ranking(log, label="click", regression="spent", weight="w", **QUICK, device=device)
    warned = [
        each.getMessage().partition(" almost")[0] for each in caplog.records if "alone" in each.getMessage()
    ]
    assert warned == ["'dwell' predicts 'click'", "'tax' predicts 'spent'"]
    assert next(iter(found.metrics["importance_spent"])) == "tax"
    assert found.metrics["linear"]["test"]["rmse_spent"] < 0.5
