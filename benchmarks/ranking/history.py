"""Attention over a user's earlier items beside their mean, on public logs and over several seeds.

Each event is a positive, and has one negative whose item is drawn by popularity, so that only taste
tells them apart. The features are the item and the user's 50 latest items. Attention wins on a log if
its worst seed beats the mean's best by more than either's range. The exit status is 1 if it wins on none.
"""

import argparse
import itertools
import json
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import headrace as hr
from benchmarks.arguments import add_names
from benchmarks.ranking import samples
from benchmarks.results import add_json_flag, write_result
from headrace import ops

LENGTH = 50


def by_time(events: pd.DataFrame) -> pd.DataFrame:
    """The first 80% train, and the next 10% validate."""
    return events.assign(part=np.digitize(events.time.rank(pct=True), [0.8, 0.9]))


def by_last_events(events: pd.DataFrame) -> pd.DataFrame:
    """A user's last event tests, and the one before it validates."""
    return events.assign(part=(events.time + 2).clip(lower=0))


PROBLEMS = {
    "beauty": lambda folder: by_last_events(samples.reviews(folder)),
    "movielens": lambda folder: by_time(samples.ratings(folder)),
    "complete-journey": lambda folder: by_time(samples.of_some_users(samples.purchases(folder), 200)),
}


def encoded(events: pd.DataFrame, device: str | None) -> list[hr.Dataset]:
    """The training, validation and test rows."""
    rows = pd.concat([samples.with_negatives(own, 1, own.item) for _, own in events.groupby("part")])
    item = ["item"] >> ops.Categorify()
    history = item >> ops.History("user", "time", length=LENGTH, where="label")
    workflow = hr.Workflow(item + history + (["label"] >> ops.AddTags(["target"])))
    whole = workflow.fit_transform(hr.Dataset(rows.reset_index(drop=True), device=device))
    ends = np.searchsorted(rows.part, [0, 1, 2, 3]).tolist()
    return [whole.slice(start, stop) for start, stop in itertools.pairwise(ends)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with amazon-beauty/, ml-100k/, complete-journey/")
    add_names(parser, "--problems", PROBLEMS)
    parser.add_argument("--model", choices=["DLRM", "DCN", "MMoE"], default="DLRM")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--device")
    add_json_flag(parser)
    given, wins, results = parser.parse_args(), [], []
    for name in given.problems:
        train, valid, test = encoded(PROBLEMS[name](given.data), given.device)
        aucs: dict[str, list[float]] = {"attention": [], "mean": []}
        for seed in given.seeds:
            for pooling, own in aucs.items():
                began = time.perf_counter()
                torch.manual_seed(seed)
                model = getattr(hr.models, given.model)(
                    train.schema, history=pooling, factorization_machine=True
                )
                trainer = hr.Trainer(model, seed=seed, device=given.device)
                run = {"problem": name, "history": pooling, "seed": seed}
                run["valid_auc"] = trainer.fit(train, valid=valid)["auc"]
                own.append(trainer.evaluate(test)["auc"])
                results.append(run | {"auc": own[-1], "seconds": time.perf_counter() - began})
                write_result(given, results)
                print(json.dumps(results[-1]), flush=True)
        for pooling, own in aucs.items():
            spread = f"{min(own):.4f} to {max(own):.4f}"
            print(f"{name}, {pooling}: mean AUC {statistics.mean(own):.4f}, {spread}", flush=True)
        wins.append(min(aucs["attention"]) - max(aucs["mean"]) > max(map(np.ptp, aucs.values())))
        print(f"{name}: attention {'wins' if wins[-1] else 'does not win'}", flush=True)
    return int(not any(wins))


if __name__ == "__main__":
    sys.exit(main())
