"""What every registered family of models must do. A new family adds its models to CASES."""

import copy
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import headrace as hr
from headrace import ops
from headrace.models.embedding_table import tables_of
from headrace.models.scoring import device_of
from headrace.models.two_stage.model import TwoStage
from headrace.tasks.family import ClosedFormTask
from headrace.tasks.registry import families, family_of, family_saved_as, register

ROWS = 256


def clicks():
    shop = np.random.default_rng(0).integers(8, size=ROWS)
    outputs = (["shop"] >> ops.Categorify()) + (["click"] >> ops.AddTags(["target"]))
    return pa.table({"shop": shop, "click": shop % 2}), outputs


def sessions():
    starts = np.random.default_rng(0).integers(30, size=(ROWS, 1))
    return pa.table({"item": ((starts + np.arange(4)) % 30).tolist()}), ["item"] >> ops.Categorify()


def histories():
    frame, _ = sessions()
    targets = [[(items[-1] + 1) % 30] for items in frame["item"].to_pylist()]
    both = [["item", "target_items"]] >> ops.Categorify()
    outputs = both["item"] + (both["target_items"] >> ops.AddTags(["target"]))
    return frame.append_column("target_items", pa.array(targets)), outputs


def skewed_histories():
    """Everyone but the first user has the item 0, which is the target of all."""
    frame, outputs = histories()
    lists = [[1, 2], *([0, *items] for items in frame["item"][1:].to_pylist())]
    return pa.table({"item": lists, "target_items": [[0]] * ROWS}), outputs


def timed_histories():
    """A user's next item always follows their last."""
    frame, outputs = histories()
    times = np.random.default_rng(0).integers(40, size=(ROWS, 1)) + 10 * np.arange(4)
    return frame.append_column("time", pa.array(times.tolist())), outputs + "time"


class ShopWeights(nn.Module):
    def __init__(self, schema):
        super().__init__()
        self.weights = nn.Parameter(torch.zeros(schema["shop"].cardinality))

    def forward(self, batch):
        return self.weights[batch["shop"].long()]


CASES = {
    "DLRM": ("ranking", clicks, lambda schema: hr.models.DLRM(schema, width=4, dropout=0.2)),
    "DCN": ("ranking", clicks, lambda schema: hr.models.DCN(schema, width=4, cross_rank=3)),
    "MMoE": ("multi-task", clicks, lambda schema: hr.models.MMoE(schema, width=4, dropout=0.2)),
    "NextItem": ("next-item", sessions, lambda schema: hr.models.NextItem(schema, width=16, max_length=4)),
    "TwoTower": ("two-tower", histories, lambda schema: hr.models.TwoTower(schema, exclude_seen=True)),
    "Popularity": ("baseline", skewed_histories, hr.models.Popularity),
    "ItemKNN": ("baseline", histories, lambda schema: hr.models.ItemKNN(schema, exclude_seen=True)),
    "EASE": ("baseline", histories, lambda schema: hr.models.EASE(schema, exclude_seen=True)),
    "TwoStage": (
        "two-stage",
        timed_histories,
        lambda schema: TwoStage(schema, time="time", exclude_seen=True),
    ),
    "ShopWeights": ("custom", clicks, ShopWeights),
}


class Trained:
    def __init__(self, name, device):
        self.family_name, data, build = CASES[name]
        self.frame, outputs = data()
        self.workflow = hr.Workflow(outputs)
        self.rows = self.workflow.fit_transform(hr.Dataset(self.frame, device=device))
        torch.manual_seed(0)
        self.model = build(self.rows.schema)
        self.family = family_of(self.model)
        self.task = self.family.task(self.model, device, None)
        if isinstance(self.task, ClosedFormTask):
            self.trainer = hr.Trainer(self.model, device=device)
            self.trainer.fit(self.rows.slice(0, 1))  # Without a fit it recommends nothing.
        else:
            self.trainer = hr.Trainer(self.model, epochs=3, batch_size=32, learning_rate=0.02, device=device)
        self.before = self.trainer.evaluate(self.rows)
        self.after = self.trainer.fit(self.rows, valid=self.rows)
        self.recommender = hr.Recommender(self.workflow, self.model)


@pytest.fixture(scope="module", params=CASES)
def trained(request, device):
    return Trained(request.param, device)


def test_every_family_and_saved_class_has_a_case():
    assert {family.name for family in families()} == {family for family, _, _ in CASES.values()}
    assert {each.__name__ for family in families() for each in family.saved_classes.values()} <= CASES.keys()


def test_training_improves_the_familys_own_criterion(trained):
    assert trained.family.name == trained.family_name
    assert trained.task.criterion.prefers(trained.after, trained.before)
    assert trained.trainer.evaluate(trained.rows) == pytest.approx(trained.after, rel=1e-4)


def test_losses_and_counts_add_up_over_batches(trained):
    def totals(batch_size):
        with hr.Loader(trained.rows, batch_size) as loader, torch.no_grad():
            return sum(torch.stack([task.losses(each), task.target_counts(each)]) for each in loader)

    task = trained.task
    if isinstance(task, ClosedFormTask):
        pytest.skip("it has no loss")
    trained.model.eval()
    whole, in_parts = totals(ROWS), totals(100)
    trained.model.train()
    assert whole.shape == (2, len(task.head_weights))
    torch.testing.assert_close(whole, in_parts, rtol=1e-4, atol=1e-4)


def test_a_rows_prediction_does_not_depend_on_the_other_rows(trained):
    whole = trained.recommender.predict(trained.frame)
    assert whole.num_rows == ROWS
    (alone,) = trained.recommender.predict(trained.frame.slice(7, 1)).to_pylist()
    for name, value in whole.to_pylist()[7].items():
        assert alone[name] == pytest.approx(value, abs=1e-4)
    assert trained.recommender.predict(trained.frame.slice(0, 0)).schema == whole.schema


def test_predicting_changes_nothing_in_the_model(trained):
    before = copy.deepcopy(trained.model.state_dict())
    assert trained.recommender.predict(trained.frame) == trained.recommender.predict(trained.frame)
    torch.testing.assert_close(trained.model.state_dict(), before, rtol=0, atol=0)
    assert trained.model.training


def test_default_options_equal_the_same_ones_spelt_out(trained):
    defaults = trained.family.score_options(trained.model, None, None)
    assert (
        trained.family.score_options(trained.model, defaults.top_k or None, defaults.exclude_seen) == defaults
    )
    with pytest.raises(hr.HeadraceError, match="top_k"):
        trained.recommender.predict(trained.frame, top_k=0)


def test_a_model_is_saved_whole_or_refused(trained, device, tmp_path):
    if not trained.family.saved_classes:
        with pytest.raises(hr.HeadraceError, match="state_dict yourself"):
            trained.recommender.save(tmp_path / "run")
        return
    assert family_saved_as(trained.family.saved_name(trained.model)) is trained.family
    trained.recommender.save(tmp_path / "run")
    loaded = hr.Recommender.load(tmp_path / "run", device=device)
    assert trained.family.saved_arguments(loaded.model) == trained.family.saved_arguments(trained.model)
    assert loaded.predict(trained.frame) == trained.recommender.predict(trained.frame)


def test_a_subclass_predicts_alike_but_is_neither_saved_nor_captured(trained, tmp_path):
    model = copy.deepcopy(trained.model)
    model.__class__ = type("Mine", (type(model),), {})
    assert family_of(model) is trained.family
    assert not trained.family.can_capture(model)
    recommender = hr.Recommender(trained.workflow, model)
    found, expected = (each.predict(trained.frame) for each in (recommender, trained.recommender))
    assert found.schema == expected.schema
    for name in found.column_names:  # A subclass does not take the fast path, which rounds otherwise.
        ours, theirs = (
            pc.list_flatten(each[name], recursive=True) if pa.types.is_list(each[name].type) else each[name]
            for each in (found, expected)
        )
        assert ours.to_pylist() == pytest.approx(theirs.to_pylist(), rel=1e-5, abs=1e-6)
    with pytest.raises(hr.HeadraceError, match="Mine is not one of Headrace's models"):
        recommender.save(tmp_path / "run")


def test_wrappers_do_not_hide_the_family(trained):
    parallel = DistributedDataParallel.__new__(DistributedDataParallel)  # Its constructor needs ranks.
    nn.Module.__init__(parallel)
    parallel.module = torch.compile(trained.model, backend="eager")
    assert family_of(parallel) is family_of(parallel.module) is trained.family
    assert trained.family.known_arguments(parallel) == trained.family.known_arguments(trained.model)


def test_a_family_that_can_shard_has_tables(trained, caplog):
    assert trained.family.can_shard == bool(tables_of(trained.model))
    if trained.family.saved_classes:
        hr.Trainer(trained.model, shard_tables=True, device=device_of(trained.model))
        assert ("has no embedding tables" in caplog.text) != trained.family.can_shard


@pytest.mark.parametrize("shared", ["name", "base_class", "saved_classes"])
def test_a_family_cannot_take_anothers_place(shared):
    own = {"name": "other", "base_class": ShopWeights, "saved_classes": {}}
    del own[shared]
    with pytest.raises(hr.HeadraceError, match="registered family 'ranking'"):
        register(replace(family_saved_as("DLRM"), **own))
