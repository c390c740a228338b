"""The ranking benchmark's peers are the same model as ours, and its checks can fail. Nothing is timed."""

import json
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest
import torch

import headrace as hr
from benchmarks import measure
from benchmarks.ranking import cases, quality, run
from benchmarks.ranking.plain import Sizes
from tests.models.ranking_rows import IDS, SCHEMA, batch_on, scrambled


@pytest.mark.parametrize("peer", cases.PEERS)
def test_a_peer_with_our_weights_gives_our_logits(peer):
    sizes, ids, counts = Sizes(4, (5,), (7, 6)), ["user", "item"], ["price", "age"]
    theirs = scrambled(cases.PEERS[peer](len(counts), [IDS[name] for name in ids], sizes))
    ours = hr.models.DLRM(SCHEMA.select(ids + counts), **asdict(sizes), plain=True)
    weights = torch.nn.utils.parameters_to_vector(theirs.parameters())
    torch.nn.utils.vector_to_parameters(weights, ours.parameters())
    batch = batch_on(torch.device("cpu"))
    torch.testing.assert_close(
        theirs(batch.stack(counts).float().nan_to_num(), batch.stack(ids)), ours(batch)
    )


def results_of(folder, device, *flags):
    small = ["--rows=300", "--batch-size=128", "--layers=default", "--runs=1", f"--device={device}"]
    status = run.main([*small, f"--data={folder}", f"--json={folder}/results.json", *flags])
    return status, json.loads((folder / "results.json").read_text())["results"]


def test_every_case_runs(tmp_path, device, monkeypatch):
    monkeypatch.setattr(measure, "in_fresh_process", lambda function, *arguments: function(*arguments))
    status, results = results_of(tmp_path, device)
    assert status == 0
    assert [result["engine"] for result in results] == ["headrace", "plain", "tuned", "headrace", "resident"]


def test_scores_in_another_order_are_wrong(tmp_path, monkeypatch):
    read = cases.read_output
    monkeypatch.setattr(cases, "read_output", lambda folder: read(folder)[::-1])
    status, results = results_of(tmp_path, "cpu", "--cases=predict")
    assert (status, results[0]["note"]) == (1, "WRONG: the scores differ")


@pytest.mark.parametrize("engine", ["headrace", "lightgbm"])
def test_the_quality_benchmark_scores_each_label_of_each_test_row(tmp_path, engine):
    pytest.importorskip(engine)
    shop = np.random.default_rng(0).integers(4, size=900)
    rows = pd.DataFrame({"shop": shop.astype(str), "a": shop % 2, "b": shop // 2})
    problem = quality.Problem(rows[:700], rows[700:800], rows[800:], {"a": 1, "b": 1}, [], ["shop"])
    if engine == "headrace":
        scores = quality.in_headrace(problem, tmp_path, ["--epochs", "5"])
    else:
        scores = quality.in_lightgbm(problem, tmp_path, 0)
    assert (scores.round().to_numpy() == problem.test[["a", "b"]].to_numpy()).all()
