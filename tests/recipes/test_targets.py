"""Ranking with several targets, nulls, weights and groups, against scikit-learn."""

import json
import math
from functools import reduce
from operator import add
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import log_loss, ndcg_score, roc_auc_score, root_mean_squared_error

import headrace as hr
from headrace.recipes.ranking.features import default_nodes
from headrace.recipes.roles import Role, assign_roles
from headrace.recipes.run import TrainingRun
from headrace.training.loop import CheckpointSchedule, Loop
from headrace.workflow import Workflow
from tests.distributed.launching import torchrun

ROWS = 2000
SAMPLE = Path(__file__).parents[1] / "samples" / "recommender_mmoe"
ROLES = {"label": ["click", "buy"], "regression": "spent", "weight": "w", "group": "query", "ignore": "query"}


def logs():
    random = np.random.default_rng(0)
    shop, price = random.integers(6, size=ROWS), random.normal(size=ROWS)
    click = random.random(ROWS) < np.where(shop % 2, 0.85, 0.15)
    return pa.table(
        {
            "spent": pa.array(5000 + 300 * shop + random.normal(0, 50, ROWS), mask=random.random(ROWS) < 0.3),
            "buy": pa.array((price + random.normal(0, 0.5, ROWS) < 0).astype(np.int8), mask=~click),
            "click": click,
            "shop": shop,
            "price": price,
            "w": random.integers(4, size=ROWS) * 1000,
            "query": [f"q{row // 13}" for row in range(ROWS)],
        }
    )


LOGS = logs()


def with_column(name, values):
    return LOGS.drop_columns(name).append_column(name, pa.array(values))


def expected_metrics(recommender, roles):
    """From the predictions for the last tenth of the rows, of which the model is given only the features."""
    rows = LOGS[-ROWS // 10 :]
    frame = rows.to_pandas().join(recommender.predict(rows.select(["shop", "price"])).to_pandas())
    frame["w"] = frame["w"] if "weight" in roles else 1
    expected = {}
    for name in roles["label"]:
        own = frame[frame[name].notna() & (frame["w"] > 0)]
        suffix = f"_{name}" if len(roles["label"]) > 1 else ""
        own = own.assign(y=own[name].astype(int), p=own[f"score{suffix}"])
        groups = [each for _, each in own.groupby("query") if each.y.any()]
        mixed = [each for each in groups if not each.y.all()]
        aucs = [roc_auc_score(each.y, each.p, sample_weight=each.w) for each in mixed]
        ndcgs = [ndcg_score([each.y], [each.p], k=10) if len(each) > 1 else 1 for each in groups]
        expected |= {
            f"auc{suffix}": roc_auc_score(own.y, own.p, sample_weight=own.w),
            f"logloss{suffix}": log_loss(own.y, own.p, sample_weight=own.w),
            f"calibration{suffix}": (own.p @ own.w) / (own.y @ own.w),
            f"group_auc{suffix}": np.average(aucs, weights=[each.w.sum() for each in mixed]),
            f"ndcg@10{suffix}": np.average(ndcgs, weights=[each.w.mean() for each in groups]),
        }
    if "regression" in roles:
        own = frame.dropna(subset="spent")
        expected["rmse_spent"] = root_mean_squared_error(own.spent, own.score_spent, sample_weight=own.w)
    return pytest.approx(expected, rel=1e-4)


def assert_metrics_are_right(recommender, roles):
    expected = expected_metrics(recommender, roles)
    assert {name: recommender.metrics["test"][name] for name in expected.expected} == expected


@pytest.mark.parametrize("model", ["dlrm", "dcn"])
def test_every_target_is_learnt_measured_and_saved(device, tmp_path, model):
    hr.train_ranking(LOGS, **ROLES, model=model, epochs=6, device=device, out=tmp_path / "run")
    loaded = hr.Recommender.load(tmp_path / "run", device=device)
    assert loaded.model.schema.names == ["shop", "price"]
    assert_metrics_are_right(loaded, ROLES)
    test, scores = loaded.metrics["test"], loaded.predict(LOGS[:5])
    assert test["auc"] == test["auc_click"] > 0.75
    assert test["auc_buy"] > 0.85
    assert test["rmse_spent"] < 150  # The standard deviation is 500.
    assert scores.column_names == ["score", "score_click", "score_buy", "score_spent"]
    assert scores["score"] == scores["score_click"]


def test_one_label_is_measured_by_group_without_changing_its_model(device):
    roles = {"label": ["click"], "ignore": ["query", "spent", "buy", "w"], "epochs": 1, "device": device}
    grouped = hr.train_ranking(LOGS, **roles, group="query")
    assert type(grouped.model) is hr.models.DLRM
    assert grouped.model.schema.names == ["shop", "price"]
    assert_metrics_are_right(grouped, roles)


def test_weights_decide_what_is_learnt_and_nulls_do_not(device):
    rows = pa.table(
        {"shop": [0, 0, 0, 1, 1, 1] * 300, "y": [1, 0, None] * 600, "w": [9, 1, 5, 1, 3, 5] * 300}
    )
    trained = hr.train_ranking(rows, label="y", weight="w", epochs=6, device=device)
    scores = trained.predict(pa.table({"shop": [0, 1]}))
    assert scores.to_pydict() == {"score": pytest.approx([0.9, 0.25], abs=0.06)}


def test_an_interrupted_run_resumes_to_the_same_model(tmp_path, monkeypatch):
    arguments = ROLES | {"epochs": 2, "device": "cpu"}
    whole, save = hr.train_ranking(LOGS, **arguments), Loop._save

    def save_and_stop(loop):
        save(loop)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(CheckpointSchedule, "is_due", lambda schedule, steps, at_validation: steps == 30)
        patch.setattr(Loop, "_save", save_and_stop)
        with pytest.raises(KeyboardInterrupt):
            hr.train_ranking(LOGS, **arguments, out=tmp_path / "run")
    resumed = hr.train_ranking(LOGS, **arguments, out=tmp_path / "run", resume=True)
    assert resumed.metrics["test"] == pytest.approx(whole.metrics["test"], rel=1e-5)


def test_labels_of_words_may_start_empty_and_features_may_all_be_continuous(device, tmp_path):
    lines = (
        f"{row % 2}.5,{'' if row % 3 == 0 else ('no', 'yes')[row % 2]},{row % 2}\n" for row in range(600)
    )
    (tmp_path / "logs.csv").write_text("x,buy,click\n" + "".join(lines))
    trained = hr.train_ranking(tmp_path / "logs.csv", label="buy,click", epochs=3, device=device)
    assert trained.model.targets.labels == ("buy", "click")
    assert trained.metrics["test"]["auc_buy"] == 1


def test_a_target_without_held_out_values_has_undefined_metrics(device):
    rows = with_column("buy", [0, 1] * 500 + [None] * 1000).select(["price", "click", "buy"])
    test = hr.train_ranking(rows, label="click,buy", epochs=1, device=device).metrics["test"]
    assert math.isnan(test["auc_buy"])
    assert test["loss"] == test["logloss_click"]


@pytest.mark.parametrize(
    ("rows", "roles", "message"),
    [
        (with_column("buy", [1, None] * 1000), {}, "label 'buy' is 1 in all"),
        (with_column("buy", [0, 1] * 999 + [0, 2]), {}, "label 'buy' must be 0 or 1.*row 2,000 .* is 2"),
        (with_column("buy", pa.nulls(ROWS)), {}, "label 'buy' is empty"),
        (with_column("w", LOGS["click"].to_numpy()), {}, "label 'click' is 1 in all"),
        (with_column("w", [1, -1] * 1000), {}, "weight 'w' must be.*row 2 .* is -1"),
        (with_column("w", [1, None] * 1000), {}, "weight 'w' must be.*is empty"),
        (with_column("w", [0] * ROWS), {}, "weight 'w' above 0"),
        (with_column("spent", [1, math.inf] * 1000), {}, "target 'spent' must be.*is inf"),
        (with_column("spent", ["a"] * ROWS), {}, "target 'spent' must be.*its type is string"),
        (LOGS, {"regression": "buy"}, "'buy' is given to both label= and regression="),
        (LOGS, {"continuous": "w"}, "'w' is given to both weight= and continuous="),
        (LOGS, {"group": "click"}, "'click' is given to both label= and group="),
        (LOGS, {"group": "quer"}, "no column 'quer'.*group= names it"),
        (LOGS, {"test": LOGS.drop_columns("query")}, "no column 'query' in the frame given as test"),
    ],
)
def test_a_mistake_is_refused_before_training(monkeypatch, rows, roles, message):
    monkeypatch.delattr(hr.Trainer, "fit")
    with pytest.raises(hr.HeadraceError, match=message):
        hr.train_ranking(rows, **ROLES | roles)


@pytest.mark.parametrize(("rows", "added"), [(10**4, set()), (10**5, {"gain_bin_"})])
def test_only_recurring_values_in_enough_rows_get_bins(rows, added):
    random = np.random.default_rng(0)
    gain = random.lognormal(size=500) * (random.random(500) < 0.5)
    sample = pa.table({"gain": gain, "gain_bin": random.normal(size=500), "y": [0, 1] * 250})
    roles = assign_roles(hr.Dataset(sample).schema, {"y": Role.LABEL}, sample)
    outputs = (
        Workflow(reduce(add, default_nodes(roles, sample, rows=rows, budget=10**9))).fit(sample).output_schema
    )
    assert set(outputs.tagged("continuous").names) == {"gain", "gain_bin"}
    assert set(outputs.tagged("categorical").names) == added


@pytest.mark.parametrize("is_old", [False, True])
def test_bins_find_spikes_but_not_in_a_resumed_run_of_the_first_release(device, monkeypatch, is_old):
    monkeypatch.setattr(TrainingRun, "resumes_version_1", lambda run: is_old)
    gain = np.random.default_rng(0).integers(60, size=40_000)
    rows = pa.table({"gain": gain * 10.0, "y": gain % 3 == 0})
    trained = hr.train_ranking(rows, label="y", epochs=1, batch_size=1024, device=device)
    assert trained.model.schema.names == (["gain"] if is_old else ["gain", "gain_bin"])
    assert (trained.metrics["test"]["auc"] > 0.99) != is_old


def test_the_saved_sample_still_predicts_the_same(device):
    saved = json.loads(SAMPLE.with_suffix(".json").read_text())
    found = hr.Recommender.load(SAMPLE, device=device).predict(pa.table(saved["input"])).to_pydict()
    assert found == {name: pytest.approx(values, rel=1e-4) for name, values in saved["output"].items()}


@pytest.mark.slow
def test_two_ranks_measure_all_the_rows(device, tmp_path):
    pq.write_table(LOGS, tmp_path / "logs.parquet")
    flags = [
        "--label",
        "click,buy",
        "--regression",
        "spent",
        "--weight",
        "w",
        "--group",
        "query",
        "--ignore",
        "query",
        "--epochs",
        "1",
    ]
    command = ["headrace", "train", "ranking", tmp_path / "logs.parquet", "--out", tmp_path / "run", *flags]
    torchrun("-m", *command, ranks_by_node=[2], device=device)
    assert_metrics_are_right(hr.Recommender.load(tmp_path / "run", device=device), ROLES)
