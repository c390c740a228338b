"""Histories, pretrained vectors and embeddings of continuous features, in all three ranking models."""

import json
import math
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch

import headrace as hr
from headrace import ops
from headrace.loader.batching import Batcher
from headrace.table import Table
from tests.models.ranking_rows import scrambled

HISTORIES = [[3, 4, 3], [], [0, 5, 0, 2], [4]]
ROWS = pa.table(
    {
        "earlier": HISTORIES,
        "user": [3, 1, 2, 4],
        "item": [3, 3, 5, 2],
        "price": [0.3, None, -4.0, 1.9],
        "age": [0.0, 1.0, -1.0, 2.0],
        "picture": pa.array([[1, 2], [math.nan] * 2, [0, 0], [-1, 3]], pa.list_(pa.float32(), 2)),
    }
)
SCHEMA = hr.Schema(
    [
        hr.ColumnSchema("earlier", pa.list_(pa.int64()), {"categorical"}, 6, {"history_of": "item"}),
        hr.ColumnSchema("user", pa.int64(), {"categorical"}, 5),
        hr.ColumnSchema("item", pa.int64(), {"categorical"}, 6),
        *(hr.ColumnSchema(name, ROWS[name].type, {"continuous"}) for name in ("price", "age", "picture")),
    ]
)


@pytest.fixture(params=["DLRM", "DCN", "MMoE"])
def build(request):
    own = {"labels": ["click", "buy"]} if request.param == "MMoE" else {}
    return lambda schema=SCHEMA, **options: getattr(hr.models, request.param)(
        schema, width=4, **own, **options
    )


def batch_on(device):
    return Batcher(SCHEMA).batch(Table.from_arrow(ROWS, device))


def gradients(model, batch):
    return torch.autograd.grad(model(batch).sum(), list(model.parameters()))


def with_ids(**sizes):
    return hr.Schema(replace(each, cardinality=sizes.get(each.name, each.cardinality)) for each in SCHEMA)


@pytest.mark.parametrize("history", ["attention", "mean"])
def test_pooling_equals_a_plain_loop_over_the_candidates_own_table(history, device):
    model = scrambled(hr.models.DLRM(SCHEMA, width=4, history=history)).to(device)
    assert len(model.embedding.table.weight) == 5 + 6
    table, expected = model.embedding.table.weight[5:], torch.zeros(4, 5, device=device)
    for row, (padded, item) in enumerate(zip(HISTORIES, ROWS["item"].to_pylist(), strict=True)):
        earlier = [each for each in padded if each]
        for age, each in enumerate(reversed(earlier)):
            expected[row, :4] += table[each, :4] / len(earlier)
            if history == "attention":
                (unit,), old, new = model.histories.attention, table[each], table[item]
                cosine = old[:4] @ new[:4] / old[:4].norm() / new[:4].norm()
                scalars = old.new_tensor([each == item, cosine.item(), math.log1p(age) / 2])
                hidden = unit.hidden(torch.cat([old, new, old * new, scalars])).relu()
                outputs = unit.output(hidden) / math.sqrt(len(earlier))
                expected[row] += outputs[1:]
                expected[row, :4] += outputs[0] * old[:4]
    torch.testing.assert_close(model.histories(batch_on(device), model.embedding)[:, -1], expected)


def test_padding_slack_and_other_rows_change_nothing(build, device):
    model, batch = (
        scrambled(build(embed_continuous=True, factorization_machine=True)).to(device),
        batch_on(device),
    )
    lists = batch["earlier"]
    slack = hr.Ragged(torch.nn.functional.pad(lists.values, (0, 3)), lists.offsets)
    for same in (slack, lists.to_padded(side="left"), lists.to_padded(6)):
        other = batch.with_columns({"earlier": same})
        torch.testing.assert_close(model(other), model(batch), atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(gradients(model, other), gradients(model, batch), atol=1e-3, rtol=1e-4)
    alone = [model(batch.slice(start, stop)) for start, stop in [(0, 0), (0, 1), (1, 2), (2, 4)]]
    torch.testing.assert_close(torch.cat(alone), model(batch), atol=1e-4, rtol=1e-4)


def test_no_value_is_read_on_the_host(build):
    model, batch = (
        build(embed_continuous=True, factorization_machine=True).to("meta"),
        batch_on(torch.device("cpu")).to("meta"),
    )
    assert [each.shape for each in gradients(model, batch)] == [each.shape for each in model.parameters()]


def test_bfloat16_is_close_to_float32(build, device):
    torch.manual_seed(0)
    model, batch = build(embed_continuous=True, factorization_machine=True).to(device), batch_on(device)
    with torch.autocast(device.type, torch.bfloat16):
        logits = model(batch).float()
    torch.testing.assert_close(logits, model(batch), atol=0.02, rtol=0.02)


def test_growing_keeps_the_scores_of_known_ids(build, device):
    model, batch = scrambled(build()).to(device), batch_on(device)
    before = model(batch)
    model.grow(with_ids(user=9, item=8, earlier=8))
    torch.testing.assert_close(model(batch), before)
    assert model(batch.with_columns({"earlier": torch.full((4, 2), 7, device=device)})).isfinite().all()


def test_a_history_with_another_vocabulary_is_refused(build):
    with pytest.raises(hr.HeadraceError, match=r"'earlier' is the history of 'item'.*one vocabulary"):
        build(with_ids(earlier=9))


def test_a_history_without_its_candidate_is_an_ordinary_list(build):
    assert build(SCHEMA.excluding_by_name("item")).embedding.shape.lists == ("earlier",)


def test_vectors_alone_are_enough_and_a_missing_one_is_not_zeros(build, device):
    scores = scrambled(build(SCHEMA.select(["picture"]))).to(device)(batch_on(device))
    assert scores.isfinite().all()
    assert len(scores.unique(dim=0)) == 4


def test_each_continuous_feature_has_a_vector_of_its_own():
    model, batch = hr.models.DCN(SCHEMA, embed_continuous=True), batch_on(torch.device("cpu"))
    older = batch.with_columns({"age": batch["age"] + 1})
    change = model.continuous(model.encoding(older)) - model.continuous(model.encoding(batch))
    assert change.abs().sum(2).bool().tolist() == [[False, True]] * 4


def test_the_factorization_machine_adds_every_pairs_product():
    machine, rows = hr.models.DCN(SCHEMA, width=4, factorization_machine=True).products, torch.randn(3, 4, 5)
    pairs = sum((rows[:, one, :4] * rows[:, other, :4]).sum(1) for one, other in combinations(range(4), 2))
    torch.testing.assert_close(machine(rows)[:, 0], pairs * 2 / math.sqrt(6))


@pytest.mark.parametrize(("rows", "found"), [([[1.0], None], "a list of 1"), ([[1.0, 1e300]], "infinite")])
def test_a_bad_vector_is_refused(rows, found, device):
    with pytest.raises(hr.HeadraceError, match=f"'picture' must hold vectors of 2.*{found}"):
        hr.Workflow(["picture"] >> ops.AsVector(2)).transform(pa.table({"picture": rows}), device=device)


def test_a_saved_model_finds_the_candidate_in_the_history_and_reads_the_vectors(device, tmp_path):
    random = np.random.default_rng(0)
    earlier, item = random.integers(60, size=(1500, 12)), random.integers(60, size=1500)
    picture = random.normal(size=(1500, 3))
    click = (earlier == item[:, None]).any(1) | (picture[:, 1] > 1)
    raw = pa.table({"earlier": earlier.tolist(), "item": item, "picture": picture.tolist(), "click": click})
    ids = [["item", "earlier"]] >> ops.Categorify()
    graph = ids["item"] + (ids["earlier"] >> ops.AddProperties({"history_of": "item"}))
    graph += (["picture"] >> ops.AsVector(3) >> ops.Normalize()) + (["click"] >> ops.AddTags(["target"]))
    workflow = hr.Workflow(graph)
    rows = workflow.fit_transform(hr.Dataset(raw, device=device))
    torch.manual_seed(0)
    trainer = hr.Trainer(hr.models.DCN(rows.schema), epochs=5, learning_rate=0.01, device=device)
    assert trainer.fit(rows.slice(0, 1200), valid=rows.slice(1200))["auc"] > 0.97

    trained = hr.Recommender(workflow, trainer.model)
    trained.save(tmp_path / "model")
    offers = pa.table(
        {"earlier": [[7, 8], [9, 8], None], "item": [7] * 3, "picture": [[0.0, -1, 0]] * 2 + [None]}
    )
    scores = hr.Recommender.load(tmp_path / "model", device=device).predict(offers)["score"].to_pylist()
    assert scores == pytest.approx(trained.predict(offers)["score"].to_pylist())
    assert scores[0] > 0.5 > scores[1]


def test_the_saved_sample_predicts_as_it_did(device):
    sample = Path(__file__).parents[1] / "samples" / "recommender_history"
    saved = json.loads(sample.with_suffix(".json").read_text())
    scores = hr.Recommender.load(sample, device=device).predict(pa.table(saved["input"]))["score"]
    assert scores.to_pylist() == pytest.approx(saved["score"], rel=1e-5)
