"""What was left unfinished resumes after the code has grown, and a real change is refused by name."""

import json
import shutil
from dataclasses import dataclass, field, make_dataclass, replace

import pytest
import torch

import headrace as hr
from headrace import ops
from headrace.inference.request import PredictOptions
from headrace.io.fingerprint import Change, Default, changes, code_digest, fields_of, to_json
from headrace.io.fingerprint_v1 import read_options_text
from headrace.io.text.options import TextOptions
from headrace.models.ranking.base import RankingConfig
from headrace.models.ranking.dcn import DCNConfig
from tests.released import cases
from tests.released.own_code import Clicks
from tests.training.test_checkpoints import BATCH_SIZE, ROWS, fit

STAGING = ".headrace-draft"


@pytest.fixture
def later_release(monkeypatch):
    """Renames the classes, and gives the ranking models the argument `gain`, which is by default 1."""
    renamed = (hr.models.DLRM, hr.models.DCN, RankingConfig, DCNConfig, PredictOptions, TextOptions)
    names = [kind.__name__ for kind in renamed]

    def change(gain):
        for kind in (hr.models.DLRM, hr.models.DCN):

            def init(self, schema, *, gain=1, original=kind.__init__, **arguments):
                original(self, schema, **arguments)

            def saved_arguments(self, original=kind.saved_arguments):
                return original(self) | {"gain": gain}

            monkeypatch.setattr(kind, "__init__", init)
            monkeypatch.setattr(kind, "saved_arguments", saved_arguments)
        for kind in renamed:
            kind.__name__ = kind.__qualname__ = "Renamed"

    yield change
    for kind, name in zip(renamed, names, strict=True):
        kind.__name__ = kind.__qualname__ = name


@pytest.mark.parametrize("sample", ["checkpoint_v1", "checkpoint_v2", "checkpoint_v3"])
def test_a_checkpoint_resumes_in_a_later_release(tmp_path, later_release, sample):
    shutil.copytree(cases.SAMPLES / sample, tmp_path, dirs_exist_ok=True)
    later_release(gain=2)
    with pytest.raises(hr.HeadraceError, match="the model's gain was None, and is now 2"):
        fit(tmp_path, "cpu", resume=True)
    later_release(gain=1)
    trainer = fit(tmp_path, "cpu", resume=True)
    assert trainer.timings.rows == 2 * ROWS - 8 * BATCH_SIZE
    expected = json.loads((cases.SAMPLES / "checkpoint_v1/history.json").read_text())
    assert trainer.history == [pytest.approx(each, rel=1e-4) for each in expected]


def test_a_checkpoints_zeroed_tensors_are_refused(tmp_path):
    shutil.copytree(cases.SAMPLES / "checkpoint_v2", tmp_path, dirs_exist_ok=True)
    for file in sorted(tmp_path.glob("*/*.safetensors")):
        data = file.read_bytes()
        file.write_bytes(data[:-8] + bytes([data[-8] ^ 1]) + data[-7:])
        with pytest.raises(hr.HeadraceError, match=rf"{file.name} is missing or damaged.*checksum"):
            fit(tmp_path, "cpu", resume=True)
        file.write_bytes(data)


@pytest.mark.parametrize("sample", [cases.JOBS / "dcn_frame/out", cases.SAMPLES / "job_fingerprint"])
def test_predictions_resume_in_a_later_release(tmp_path, later_release, sample):
    out, job = shutil.copytree(sample, tmp_path / "out"), cases.JOB_CASES["dcn_frame"]
    finished = {file.read_bytes() for file in (out / STAGING).iterdir() if file.read_bytes()[:4] == b"PAR1"}
    later_release(gain=2)
    with pytest.raises(hr.HeadraceError, match="the model changed"):
        job.run(tmp_path, out)
    later_release(gain=1)
    job.run(tmp_path, out)
    assert len(finished) == 2
    assert finished < {file.read_bytes() for file in out.glob("part-*.parquet")}


def test_finished_predictions_are_known_in_a_later_release(tmp_path, later_release):
    job, out = cases.JOB_CASES["dcn_frame"], tmp_path / "out"
    job.run(tmp_path, out)
    before = {file: file.stat().st_ino for file in out.iterdir()}
    later_release(gain=1)
    job.run(tmp_path, out)
    assert {file: file.stat().st_ino for file in out.iterdir()} == before
    later_release(gain=2)
    with pytest.raises(hr.HeadraceError, match="holds a finished output"):
        job.run(tmp_path, out)


def test_a_changed_option_is_named(tmp_path):
    out, job = (
        shutil.copytree(cases.SAMPLES / "job_fingerprint", tmp_path / "out"),
        cases.JOB_CASES["dcn_frame"],
    )
    with pytest.raises(hr.HeadraceError, match=r"the options changed.*keep was \[\], and is now \['time'\]"):
        job.recommender().predict_to_parquet(job.source(), out, keep=["time"], resume=True)


@pytest.mark.parametrize("factor", [1, 2])
def test_an_op_may_gain_an_argument(tmp_path, monkeypatch, factor):
    @dataclass(frozen=True)
    class Grown(ops.Normalize):
        factor: int = 1

        def __post_init__(self):
            super().__post_init__()
            object.__setattr__(self, "factor", factor)

    Grown.__name__, Grown.__module__ = "Normalize", ops.Normalize.__module__
    monkeypatch.setattr(ops, "Normalize", Grown)
    out, job = shutil.copytree(cases.JOBS / "dcn_frame/out", tmp_path / "out"), cases.JOB_CASES["dcn_frame"]
    if factor == 1:
        assert job.run(tmp_path, out).num_rows == job.source().num_rows
    else:
        with pytest.raises(hr.HeadraceError, match="the workflow changed"):
            job.run(tmp_path, out)


def test_a_new_text_option_counts_only_when_it_is_given():
    grown = make_dataclass("Grown", [("comment", str, field(default="#"))], bases=(TextOptions,), frozen=True)
    released = cases.read_json(cases.JOBS / "dlrm_parquet/input.json")[0]
    assert read_options_text({}, grown(), [], None) == released
    assert read_options_text({}, grown(comment=";"), [], None) == released.replace(
        "None)", "None, comment=';')", 1
    )


def test_changes_are_found_at_any_depth():
    @dataclass
    class Head:
        weight: float
        margin: float = 0.0

    saved = to_json({"heads": [{"weight": 1.0}], "rate": 0.5, "sum_digest": 100.0, "width": 8})
    same = {"heads": (fields_of(Head(1.0)),), "rate": 0.5, "sum_digest": 100.001, "width": Default(8)}
    assert changes(saved, same) == []
    for name, value in [
        ("heads", [fields_of(Head(1.0, 0.1))]),
        ("heads", []),
        ("rate", 0.500001),
        ("sum_digest", 101.0),
        ("width", Default(16)),
    ]:
        assert changes(saved, same | {name: value}) == [Change((name,), saved[name], to_json(value))]
    assert changes(saved | {"gone": 1}, same) == [Change(("gone",), 1, None)]


class Renamed(torch.nn.Module):
    """`Clicks`, under another name and in another file."""

    def __init__(self, schema):
        super().__init__()
        self.items = torch.nn.Embedding(schema["item"].cardinality, 3)
        self.top = torch.nn.Linear(4, 1)

    def forward(self, batch):
        inputs = torch.cat([self.items(batch["item"].long()), batch["price"].float()[:, None]], dim=1)
        return self.top(inputs).squeeze(1)


class Negated(Clicks):
    def forward(self, batch):
        return -super().forward(batch)


def test_an_own_class_is_known_by_its_methods_and_constants():
    assert code_digest([Renamed]) == code_digest([Clicks]) != code_digest([Negated])
    first, same, other = (type(f"C{n}", (Clicks,), {"reads": [name]}) for n, name in enumerate("aab"))
    assert code_digest([first]) == code_digest([same]) != code_digest([other])


def own_fit(folder, kind, resume=False):
    return replace(cases.FITS["own_module_frame"], model=kind).run(folder, weights_seed=1, resume=resume)


def test_a_renamed_class_resumes_a_checkpoint_and_another_with_its_tensors_does_not(tmp_path):
    history = own_fit(tmp_path, Clicks).history
    with pytest.raises(hr.HeadraceError, match="the model was 'Clicks', and is now 'Negated'"):
        own_fit(tmp_path, Negated, resume=True)
    resumed = own_fit(tmp_path, Renamed, resume=True)
    assert (resumed.history, resumed.timings.rows) == (history, 0)


def test_a_renamed_class_resumes_the_first_releases_checkpoint_with_a_warning(tmp_path, caplog):
    sample = cases.CHECKPOINTS / "own_module_frame"
    shutil.copytree(sample / "checkpoints", tmp_path, dirs_exist_ok=True)
    trainer = own_fit(tmp_path, Renamed, resume=True)
    expected = json.loads((sample / "history.json").read_text())
    assert trainer.history == [pytest.approx(each, rel=1e-3) for each in expected]
    assert "was 'Clicks', and is now 'Renamed'" in caplog.text


def test_a_renamed_class_resumes_predictions_and_another_with_its_weights_does_not(tmp_path, monkeypatch):
    def fail(*arguments):
        raise KeyboardInterrupt

    job, recommender = cases.JOB_CASES["own_module_frame"], cases.own_recommender()

    def run(kind):
        model = kind(recommender.workflow.output_schema)
        model.load_state_dict(recommender.model.state_dict())
        return replace(job, recommender=lambda: hr.Recommender(recommender.workflow, model)).run(
            None, tmp_path
        )

    with monkeypatch.context() as patched:
        patched.setattr("headrace.io.commit.job_committer.JobCommitter.commit", fail)
        with pytest.raises(KeyboardInterrupt):
            run(Clicks)
    with pytest.raises(hr.HeadraceError, match="name was 'Clicks', and is now 'Negated'"):
        run(Negated)
    expected = json.loads((cases.JOBS / "own_module_frame/output.json").read_text())
    assert run(Renamed).to_arrow()["score"].to_pylist() == pytest.approx(expected["score"], rel=1e-4)
