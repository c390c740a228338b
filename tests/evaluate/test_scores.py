import math

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics

import headrace as hr
from headrace import ops
from headrace.recipes.evaluate import partitions, scores


def log_of_rows(rows, seed):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({"user": random.integers(30, size=rows), "price": random.normal(size=rows)})
    frame["shop"] = random.choice(["north", "south", None], rows)
    frame["click"] = (frame.price + random.normal(size=rows) > 0).astype(int)
    frame["buy"] = np.where(random.random(rows) < 0.2, np.nan, frame.price + random.normal(size=rows) > 1)
    return frame.assign(score=frame.price * 3 + random.normal(size=rows), w=random.integers(4, size=rows))


TRAIN, TEST = log_of_rows(600, 0), log_of_rows(500, 1)


@pytest.fixture(scope="module")
def clicks(device):
    return hr.train_ranking(
        TRAIN, label="click", ignore=["buy", "score", "w"], test=TEST, epochs=2, search=False, device=device
    )


def test_one_label(clicks, monkeypatch):
    monkeypatch.setattr(scores, "rows_at_once", lambda rows: 170)
    results, frame = (
        clicks.evaluate(TEST, by="shop"),
        TEST.assign(p=clicks.predict(TEST)["score"].astype(float)),
    )
    assert {name: results["test"][name] for name in clicks.metrics["test"]} == pytest.approx(
        clicks.metrics["test"], abs=1e-5
    )
    slices = results["by"]["shop"]
    for found, own in (
        (results, frame),
        (slices["north"], frame[frame.shop == "north"]),
        (slices["(empty)"], frame[frame.shop.isna()]),
    ):
        expected = {
            "rows": len(own),
            "auc": metrics.roc_auc_score(own.click, own.p),
            "logloss": metrics.log_loss(own.click, own.p),
            "calibration": own.p.sum() / own.click.sum(),
        }
        assert found["test"] == pytest.approx(expected, abs=1e-5)
        losses, constant = (-np.log(np.where(own.click, p, 1 - p)) for p in (own.p, TEST.click.mean()))
        assert found["standard_errors"]["logloss"] == pytest.approx(pd.Series(losses).sem(), rel=1e-4)
        assert found["constant"]["test"]["logloss"] == pytest.approx(constant.mean())
        lead = found["constant"]["standard_errors_of_difference"]["logloss"]
        assert lead == pytest.approx(pd.Series(losses - constant).sem(), rel=1e-4)


def test_several_targets_with_weights_and_groups(device, monkeypatch, tmp_path):
    roles = {"label": ["click", "buy"], "regression": "score", "weight": "w", "group": "user"}
    model = hr.train_ranking(TRAIN, test=TEST, epochs=1, search=False, device=device, **roles)
    monkeypatch.setattr(partitions, "rows_at_once", lambda rows: 170)
    results = model.evaluate(TEST, by="shop", report=tmp_path / "report.html")
    assert results["test"] == pytest.approx(model.metrics["test"], abs=1e-5)
    own = TEST.join(model.predict(TEST).drop(columns="score"))[TEST.shop == "south"]
    found, bought = results["by"]["shop"]["south"]["test"], own.dropna(subset="buy")
    assert found["auc_buy"] == pytest.approx(
        metrics.roc_auc_score(bought.buy, bought.score_buy, sample_weight=bought.w)
    )
    assert found["rmse"] == pytest.approx(
        metrics.root_mean_squared_error(own.score, own.score_score, sample_weight=own.w), rel=1e-5
    )
    groups = [each for _, each in own[own.w > 0].groupby("user") if each.click.nunique() == 2]
    aucs = [metrics.roc_auc_score(each.click, each.score_click, sample_weight=each.w) for each in groups]
    assert found["group_auc"] == pytest.approx(np.average(aucs, weights=[each.w.sum() for each in groups]))


class OneFeature(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def forward(self, batch):
        return batch[self.name].float()


def test_a_model_built_by_hand_with_a_computed_label_and_a_filter():
    label = ["score"] >> ops.Derive({"liked": hr.col("score") > 1}) >> ops.AddTags(["target"])
    columns = label["liked"] + (["user"] >> ops.Categorify() >> ops.TagAsUserID()) + ["price", "w"]
    workflow = hr.Workflow(columns >> ops.Filter(hr.col("w") > 0)).fit(TRAIN[TRAIN.user < 20])
    results = hr.Recommender(workflow, OneFeature("price")).evaluate(TEST)
    for found, own in (
        (results, TEST[TEST.w > 0]),
        (results["new_users"], TEST[(TEST.w > 0) & (TEST.user >= 20)]),
    ):
        assert found["test"]["rows"] == len(own)
        assert found["test"]["auc"] == pytest.approx(metrics.roc_auc_score(own.score > 1, own.price))


def test_a_history_reaches_the_temporal_features():
    rows = TRAIN.assign(t=range(len(TRAIN)))
    recent = ["price"] >> ops.Rolling("user", "t", windows=[150], aggs=["sum"])
    workflow = hr.Workflow(recent + (["click"] >> ops.AddTags(["target"]))).fit(rows[:300])
    model = hr.Recommender(workflow, OneFeature("user_price_sum_150"))
    expected = metrics.log_loss(rows.click[500:], model.predict(rows)["score"][500:].astype(float))
    assert model.evaluate(rows[500:], history=rows[100:500])["test"]["logloss"] == pytest.approx(
        expected, rel=1e-5
    )
    assert model.evaluate(rows[500:])["test"]["logloss"] != pytest.approx(expected, rel=0.01)


def test_drift_is_found_in_the_columns_that_changed(clicks):
    assert not any(each["drifted"] for each in clicks.evaluate(TEST)["drift"].values())
    changed = TEST.assign(price=TEST.price + 1, shop=TEST.shop.replace("north", "east"))
    drift = clicks.evaluate(changed)["drift"]
    assert {name for name, each in drift.items() if each["drifted"]} == {"price", "shop"}
    assert drift["shop"]["unseen"] == pytest.approx((changed.shop.dropna() == "east").mean())
    assert drift["price"]["mean"] == pytest.approx(changed.price.mean())
    edges = [-math.inf, *np.quantile(TRAIN.price[:540], np.arange(10) / 10, method="lower"), math.inf]
    then, now = (
        pd.cut(each, edges).value_counts(sort=False) + 0.5 for each in (TRAIN.price[:540], changed.price)
    )
    then, now = then / then.sum(), now / now.sum()
    assert drift["price"]["psi"] == pytest.approx(((now - then) * np.log(now / then)).sum())
    assert clicks.evaluate(TEST.assign(price=TEST.price.where(TEST.w > 1)))["drift"]["price"]["drifted"]


@pytest.mark.parametrize("negatives", [None, 2])
def test_a_model_of_users_items_and_times(negatives, device):
    rows = TRAIN[["user", "click"]].assign(item=TRAIN.index * 7 % 23 + TRAIN.index // 550 * 10, t=TRAIN.index)
    label = {"negatives": negatives} if negatives else {"label": "click"}
    rows, keys = (
        rows.drop(columns=["click"] if negatives else []),
        {"user": "user", "item": "item", "time": "t"},
    )
    model = hr.train_ranking(rows, split_at=500, epochs=1, search=False, device=device, **keys, **label)
    results = model.evaluate(rows[500:], by="user")
    assert results["test"]["rows"] == model.metrics["test"]["rows"] == (300 if negatives else 100)
    assert results["test"]["logloss"] == pytest.approx(model.metrics["test"]["logloss"], abs=1e-5)
    # A positive and its negative are the same row if both items are new, and rounding may break that tie.
    assert results["test"]["auc"] == pytest.approx(model.metrics["test"]["auc"], abs=1e-3)
    if not negatives:
        assert results["new_items"]["test"]["rows"] == (rows.item[500:] >= 23).sum()


def test_odd_labels(clicks):
    found = clicks.evaluate(TEST[TEST.click == 0][:1])
    assert (found["test"]["auc"], found["standard_errors"]["logloss"]) == (None, None)
    for data, arguments, message in [
        (TEST.drop(columns="click"), {}, "no column 'click'"),
        (TEST.assign(click=2), {}, "must be 0 or 1"),
        (TEST, {"history": TRAIN}, "no use for history="),
    ]:
        with pytest.raises(hr.HeadraceError, match=message):
            clicks.evaluate(data, **arguments)
