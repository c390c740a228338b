"""Ranks that share a model's table. The tests run the same functions in one process, and compare."""

import json
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pyarrow as pa
import torch

import headrace as hr
from headrace.distributed.ranks import on_every_rank

EPOCHS, SAVE_AT_STEP = 6, 2
LARGE_COLUMNS, LARGE_IDS, LARGE_WIDTH = 6, 400_000, 19


class Interruption(Exception):
    pass


class OwnModel(torch.nn.Module):
    def __init__(self, schema):
        from torchrec import EmbeddingBagCollection

        super().__init__()
        tables = hr.torchrec_tables(schema, width=4)
        for table in tables:
            table.init_fn = lambda rows: rows.detach().copy_(torch.arange(rows.numel()).view_as(rows).sin())
        self.bags, self.scale = EmbeddingBagCollection(tables), torch.nn.Parameter(torch.tensor(0.3))

    def forward(self, batch):
        return self.bags(batch.to_torchrec().sparse_features).values().sum(1) * self.scale

    def sharded(self):
        from torchrec.distributed import DistributedModelParallel, planner

        table_wise = planner.ParameterConstraints(sharding_types=["table_wise"])
        constraints = dict.fromkeys(self.bags.embedding_bags, table_wise)
        topology = planner.Topology(hr.init().world_size, "cpu")
        plan = planner.EmbeddingShardingPlanner(topology, constraints=constraints).collective_plan(self)
        return DistributedModelParallel(self, device=torch.device("cpu"), plan=plan)


def trainer_for(folder, kind="DLRM", *, table_device=None, **settings):
    torch.manual_seed(0)
    schema = hr.Workflow.load(folder / "workflow").output_schema
    model = getattr(hr.models, kind)(schema, width=6, top_layers=[8], table_device=table_device)
    # Which rows share a step depends on the number of ranks, unless a step takes all of them.
    return hr.Trainer(model, **{"epochs": EPOCHS, "batch_size": 2000, "device": "cpu"} | settings)


def features(folder, part, workflow="workflow"):
    return hr.Workflow.load(folder / workflow).transform(hr.Dataset(folder / part, device="cpu"))


def fit(trainer, folder, **arguments):
    return trainer.fit(features(folder, "train"), valid=features(folder, "valid"), **arguments)


def recommender_of(trainer, folder, workflow="workflow"):
    return hr.Recommender(hr.Workflow.load(folder / workflow), trainer.model)


def predict(recommender, folder, name, part="train"):
    recommender.predict_to_parquet(hr.Dataset(folder / part, device="cpu"), folder / name, keep=["row"])


def leave_checkpoint(folder, name, **settings):
    trainer = trainer_for(folder, checkpoint_dir=folder / name, checkpoint_steps=SAVE_AT_STEP, **settings)
    steps = iter(range(SAVE_AT_STEP + 1))

    def interrupt(model, inputs):
        if model.training and next(steps, None) is None:
            raise Interruption

    trainer.model.register_forward_pre_hook(interrupt)
    with suppress(Interruption):
        fit(trainer, folder)


def resume(folder, name, **settings):
    trainer = trainer_for(folder, checkpoint_dir=folder / name, **settings)
    metrics = fit(trainer, folder, resume=True)
    return trainer, metrics | {"rows trained": trainer.timings.rows}


def refusal(work):
    try:
        work()
    except hr.HeadraceError as error:
        return str(error)


@contextmanager
def peak_private_bytes(peaks, name):
    """Pages of files do not count: the system takes them back when it needs to."""

    def private():
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    def watch():
        while not done.wait(0.002):
            peaks[name] = max(peaks[name], private() - before)

    before, done, peaks[name] = private(), threading.Event(), 0
    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


def memory_of_a_large_table(folder):
    names, peaks = [f"c{index}" for index in range(LARGE_COLUMNS)], {}
    raw = hr.Dataset(pa.table({name: range(200) for name in names} | {"click": [0, 1] * 100}), device="cpu")
    graph = (names >> hr.ops.HashBucket(LARGE_IDS)) + (["click"] >> hr.ops.AddTags(["target"]))
    workflow = hr.Workflow(graph).fit(raw)
    with peak_private_bytes(peaks, "train and save"):
        model = hr.models.DLRM(workflow.output_schema, width=LARGE_WIDTH, table_device="meta")
        trainer = hr.Trainer(
            model, epochs=1, device="cpu", shard_tables=True, checkpoint_dir=folder / "large"
        )
        trainer.fit(workflow.transform(raw))
        hr.Recommender(workflow, model).save(folder / "large run")
    with peak_private_bytes(peaks, "load"):
        hr.Recommender.load(folder / "large run", device="cpu", shard_tables=True)
    return peaks


def main(folder):
    report = {}
    for name, shard_tables in {"sharded": True, "replicated": False}.items():
        trainer = trainer_for(folder, epochs=2, batch_size=100, shard_tables=shard_tables)
        trainer.fit(features(folder, "train"))
        trainer.fit(features(folder, "one row"))
        recommender_of(trainer, folder).save(folder / f"{name} in small steps")
    for kind in ("MMoE", "DCN", "DLRM"):
        trainer = trainer_for(folder, kind, shard_tables=True)
        report[kind] = fit(trainer, folder)
        recommender_of(trainer, folder).save(folder / f"sharded {kind}")
    report["columns"] = [name.split("/")[1] for name in trainer.model.state_dict() if "/" in name]
    report["one row"] = trainer.evaluate(features(folder, "valid").slice(0, 1))["logloss"]
    predict(recommender_of(trainer, folder), folder, "scores")
    predict(recommender_of(trainer, folder), folder, "one score", part="one row")
    loaded = hr.Recommender.load(folder / "plain DLRM", device="cpu", shard_tables=True)
    predict(loaded, folder, "loaded scores")
    own = OwnModel(loaded.workflow.output_schema).sharded()
    predict(hr.Recommender(loaded.workflow, own), folder, "own scores")

    trainer.model.grow(hr.Workflow.load(folder / "grown workflow").output_schema)
    recommender_of(trainer, folder, "grown workflow").save(folder / "grown")
    report["grown"] = trainer.fit(features(folder, "later", "grown workflow"))

    trainer, report["resumed"] = resume(folder, "plain checkpoints", table_device="meta", shard_tables=True)
    recommender_of(trainer, folder).save(folder / "resumed")
    leave_checkpoint(folder, "sharded checkpoints", shard_tables=True)
    recommender_of(trainer_for(folder, table_device="meta", shard_tables=True), folder).save(folder / "drawn")

    accumulating = trainer_for(folder, shard_tables=True, optimization=hr.Optimization(accumulation=2))
    report["accumulation"] = refusal(lambda: fit(accumulating, folder))
    report["memory"] = memory_of_a_large_table(folder)
    reports = on_every_rank(lambda: report)
    if hr.init().rank == 0:
        (folder / "reports.json").write_text(json.dumps(reports))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
