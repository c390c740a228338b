import copy

import numpy as np
import pyarrow as pa
import pytest
import torch

import headrace as hr
from headrace import ops
from headrace.loader.slot import BatchSlot


@pytest.fixture(scope="module")
def rows():
    random = np.random.default_rng(0)
    lists = [random.integers(30, size=2 + random.geometric(0.2)).tolist() for _ in range(2100)]
    columns = {"items": lists, "shop": random.integers(9, size=2100), "price": random.normal(size=2100)}
    return pa.table(columns | {"y": [3 in each for each in lists]})


def encoded(rows, device):
    ids, numbers = ["items", "shop"] >> ops.Categorify(), ["price"] >> ops.Normalize()
    workflow = hr.Workflow(ids + numbers + (["y"] >> ops.AddTags(["target"])))
    return workflow.fit_transform(hr.Dataset(rows, device=device))


def test_a_slot_shows_each_batch_at_the_same_addresses(rows, device):
    with hr.Loader(encoded(rows, device), 700) as loader:
        batches = list(loader)
    slot = BatchSlot(batches[0], 1.5)
    addresses = set()
    for batch in batches:
        slot.fill(batch)
        items, size = slot.batch["items"], len(batch["items"].values)
        assert torch.equal(items.values[:size], batch["items"].values)
        assert not items.values[size:].any()
        assert torch.equal(items.offsets, batch["items"].offsets)
        assert torch.equal(slot.batch.stack(["shop"]), batch.stack(["shop"]))
        assert torch.equal(slot.batch["price"], batch["price"])
        addresses.add((items.values.data_ptr(), slot.batch["price"].data_ptr()))
    assert len(addresses) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["DLRM", "DCN", "MMoE", "NextItem"])
def test_replayed_steps_train_as_launched_ones_and_hooks_are_still_called(rows, kind, monkeypatch):
    data, replays, calls = encoded(rows, "cuda:0"), [], []
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))

    def history(*, hooked):
        torch.manual_seed(0)
        model = getattr(hr.models, kind)(data.schema, width=16, dropout=0.0)
        if hooked:
            next(model.children()).register_forward_hook(lambda module, *_: calls.append(module.training))
        rules = hr.Optimization(schedule="linear", clip_norm=1.0, average_decay=0.9)
        trainer = hr.Trainer(model, epochs=3, batch_size=128, optimization=rules, device="cuda:0")
        trainer.fit(data, valid=data)
        return [value for entry in trainer.history for name, value in entry.items() if "loss" in name]

    launched = history(hooked=True)
    assert (len(replays), sum(calls)) == (0, 3 * 17)
    assert history(hooked=False) == pytest.approx(launched, rel=0.02)
    assert len(replays) > 3 * 14
    assert launched[-1] < launched[0]


@pytest.mark.gpu
@pytest.mark.parametrize("items", [30, 140_000])
def test_sparse_steps_learn_and_validation_sees_them(rows, items, monkeypatch):
    workflow = hr.Workflow(["items"] >> ops.Categorify(vocabs={"items": pa.array(range(items))}))
    data = workflow.fit_transform(hr.Dataset(rows, device="cuda:0"))
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    head = hr.models.NextItemHead(softmax="sampled", samples=64, sparse=True, repeats=4, popularity_prior=1.0)
    torch.manual_seed(0)
    model = hr.models.NextItem(data.schema, width=16, dropout=0.0, heads=[head])
    trainer = hr.Trainer(model, epochs=3, batch_size=128, device="cuda:0")
    best = trainer.fit(data, valid=data)
    assert len(replays) > 3 * 14 if items > 30 else not replays
    assert trainer.history[-1]["train_loss"] < trainer.history[0]["train_loss"]
    assert hr.Trainer(copy.deepcopy(model), device="cuda:0").evaluate(data) == pytest.approx(best, abs=0.002)


@pytest.mark.gpu
@pytest.mark.parametrize("interaction", ["dot", "cross"])
def test_steps_with_several_weighted_targets_are_replayed(rows, interaction, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    shop = rows["shop"].to_numpy()
    rows = rows.append_column("spent", pa.array(100 * shop, mask=shop == 4))
    rows = rows.append_column("w", pa.array(shop % 3))
    workflow = hr.Workflow((["items", "shop"] >> ops.Categorify()) + ["y", "spent", "w"])
    data = workflow.fit_transform(hr.Dataset(rows, device="cuda:0"))
    torch.manual_seed(0)
    model = hr.models.MMoE(data.schema, labels="y", regression="spent", weight="w", interaction=interaction)
    trainer = hr.Trainer(model, epochs=3, batch_size=128, device="cuda:0")
    trainer.fit(data, valid=data)
    assert len(replays) > 3 * 14
    assert trainer.history[-1]["rmse"] < trainer.history[0]["rmse"]


@pytest.mark.gpu
@pytest.mark.parametrize(("pooling", "accumulation"), [("sum", 1), ("mean", 1), ("mean", 3)])
def test_fused_lookups_update_the_table_as_pytorchs_do(rows, pooling, accumulation, monkeypatch):
    monkeypatch.setattr("headrace.training.step._has_bfloat16", lambda device: False)
    data, calls = encoded(rows, "cuda:0"), []

    def table(*, hooked):
        torch.manual_seed(0)
        model = hr.models.DCN(data.schema, pooling=pooling)
        if hooked:
            model.embedding.table.register_forward_hook(lambda *_: calls.append(1))
        first, rules = (
            model.embedding.table.weight.detach().clone(),
            hr.Optimization(accumulation=accumulation),
        )
        hr.Trainer(model, epochs=1, batch_size=300, optimization=rules, device="cuda:0").fit(data)
        assert model.embedding.row_gradients is None
        return model.embedding.table.weight.detach().cpu() - first

    expected = table(hooked=True)
    assert len(calls) == 7 * accumulation
    assert (table(hooked=False) - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("other_lists", [[], ["tags"]])
def test_long_histories_train_a_small_table_as_its_own_gradient_would(rows, device, other_lists, monkeypatch):
    monkeypatch.setattr("headrace.training.step._has_bfloat16", lambda device: False)
    ids = [["shop", "items"]] >> ops.Categorify()
    graph = ids["shop"] + (ids["items"] >> ops.AddProperties({"history_of": "shop"}))
    graph += ["y"] >> ops.AddTags(["target"])
    workflow = hr.Workflow(graph + (other_lists >> ops.Categorify()) if other_lists else graph)
    data = workflow.fit_transform(hr.Dataset(rows.append_column("tags", rows["items"]), device=device))

    def change(*, hooked):
        torch.manual_seed(0)
        model = hr.models.DLRM(data.schema, width=2)
        assert model.histories is not None
        if hooked:
            model.embedding.table.register_forward_hook(lambda *_: None)
        first = model.embedding.table.weight.detach().clone()
        hr.Trainer(model, epochs=1, batch_size=300, device=device).fit(data)
        return model.embedding.table.weight.detach().cpu() - first

    expected = change(hooked=True)
    assert (change(hooked=False) - expected).norm() < 1e-3 * expected.norm()
