"""What the first release saved still opens, resumes, and gives what it gave then."""

import hashlib
import json
import shutil
import subprocess
import sys

import pyarrow as pa
import pytest
import torch
from safetensors.torch import load_file

import headrace as hr
from headrace import ops
from tests.released import cases
from tests.released.cases import read_json
from tests.released.own_code import Remainder, ShareOfPeak

DRAFT = ".headrace-draft"


def assert_close(found, expected, tolerance=1e-4):
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        found, expected = list(found.values()), list(expected.values())
    if isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_close(*pair, tolerance)
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=tolerance, abs=tolerance, nan_ok=True)
    else:
        assert found == expected


@pytest.mark.parametrize("name", cases.FITS)
def test_a_fit_goes_on_from_inside_an_epoch(name, tmp_path):
    """The first weights are not the sample's, so a fit that began again would end elsewhere."""
    sample = cases.CHECKPOINTS / name
    shutil.copytree(sample / "checkpoints", tmp_path, dirs_exist_ok=True)
    trainer = cases.FITS[name].run(tmp_path, weights_seed=1, resume=True)
    assert_close(trainer.history, read_json(sample / "history.json"))
    final = load_file(sample / "final.safetensors")
    torch.testing.assert_close(dict(trainer.model.state_dict()), final, rtol=1e-3, atol=1e-4, equal_nan=True)


def begin_on(file, sample, out):
    """Make the job's record say what the first release would have, had the job begun on this file.

    A job knows a file by its absolute path and time of change too, and a checkout keeps neither.
    """
    status = file.stat()
    described = [*read_json(sample / "input.json"), repr([(str(file), status.st_size, status.st_mtime_ns)])]
    record = read_json(out / DRAFT / "_job.json")
    record["identity"]["the input"] = hashlib.sha256(repr(described).encode()).hexdigest()
    (out / DRAFT / "_job.json").write_text(json.dumps(record))


@pytest.mark.parametrize("name", cases.JOB_CASES)
def test_a_prediction_job_keeps_its_finished_parts(name, tmp_path):
    """The sample's parts are far shorter than any that a job would cut by itself."""
    job, sample, folder = cases.JOB_CASES[name], cases.JOBS / name, tmp_path.resolve()
    out = shutil.copytree(sample / "out", folder / "out")
    if job.file:
        begin_on(shutil.copyfile(cases.DATA / job.file, folder / job.file), sample, out)
    finished = {part.read_bytes() for part in (out / DRAFT).iterdir() if part.read_bytes()[:4] == b"PAR1"}

    output = job.run(folder, out)

    assert len(finished) == 2
    assert finished < {part.read_bytes() for part in out.glob("part-*.parquet")}
    assert_close(cases.as_json(output.to_arrow()), read_json(sample / "output.json"))


@pytest.mark.parametrize("name", cases.MODELS)
def test_a_recommender_predicts_as_it_did_whether_loaded_or_built(name, tmp_path):
    sample, (_, build) = cases.RECOMMENDERS / name, cases.MODELS[name]
    expected, workflow = read_json(sample / "predictions.json"), hr.Workflow.load(sample / "workflow")

    model = build(workflow.output_schema)
    model.load_state_dict(load_file(sample / "weights.safetensors"), strict=True)
    built = hr.Recommender(workflow, model)
    assert_close(cases.predictions(built), expected)
    assert_close(cases.predictions(cases.saved(name)), expected)

    built.save(tmp_path / "again")
    assert_close(cases.predictions(hr.Recommender.load(tmp_path / "again", device="cpu")), expected)


@pytest.mark.parametrize("kind", cases.TRAINING_FLAGS)
def test_the_output_of_a_training_command_predicts_as_it_did(kind):
    recommender = hr.Recommender.load(cases.COMMANDS / kind / "model", device="cpu")
    assert_close(cases.predictions(recommender), read_json(cases.COMMANDS / kind / "predictions.json"))


@pytest.mark.parametrize("kind", cases.TRAINING_FLAGS)
def test_a_training_command_resumes(kind, tmp_path):
    shutil.copytree(cases.COMMANDS / kind / "unfinished", tmp_path, dirs_exist_ok=True)
    command = [
        sys.executable,
        "-m",
        "headrace",
        *cases.training_command(kind, tmp_path / "model"),
        "--resume",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Resuming after step" in done.stdout + done.stderr
    recommender = hr.Recommender.load(tmp_path / "model", device="cpu")
    assert_close(cases.predictions(recommender), read_json(cases.COMMANDS / kind / "predictions.json"), 1e-3)


def test_a_workflow_with_own_ops_transforms_and_goes_on_fitting():
    with pytest.raises(hr.HeadraceError, match="allow_imports"):
        hr.Workflow.load(cases.OWN_OPS / "workflow")
    workflow = hr.Workflow.load(cases.OWN_OPS / "workflow", allow_imports=True)
    expected, events = read_json(cases.OWN_OPS / "outputs.json"), cases.events()
    assert_close(workflow.transform(events).to_pydict(), expected["fitted"])
    workflow.partial_fit(events.slice(60))
    assert_close(workflow.transform(events).to_pydict(), expected["extended"])


def test_an_own_op_gets_tensors_without_nulls_and_gives_its_dtype():
    class Doubled(ops.TensorOp):
        def transform(self, values):
            assert isinstance(values, torch.Tensor)
            assert values.tolist() == [-4, 8]
            return 2 * values

    rows = pa.table({name: [-4, None, 8] for name in "abc"})
    graph = (["a"] >> Doubled()) + (["b"] >> Remainder(5)) + (["c"] >> ShareOfPeak(scale=2))
    found = hr.Workflow(graph).fit_transform(rows)
    assert found.to_pydict() == {"a": [-8.0, None, 16.0], "b": [1, None, 3], "c": [-0.5, None, 2.5]}
    assert found.schema.types == [pa.float32(), pa.int16(), pa.float32()]
