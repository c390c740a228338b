"""Workflows and models behind a URL: one whole version, whenever a save overlaps a load or is killed."""

import json
from itertools import count
from pathlib import Path

import pyarrow as pa
import pytest

import headrace as hr
from headrace import ops
from headrace.inference.storage import recommender_version, workflow_folder
from headrace.io.commit import lock
from headrace.io.commit.folders import folder_committer, read_whole
from headrace.io.remote import RemotePath, as_path

SAMPLES = Path(__file__).parents[1] / "samples"
OLD = {"a": b"old", "only-old": b"old", "inner/b": b"old"}
NEW = {"a": b"new", "inner/b": b"new", "inner/only-new": b"new"}
LAST = {"a": b"last"}


def save(url, files):
    with folder_committer(url, overwrite=True, is_ours=lambda entry: True) as committer:
        for name, data in files.items():
            (committer.staging / name).parent.mkdir(exist_ok=True)
            (committer.staging / name).write_bytes(data)
        committer.commit()


def load(url):
    def read(folder):
        files = (each for each in folder.rglob("*") if each.is_file())
        return {str(file.relative_to(folder)): file.read_bytes() for file in files}

    return read_whole(url, read)


def objects(memory):
    return {key: file.getvalue() for key, file in memory.system.store.copy().items()}


def restore(memory, state):
    memory.system.store.clear()
    for key, data in state.items():
        memory.system.pipe_file(key, data)


def states_of_saving(memory, monkeypatch, url, files):
    """What the store holds before the save and after each of its changes."""
    states, change = [objects(memory)], RemotePath._change

    def recorded(*arguments, **keywords):
        change(*arguments, **keywords)
        states.append(objects(memory))

    with monkeypatch.context() as patched:
        patched.setattr(RemotePath, "_change", recorded)
        save(url, files)
    return states


@pytest.mark.parametrize("before", ["nothing", "a save", "a plain copy"])
def test_a_save_that_is_killed_at_any_request_leaves_one_version(memory, monkeypatch, before):
    url, old = f"{memory.url}/model", {} if before == "nothing" else OLD
    if before == "a save":
        save(url, OLD)
    elif before == "a plain copy":
        memory.system.pipe({f"{url}/{name}": data for name, data in OLD.items()})
    found = []
    for state in states_of_saving(memory, monkeypatch, url, NEW):
        restore(memory, state)
        found.append(load(url))
        inner = {name[6:]: data for name, data in found[-1].items() if name.startswith("inner/")}
        assert load(f"{url}/inner") == inner
        with monkeypatch.context() as patched:
            patched.setattr(lock, "_RENEWALS_MISSED", 0)  # The dead writer's lease has lapsed.
            save(url, LAST)
        assert (load(url), memory.names("model")) == (LAST, [".headrace/version.json", "a"])
    switch = found.index(NEW)
    assert found == [old] * switch + [NEW] * (len(found) - switch)
    assert 3 < switch < len(found) - 3


def test_a_load_sees_one_version_whenever_a_save_moves_on(memory, monkeypatch):
    save(url := f"{memory.url}/model", OLD)
    states, ask = states_of_saving(memory, monkeypatch, url, NEW), RemotePath._ask
    monkeypatch.setattr("headrace.io.commit.store_folders.on_all_cores", lambda *call: list(map(*call)))

    def asking(*arguments, **keywords):
        if next(requests) == moment:
            restore(memory, later)
        return ask(*arguments, **keywords)

    monkeypatch.setattr(RemotePath, "_ask", asking)
    for number in range(0, len(states), 2):
        for step in (3, len(states)):
            state, later = states[number], states[min(number + step, len(states) - 1)]
            for moment in count():
                restore(memory, state)
                requests = count()
                assert load(url) in (OLD, NEW)
                if next(requests) <= moment:
                    break


def test_a_stalled_writer_changes_nothing(memory, monkeypatch):
    url = f"{memory.url}/model"
    with folder_committer(url, overwrite=True, is_ours=lambda entry: True) as stalled:
        (stalled.staging / "a").write_bytes(b"late")
        monkeypatch.setattr(lock, "_RENEWALS_MISSED", 0)
        save(url, NEW)
        with pytest.raises(hr.HeadraceError, match="took over"):
            stalled.commit()
    assert load(url) == NEW


def test_a_workflow_is_saved_replaced_and_copied_both_ways(store, tmp_path):
    url, options, rows = f"{store.url}/w[1]", {"storage_options": store.options}, pa.table({"x": [1, 3]})
    first = hr.Workflow((["x"] >> ops.Categorify()) >> ops.Normalize()).fit(rows)
    second = hr.Workflow(["x"] >> ops.Normalize()).fit(rows)
    first.save(url, **options)
    assert hr.Workflow.load(url, **options).transform(rows) == first.transform(rows)
    with pytest.raises(hr.HeadraceError, match=r"w\[1\] already exists"):
        second.save(url, **options)
    second.save(url, overwrite=True, **options)
    assert store.names("w[1]") == [".headrace/version.json", "state-0.parquet", "workflow.json"]

    for name in store.names("w[1]"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        store.system.get_file(f"{url}/{name}", str(tmp_path / name))
    assert hr.Workflow.load(tmp_path).transform(rows) == second.transform(rows)
    first.save(tmp_path, overwrite=True)
    for file in tmp_path.iterdir():
        store.system.put_file(str(file), f"{url}/{file.name}")
    assert hr.Workflow.load(url, **options).transform(rows) == first.transform(rows)


def test_mistakes_name_the_url(store):
    workflow = hr.Workflow(["x"] >> ops.Normalize()).fit(pa.table({"x": [1, 3]}))
    url, options = as_path(store.url, store.options), {"storage_options": store.options}
    workflow.save(f"{store.url}/w", **options)
    store.system.pipe({f"{store.url}/w/state-0.parquet": b"?", f"{store.url}/mine/notes.txt": b"?"})
    for work, message in [
        (lambda: hr.Workflow.load(url / "w"), f"^{url}/w/state-0.parquet is missing or damaged"),
        (lambda: hr.Recommender.load(url / "absent"), f"^{url}/absent is not .* it does not exist"),
        (lambda: hr.Recommender.load(url / "w"), "it has no config.json"),
        (lambda: workflow.save(url / "mine", overwrite=True), "mine holds notes.txt"),
        (lambda: workflow.save(url / "mine/notes.txt", overwrite=True), "is a file"),
    ]:
        with pytest.raises(hr.HeadraceError, match=message):
            work()


def test_a_missing_bucket_is_found_before_training(s3_options):
    with pytest.raises(hr.HeadraceError, match="Could not write s3://absent/m"):
        hr.train_ranking("absent.csv", label="y", out="s3://absent/m", storage_options=s3_options)


@pytest.mark.parametrize(
    "sample",
    [
        "recommender_v1",
        "recommender_with_parts",
        "next_item_v1",
        "two_tower_v1",
        "two_stage_v1",
        "catalogue_v1",
    ],
)
def test_models_make_the_round_trip(memory, tmp_path, sample):
    folder = min((SAMPLES / sample).rglob("weights.safetensors")).parent
    memory.system.put(str(folder), copy := f"{memory.url}/copy", recursive=True)
    assert recommender_version(copy) == recommender_version(copy)
    hr.Recommender.load(copy, device="cpu").save(url := f"{memory.url}/model")
    hr.Recommender.load(url, device="cpu").save(tmp_path / "back")
    hr.Recommender.load(folder, device="cpu").save(tmp_path / "direct")
    # The version is a checksum of the weights, the workflow, the catalogue and the parts.
    assert len({recommender_version(each) for each in (url, tmp_path / "back", tmp_path / "direct")}) == 1
    assert str(workflow_folder(url)).endswith("/model/workflow")


def test_the_sample_of_a_killed_save_opens(memory):
    memory.system.put(str(sample := SAMPLES / "store_folder_v1"), url := f"{memory.url}/w", recursive=True)
    for place in (url, sample):
        assert hr.Workflow.load(place).transform(pa.table({"x": [2.0]}))["x"].to_pylist() == [0.5]
    record = json.loads((sample / ".headrace/version.json").read_bytes()) | {"format": 2}
    memory.system.pipe(f"{url}/.headrace/version.json", json.dumps(record).encode())
    with pytest.raises(hr.HeadraceError, match="newer Headrace"):
        hr.Workflow.load(url)
