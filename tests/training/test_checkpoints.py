import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import headrace as hr
from headrace import ops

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
        ("weights.safetensors", "", "weights.safetensors is missing or damaged"),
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

    with monkeypatch.context() as patch:
        patch.setattr("headrace.training.checkpoints.save_file", full_disk)
        with pytest.raises(hr.HeadraceError, match="No space left"):
            fit(tmp_path, "cpu", resume=True, epochs=3)
    assert fit(tmp_path, "cpu", resume=True, epochs=3).timings.rows == ROWS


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
    moments = load_file(next(tmp_path.glob("*/adamw.safetensors")))
    means = torch.cat([each.flatten() for name, each in moments.items() if name.startswith("mean/")])
    assert means.norm() == pytest.approx(0.1 * 0.001, rel=1e-4)
