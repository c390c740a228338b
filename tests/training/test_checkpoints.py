import copy
import json
import shutil
import uuid
from pathlib import Path
from unittest.mock import patch

import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import headrace as hr
from headrace import ops
from headrace.distributed.world import World
from headrace.io.remote import as_path, files_below
from headrace.training import checkpoint_blocks, checkpoints
from headrace.training.checkpoint_blocks import SavedTensors, files_to_write, whole_shapes
from headrace.training.checkpoints import Checkpoints, has_checkpoint

SAMPLE = Path(__file__).parents[1] / "samples" / "checkpoint_v1"
ROWS, BATCH_SIZE = 60, 10


def features(device, rows=ROWS):
    graph = (["a"] >> ops.Categorify()) + (["x"] >> ops.Normalize()) + (["y"] >> ops.AddTags(["target"]))
    return hr.Workflow(graph).fit_transform(hr.Dataset(SAMPLE / "rows.parquet", device=device).slice(0, rows))


def fit(folder, device, *, resume=False, rows=ROWS, width=2, **settings):
    data = features(device, rows)
    torch.manual_seed(0)
    model = hr.models.DLRM(data.schema, width=width, bottom_layers=[2], top_layers=[2])
    settings = {"epochs": 2, "batch_size": BATCH_SIZE, "device": device} | settings
    trainer = hr.Trainer(model, checkpoint_dir=folder, **settings)
    trainer.fit(data, valid=data, resume=resume)
    return trainer


def saved_group(folder, group):
    """The whole tensors of one group, such as "weights", in the latest checkpoint."""
    saved = Checkpoints(folder).latest().tensors([group])
    tensors = {name: torch.empty(shape) for name, shape in saved.shapes.items()}
    saved.copy_into(tensors, {}, World())
    return {name.removeprefix(f"{group}/"): each for name, each in tensors.items()}


def test_the_first_format_goes_on_from_inside_an_epoch(device, tmp_path):
    """It was saved after step 8 of `fit`, and `history.json` is how that fit went on."""
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    trainer = fit(tmp_path, device, resume=True)
    assert trainer.timings.rows == 2 * ROWS - 8 * BATCH_SIZE
    expected = json.loads((SAMPLE / "history.json").read_text())
    tolerance = 1e-5 if device.type == "cpu" else 0.02
    assert trainer.history == [pytest.approx(validation, rel=tolerance) for validation in expected]


def test_a_finished_fit_goes_on_for_more_epochs_and_keeps_one_checkpoint(device, tmp_path):
    fit(tmp_path, device, checkpoint_steps=5)
    longer = fit(tmp_path, device, resume=True, epochs=3)
    assert ([validation["epoch"] for validation in longer.history], longer.timings.rows) == ([1, 2, 3], ROWS)
    assert len(list(tmp_path.iterdir())) == 1


def test_the_checkpoint_of_another_fit_is_neither_used_nor_replaced(tmp_path):
    fit(tmp_path, "cpu")
    before = list(tmp_path.iterdir())
    for arguments, message in [
        ({}, "resume=True"),
        ({"resume": True, "seed": 1}, "the seed was 0, and is now 1"),
        ({"resume": True, "width": 3}, "width was 2, and is now 3"),
        ({"resume": True, "rows": 50}, "training rows was 60, and is now 50"),
    ]:
        with pytest.raises(hr.HeadraceError, match=message):
            fit(tmp_path, "cpu", **arguments)
    assert list(tmp_path.iterdir()) == before


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("rank-0-0.safetensors", "", "rank-0-0.safetensors is missing or damaged"),
        ("state.json", "{", "state.json is missing or damaged"),
        ("state.json", '{"format": 99}', "newer Headrace"),
    ],
)
def test_a_damaged_checkpoint_is_named(tmp_path, name, content, message):
    fit(tmp_path, "cpu")
    next(tmp_path.glob(f"*/{name}")).write_text(content)
    with pytest.raises(hr.HeadraceError, match=message):
        fit(tmp_path, "cpu", resume=True)


def test_a_save_that_fails_leaves_the_one_before(tmp_path, monkeypatch):
    fit(tmp_path, "cpu")

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patched:
        patched.setattr("headrace.training.checkpoints.save_file", full_disk)
        with pytest.raises(hr.HeadraceError, match="No space left"):
            fit(tmp_path, "cpu", resume=True, epochs=3)
    assert len(list(tmp_path.iterdir())) == 1
    assert fit(tmp_path, "cpu", resume=True, epochs=3).timings.rows == ROWS


@settings(max_examples=60)
@given(
    st.integers(0, 40),
    st.integers(1, 6),
    st.integers(1, 6),
    st.booleans(),
    st.booleans(),
    st.integers(1, 200),
)
def test_any_ranks_read_what_any_others_wrote(rows, writers, readers, was_sharded, is_sharded, file_bytes):
    whole = {"table": torch.randn(rows, 3), "dense": torch.randn(9, 2), "steps": torch.tensor(7)}

    def held_by(world, sharded):
        table = whole["table"][world.rank :: world.size] if sharded else whole["table"]
        return whole | {"table": table}, {"table": rows} if sharded else {}

    files, opened = {}, []
    with patch.object(checkpoint_blocks, "MAX_FILE_BYTES", file_bytes):
        for world in (World(rank, writers) for rank in range(writers)):
            own = files_to_write(*held_by(world, was_sharded), world)
            files |= {(world.rank, number): blocks for number, blocks in enumerate(own)}
    sizes = [sum(block.values.nbytes for block in blocks) for blocks in files.values()]
    assert sum(sizes) == sum(each.nbytes for each in whole.values())
    assert max(sizes) <= max(file_bytes, 12)

    def read(file):
        opened.append(file)
        return {block.name: block.values for block in files[file]}

    layout = {file: {block.name: block.rows for block in blocks} for file, blocks in files.items()}
    saved = SavedTensors(whole_shapes(whole, {}), layout, read)
    for world in (World(rank, readers) for rank in range(readers)):
        opened.clear()
        expected, sharded_rows = held_by(world, is_sharded)
        found = {name: torch.full_like(each, -9) for name, each in expected.items()}
        saved.copy_into(found, sharded_rows, world)
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
        if was_sharded and is_sharded and writers == readers:
            assert {file[0] for file in opened if "table" in layout[file]} <= {world.rank}


def test_the_ranks_write_equal_shares_of_a_replicated_table(monkeypatch):
    monkeypatch.setattr(checkpoint_blocks, "MAX_FILE_BYTES", 400)
    shares = [files_to_write({"table": torch.zeros(1200)}, {}, World(rank, 4)) for rank in range(4)]
    assert list(map(len, shares)) == [3] * 4


def test_a_fit_saves_to_a_url_and_resumes_from_it(device, store):
    at_url = {"folder": f"{store.url}/fit", "device": device, "storage_options": store.options}
    fit(**at_url, epochs=1)
    with pytest.raises(hr.HeadraceError, match="holds the checkpoint of an earlier fit"):
        fit(**at_url)
    resumed = fit(**at_url, resume=True)
    assert resumed.timings.rows == ROWS
    assert resumed.history == [pytest.approx(each, rel=1e-4) for each in fit(None, device).history]
    assert sorted(store.names("fit")) == ["checkpoint-2/rank-0-0.safetensors", "checkpoint-2/state.json"]


def test_each_window_keeps_its_checkpoint_below_the_url(s3):
    sessions = hr.Dataset(pa.table({"item": [[1, 2, 3], [2, 3, 1]]}), device="cpu")
    rows = hr.Workflow(["item"] >> ops.Categorify()).fit_transform(sessions)
    at_url = {"checkpoint_dir": f"{s3.url}/fit", "storage_options": s3.options}
    trainer = hr.Trainer(hr.models.NextItem(rows.schema, width=8), epochs=1, device="cpu", **at_url)
    hr.fit_over_windows(trainer, [rows, rows])
    assert "window-1/checkpoint-1/state.json" in s3.names("fit")


def test_a_store_that_cannot_be_written_is_found_before_the_first_step(s3_options, monkeypatch):
    monkeypatch.setattr("headrace.training.loop.Loop.run", lambda loop: pytest.fail("it trained"))
    with pytest.raises(hr.HeadraceError, match="checkpoints in s3://no-such-bucket/fit"):
        fit("s3://no-such-bucket/fit", "cpu", storage_options=s3_options)


@pytest.mark.parametrize("is_url", [False, True])
def test_at_every_moment_of_a_save_there_is_one_whole_checkpoint_to_read(tmp_path, monkeypatch, is_url):
    """After each change of a file, the folder is copied as a kill would leave it."""
    root = as_path(f"memory://{uuid.uuid4().hex}" if is_url else tmp_path, None)
    state, moments = {key: {} for key in ("fingerprint", "plan", "loader", "progress")}, []

    def save(folder, value):
        Checkpoints(folder).save(state, {"weights/w": torch.full([6], value)}, {})

    def watch(owner, name):
        change = getattr(owner, name)

        def change_and_copy(*arguments, **keywords):
            result = change(*arguments, **keywords)
            moments.append({name: file.read_bytes() for name, file in files_below(root / "fit").items()})
            return result

        monkeypatch.setattr(owner, name, change_and_copy)

    monkeypatch.setattr(checkpoint_blocks, "MAX_FILE_BYTES", 12)
    monkeypatch.setattr(checkpoints, "_FILES_AT_ONCE", 1)
    save(root / "fit", 1.0)
    for name in (
        ("write_bytes", "upload", "unlink", "unlink_entries") if is_url else ("write_bytes", "unlink")
    ):
        watch(type(root), name)
    watch(checkpoints, "write_tensors")
    watch(Path, "rename")
    save(root / "fit", 2.0)
    monkeypatch.undo()

    found = []
    for number, files in enumerate(moments):
        for name, content in files.items():
            (file := root / str(number) / name).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
        assert has_checkpoint(root / str(number))
        (value,) = saved_group(root / str(number), "weights")["w"].unique().tolist()
        found.append(value)
        save(root / str(number), 3.0)
        assert len(files_below(root / str(number))) == 2
    assert found == sorted(found)
    assert min(found.count(1), found.count(2)) >= 2


def test_a_kill_in_the_first_save_leaves_no_checkpoint(tmp_path):
    fit(tmp_path, "cpu")
    (next(tmp_path.iterdir()) / "unfinished").touch()
    assert not has_checkpoint(tmp_path)
    assert fit(tmp_path, "cpu").timings.rows == 2 * ROWS


def test_the_model_is_not_changed_by_a_checkpoint_that_lacks_a_file(tmp_path):
    shutil.copytree(SAMPLE.with_name("checkpoint_v3"), tmp_path, dirs_exist_ok=True)
    (last := max(tmp_path.glob("*/*.safetensors"))).unlink()
    data = features("cpu")
    model = hr.models.DLRM(data.schema, width=2, bottom_layers=[2], top_layers=[2])
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(hr.HeadraceError, match=f"{last.name} is missing or damaged"):
        hr.Trainer(model, device="cpu", checkpoint_dir=tmp_path).fit(data, valid=data, resume=True)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_tensorboard_gets_every_check_and_the_schedule(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    trainer = fit(None, "cpu", log_dir=tmp_path, optimization=hr.Optimization(schedule="linear"))
    logged = events.EventAccumulator(str(tmp_path)).Reload()
    found = [(each.step, pytest.approx(each.value)) for each in logged.Scalars("valid/logloss")]
    assert found == [(6 * validation["epoch"], validation["logloss"]) for validation in trainer.history]
    rates = [each.value for each in logged.Scalars("train/learning_rate")]
    assert rates == pytest.approx([0.002 * 7 / 12, 0.002 / 12])


def test_clipping_scales_the_gradient_to_its_norm(tmp_path):
    fit(tmp_path, "cpu", epochs=1, batch_size=ROWS, optimization=hr.Optimization(clip_norm=0.001))
    moments = saved_group(tmp_path, "adamw")
    means = torch.cat([each.flatten() for name, each in moments.items() if name.startswith("mean/")])
    assert means.norm() == pytest.approx(0.1 * 0.001, rel=1e-4)
