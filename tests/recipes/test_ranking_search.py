"""Target rates for columns with many ids, and the search that decides whether the model reads them."""

import logging
import math
import operator
from functools import reduce

import numpy as np
import pyarrow as pa
import pytest
import torch
from sklearn.metrics import roc_auc_score

import headrace as hr
from headrace.recipes.ranking import target_rates
from headrace.recipes.roles import ColumnRole, Role
from headrace.training.loop import Loop

ROWS = 3000


@pytest.fixture(autouse=True)
def few_rows_are_enough(monkeypatch):
    monkeypatch.setattr(target_rates, "MIN_ROWS", 1000)


def habits():
    """Each of 100 users keeps choosing two items of 300. The other columns are noise, or follow the item."""
    random = np.random.default_rng(0)
    user, label = random.integers(100, size=ROWS), random.random(ROWS) < 0.5
    liked = random.integers(300, size=(100, 2))[user, random.integers(2, size=ROWS)]
    item = np.where(label, liked, random.permutation(liked))
    noise = {f"noise{number}": random.integers(80, size=ROWS).astype(str) for number in range(3)}
    return pa.table(
        {"user": user, "item": item, "brand": item // 2, **noise, "day": user % 7, "label": label}
    )


def rates_of(rows, count=ROWS, **options):
    roles = [
        ColumnRole(field.name, field.type, Role.LABEL if field.name == "label" else Role.CATEGORICAL, "")
        for field in rows.schema
    ]
    nodes = target_rates.rate_nodes(roles, rows, count, **options)
    return hr.Workflow(reduce(operator.add, nodes)).fit_transform(rows) if nodes else None


def test_the_telling_pairs_come_first_and_no_row_sees_its_own_label():
    rows = habits()
    rates = rates_of(rows, singles=False)
    assert rates.num_columns == 4
    assert set(rates.column_names[:2]) == {"item_user_label_rate", "brand_user_label_rate"}
    assert roc_auc_score(rows["label"], rates[0]) > 0.9
    shuffled = rows.set_column(7, "label", rows["label"].take(np.random.default_rng(1).permutation(ROWS)))
    assert all(roc_auc_score(shuffled["label"], each) < 0.55 for each in rates_of(shuffled).columns)


def test_few_ids_a_nested_pair_and_sizes_out_of_range_get_none():
    rows = habits()
    assert rates_of(rows.select(["day", "label"])) is None
    assert rates_of(rows.select(["item", "brand", "label"]), singles=False) is None
    assert rates_of(rows, 999) is None
    assert rates_of(rows, target_rates.MAX_ROWS + 1) is None


def test_a_search_says_so_keeps_the_best_and_resumes(tmp_path, caplog, monkeypatch):
    rows = habits().select(["user", "item", "label"])
    settings = {"label": "label", "epochs": 3, "batch_size": 256, "learning_rate": 0.01, "device": "cpu"}
    with caplog.at_level(logging.INFO, "headrace"):
        whole = hr.train_ranking(rows, **settings)
    assert "--no-search" in caplog.text
    losses = [float(line.split()[-1][:-1]) for line in caplog.messages if "has a validation loss" in line]
    assert len(set(losses)) > 2
    assert whole.metrics["valid"]["logloss"] == pytest.approx(min(losses), abs=1e-5)
    assert whole.metrics["test"]["auc"] > 0.9

    run, trained = Loop.run, []

    def interrupted(loop):
        if len(trained) == 2:
            trained.append(None)
            raise KeyboardInterrupt
        metrics = run(loop)
        trained.append(loop.timings.rows)
        return metrics

    monkeypatch.setattr(Loop, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        hr.train_ranking(rows, **settings, out=tmp_path / "run")
    hr.train_ranking(rows, **settings, out=tmp_path / "run", resume=True)
    assert trained[3:6] == [0, 0, trained[0]]
    unlabelled = rows.drop_columns("label")
    scores = hr.Recommender.load(tmp_path / "run", device="cpu").predict(unlabelled)["score"]
    np.testing.assert_allclose(scores, whole.predict(unlabelled)["score"], rtol=1e-5)


# With the second seed, early stopping ends the first fit on its plateau.
@pytest.mark.parametrize("seed", [1, 5])
def test_an_effect_that_only_a_pair_has_is_found(monkeypatch, seed):
    monkeypatch.undo()
    random = np.random.default_rng(0)
    user, item = random.integers(40, size=4000), random.integers(60, size=4000)
    rows = pa.table({"user": user, "item": item, "label": user % 4 == item % 4})
    assert hr.train_ranking(rows, label="label", epochs=12, seed=seed).metrics["test"]["auc"] > 0.95


def test_table_decay_shrinks_rows_that_no_batch_touches(device):
    rows = pa.table({"shop": [1, 2] * 320, "label": [0, 1] * 320})
    graph = (["shop"] >> hr.ops.Categorify()) + (["label"] >> hr.ops.AddTags(["target"]))
    data = hr.Workflow(graph).fit_transform(hr.Dataset(rows, device=device))
    model = hr.models.DLRM(data.schema).to(device)
    unused, decay = model.embedding.table.weight[:3].detach().clone(), hr.Optimization(table_decay=0.5)
    hr.Trainer(model, epochs=2, batch_size=40, optimization=decay, device=device).fit(data)
    torch.testing.assert_close(model.embedding.table.weight[:3], unused / math.e)


def test_without_the_search_there_is_one_fit(caplog):
    with caplog.at_level(logging.INFO, "headrace"):
        trained = hr.train_ranking(habits(), label="label", epochs=1, batch_size=256, search=False)
    assert "Trial" not in caplog.text
    assert "item_user_label_rate" in trained.model.schema
