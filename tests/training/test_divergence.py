"""A fit that diverges says so, and leaves nothing that could pass for a trained model."""

import copy
import math

import numpy as np
import pyarrow as pa
import pytest
import torch
from safetensors.torch import load_file

import headrace as hr
from headrace import ops
from headrace.models.scoring import check_finite_weights
from tests.models.next_item.sessions import item_table, schema_of

ROWS = 64


@pytest.fixture(scope="module")
def clicks(device):
    random = np.random.default_rng(0)
    columns = {"a": random.integers(9, size=ROWS), "x": random.normal(size=ROWS), "y": np.arange(ROWS) % 2}
    outputs = (["a"] >> ops.Categorify()) + (["x"] >> ops.Normalize()) + (["y"] >> ops.AddTags(["target"]))
    return hr.Workflow(outputs).fit_transform(hr.Dataset(pa.table(columns), device=device))


@pytest.fixture(scope="module")
def sessions(device):
    lists = np.random.default_rng(0).integers(9, size=(ROWS, 4)).tolist()
    raw = hr.Dataset(pa.table({"item": lists}), device=device)
    return hr.Workflow(["item"] >> ops.Categorify()).fit_transform(raw)


@pytest.fixture(params=["DLRM", "DCN", "NextItem"])
def case(request, clicks, sessions):
    torch.manual_seed(0)
    data = sessions if request.param == "NextItem" else clicks
    return getattr(hr.models, request.param)(data.schema, width=8), data


def poison_gradient(model, step):
    steps = iter(range(1000))
    weight = next(each for each in model.parameters() if each.dim() == 1)
    weight.register_hook(lambda gradient: gradient * math.nan if next(steps) == step else None)


def test_nan_from_the_last_step_is_an_error(case, device):
    model, data = case
    poison_gradient(model, step=1)
    trainer = hr.Trainer(model, epochs=2, batch_size=ROWS, device=device)
    with pytest.raises(hr.HeadraceError, match=r"weights stopped being finite numbers by step 2"):
        trainer.fit(data)
    with pytest.raises(hr.HeadraceError, match="holds NaN or infinity"):
        trainer.evaluate(data)


def test_finite_weights_that_overflow_are_refused_until_they_are_replaced(case, device):
    model, data = case
    healthy = copy.deepcopy(model.state_dict())
    with pytest.raises(hr.HeadraceError, match="Lower learning_rate"):
        hr.Trainer(model, epochs=1, batch_size=ROWS, learning_rate=1e20, device=device).fit(data)
    assert all(weight.isfinite().all() for weight in model.parameters())
    with pytest.raises(hr.HeadraceError, match="last fit diverged"):
        check_finite_weights(model)
    model.load_state_dict(healthy)
    check_finite_weights(model)


def test_the_last_good_checkpoint_is_not_replaced(clicks, device, tmp_path):
    model = hr.models.DLRM(clicks.schema)
    poison_gradient(model, step=2)
    trainer = hr.Trainer(model, batch_size=8, device=device, checkpoint_dir=tmp_path, checkpoint_steps=1)
    with pytest.raises(hr.HeadraceError, match="by step 3"):
        trainer.fit(clicks)
    (file,) = tmp_path.glob("checkpoint-*/weights.safetensors")
    assert all(weight.isfinite().all() for weight in load_file(file).values())


def test_missing_item_features_are_not_taken_for_divergence():
    model = hr.models.NextItem(schema_of(), width=8, item_table=item_table(20))
    assert any(buffer.isnan().any() for buffer in model.buffers())
    check_finite_weights(model)


@pytest.mark.parametrize("exclude_seen", [False, True])
@pytest.mark.parametrize("damaged", ["one item", "the body"])
def test_top_k_does_not_hide_nan(sessions, device, damaged, exclude_seen):
    model = hr.models.NextItem(sessions.schema, width=8).to(device)
    with torch.no_grad():
        (model.items.ids.weight[-1] if damaged == "one item" else next(model.body.parameters())).fill_(
            math.nan
        )
    batch = hr.Batch({"item": torch.tensor([[3, 4], [5, 6]], device=device)})
    _, scores = model.top_k(batch, 2, exclude_seen=exclude_seen)
    assert scores.isnan().any(1).all()
