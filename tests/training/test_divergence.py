"""A fit that diverges says so, and leaves nothing that could pass for a trained model."""

import copy
import math

import numpy as np
import pyarrow as pa
import pytest
import torch

import headrace as hr
from headrace import ops
from headrace.models.scoring import check_finite_weights
from tests.models.next_item.sessions import item_table, schema_of
from tests.training.test_checkpoints import saved_group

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
    assert all(weight.isfinite().all() for weight in saved_group(tmp_path, "weights").values())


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


def unscaled(device, bad, row):
    values = np.random.default_rng(0).normal(size=ROWS).tolist()
    values[row] = bad
    table = pa.table({"fine": np.ones(ROWS), "amount": values, "y": np.arange(ROWS) % 2})
    outputs = (["fine", "amount"] >> ops.AddTags(["continuous"])) + (["y"] >> ops.AddTags(["target"]))
    return hr.Workflow(outputs).fit_transform(hr.Dataset(table, device=device))


class Linear(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 1)

    def forward(self, batch):
        return super().forward(batch.stack(["fine", "amount"]).float())


@pytest.mark.parametrize("bad", [math.inf, -math.inf, 1e300])
@pytest.mark.parametrize("kind", ["plain DCN", "own module"])
def test_a_value_that_overflows_is_blamed_on_its_column(device, kind, bad):
    data = unscaled(device, bad, row=40)
    torch.manual_seed(0)
    model = Linear() if kind == "own module" else hr.models.DCN(data.schema, plain=True)
    with pytest.raises(hr.HeadraceError, match=r"'amount' of the training data.*--ignore") as caught:
        hr.Trainer(model, epochs=1, device=device).fit(data)
    assert "learning_rate" not in str(caught.value)
    assert "'fine'" not in str(caught.value)


def test_held_out_data_is_blamed_when_the_value_is_there(device):
    data = unscaled(device, math.inf, row=60)
    model = hr.models.DCN(data.schema, plain=True)
    with pytest.raises(hr.HeadraceError, match="'amount' of the data holds inf"):
        hr.Trainer(model, device=device).evaluate(data)
    with pytest.raises(hr.HeadraceError, match="'amount' of the validation data holds inf"):
        hr.Trainer(model, device=device).fit(data.slice(0, 48), valid=data.slice(48))


def test_missing_values_are_blamed_only_if_the_model_cannot_take_them(device):
    data = unscaled(device, None, row=3)
    with pytest.raises(hr.HeadraceError, match=r"Missing values in 'amount' of .*FillMissing"):
        hr.Trainer(Linear(), device=device).fit(data)
    with pytest.raises(hr.HeadraceError, match=r"by step \d+\. Lower learning_rate"):
        hr.Trainer(hr.models.DLRM(data.schema), learning_rate=1e20, device=device).fit(data)


def test_an_infinite_label_of_a_regression_head_is_named(device):
    raw = hr.Dataset(pa.table({"item": [[1, 2], [2, 3]], "spent": [1.0, math.inf]}), device=device)
    data = hr.Workflow((["item"] >> ops.Categorify()) + "spent").fit_transform(raw)
    heads = [hr.models.NextItemHead(), hr.models.RegressionHead("spent")]
    with pytest.raises(hr.HeadraceError, match="'spent' of the training data holds inf"):
        hr.Trainer(hr.models.NextItem(data.schema, width=8, heads=heads), epochs=1, device=device).fit(data)


@pytest.mark.parametrize("bad", [math.inf, -math.inf, 1e300, 1e30])
def test_an_item_vector_that_overflows_is_refused_at_once(bad):
    items = hr.Dataset(pa.table({"item": [3, 4, 5], "picture": [[0.0, 1.0], [bad, 0.0], None]}), device="cpu")
    table = hr.Workflow((["picture"] >> ops.AddTags(["embedding"])) + "item").fit_transform(items)
    with pytest.raises(hr.HeadraceError, match=r"'picture' of the item table .* 1 of its items.*--ignore"):
        hr.models.NextItem(schema_of(), width=8, item_table=table)


@pytest.mark.parametrize(("value", "count"), [(math.inf, 1), (1e300, 1), (1e6, 0), (None, 0)])
def test_a_huge_value_that_the_model_takes_as_an_outlier_is_named(device, caplog, value, count):
    rows = hr.Dataset(pa.table({"x": [0.5, value] * 8, "y": [0, 1] * 8}), device=device)
    graph = (["x"] >> ops.AddTags(["continuous"])) + (["y"] >> ops.AddTags(["target"]))
    data = hr.Workflow(graph).fit_transform(rows)
    hr.Trainer(hr.models.DCN(data.schema), epochs=1, device=device).fit(data)
    assert sum("'x' of the training data holds" in message for message in caplog.messages) == count
