"""A family that exists only in this file trains, resumes, saves, loads and predicts: linear regression."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch import nn

import headrace as hr
from headrace import ops
from headrace.distributed.collectives import all_reduce
from headrace.table import Numbers
from headrace.tasks.family import Criterion, Family
from headrace.tasks.hyperparameters import Hyperparameters
from headrace.tasks.registry import register, unregister


class Line(nn.Module):
    def __init__(self, schema, *, scale):
        super().__init__()
        self.schema, self.scale = schema.tagged("continuous"), scale
        self.linear = nn.Linear(len(self.schema), 1)

    def forward(self, batch):
        return self.scale * self.linear(batch.stack(self.schema.names).float()).squeeze(1).float()

    def saved_arguments(self):
        return {"scale": self.scale}

    @classmethod
    def from_saved(cls, schema, arguments):
        return cls(schema, **arguments)


class SquaredError:
    criterion, loss_name, head_weights = Criterion("mse", higher_is_better=False), "mse", (1.0,)

    def __init__(self, model, device, evaluation):
        self.model, self.device = model, device

    def select(self, dataset, where):
        return dataset.select([*self.model.schema.names, "price"])

    def default_hyperparameters(self, train, choices, *, validated):
        return Hyperparameters(
            epochs=20,
            batch_size=20,
            learning_rate=0.1,
            table_learning_rate=0.1,
            weight_decay=0,
            schedule="cosine",
        )

    def prepare(self, train):
        pass

    def target_counts(self, batch):
        return torch.full((1,), float(batch.num_rows), device=self.device)

    def losses(self, batch):
        return (self.model(batch) - batch["price"].float()).square().sum().view(1)

    def evaluation_rows(self, dataset):
        return 64

    def measure(self, batches, rows):
        return {"rows": rows, "mse": all_reduce(sum(map(self.losses, batches))).item() / rows}


class Estimates:
    schema = hr.Schema([hr.ColumnSchema("estimate", pa.float32())])

    def __init__(self, workflow, model, features, options):
        self.model = model

    def batch_rows(self, device, memory_limit):
        return 64

    def score(self, batch):
        return (self.model(batch),)

    def columns(self, scores):
        return {"estimate": Numbers(pa.float32(), scores[0])}


REGRESSION = Family(
    name="regression", base_class=Line, task=SquaredError, scorer=Estimates, saved_classes={"Line": Line}
)


@pytest.fixture
def registered():
    register(REGRESSION)
    yield
    unregister(REGRESSION)


def test_it_trains_saves_loads_and_predicts(registered, device, tmp_path):
    area, age = np.random.default_rng(0).normal(size=(2, 200))
    houses = pa.table({"area": area, "age": age, "price": 3 * area - 2 * age + 1})
    raw = hr.Dataset(houses, device=device)
    workflow = hr.Workflow((["area", "age"] >> ops.Normalize()) + (["price"] >> ops.AddTags(["target"])))
    rows = workflow.fit_transform(raw)

    def trainer():
        torch.manual_seed(0)
        return hr.Trainer(
            Line(rows.schema, scale=2.0), device=device, checkpoint_dir=tmp_path / "checkpoints"
        )

    metrics = trainer().fit(rows, valid=rows)
    assert metrics["mse"] < 1e-3
    resumed = trainer()
    assert resumed.fit(rows, valid=rows, resume=True) == metrics
    hr.Recommender(workflow, resumed.model).save(tmp_path / "run")

    loaded = hr.Recommender.load(tmp_path / "run", device=device)
    assert (type(loaded.model), loaded.model.scale) == (Line, 2.0)
    written = loaded.predict_to_parquet(raw, tmp_path / "estimates").to_arrow()
    for predictions in (loaded.predict(houses.drop_columns("price")), written):
        np.testing.assert_allclose(predictions["estimate"], houses["price"], atol=0.1)
    with pytest.raises(hr.HeadraceError, match="top_k"):
        loaded.predict(houses, top_k=3)
