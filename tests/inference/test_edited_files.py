"""Whatever is done to one value of a saved JSON file, the result works or an error names the file."""

import copy
import json
import shutil

import pytest

import headrace as hr
from headrace.io.commit.staging import StagingFolder
from tests.released import cases
from tests.training import test_checkpoints

pytestmark = pytest.mark.slow

SAMPLES = cases.SAMPLES
REMOVED = object()


def paths_in(content, path=()):
    children = enumerate(content) if isinstance(content, list) else content.items()
    for key, child in children:
        yield (*path, key), child
        if isinstance(child, dict | list):
            yield from paths_in(child, (*path, key))


def edits_of(file):
    """Write each edit in turn, and yield its description. Of a list's like entries, one is edited."""
    original, seen = json.loads(file.read_text()), set()
    for path, value in paths_in(original):
        kind = (*(key for key in path if isinstance(key, str)), len(path), type(value))
        if kind in seen:
            continue
        seen.add(kind)
        others = {str: [7, "x"], int: ["x", -3], float: ["x", -3.0], list: [7, []], dict: [7]}
        for other in [*others.get(type(value), ["x"]), None, REMOVED]:
            if other == value:
                continue
            parent = edited = copy.deepcopy(original)
            for key in path[:-1]:
                parent = parent[key]
            if other is REMOVED:
                del parent[path[-1]]
            else:
                parent[path[-1]] = other
            file.write_text(json.dumps(edited))
            yield f"{path} = {'removed' if other is REMOVED else repr(other)}"
    for text in ("", "[]", "null", json.dumps(original)[:-9]):
        file.write_text(text)
        yield f"the text {text[:9]!r}"


def accepted_edits(file, load, use=lambda loaded: None):
    """`use` may refuse what `load` gave, since an edit can make a sound workflow for other data."""
    accepted, faults, edits = [], [], 0
    for edit in edits_of(file):
        edits += 1
        try:
            loaded = load()
        except Exception as error:
            if not (isinstance(error, hr.HeadraceError) and file.name in str(error)):
                faults.append(f"{edit}: {error!r:.200}")
            continue
        accepted.append(edit)
        try:
            use(loaded)
        except Exception as error:
            if not isinstance(error, hr.HeadraceError):
                faults.append(f"{edit}, in use: {error!r:.200}")
    assert not faults, "\n".join(faults)
    assert len(accepted) < edits / 2
    return accepted


def test_the_workflow_of_the_first_release(tmp_path):
    folder = shutil.copytree(cases.RECOMMENDERS / "dlrm/workflow", tmp_path / "saved")
    rows = cases.events().slice(0, 9)
    accepted_edits(
        folder / "workflow.json", lambda: hr.Workflow.load(folder), lambda each: each.transform(rows)
    )


@pytest.mark.parametrize("name", ["dcn", "transformer_with_all"])
def test_the_config_of_the_first_release(tmp_path, name):
    folder = shutil.copytree(cases.RECOMMENDERS / name, tmp_path / "saved")
    accepted_edits(
        folder / "config.json", lambda: hr.Recommender.load(folder, device="cpu"), cases.predictions
    )


@pytest.mark.parametrize("name", ["config.json", "workflow/workflow.json"])
def test_with_checksums_only_their_removal_is_accepted(tmp_path, name):
    folder = shutil.copytree(SAMPLES / "recommender_checksums", tmp_path / "saved")

    def load():
        return hr.Recommender.load(folder) if name == "config.json" else hr.Workflow.load(folder / "workflow")

    assert accepted_edits(folder / name, load) == ["('checksums',) = removed"]


@pytest.mark.parametrize("sample", ["checkpoint_v1", "checkpoint_v2"])
def test_the_state_of_a_checkpoint(tmp_path, monkeypatch, sample):
    shutil.copytree(SAMPLES / sample, tmp_path, dirs_exist_ok=True)
    data = test_checkpoints.features("cpu")
    monkeypatch.setattr(test_checkpoints, "features", lambda *_: data)
    monkeypatch.setattr("headrace.training.checkpoints.Checkpoints.save", lambda *_: None)
    accepted_edits(
        next(tmp_path.glob("*/state.json")), lambda: test_checkpoints.fit(tmp_path, "cpu", resume=True)
    )


def test_the_record_of_a_job(tmp_path):
    job, sample = cases.JOB_CASES["dcn_frame"], cases.JOBS / "dcn_frame"
    record = shutil.copytree(sample / "out", tmp_path / "edited") / ".headrace-draft/_job.json"

    def resume():
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        return job.run(tmp_path, shutil.copytree(tmp_path / "edited", tmp_path / "out"))

    assert accepted_edits(record, resume) == []


def test_the_rows_of_an_edited_manifest_are_written_again(tmp_path, caplog):
    folder = shutil.copytree(cases.JOBS / "dcn_frame/out/.headrace-draft", tmp_path / "staging")
    staging = StagingFolder(folder, json.loads((folder / "_job.json").read_text())["prefix"])
    first, second = staging.manifests()
    file = folder / staging.names_of(first)[0]
    for edit in edits_of(file):
        caplog.clear()
        assert staging.manifests() == [second], edit
        assert file.name in caplog.text or not file.read_text(), edit
