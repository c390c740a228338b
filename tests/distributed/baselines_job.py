"""Fits each baseline from raw events, and reports what every rank has."""

import json
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa

import headrace as hr
from headrace import ops
from headrace.distributed.ranks import on_every_rank
from headrace.distributed.world import current_world
from headrace.tasks.baselines import BASELINES, fit_baseline


def fitted(device):
    random = np.random.default_rng(0)
    users = random.integers(401, size=4000)
    items, targets = users % 5 * 6 + random.integers(12, size=(2, len(users)))
    events = pa.table({"user": users, "item": items, "target": targets, "weight": random.random(len(users))})
    encoded = ([["item", "target"]] >> ops.Categorify()) + ["user", "weight"]
    workflow = hr.Workflow(encoded >> ops.Groupby("user") >> ops.Rename({"target_list": "target_items"}))
    rows = workflow.fit_transform(hr.Dataset(events, device=device))
    report = {}
    for name in BASELINES:
        model = fit_baseline(name, rows, item="item_list", weight="weight_list", valid=rows)
        tensors = {key: each.flatten().tolist() for key, each in model.state_dict().items()}
        report[name] = tensors | model.settings | hr.Trainer(model, device=device).evaluate(rows)
    return report


def refusal(device):
    """Only the second rank has too little memory."""
    lists = pa.table({"item": np.arange(3000).reshape(-1, 3).tolist()})
    dataset = hr.Dataset(lists, device=device, memory_limit="50MB" if current_world().rank else "1GB")
    try:
        fit_baseline("ease", hr.Workflow(["item"] >> ops.Categorify()).fit_transform(dataset), item="item")
    except hr.HeadraceError as error:
        return str(error)
    return ""


if __name__ == "__main__":
    hr.init()
    own = {"fitted": fitted(None), "refusal": refusal(None)}
    reports = on_every_rank(lambda: own)
    if current_world().rank == 0:
        Path(sys.argv[1]).write_text(json.dumps(reports))
