"""What each rank of a test job does. It reports to a JSON file, and the tests judge that."""

import atexit
import json
import os
import sys
import threading
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import headrace as hr
from headrace import ops
from headrace.distributed.ranks import on_every_rank
from tests.distributed.exchanges import run_cases
from tests.distributed.moving_table import ids_read
from tests.distributed.shared_reading import read_together

LEARNING_RATE, BATCH_SIZE, EPOCHS = 0.5, 100, 2
VALID_SLICES = {"L3": (7, 3), "one row": (1, 3), "many rows": (1001, 64)}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.items = torch.nn.Parameter(torch.zeros(40, dtype=torch.float64))
        self.slope = torch.nn.Parameter(torch.zeros(1, dtype=torch.float64))

    def forward(self, batch):
        logits = self.items[batch["item"].long()] + self.slope * batch["price"]
        return torch.nn.functional.binary_cross_entropy_with_logits(
            logits, batch["click"].double(), reduction="sum"
        )


def fitted(dataset):
    graph = (["item"] >> ops.Categorify()) + (["price"] >> ops.Normalize()) + ["row", "click"]
    return hr.Workflow(graph).fit(dataset)


def summed(device, *numbers):
    totals = torch.tensor(numbers, dtype=torch.float64, device=device)
    dist.all_reduce(totals)
    return totals.tolist()


def train(dataset, this):
    model = Model().to(this.device)
    parallel, steps = DistributedDataParallel(model), []
    loader = hr.Loader(dataset, BATCH_SIZE, shuffle=True, shuffle_window=2000)
    for _ in range(EPOCHS):
        for batch in loader:
            (rows,) = summed(this.device, batch.num_rows)
            (parallel(batch) * this.world_size / rows).backward()
            descend(model)
            steps.append(batch["row"].tolist())
    return model, {"steps": steps, "length": len(loader), "batch device": str(batch["row"].device)}


def descend(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= LEARNING_RATE * parameter.grad
    model.zero_grad()


@torch.no_grad()
def evaluate(model, loader):
    # A collective in every step hangs unless all ranks take the same steps.
    losses, rows = zip(
        *(summed(loader.device, float(model(batch)), batch.num_rows) for batch in loader), strict=True
    )
    return {"loss": sum(losses) / sum(rows), "rows": sum(rows), "steps": len(rows)}


def failure_of(work):
    try:
        work()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "no failure"


def failures(folder, raw, rank, last_rank):
    damaged = hr.Dataset(folder / "damaged")
    return {
        "fit": failure_of(lambda: fitted(damaged)),
        "to_parquet": failure_of(lambda: damaged.to_parquet(folder / "never", output_files=6)),
        "existing": failure_of(lambda: raw.to_parquet(folder / "valid")),
        "different": failure_of(lambda: fitted(raw.slice(0, 100 + rank))),
        "unsendable": failure_of(lambda: on_every_rank(lambda: sys.stdin if rank == last_rank else None)),
    }


def end(folder, this, fails):
    """If it `fails`, the last rank raises while the others wait, with a thread that never ends."""
    destroy = dist.destroy_process_group
    dist.destroy_process_group = lambda: (destroy(), (folder / f"left-{this.rank}").touch())
    atexit.register((folder / f"cleaned-{this.rank}").touch)
    dist.barrier()
    if fails and this.rank == this.world_size - 1:
        threading.Thread(target=threading.Event().wait).start()
        raise ValueError("the last rank's own error")
    dist.barrier()


def main(folder, backend, ending):
    raw = hr.Dataset(folder / "train")
    early = fitted(raw).transform(raw).to_parquet(folder / "before-init", output_files=5)
    report = {"group before init": dist.is_initialized(), "rows before init": early.num_rows}

    this = hr.init(backend=None if backend == "default" else backend)
    report |= {
        "place": [this.rank, this.world_size, int(os.environ["LOCAL_RANK"])],
        "again": hr.init() == this,
    }
    report |= {"device": str(this.device), "backend": dist.get_backend()}
    report["failures"] = failures(folder, raw, this.rank, this.world_size - 1)

    report["exchanges"] = run_cases(folder, this, failure_of)
    report["reading"] = read_together(folder, this, failure_of)
    report["table"] = ids_read(folder, this)

    workflow = fitted(raw)
    features = workflow.transform(raw)
    report["rows after init"] = features.to_parquet(folder / "after-init", file_size="10KB").num_rows
    report["features"] = features.slice(0, 300).to_arrow().to_pydict()

    model, report["training"] = train(features, this)
    report["weights"] = torch.cat(list(model.parameters())).tolist()
    valid = workflow.transform(hr.Dataset(folder / "valid"))
    report["metrics"] = {
        name: evaluate(model, hr.Loader(valid.slice(0, rows), batch_size))
        for name, (rows, batch_size) in VALID_SLICES.items()
    }

    stopped = hr.Loader(features, BATCH_SIZE, shuffle=True)
    report["seen"] = [row for batch in islice(stopped, 5) for row in batch["row"].tolist()]
    report["state"] = stopped.state_dict()
    (folder / f"report-{this.rank}.json").write_text(json.dumps(report))
    end(folder, this, ending == "fails")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
