"""Work that the first release began on text files goes on, although some values are now typed otherwise.

That release made the samples, from JSON with times and decimals in quotes, and from CSV with spaces after its
commas: an unfinished `train next-item`, and the state of a Loader after its first batch.
"""

import json
import logging
import pickle
import shutil
from pathlib import Path

import fsspec
import pytest

import headrace as hr
from headrace import ops
from headrace.dataset import lazy_table_of
from headrace.dataset.dataset import dataset_like
from headrace.io.text.settings import VERSION_1_SETTINGS

SAMPLES = Path(__file__).parents[1] / "samples" / "released_text"
each_kind = pytest.mark.parametrize("kind", ["csv", "jsonl"])


@each_kind
def test_a_training_run_resumes(kind, tmp_path, caplog):
    shutil.copytree(SAMPLES / kind, tmp_path, dirs_exist_ok=True)
    columns = {"session": "session", "item": "item", "time": "sec", "features": ["price"]}
    with caplog.at_level(logging.INFO, "headrace"):
        hr.train_next_item(
            SAMPLES / f"events.{kind}",
            **columns,
            width=8,
            epochs=2,
            out=tmp_path / "model",
            resume=True,
            device="cpu",
        )
    assert "Resuming after step" in caplog.text


@each_kind
def test_a_loader_resumes_over_the_same_files_only(kind, tmp_path):
    def loader(file):
        return hr.Loader(hr.Dataset(file, columns=["n"], device="cpu"), batch_size=4, shuffle=True)

    file, state = SAMPLES / f"events.{kind}", json.loads((SAMPLES / kind / "loader.json").read_text())
    whole = loader(file)
    resumed = pickle.loads(pickle.dumps(whole))
    resumed.load_state_dict(state)
    assert [each["n"].tolist() for each in resumed] == [each["n"].tolist() for each in whole][1:]

    (tmp_path / file.name).write_text(file.read_text().replace("item 3", "item 4"))
    with pytest.raises(hr.HeadraceError, match="other data"):
        loader(tmp_path / file.name).load_state_dict(state)


def test_a_fit_resumes_unless_its_own_columns_are_now_read_otherwise(tmp_path):
    def fit(raw, features, resume, workflow=None):
        graph = features + (["click"] >> ops.AddTags(["target", "binary_classification"]))
        workflow = workflow or hr.Workflow(graph).fit(raw)
        rows, folder = workflow.transform(raw), tmp_path / workflow.output_schema.names[0]
        trainer = hr.Trainer(hr.models.DLRM(rows.schema), epochs=1, checkpoint_dir=folder, device="cpu")
        trainer.fit(rows, resume=resume)
        return workflow

    file = SAMPLES / "events.csv"
    then, now = dataset_like(VERSION_1_SETTINGS, file, device="cpu"), hr.Dataset(file, device="cpu")
    numbers, text = ["n", "session"] >> ops.Categorify(), ["item", "n"] >> ops.HashBucket(50)
    fit(then, numbers, False)
    fit(now, numbers, True)

    saved = fit(then, text, False)
    with pytest.raises(hr.HeadraceError, match="load the workflow that it saved"):
        fit(now, text, True)
    fit(now, text, True, saved)


def test_a_job_knows_a_url_by_its_query_too():
    url = "memory://text-of-version-1/events.csv?signature=abc"
    fsspec.filesystem("memory").pipe_file(url, b"a\n1\n")
    versions = lazy_table_of(hr.Dataset(url)).lineage.steps[0]()
    assert "signature=abc" in versions


@each_kind
def test_a_dataset_can_be_pickled(kind):
    rows = hr.Dataset(SAMPLES / f"events.{kind}", device="cpu").select(["item", "price"]).slice(3, 9)
    assert pickle.loads(pickle.dumps(rows)).to_arrow().equals(rows.to_arrow())
