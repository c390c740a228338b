"""Time a training step through the code for several ranks, with one rank, against the single-process step.

The one rank makes every collective of a step, over NCCL on a GPU. So this measures what that code costs by
itself, and says nothing of the links between GPUs. The exit status is 1 if the two end with different losses,
or if on a GPU the first takes over 1.25 times as long.
"""

import argparse
import math
import os
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from statistics import median
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import torch
import torch.distributed as dist

import headrace as hr
from benchmarks.arguments import positive
from benchmarks.criteo_shaped import CATEGORICAL, CONTINUOUS, ID_SPACES, LABEL
from benchmarks.next_item.large import sessions_of
from benchmarks.results import add_json_flag, write_result
from benchmarks.steps import WARM_UP_STEPS, rows_per_second
from headrace.distributed.ranks import leave_group

MAX_RATIO_ON_GPU = 1.25
MAX_IDS, ITEMS = 100_000, 12_000
DLRM_SHAPE = {"width": 16, "bottom_layers": (512, 256, 64), "top_layers": (512, 256), "dropout": 0.0}
# By the type of the device: DLRM's batch, which is also run at an eighth of that size, and NextItem's.
BATCH_SIZES = {"cuda": (65_536, 256), "cpu": (1024, 8)}


def clicks_of(count: int, device: torch.device) -> hr.Dataset:
    """Encoded rows of Criteo's shape, with log-uniform ids."""
    random, sizes = torch.Generator(device).manual_seed(0), [min(size, MAX_IDS) for size in ID_SPACES]
    draw = partial(torch.rand, count, generator=random, device=device)
    columns = {name: draw() for name in CONTINUOUS}
    columns |= {name: (size ** draw()).int() - 1 for name, size in zip(CATEGORICAL, sizes, strict=True)}
    columns[LABEL] = (draw() < columns[CONTINUOUS[0]]).int()
    vocabularies = {
        name: pa.array(np.arange(size, dtype=np.int32)) for name, size in zip(CATEGORICAL, sizes, strict=True)
    }
    graph = (
        (CATEGORICAL >> hr.ops.Categorify(vocabs=vocabularies))
        + (CONTINUOUS >> hr.ops.AddTags(["continuous"]))
        + ([LABEL] >> hr.ops.AddTags(["target"]))
    )
    raw = hr.Dataset(pa.table({name: each.cpu().numpy() for name, each in columns.items()}), device=device)
    return hr.Workflow(graph).fit_transform(raw)


def compare(build: Callable[[], torch.nn.Module], rows: hr.Dataset, batch_size: int, runs: int) -> dict:
    """The two take turns, so that a change in the machine's speed affects both."""
    seconds, losses = ({"single": [], "distributed": []} for _ in range(2))
    for _ in range(runs):
        for way, times in seconds.items():
            torch.manual_seed(0)
            trainer = hr.Trainer(build(), epochs=1, batch_size=batch_size, device=rows.device)
            as_a_rank = patch("headrace.training.trainer.is_alone", return_value=False)
            with as_a_rank if way == "distributed" else nullcontext():
                times.append(batch_size / rows_per_second(trainer, rows))
            losses[way].append(next(value for name, value in trainer.history[-1].items() if "loss" in name))
    ratio = median(seconds["distributed"]) / median(seconds["single"])
    is_slow = rows.device.type == "cuda" and ratio > MAX_RATIO_ON_GPU
    # On a GPU, NextItem's loss differs by up to 1% between two fits of one kind.
    failed = not math.isclose(*map(median, losses.values()), rel_tol=0.02)
    return {"seconds_per_step": seconds, "ratio": ratio, "losses": losses, "slow": is_slow, "failed": failed}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=positive, default=100, help="in a fit; default: %(default)s")
    parser.add_argument("--runs", type=positive, default=3, help="default: %(default)s")
    parser.add_argument("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    add_json_flag(parser)
    arguments = parser.parse_args()
    if arguments.steps <= WARM_UP_STEPS:
        parser.error(f"--steps must be more than {WARM_UP_STEPS}.")

    device, results = hr.init(device=arguments.device).device, []
    on_gpu, (clicks_batch, sessions_batch) = device.type == "cuda", BATCH_SIZES[device.type]
    clicks = clicks_of(arguments.steps * clicks_batch, device)
    sessions = sessions_of(arguments.steps * sessions_batch, ITEMS, str(device))
    dlrm = partial(hr.models.DLRM, clicks.schema, **DLRM_SHAPE, table_device=device)
    next_item = partial(hr.models.NextItem, sessions.schema, width=256 if on_gpu else 32, dropout=0.0)
    cases = [
        ("DLRM", dlrm, clicks, clicks_batch),
        ("DLRM", dlrm, clicks, clicks_batch // 8),
        ("NextItem", next_item, sessions, sessions_batch),
    ]
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
    group = {"backend": "nccl", "device_id": device} if on_gpu else {"backend": "gloo"}
    dist.init_process_group(**group, store=dist.HashStore(), rank=0, world_size=1)
    for model, build, rows, batch_size in cases:
        result = compare(build, rows.slice(0, arguments.steps * batch_size), batch_size, arguments.runs)
        results.append({"model": model, "batch_size": batch_size, "backend": dist.get_backend(), **result})
        single, distributed = (1e3 * median(each) for each in result["seconds_per_step"].values())
        print(
            f"{model}, batches of {batch_size:,}: {single:.2f} ms alone and {distributed:.2f} ms as a rank, "
            f"{result['ratio']:.2f}x{'  SLOW' * result['slow']}{'  WRONG' * result['failed']}",
            flush=True,
        )
        write_result(arguments, results)
    leave_group()
    return int(any(result["slow"] or result["failed"] for result in results))


if __name__ == "__main__":
    sys.exit(main())
