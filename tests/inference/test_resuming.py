import re
from itertools import count
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import headrace as hr
from headrace import ops
from headrace.dataset import incremental_writer
from headrace.inference import predictor
from headrace.recipes.ranking.synthetic import click_logs
from headrace.workflow.graph_text import op_text
from tests.distributed.launching import run_python, torchrun

SCRIPT = Path(__file__).with_name("killed_job.py")
FILE_ROWS = [700, 0, 60_000, 1, 9_299]
ROWS = sum(FILE_ROWS)


class Failure(Exception):
    pass


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, logs = tmp_path_factory.mktemp("resuming"), click_logs(ROWS)[0]
    logs = logs.append_column("row", pa.array(range(ROWS)))
    (folder / "logs").mkdir()
    for number, rows in enumerate(FILE_ROWS):
        pq.write_table(logs.slice(sum(FILE_ROWS[:number]), rows), folder / "logs" / f"{number}.parquet")
    graph = (["user_id", "item_id"] >> ops.Categorify()) + (["price"] >> ops.Normalize())
    workflow = hr.Workflow(graph).fit(hr.Dataset(logs, device="cpu"))
    torch.manual_seed(0)
    recommender = hr.Recommender(workflow, hr.models.DLRM(workflow.output_schema, width=4, top_layers=[8]))
    recommender.save(folder / "run")
    recommender.predict_to_parquet(hr.Dataset(folder / "logs"), folder / "unbroken", keep=["row"])
    return folder


def assert_as_unbroken(out, folder):
    found, expected = pq.read_table(out), pq.read_table(folder / "unbroken")
    assert found["row"].to_pylist() == list(range(ROWS))
    np.testing.assert_allclose(found["score"], expected["score"], rtol=1e-5, atol=1e-6)
    assert [file.name for file in out.iterdir()] == ["part-00000.parquet"]


def test_a_job_killed_at_random_moments_is_finished_by_two_ranks(folder, device, tmp_path):
    out = tmp_path / "scores"
    arguments = [folder / "run", folder / "logs", "--out", out, "--keep", "row", "--device", device]
    run_python([SCRIPT, "die", *arguments], device=device)
    with pytest.raises(hr.HeadraceError, match="unfinished"):
        hr.Dataset(out)
    output = torchrun(SCRIPT, "finish", *arguments, ranks_by_node=[2], device=device)
    first, second = map(int, re.findall(r"Scored (\d+) rows", output))
    assert abs(first - second) <= 1
    assert 0 < first + second < ROWS
    assert_as_unbroken(out, folder)


@pytest.fixture
def unfinished(folder, device, tmp_path, monkeypatch):
    """Its model failed after a few batches."""
    monkeypatch.setattr(incremental_writer, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(predictor, "_OUTPUT_SECONDS", 0)
    monkeypatch.setattr("headrace.tasks.ranking.Probabilities.batch_rows", lambda *_: 100)
    monkeypatch.setattr(predictor, "_TURN_BATCHES_PER_CORE", 0)
    recommender, batches = hr.Recommender.load(folder / "run", device=device), count()

    def fail(*_):
        if next(batches) == 400:
            raise Failure

    recommender.model.register_forward_hook(fail)
    with pytest.raises(Failure):
        recommender.predict_to_parquet(hr.Dataset(folder / "logs"), tmp_path / "scores", keep=["row"])
    return recommender, tmp_path / "scores", batches


def test_a_failed_job_keeps_its_parts_and_a_finished_one_is_not_scored_again(folder, unfinished):
    recommender, out, batches = unfinished
    scored = []
    for _ in range(2):
        before = next(batches)
        recommender.predict_to_parquet(hr.Dataset(folder / "logs"), out, keep=["row"], resume=True)
        scored.append(next(batches) - before - 1)
        assert_as_unbroken(out, folder)
    assert 0 < scored[0] < 0.8 * ROWS / 100
    assert scored[1] == 0


def test_another_job_is_not_resumed_and_nothing_is_discarded_unasked(folder, unfinished):
    recommender, out, _ = unfinished
    logs = hr.Dataset(folder / "logs")
    for raw, arguments, message in [
        (logs, {"keep": ["row"]}, "--resume"),
        (logs, {"resume": True}, "the options changed"),
        (hr.Dataset(folder / "logs" / "2.parquet"), {"keep": ["row"], "resume": True}, "the input changed"),
    ]:
        with pytest.raises(hr.HeadraceError, match=message):
            recommender.predict_to_parquet(raw, out, **arguments)
    with torch.no_grad():
        recommender.model.embedding.table.weight[5, 0] += 1
    with pytest.raises(hr.HeadraceError, match="the model changed"):
        recommender.predict_to_parquet(logs, out, keep=["row"], resume=True)
    assert recommender.predict_to_parquet(logs, out, overwrite=True).num_rows == ROWS


def test_a_lambda_counts_by_its_source_except_in_a_job_of_the_first_release(tmp_path, monkeypatch):
    pq.write_table(pa.table({"shop": [1, 2, 3, 4], "click": [0, 1, 1, 0]}), tmp_path / "logs.parquet")
    raw = hr.Dataset(tmp_path / "logs.parquet", device="cpu")

    def predict(function, name):
        ids = ["shop"] >> hr.ops.LambdaOp(function) >> hr.ops.Categorify()
        workflow = hr.Workflow(ids + (["click"] >> hr.ops.AddTags(["target"]))).fit(raw)
        torch.manual_seed(0)
        recommender = hr.Recommender(workflow, hr.models.DLRM(workflow.output_schema))
        return recommender.predict_to_parquet(raw, tmp_path / name, resume=True).num_rows

    with monkeypatch.context() as earlier:
        earlier.setattr("headrace.inference.identity.by_name_or_source", op_text)
        predict(lambda shops: shops % 5, "old")
    assert predict(lambda shops: shops % 5, "old") == predict(lambda shops: shops % 5, "new") == 4
    with pytest.raises(hr.HeadraceError, match="holds a finished output"):
        predict(lambda shops: shops % 6, "new")
