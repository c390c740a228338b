"""The Trainer and prediction on real ranks. The tests run the same functions in one process, and compare."""

import os
import shutil
import signal
import sys
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from unittest.mock import patch

import torch
from torch import nn

import headrace as hr
from headrace.distributed.ranks import on_first_rank
from headrace.distributed.world import current_world
from headrace.kernels.adagrad import RowGradients
from headrace.training import checkpoint_blocks, checkpoints, table_gather
from tests.distributed.launching import join
from tests.tasks.test_contract import CASES
from tests.training.recorded_graphs import counting_replays

# Neither 2 nor 4 ranks divide the rows.
TRAIN_ROWS, BATCH_SIZE = 401, 72
EPOCHS, SAVE_EVERY, SAVES_BEFORE_FATE = 3, 4, 2
HEADS = [hr.models.NextItemHead(), hr.models.BinaryHead("bought_max", weight=0.5)]


class Custom(nn.Module):
    """It has a sparse table, a parameter that only the first row uses, and one that no row does."""

    def __init__(self, schema, dropout):
        super().__init__()
        self.users = nn.Embedding(schema["user_id"].cardinality, 1, sparse=True)
        self.first, self.unused = nn.Parameter(torch.ones(2, 2)), nn.Parameter(torch.ones(2, 2))

    def forward(self, batch):
        logits = self.users(batch["user_id"].long()).squeeze(1)
        is_first = batch["row"] == 0
        return logits + is_first * self.first.sum() if is_first.any() else logits


# The data and the model of each kind.
KINDS = {
    "DLRM": (
        "clicks",
        lambda schema, dropout: hr.models.DLRM(schema, width=4, top_layers=[8], dropout=dropout),
    ),
    "DCN": (
        "clicks",
        lambda schema, dropout: hr.models.DCN(schema, width=4, top_layers=[8], dropout=dropout),
    ),
    "MMoE": (
        "clicks",
        lambda schema, dropout: hr.models.MMoE(
            schema, labels="click", regression="spent", width=4, top_layers=[8], dropout=dropout
        ),
    ),
    "Custom": ("clicks", Custom),
    "NextItem": (
        "sessions",
        lambda schema, dropout: hr.models.NextItem(
            schema, width=8, max_length=6, dropout=dropout, heads=HEADS
        ),
    ),
    "TwoTower": ("histories", lambda schema, dropout: hr.models.TwoTower(schema, width=8)),
}
IN_DEPTH = ("DLRM", "NextItem")
# The rows and the batch size. Where that gives each of two ranks one row, an epoch ends in an empty batch.
GRAPHED = {"DLRM": (61, 10), "MMoE": (13, 2), "NextItem": (13, 2)}


class Interruption(Exception):
    pass


class Job:
    def __init__(self, folder, kind, device):
        self.folder, self.data, self.kind, self.device = folder / kind, folder / KINDS[kind][0], kind, device
        self.workflow = hr.Workflow.load(self.data / "workflow")
        self.train, self.valid = (self.workflow.transform(self.raw(part)) for part in ("train", "valid"))

    def raw(self, part):
        return hr.Dataset(self.data / part, device=self.device)

    def model(self, dropout):
        torch.manual_seed(0)
        return KINDS[self.kind][1](self.workflow.output_schema, dropout)

    def one_step(self, name, accumulation=1):
        """Its batch is all the rows, so the checkpoint's moments hold the gradient of all of them."""
        rules = hr.Optimization(accumulation=accumulation)
        settings = {"epochs": 1, "batch_size": TRAIN_ROWS, "optimization": rules, "device": self.device}
        hr.Trainer(self.model(0.0), checkpoint_dir=self.folder / name, **settings).fit(self.train)

    def fit(self, name=None, *, dropout=0.2, rows=None, **settings):
        """With a `name` it saves checkpoints, and goes on from one if there is one."""
        rules = hr.Optimization(
            schedule="cosine", warmup_steps=3, clip_norm=1.0, average_decay=0.8, weight_decay=0.1
        )
        saving = {"checkpoint_dir": self.folder / name, "checkpoint_steps": SAVE_EVERY} if name else {}
        settings = {"epochs": EPOCHS, "batch_size": BATCH_SIZE, "optimization": rules} | saving | settings
        trainer = hr.Trainer(self.model(dropout), device=self.device, **settings)
        trainer.fit(self.train.slice(0, rows) if rows else self.train, valid=self.valid, resume=bool(name))
        weights = {name: each.cpu() for name, each in trainer.model.state_dict().items()}
        return {"history": trainer.history, "rows": trainer.timings.rows, "weights": weights}

    def fit_in_whole_batches(self, name):
        """Each step takes all the rows, so that any number of ranks take the same steps."""
        steps = 2 if name else None
        return self.fit(
            name, dropout=0.0, epochs=4, batch_size=TRAIN_ROWS, checkpoint_steps=steps, patience=4
        )

    def fit_three_rows(self):
        """One of four ranks has none."""
        return self.fit(dropout=0.0, rows=3, epochs=2)

    def fit_few_rows(self):
        rows, batch_size = GRAPHED[self.kind]
        return self.fit(dropout=0.0, rows=rows, batch_size=batch_size, epochs=2)

    def fit_with_graphs(self):
        """Gradients travel as a GPU sends them. The result has the number of `replays` of each graph."""
        with (
            counting_replays(self.device) as replays,
            patch.object(table_gather, "_compacted", lambda gradients, dtype: gradients),
        ):
            result = self.fit_few_rows()
        return result | {"replays": [replays.count(graph) for graph in dict.fromkeys(replays)]}

    def measure(self, name):
        """The weights come from the checkpoint that one process ended with."""
        trainer = hr.Trainer(self.model(0.2), checkpoint_dir=self.folder / "alone", device=self.device)
        trainer.fit(self.train, valid=self.valid, resume=True)
        keep = ["row"] if self.kind == "DLRM" else []
        recommender = hr.Recommender(self.workflow, trainer.model)
        recommender.predict_to_parquet(self.raw("train"), self.folder / name, keep=keep)
        return [trainer.evaluate(rows) for rows in (self.valid, self.valid.slice(0, 2))]

    def copy(self, source, target):
        on_first_rank(lambda: shutil.copytree(self.folder / source, self.folder / target))


@contextmanager
def ending_in_a_save(number, *, by_signal=False):
    """The last rank fails or dies in the save of that number, from 1, when it has written its files."""
    write, saves, world = checkpoints.Checkpoints._write_files, count(1), current_world()

    def write_and_end(*arguments):
        written = write(*arguments)
        if next(saves) == number and world.rank == world.size - 1:
            if by_signal:
                os.kill(os.getpid(), signal.SIGKILL)
            raise Interruption
        return written

    with patch.object(checkpoints.Checkpoints, "_write_files", write_and_end):
        try:
            yield
        except (Interruption, hr.HeadraceError) as error:
            if "Interruption" not in repr(error):
                raise


def fit_without_steps(device):
    """The metrics of the families that are computed at once."""
    metrics = {}
    for name in ("EASE", "TwoStage"):
        _, data, build = CASES[name]
        frame, outputs = data()
        rows = hr.Workflow(outputs).fit_transform(hr.Dataset(frame.slice(0, 101), device=device))
        torch.manual_seed(0)
        metrics[name] = hr.Trainer(build(rows.schema), device=device).fit(rows, valid=rows)
    return metrics


def table_gradients(rank, device):
    """As a GPU's lookups report them, in bfloat16 and with shared values. Rank 0 has none."""
    random = torch.Generator().manual_seed(rank)
    rows = torch.randint(-1, 5, (7 * rank,), generator=random, dtype=torch.int32)
    values = torch.randn(2 * rank, 3, generator=random).to(device)
    sources = torch.randint(max(1, len(values)), rows.shape, generator=random, dtype=torch.int32)
    pooled = RowGradients(rows.to(device), values.bfloat16() if rank else values, sources.to(device))
    plain = RowGradients(torch.arange(len(values), device=device), values)
    return {
        "pooled": pooled,
        "mixed": plain if rank == 1 else pooled,
        "unused": plain._replace(rows=plain.rows[:0], values=values[:0]),
    }


def gathered_gradients(rank, device):
    own = table_gradients(rank, device)
    gather = table_gather.TableGather(dict.fromkeys(own, torch.float32))
    with patch.object(table_gather, "_compacted", lambda gradients, dtype: gradients):
        found = gather.start(gather.prepared(own))().gradients()
    return {name: (each.values.dtype, each.expanded(torch.float32)) for name, each in found.items()}


def run(job, ranks):
    report = {}
    if job.kind in IN_DEPTH:
        report["metrics"] = job.measure(f"predicted on {ranks}")
        job.one_step(f"step on {ranks}")
        job.one_step(f"step on {ranks} in parts", accumulation=2)
        if ranks == 2:
            report["unbroken"] = job.fit("unbroken")
            with ending_in_a_save(SAVES_BEFORE_FATE + 1):
                job.fit("broken")
            job.copy("broken", "moved")
        else:
            report["three rows"] = job.fit_three_rows()
        report["resumed"] = job.fit("broken" if ranks == 2 else "moved")
    if job.kind in GRAPHED and ranks == 2:
        with patch("headrace.training.step.has_graphs", lambda device: False):
            report["launched"] = job.fit_few_rows()
        report["graphed"] = job.fit_with_graphs()
    if ranks == 4:
        report["whole batches"] = job.fit_in_whole_batches("whole batches")
    return report


def main(folder):
    """Two ranks begin, and end with a kill. Four go on."""
    this = join()
    checkpoint_blocks.MAX_FILE_BYTES = 1 << 16
    jobs = [Job(folder, kind, this.device) for kind in KINDS]
    report = {job.kind: run(job, this.world_size) for job in jobs}
    if this.world_size == 4:
        report["without steps"] = fit_without_steps(this.device)
        report["gathered"] = gathered_gradients(this.rank, this.device)
    torch.save(report, folder / f"rank {this.rank} of {this.world_size}.pt")
    for job in jobs if this.world_size == 2 else []:
        with ending_in_a_save(2, by_signal=job is jobs[-1]):
            job.fit_in_whole_batches("whole batches")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
