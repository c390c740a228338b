"""Trainers on two ranks that differ. The tests run the fits in one process too, and compare."""

import json
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from torch import nn

import headrace as hr
from headrace import ops
from headrace.distributed.ranks import on_every_rank, on_first_rank

ROWS = 200_000
SMALL_ROWS = 8


def labelled(raw):
    return hr.Workflow(["row", "x"] + (["y"] >> ops.AddTags(["target"]))).fit_transform(raw)


def numbered(rows):
    return pa.table({"row": np.arange(rows), "x": np.linspace(-1, 1, rows), "y": np.arange(rows) % 2})


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.bias, self.seen = nn.Parameter(torch.zeros(())), np.zeros(ROWS, np.int64)

    def forward(self, batch):
        np.add.at(self.seen, batch["row"].cpu().numpy(), 1)
        return self.bias.expand(batch.num_rows)


class Tempered(Counting):
    def __init__(self, temperature, rank):
        super().__init__()
        self.rank, self.temperature = rank, temperature


def times_seen(folder, device, memory_limit, **settings):
    """For a fit and then an evaluation, the distinct numbers of times that a row was seen on all ranks."""
    data = labelled(hr.Dataset(folder / "rows.parquet", device=device, memory_limit=memory_limit))
    trainer, report = hr.Trainer(Tempered(1, hr.init().rank), device=device, **settings), []
    for run in (trainer.fit, trainer.evaluate):
        trainer.model.seen[:] = 0
        run(data)
        report.append(np.unique(sum(on_every_rank(lambda: trainer.model.seen))).tolist())
    return report


class PartlyUsed(nn.Module):
    """Each step has all the rows, so it is the same step on any number of ranks."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterDict(
            {name: torch.ones(1, 1) for name in ("always", "never", "one_row", "first_step")}
        )
        self.tables = nn.ModuleDict(
            {
                name: nn.Embedding.from_pretrained(torch.ones(2, 1), freeze=False, sparse="sparse" in name)
                for name in ("dense_never", "sparse_never", "dense_one_row", "sparse_one_row")
            }
        )
        self.steps = 0

    def forward(self, batch):
        logits = self.weights["always"][0] * batch["x"].float()
        if self.steps == 0:
            logits = logits + self.weights["first_step"][0]
        if (is_the_row := batch["row"] == 3).any():
            first = batch["row"].new_zeros(())
            extra = self.tables["dense_one_row"](first) + self.tables["sparse_one_row"](first)
            logits = logits + is_the_row * (self.weights["one_row"][0] + extra)
        self.steps += 1
        return logits


def partly_used_weights(device):
    data, model = labelled(hr.Dataset(numbered(SMALL_ROWS), device=device)), PartlyUsed()
    rules = hr.Optimization(weight_decay=0.5, clip_norm=0.1)
    hr.Trainer(
        model, epochs=4, batch_size=SMALL_ROWS, learning_rate=0.1, optimization=rules, device=device
    ).fit(data)
    return {name: weight.flatten().tolist() for name, weight in model.named_parameters()}


def refusals(folder, device, rank):
    """By what differs on rank 1, the error that this rank gets."""
    raw = hr.Dataset(numbered(SMALL_ROWS).append_column("item", [[[1, 2, 3]] * SMALL_ROWS]), device=device)
    outputs = (["row", "item"] >> ops.Categorify()) + (["y"] >> ops.AddTags(["target"]))
    data = hr.Workflow(outputs).fit_transform(raw)
    filled = [hr.Workflow(outputs + (["x"] >> ops.FillMissing(value))).fit_transform(raw) for value in (0, 1)]
    items = [
        hr.Workflow((["size"] >> ops.AddTags(["continuous"])) + "item").fit_transform(
            hr.Dataset(pa.table({"item": [3, 4], "size": sizes}), device=device)
        )
        for sizes in ([1.0, 2.0], [2.0, 1.0])
    ]
    # Reading an item table is left to each rank.
    described = [hr.models.NextItem(data.schema, width=8, item_table=table) for table in items]

    def trainer(model=None, **settings):
        return hr.Trainer(model or hr.models.DLRM(data.schema), device=device, **settings)

    def next_item():
        return hr.models.NextItem(data.schema, width=8)

    frozen = hr.models.DLRM(data.schema)
    frozen.embedding.requires_grad_(rank == 0)
    jobs = {
        "seed": lambda: trainer(seed=rank).fit(data),
        "epochs": lambda: trainer(epochs=2 if rank else None).fit(data),
        "clip_norm": lambda: trainer(optimization=hr.Optimization(clip_norm=1.0 + rank)).fit(data),
        "valid": lambda: trainer().fit(data, valid=data if rank else None),
        "resume": lambda: trainer(checkpoint_dir=folder / "unused").fit(data, resume=rank == 1),
        "checkpoint_dir": lambda: trainer(checkpoint_dir=folder / "unused" if rank else None).fit(data),
        "shard_tables": lambda: trainer(shard_tables=rank == 1),
        "the call": lambda: trainer().evaluate(data) if rank else trainer().fit(data),
        "ks=(6,)": lambda: trainer(next_item(), evaluation=hr.Evaluation(ks=[5 + rank])).fit(data),
        "by_popularity=True": lambda: trainer(next_item()).evaluate(
            data, evaluation=hr.Evaluation(by_popularity=rank == 1)
        ),
        "dropout": lambda: trainer(hr.models.DLRM(data.schema, dropout=rank / 2)).fit(data),
        "the class": lambda: trainer(hr.models.DCN(data.schema) if rank else None).fit(data),
        "Dropout(p=0.5": lambda: trainer(nn.Sequential(Counting(), nn.Dropout(rank / 2))).fit(data),
        "attribute temperature": lambda: trainer(Tempered(1 + rank, rank)).fit(data),
        "embedding.table.weight": lambda: trainer(frozen).fit(data),
        "item table's 'size'": lambda: trainer(described[rank]).fit(data),
        "slice": lambda: trainer().fit(data.slice(rank, rank + 4)),
        "FillMissing": lambda: trainer().fit(filled[rank]),
    }
    errors = {}
    for name, job in jobs.items():
        try:
            job()
            errors[name] = "no error"
        except hr.HeadraceError as error:
            errors[name] = str(error)
    return errors


def main(folder):
    this = hr.init()
    report = {
        "weights": partly_used_weights(this.device),
        "refusals": refusals(folder, this.device, this.rank),
        "small first": times_seen(
            folder, this.device, ["8MB", "1GB"][this.rank], epochs=1, batch_size=20_000
        ),
        "small second": times_seen(
            folder, this.device, ["1GB", "8MB"][this.rank], epochs=2, batch_size=20_000
        ),
        "default batch": times_seen(folder, this.device, ["1GB", "2MB"][this.rank], epochs=1),
    }
    reports = on_every_rank(lambda: report)
    on_first_rank(lambda: (folder / "report.json").write_text(json.dumps(reports)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
