"""The Trainer and prediction on real ranks. The tests run the same functions in one process, and compare."""

import json
import os
import shutil
import signal
import sys
from contextlib import suppress
from itertools import count
from pathlib import Path

import torch

import headrace as hr
from headrace.distributed.ranks import on_every_rank, on_first_rank

KINDS = ("DLRM", "NextItem")
TRAIN_ROWS = 401
EPOCHS, BATCH_SIZE, SAVE_EVERY, LAST_STEP = 3, 36, 4, 18


class Interruption(Exception):
    pass


class Job:
    def __init__(self, folder, kind, device):
        self.folder, self.kind, self.device = folder / kind, kind, device
        self.workflow = hr.Workflow.load(self.folder / "workflow")

    def raw(self, part):
        return hr.Dataset(self.folder / part, device=self.device)

    def features(self, part):
        return self.workflow.transform(self.raw(part))

    def model(self, dropout):
        torch.manual_seed(0)
        schema = self.workflow.output_schema
        if self.kind == "DLRM":
            return hr.models.DLRM(schema, width=4, top_layers=[8], dropout=dropout)
        heads = [hr.models.NextItemHead(), hr.models.BinaryHead("bought_max", weight=0.5)]
        return hr.models.NextItem(schema, width=8, max_length=6, dropout=dropout, heads=heads)

    def one_step(self, name, accumulation=1):
        """Its batch is all the rows, so the checkpoint's moments hold the gradient of all of them."""
        rules = hr.Optimization(accumulation=accumulation)
        settings = {"epochs": 1, "batch_size": TRAIN_ROWS, "optimization": rules, "device": self.device}
        hr.Trainer(self.model(0.0), checkpoint_dir=self.folder / name, **settings).fit(self.features("train"))

    def fit(self, name, *, fate=None, resume=False):
        """`fate` is called in the step after LAST_STEP, which is within the second epoch."""
        rules = hr.Optimization(schedule="cosine", warmup_steps=3, clip_norm=1.0, average_decay=0.8)
        trainer = hr.Trainer(
            self.model(0.2),
            epochs=EPOCHS,
            batch_size=BATCH_SIZE,
            optimization=rules,
            device=self.device,
            checkpoint_dir=self.folder / name,
            checkpoint_steps=SAVE_EVERY,
        )
        if fate:
            steps, weight = count(), next(each for each in trainer.model.parameters() if each.dim() == 1)
            weight.register_hook(lambda _: fate() if next(steps) == LAST_STEP else None)
        trainer.fit(self.features("train"), valid=self.features("valid"), resume=resume)
        hr.Recommender(self.workflow, trainer.model).save(self.folder / f"{name} run")
        return {"history": trainer.history, "rows": trainer.timings.rows}

    def measure(self, name):
        """The weights come from the checkpoint that one process ended with."""
        trainer = hr.Trainer(self.model(0.2), checkpoint_dir=self.folder / "alone", device=self.device)
        trainer.fit(self.features("train"), valid=self.features("valid"), resume=True)
        keep = ["row"] if self.kind == "DLRM" else []
        recommender = hr.Recommender(self.workflow, trainer.model)
        recommender.predict_to_parquet(self.raw("train"), self.folder / name, keep=keep)
        valid = self.features("valid")
        return [trainer.evaluate(rows) for rows in (valid, valid.slice(0, 2))]

    def copy(self, source, target):
        on_first_rank(lambda: shutil.copytree(self.folder / source, self.folder / target))


def interrupt():
    raise Interruption


def die():
    if hr.init().rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)


def main(folder, stage):
    this, report = hr.init(), {}
    jobs = [Job(folder, kind, this.device) for kind in KINDS]
    for job in jobs:
        own = report[job.kind] = {}
        if stage == "again":
            job.copy("broken", "moved")
            own["resumed"] = job.fit("broken", resume=True)
            continue
        own["metrics"] = job.measure(f"predicted on {this.world_size}")
        job.one_step(f"step on {this.world_size}")
        job.one_step(f"step on {this.world_size} in parts", accumulation=2)
        if stage == "first":
            own["unbroken"] = job.fit("unbroken")
        else:
            own["resumed"] = job.fit("moved", resume=True)
    reports = on_every_rank(lambda: report)
    on_first_rank(lambda: (folder / f"{stage}.json").write_text(json.dumps(reports)))
    if stage == "first":
        with suppress(Interruption):
            jobs[0].fit("broken", fate=interrupt)
        jobs[1].fit("broken", fate=die)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
