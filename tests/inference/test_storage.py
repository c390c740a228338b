"""A saved recommender is one whole version, which its checksums tie together."""

import json
import os
import pickle
import shutil
from contextlib import nullcontext
from importlib import import_module
from itertools import count
from pathlib import Path

import pyarrow as pa
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch.nn.parallel import DistributedDataParallel

import headrace as hr
from headrace import ops
from headrace.inference import storage
from headrace.inference.storage import recommender_version
from headrace.io.commit import folders, records

SAMPLES = Path(__file__).parents[1] / "samples"
ROWS = pa.table({"item": ["a", "b", "c"]})


def recommender(seed):
    """All have the same shapes, and each has its own ids and weights."""
    items = ["a", "b", "c", "abc"[seed], "abc"[seed]]
    workflow = hr.Workflow(["item"] >> ops.Categorify()).fit(
        hr.Dataset(pa.table({"item": items}), device="cpu")
    )
    model = hr.models.DLRM(workflow.output_schema, width=2, top_layers=[2])
    for weight in model.parameters():
        weight.data = torch.randn(weight.shape, generator=torch.Generator().manual_seed(seed))
    return hr.Recommender(workflow, model)


def scores(recommender):
    return recommender.predict(ROWS)["score"].to_pylist()


def load(folder):
    return hr.Recommender.load(folder, device="cpu")


def without_checksums(folder):
    """As the first release saved it."""
    for file in (folder / "config.json", folder / "workflow/workflow.json"):
        record = json.loads(file.read_text())
        del record["checksums"]
        file.write_text(json.dumps(record))


@pytest.fixture
def run(tmp_path):
    recommender(0).save(tmp_path / "run", metrics={"seed": 0})
    return tmp_path / "run"


@pytest.mark.parametrize("has_checksums", [True, False])
@pytest.mark.parametrize(
    "step",
    [
        "headrace.inference.storage.load_file",
        "headrace.inference.storage.check_finite_weights",
        "headrace.workflow.storage.read_table",
        "headrace.inference.storage._read_metrics",
    ],
)
def test_a_load_that_a_save_overlaps_gives_one_version(run, monkeypatch, step, has_checksums):
    new, calls = recommender(1), count()
    module, _, name = step.rpartition(".")
    original = getattr(import_module(module), name)

    def save_first(*arguments):
        if next(calls) == 0:
            new.save(run, overwrite=True, metrics={"seed": 1})
            if not has_checksums:
                without_checksums(run)
        return original(*arguments)

    if not has_checksums:
        without_checksums(run)
    monkeypatch.setattr(step, save_first)
    loaded = load(run)
    assert scores(loaded) == scores(new) != scores(recommender(0))
    assert loaded.metrics == {"seed": 1}


def test_a_recommender_and_its_workflow_load_between_two_renames(run, monkeypatch):
    found, rename = [], Path.rename

    def load_after(source, target):
        moved = rename(source, target)
        if source == run:
            assert not run.exists()
            workflow = hr.Workflow.load(storage.workflow_folder(run))
            found.append((scores(load(run)), workflow.transform(ROWS)["item"].to_pylist()))
        return moved

    monkeypatch.setattr(folders, "_exchange", lambda *_: False)
    monkeypatch.setattr(folders, "_readers_finished", lambda folder: nullcontext())
    monkeypatch.setattr(Path, "rename", load_after)
    recommender(1).save(run, overwrite=True)
    assert found == [(scores(recommender(0)), [3, 4, 5])]


def test_every_file_is_flushed_when_a_save_returns(tmp_path, monkeypatch):
    flushed, model = set(), recommender(0)
    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed.add(os.fstat(descriptor).st_ino))
    storage.save_recommender(
        tmp_path / "run", model.workflow, model.model, {}, overwrite=False, report="page"
    )
    assert flushed == {path.stat().st_ino for path in (tmp_path, *tmp_path.rglob("*"))}


def test_zeroed_weights_are_refused(run):
    data = (run / "weights.safetensors").read_bytes()
    (run / "weights.safetensors").write_bytes(data[:-40] + bytes(40))
    assert load_file(run / "weights.safetensors")
    with pytest.raises(hr.HeadraceError, match=r"weights\.safetensors is missing or damaged.*checksum"):
        load(run)


def test_a_checksum_covers_every_block_and_their_order(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "_BLOCK_BYTES", 4)
    contents = [b"aaaabbbbcc", b"bbbbaaaacc", b"aaaabbbbcd", b"aaaabxbbcc", b"aaaabbbb", b""]
    found = set()
    for content in contents:
        (tmp_path / "file").write_bytes(content)
        found.add(records.file_checksum(tmp_path / "file"))
    assert len(found) == len(contents)


@pytest.mark.parametrize(
    "entry",
    ["config.json", "weights.safetensors", "workflow", "workflow/workflow.json", "workflow/state-0.parquet"],
)
def test_a_part_of_another_save_is_refused(run, tmp_path, entry):
    recommender(1).save(other := tmp_path / "other")
    (run / entry).rename(tmp_path / "own")
    (other / entry).rename(run / entry)
    with pytest.raises(hr.HeadraceError, match=r"another save|not the workflow that was saved with"):
        load(run)


def test_reformatted_json_and_edited_metrics_still_load(run, caplog):
    for file in run.rglob("*.json"):
        file.write_text(json.dumps(json.loads(file.read_text()), indent=4), newline="\r\n")
    (run / "metrics.json").write_text("{")
    loaded = load(run)
    assert (scores(loaded), loaded.metrics) == (scores(recommender(0)), None)
    assert "metrics.json" in caplog.text


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_weights_that_are_not_finite_are_neither_saved_nor_loaded(run, value):
    diverged = recommender(1)
    diverged.model.embedding.table.weight.data[-1, 0] = value
    with pytest.raises(hr.HeadraceError, match="diverged"):
        diverged.save(run, overwrite=True)
    assert scores(load(run)) == scores(recommender(0))

    without_checksums(run)
    save_file(diverged.model.state_dict(), run / "weights.safetensors")
    with pytest.raises(hr.HeadraceError, match=r"weights\.safetensors.*diverged"):
        load(run)


def test_the_version_follows_the_model_and_not_the_place(run, tmp_path):
    first = recommender_version(run)
    assert recommender_version(shutil.copytree(run, tmp_path / "copy")) == first
    assert storage.load_recommender(run, False, None).version == first
    recommender(1).save(run, overwrite=True)
    assert len({first, recommender_version(run), recommender_version(SAMPLES / "recommender_v1")}) == 3


@pytest.fixture
def group(tmp_path):
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.slow
@pytest.mark.usefixtures("group")
def test_a_wrapped_model_saves_as_the_model_itself(run, tmp_path):
    plain = recommender(0)
    parallel = DistributedDataParallel(plain.model)
    for number, model in enumerate([parallel, torch.compile(plain.model), torch.compile(parallel)]):
        hr.Recommender(plain.workflow, model).save(tmp_path / str(number))
        assert recommender_version(tmp_path / str(number)) == recommender_version(run)


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("ranks", [[0, 1, 2], [2, 0, 1], [1]])
def test_a_workflow_is_saved_once_by_whichever_ranks_call(tmp_path, monkeypatch, ranks, overwrite):
    """The ranks have no address at which to meet, so a collective would fail."""
    workflow, other, out = recommender(0).workflow, recommender(1).workflow, tmp_path / "workflow"
    monkeypatch.setenv("WORLD_SIZE", "3")
    stamps = set()
    for rank in ranks:
        monkeypatch.setenv("RANK", str(rank))
        workflow.save(out, overwrite=overwrite)
        stamps.add(folders.folder_stamp(out))
    assert (len(stamps), list(tmp_path.iterdir())) == (1, [out])
    with pytest.raises(hr.HeadraceError, match="already exists"):
        other.save(out)

    (out / "state-0.parquet").write_bytes(b"damaged")
    workflow.save(out, overwrite=True)
    assert hr.Workflow.load(out).transform(ROWS) == workflow.transform(ROWS)


def test_the_sample_with_checksums_gives_its_scores(device):
    sample = SAMPLES / "recommender_checksums"
    found = hr.Recommender.load(sample, device=device)
    assert scores(found) == pytest.approx(found.metrics["scores"], abs=1e-4)
    assert "checksums" in json.loads((sample / "config.json").read_text())


def test_the_sample_with_a_revised_op_follows_the_new_rule():
    rows = pa.table({"constant": ["a", "a", "a"], "item": ["a", "b", "c"]})
    assert hr.Workflow.load(SAMPLES / "workflow_v2").transform(rows).to_pydict() == {"item": [3, 4, 5]}


def test_metrics_are_saved_again_until_the_model_is_trained_further(tmp_path):
    graph = (["item"] >> ops.Categorify()) + (["y"] >> ops.AddTags(["target"]))
    workflow = hr.Workflow(graph)
    rows = workflow.fit_transform(hr.Dataset(ROWS.append_column("y", pa.array([0, 1, 0])), device="cpu"))
    hr.Recommender(workflow, hr.models.DLRM(rows.schema)).save(tmp_path / "a", metrics={"auc": 0.75})
    loaded = load(tmp_path / "a")
    scores(loaded)
    pickle.loads(pickle.dumps(loaded)).save(tmp_path / "b")
    assert load(tmp_path / "b").metrics == {"auc": 0.75}
    hr.Trainer(loaded.model, epochs=1, device="cpu").fit(rows)
    loaded.save(tmp_path / "c")
    assert load(tmp_path / "c").metrics is pickle.loads(pickle.dumps(loaded)).metrics is None


def test_a_subclass_that_takes_only_a_workflow_and_a_model_loads(tmp_path):
    class Own(hr.Recommender):
        def __init__(self, workflow, model):
            super().__init__(workflow, model)
            self.metrics = {"calls": 0}

    recommender(0).save(tmp_path / "model")
    loaded = Own.load(tmp_path / "model", device="cpu")
    assert (type(loaded), scores(loaded), loaded.metrics) == (Own, scores(recommender(0)), {"calls": 0})
