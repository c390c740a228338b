"""Ranks that share a model's tables. The tests run the same functions in one process, and compare."""

import sys
import threading
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import headrace as hr
from headrace.distributed.row_shards import RowShard
from headrace.loader import Ragged
from headrace.models import BinaryHead, NextItemHead
from headrace.models.embedding_table import shards_of
from headrace.models.sharded_index import ShardedIndex
from headrace.models.skipped_items import Boosts
from headrace.recipes.retrieval.synthetic import shop
from headrace.training.parallel.sharding import joined
from tests.distributed.launching import join
from tests.distributed.training_job import ending_in_a_save

EPOCHS, SAVE_AT_STEP = 3, 1
LARGE_IDS, LARGE_WIDTH = 1_600_000, 23

_RANKER = {"width": 6, "top_layers": [8]}
_SESSIONS = {"item": "item", "width": 8, "max_length": 5, "dropout": 0.0}
_TOWERS = {"item": "item", "width": 8}
_SAMPLED = {"softmax": "sampled", "samples": 16}
_FULL_HEAD = NextItemHead(repeats=3, popularity_prior=1.0, session_mean=0.25)

EXACT = {
    "DLRM": ("DLRM", _RANKER),
    "DCN": ("DCN", _RANKER | {"pooling": "sum", "history": "mean"}),
    "MMoE": ("MMoE", _RANKER),
    "next item": ("NextItem", _SESSIONS | {"heads": [_FULL_HEAD, BinaryHead("bought")], "item_table": True}),
    "gru": (
        "NextItem",
        _SESSIONS | {"body": "gru", "exclude_seen": True, "heads": [NextItemHead(cold_start=True)]},
    ),
    "towers": ("TwoTower", _TOWERS | {"item_table": True, "id_dropout": 0.0}),
    "unseen towers": ("TwoTower", _TOWERS | {"exclude_seen": True}),
}
"""Models whose steps draw nothing at random, so that they equal one process's."""
RANDOM = {
    "DLRM": ("DLRM", _RANKER | {"dropout": 0.2}),
    "sampled": (
        "NextItem",
        _SESSIONS | {"heads": [NextItemHead(**_SAMPLED, sparse=True, cold_start=True)], "item_table": True},
    ),
    "replaced": ("NextItem", _SESSIONS | {"objective": "replaced", "heads": [NextItemHead(**_SAMPLED)]}),
    "sampled towers": ("TwoTower", _TOWERS | _SAMPLED | {"item_table": True, "context": ["user"]}),
}
"""Models that are compared with replicated ones on the same ranks, which draw the same numbers."""
RECOMMENDING = [name for name, (kind, _) in EXACT.items() if kind in ("NextItem", "TwoTower")]
RESUMED, KILLED = ["DLRM", "next item"], "towers"


class Interruption(Exception):
    pass


@contextmanager
def small_and_exact():
    """The tests' tables take several blocks, and a GPU multiplies in float32."""
    with (
        patch("headrace.training.parallel.sharding._MIN_ROWS_OF_FEATURE", 10),
        patch("headrace.models.next_item.log_sums.ROWS_AT_ONCE", 32),
        patch("headrace.models.next_item.items._ITEMS_AT_ONCE", 8),
        patch("headrace.training.step._has_bfloat16", lambda device: False),
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
    ):
        yield


@cache
def workflow_in(folder):
    return hr.Workflow.load(folder)


class Case:
    """One model, with its data in `folder`."""

    def __init__(self, folder, device, kind, arguments):
        self.device, self.kind, self.arguments = device, kind, arguments
        self.data = folder / ("sessions" if kind in ("NextItem", "TwoTower") else "clicks")
        self.workflow = workflow_in(self.data / "workflow")

    def raw(self, part):
        return hr.Dataset(self.data / part, device=self.device)

    def features(self, part, workflow=None):
        return (workflow or self.workflow).transform(self.raw(part))

    def trainer(self, *, table_device=None, seed=0, **settings):
        schema, arguments = self.workflow.output_schema, dict(self.arguments)
        if arguments.pop("item_table", False):
            arguments["item_table"] = self.features("items", workflow_in(self.data / "item workflow"))
        if self.kind == "TwoTower":
            schema = schema.select(["item", *arguments.get("context", ())])
        elif self.kind == "NextItem":
            schema = schema.select(["item", "page", "user", *["bought"] * (len(arguments["heads"]) - 1)])
        torch.manual_seed(seed)
        model = getattr(hr.models, self.kind)(schema, **arguments, table_device=table_device)
        # Which rows share a step depends on the number of ranks, unless a step takes all of them.
        usual = {"epochs": EPOCHS, "batch_size": 2000, "optimization": hr.Optimization(clip_norm=0.05)}
        return hr.Trainer(model, device=self.device, **usual | settings)

    def fit(self, trainer, **arguments):
        trainer.fit(self.features("train"), valid=self.features("valid"), **arguments)
        return {"history": trainer.history, "weights": whole_weights(trainer.model)}

    def fit_and_go_on(self, **settings):
        """The second fit and the last evaluation have one row, so the other ranks have none."""
        trainer = self.trainer(**settings)
        first = self.fit(trainer)
        trainer.fit(self.features("one row"))
        last = {"one row": trainer.evaluate(self.features("one row")), "then": whole_weights(trainer.model)}
        return trainer, first | last

    def leave_checkpoint(self, folder, **settings):
        trainer = self.trainer(checkpoint_dir=folder, checkpoint_steps=SAVE_AT_STEP, **settings)
        steps, weight = iter(range(SAVE_AT_STEP)), next(p for p in trainer.model.parameters() if p.dim() == 1)

        def interrupt(gradient):
            if next(steps, None) is None:
                raise Interruption

        weight.register_hook(interrupt)
        with suppress(Interruption):
            self.fit(trainer)

    def resume(self, folder, **settings):
        trainer = self.trainer(checkpoint_dir=folder, **settings)
        return self.fit(trainer, resume=True) | {"rows": trainer.timings.rows}

    def batch(self):
        """This rank's share of the training rows."""
        with hr.Loader(self.features("train"), 2000) as loader:
            (batch,) = loader
        return batch

    def gradients(self, model, *, in_bfloat16=False):
        model.train().zero_grad()
        with torch.autocast(self.device.type, torch.bfloat16, in_bfloat16):
            loss = model.losses(self.batch()).sum()
        loss.backward()
        return loss.item(), {name: each.grad.cpu() for name, each in model.named_parameters()}

    def requests(self, recommender, rank):
        """Each rank has other rows and filters, and one filter leaves too few items."""
        rows = pq.read_table(self.data / "valid").slice(0, 9 * rank)
        filters = [{}, {"block": range(0, 60, 2)}, {"allow": [1, 4, 7, 58]}][min(rank, 2)]
        calls = [{"top_k": 5}, {"top_k": 100, "exclude_seen": True}]
        found = [recommender.predict(rows, **call, **filters) for call in calls]
        return [each.to_pydict() for each in found]


def whole_weights(model):
    return {name: each.cpu().clone() for name, each in joined(model, model.state_dict()).items()}


def searches(rank):
    """Vectors, the first item, and this rank's arguments. Small whole numbers make many exact ties."""
    for count, first, k in [(1, 0, 3), (5, 3, 4), (300, 3, 7), (5000, 1, 20)]:
        vectors = torch.randint(-2, 3, (count, 4), generator=torch.Generator().manual_seed(count)).float()
        random, rows = torch.Generator().manual_seed(rank), 20 * rank
        queries = torch.randint(-2, 3, (rows, 4), generator=random).float()
        allowed = None if rank == 1 else torch.rand(count, generator=random) < 0.6
        excluded = Ragged(torch.randint(count, (2 * rows,), generator=random), 2 * torch.arange(rows + 1))
        boosts = Boosts(torch.randint(-1, count, (rows, 1), generator=random), torch.full((rows, 1), 3.0))
        yield vectors, first, queries, k, allowed, excluded, boosts


def searched(this):
    for vectors, first, queries, k, allowed, excluded, boosts in searches(this.rank):
        own = vectors[this.rank :: this.world_size].to(this.device)
        found = ShardedIndex(own, RowShard(len(vectors), this.rank, this.world_size), first).top_k(
            queries.to(this.device),
            k,
            allowed=None if allowed is None else allowed.to(this.device),
            excluded=Ragged(excluded.values.to(this.device), excluded.offsets.to(this.device)),
            boosts=Boosts(*(each.to(this.device) for each in boosts)),
        )
        yield [each.tolist() for each in found]


def from_recipes(device, folder):
    events, items = shop(30, seed=0)
    arguments = {"item": "item_id", "time": "time", "epochs": 1, "device": device, "shard_tables": True}
    of_towers = {"width": 8, "items": items, "out": folder / "retrieval"}
    return events, {
        "next item": hr.train_next_item(
            events, session="user_id", width=8, out=folder / "next item", **arguments
        ),
        "retrieval": hr.train_retrieval(events, user="user_id", temperature=0.1, **of_towers, **arguments),
    }


def refusal(work):
    try:
        work()
    except hr.HeadraceError as error:
        return str(error)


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


@contextmanager
def peak_bytes(peaks, name, device):
    """On the host, pages of files do not count: the system takes them back when it needs to."""

    def held():
        if device.type == "cuda":
            return torch.cuda.memory_allocated(device)
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    def watch():
        while not done.wait(0.005):
            peaks[name] = max(peaks[name], held() - before)

    before, done, peaks[name] = held(), threading.Event(), 0
    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


def memory_of_large_tables(folder, device):
    raw, peaks = hr.Dataset(pa.table({"id": range(200), "click": [0, 1] * 100}), device=device), {}
    graph = (["id"] >> hr.ops.HashBucket(LARGE_IDS)) + (["click"] >> hr.ops.AddTags(["target"]))
    workflow = hr.Workflow(graph).fit(raw)
    with peak_bytes(peaks, "train and save", device):
        model = hr.models.DLRM(workflow.output_schema, width=LARGE_WIDTH, table_device="meta")
        trainer = hr.Trainer(
            model, epochs=1, device=device, shard_tables=True, checkpoint_dir=folder / "large"
        )
        trainer.fit(workflow.transform(raw))
        hr.Recommender(workflow, model).save(folder / "large run")
    with peak_bytes(peaks, "load", device):
        hr.Recommender.load(folder / "large run", device=device, shard_tables=True)
    return peaks


def on_many_ranks(folder, this):
    report, device = {"searches": list(searched(this))}, this.device
    for name, (kind, arguments) in EXACT.items():
        case = Case(folder, device, kind, arguments)
        # Rank 0's first weights count, as they do for a replicated model.
        trainer, report[name] = case.fit_and_go_on(shard_tables=True, seed=this.rank)
        report[name]["shapes"] = {n: trainer.model.get_parameter(n).shape for n in shards_of(trainer.model)}
        hr.Recommender(case.workflow, trainer.model).save(folder / f"sharded {name}")
        loaded = hr.Recommender.load(folder / f"plain {name}", device=device, shard_tables=True)
        if name in RECOMMENDING:
            report[name]["requests"] = case.requests(loaded, this.rank)
            report[name]["gradients"] = case.gradients(loaded.model)
            report[name]["rounded loss"] = case.gradients(loaded.model, in_bfloat16=True)[0]
        if name in RESUMED:
            for part in ("train", "one row"):
                loaded.predict_to_parquet(case.raw(part), folder / f"{name} of {part}")
            case.leave_checkpoint(folder / f"sharded checkpoints of {name}", shard_tables=True)
            drawn = case.trainer(table_device="meta", shard_tables=True)
            report[name]["drawn"] = whole_weights(drawn.model)
            grown = workflow_in(case.data / "grown workflow")
            trainer.model.grow(grown.output_schema)
            report[name]["grown"] = whole_weights(trainer.model)
            report[name]["later"] = trainer.fit(case.features("later", grown))
    rows = pq.read_table(case.data / "valid")
    report["refusals"] = {
        "top_k": refusal(lambda: loaded.predict(rows, top_k=1 + this.rank)),
        "item_vectors": refusal(loaded.item_vectors),
        "with_items": refusal(lambda: loaded.with_items({"item": [99]})),
        "with_index": refusal(loaded.with_index),
    }
    report["memory"] = memory_of_large_tables(folder, device)
    return report


def on_two_ranks(folder, this):
    report, device = {}, this.device
    small_steps = {"epochs": 1, "batch_size": 40, "optimization": hr.Optimization(accumulation=2)}
    for name, (kind, arguments) in RANDOM.items():
        case = Case(folder, device, kind, arguments)
        report[name] = [case.fit_and_go_on(shard_tables=each, **small_steps)[1] for each in (True, False)]
    for name in RESUMED:
        report[f"resumed {name}"] = Case(folder, device, *EXACT[name]).resume(
            folder / f"sharded checkpoints of {name}", table_device="meta", shard_tables=True
        )
    report["killed"] = Case(folder, device, *EXACT[KILLED]).resume(folder / "killed", shard_tables=True)
    events, trained = from_recipes(device, folder)
    for name, recommender in trained.items():
        report[f"recipe {name}"] = {
            "sharded": list(shards_of(recommender.model)),
            "weights": whole_weights(recommender.model),
        }
    limit = f"{1 + this.rank}GB"
    report["evaluated"] = recommender.evaluate(events[-50:], history=events[:-50], memory_limit=limit)["test"]
    plain = hr.Recommender.load(folder / "next item", device="cpu")
    later = shop(10, seed=1)[0]
    updates = [plain.update(later, force=True, device=device, shard_tables=each) for each in (True, False)]
    report["updated"] = [whole_weights(each.model) for each in updates]
    if device.type == "cpu" and find_spec("torchrec"):
        case = Case(folder, device, *EXACT["DLRM"])
        own = hr.Recommender(case.workflow, OwnModel(case.workflow.output_schema).sharded())
        own.predict_to_parquet(case.raw("train"), folder / "own scores")
    return report


if __name__ == "__main__":
    place, this = Path(sys.argv[1]), join()
    with small_and_exact():
        found = (on_two_ranks if this.world_size == 2 else on_many_ranks)(place, this)
        torch.save(found, place / f"{this.rank} of {this.world_size}.pt")
        if this.world_size > 2:
            killed = Case(place, this.device, *EXACT[KILLED])
            settings = {"checkpoint_dir": place / "killed", "checkpoint_steps": SAVE_AT_STEP}
            with ending_in_a_save(2, by_signal=True):
                killed.fit(killed.trainer(shard_tables=True, **settings))
