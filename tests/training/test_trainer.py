import copy
import threading

import numpy as np
import pyarrow as pa
import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score

import headrace as hr
from headrace import ops

TARGET = ["y"] >> ops.AddTags(["target"])


def encode(columns, device, features=None):
    raw = hr.Dataset(pa.table(columns), device=device)
    features = features or ["a", "b"] >> ops.Categorify()
    return hr.Workflow(features + TARGET).fit(raw).transform(raw)


def dlrm(dataset, **arguments):
    torch.manual_seed(0)
    return hr.models.DLRM(dataset.schema, **arguments)


@pytest.fixture(scope="module")
def noise(device):
    """Nothing to learn, and much to memorise."""
    random = np.random.default_rng(0)
    columns = {name: random.integers(high, size=600) for name, high in {"a": 150, "b": 150, "y": 2}.items()}
    return encode(columns, device)


def test_learns_an_interaction_that_no_single_column_shows(device):
    a, b = np.random.default_rng(0).integers(10, size=(2, 4000))
    data = encode({"a": a, "b": b, "y": (a + b) % 2 == 0}, device)
    trainer = hr.Trainer(dlrm(data), epochs=3, device=device)
    assert trainer.fit(data.slice(0, 3500), valid=data.slice(3500, 4000))["auc"] > 0.99
    assert {parameter.device for parameter in trainer.model.parameters()} == {device}


def test_learns_from_lists_alone(device):
    random = np.random.default_rng(0)
    lists = [random.integers(8, size=random.integers(4)).tolist() for _ in range(2000)]
    data = encode({"a": lists, "y": [3 in ids for ids in lists]}, device, ["a"] >> ops.Categorify())
    assert hr.Trainer(dlrm(data), epochs=3, device=device).fit(data, valid=data)["auc"] > 0.98


def test_learns_a_curve_and_what_missing_means_from_numbers_alone(device):
    random = np.random.default_rng(0)
    x, missing = random.normal(size=2000), random.random(2000) < 0.2
    columns = {"x": pa.array(x, mask=missing), "y": missing | (abs(x) > 1)}
    data = encode(columns, device, ["x"] >> ops.Normalize())
    assert hr.Trainer(dlrm(data), epochs=3, device=device).fit(data, valid=data)["auc"] > 0.98


def test_stops_early_and_restores_the_best_weights(noise, device):
    train, valid = noise.slice(0, 400), noise.slice(400, 600)
    threads = threading.active_count()
    trainer = hr.Trainer(dlrm(noise), epochs=50, table_learning_rate=2.0, patience=3, device=device)
    best = trainer.fit(train, valid=valid)
    losses = [entry["logloss"] for entry in trainer.history]
    assert len(losses) == np.argmin(losses) + 1 + 3 < 50
    assert best["logloss"] == min(losses) < losses[-1]
    assert trainer.evaluate(valid) == pytest.approx(best, rel=1e-4)
    assert threading.active_count() <= threads


def test_evaluate_agrees_with_scikit_learn_and_turns_dropout_off(noise, device):
    trainer = hr.Trainer(dlrm(noise, dropout=0.5), device=device)
    assert trainer.fit(noise).keys() == {"rows", "logloss"}
    metrics = trainer.evaluate(noise)
    with hr.Loader(noise, 600) as loader, torch.no_grad():
        logits = trainer.model.eval()(next(iter(loader))).double().cpu()
    labels = noise.to_arrow()["y"].to_numpy()
    expected = {
        "rows": 600,
        "auc": roc_auc_score(labels, logits),
        "logloss": log_loss(labels, logits.sigmoid()),
    }
    assert metrics == pytest.approx(expected, rel=1e-4)


def test_the_seed_decides_the_result_and_the_callers_randomness_is_kept(noise, device):
    model = dlrm(noise, dropout=0.3)

    def weights(seed):
        trainer = hr.Trainer(copy.deepcopy(model), epochs=1, batch_size=300, seed=seed, device=device)
        state = torch.get_rng_state()
        trainer.fit(noise)
        assert torch.equal(state, torch.get_rng_state())
        assert not trainer.model.embedding.table.sparse
        return trainer.model.embedding.table.weight.detach()

    first = weights(1)
    # A GPU adds gradients in no fixed order, so its runs differ in the last bits.
    assert (first - weights(1)).abs().max() <= (0 if device.type == "cpu" else 1e-4)
    assert (first - weights(2)).abs().max() > 1e-3


def test_trains_a_module_of_the_users_own(device):
    class Weights(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding.from_pretrained(torch.zeros(13, 1), freeze=False, sparse=True)

        def forward(self, batch):
            return self.table(batch["a"].long())

    a = np.arange(200) % 10
    data = encode({"a": a, "b": a, "y": a < 4}, device)
    assert hr.Trainer(Weights(), epochs=1, device=device).fit(data, valid=data)["auc"] == 1


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0, 1, 2], "'y' must be 0 or 1.*row 3 of the training data it is 2"),
        ([-1, 1, 1], "row 1 .* is -1"),
        ([0.0, 0.5, 1.0], "row 2 .* is 0.5"),
        ([0.0, float("nan"), 1.0], "row 2 .* is nan"),
        ([True, None, False], "row 2 .* is empty"),
        (["no", "yes", "no"], "type is string"),
    ],
)
def test_a_label_that_is_not_binary_is_refused(device, labels, message):
    data = encode({"a": [1, 2, 3], "b": [1, 2, 3], "y": labels}, device)
    with pytest.raises(hr.HeadraceError, match=message):
        hr.Trainer(dlrm(data), device=device).fit(data)


def test_data_that_does_not_suit_the_model_is_refused(noise, device):
    trainer = hr.Trainer(dlrm(noise), device=device)
    for data, message in [
        (noise.select(["a", "b"]), "tagged 'target'"),
        (noise.select(["a", "y"]), "reads 'b', which is not in the validation data"),
        (noise.slice(0, 0), "no rows in the validation data"),
        (encode({"a": [1], "b": [1], "y": [1]}, device), "int32 with 4 ids"),
        (pa.table({"y": [1]}), "needs a Dataset"),
    ]:
        with pytest.raises(hr.HeadraceError, match=message):
            trainer.fit(noise, valid=data)
    assert not trainer.history


def test_divergence_is_an_error(noise, device):
    with pytest.raises(hr.HeadraceError, match="Lower learning_rate"):
        hr.Trainer(dlrm(noise), learning_rate=1e30, device=device).fit(noise)


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ("epochs", 0),
        ("batch_size", 1.5),
        ("learning_rate", 0),
        ("patience", 0),
        ("seed", -1),
        ("seed", 2**64),
    ],
)
def test_bad_settings_are_refused_by_name(argument, value):
    with pytest.raises(hr.HeadraceError, match=argument):
        hr.Trainer(torch.nn.Linear(1, 1), **{argument: value})
