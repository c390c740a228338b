"""The quality, training time and latency of `headrace train two-stage` with its defaults, on public data.

    python -m benchmarks.two_stage --complete-journey DIR --movielens DIR [--device cuda] [--seeds 3]

The command trains on the events before a cut, and `headrace predict` writes lists from those events. The
metrics are worked out from the written lists by a plain loop, on the events from the cut on.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pyarrow as pa

import headrace as hr
from benchmarks.results import add_json_flag, write_result
from benchmarks.retrieval.protocols import Protocol, later_ratings, measured

_REQUESTS = 200


def complete_journey(folder: Path, cut: str = "2017-12-18") -> Protocol:
    """The fortnight from `cut` is the test, and households may buy again what they have bought."""
    names = {"household_id": "user", "product_id": "item", "transaction_timestamp": "time"}
    events = pd.read_parquet(folder / "transactions.parquet", columns=list(names)).rename(columns=names)
    start = pd.Timestamp(cut)
    later = events[(events.time >= start) & (events.time < start + pd.Timedelta(days=15))]
    return Protocol(events[events.time < start], later, 10, {})


def movielens(folder: Path) -> Protocol:
    return replace(later_ratings(folder), flags=["--exclude-seen"])


def run(protocol: Protocol, folder: Path, device: str, seed: int) -> dict[str, float]:
    events, model, top = (folder / name for name in ("events.parquet", "model", "top"))
    protocol.train[["user", "item", "time"]].to_parquet(events, index=False)
    columns = ["--user", "user", "--item", "item", "--time", "time"]
    figures = {
        "training_seconds": _seconds(
            "train",
            "two-stage",
            events,
            *columns,
            *protocol.flags,
            "--seed",
            seed,
            "--device",
            device,
            "--out",
            model,
        ),
        "predicting_seconds": _seconds(
            "predict", model, events, "--top-k", 20, "--device", device, "--out", top
        ),
    }
    written = pd.read_parquet(top)
    lists = dict(zip(written["user"], map(list, written["items"]), strict=True))
    return figures | {
        "NDCG@10": measured(lists, protocol.test, 10)["ndcg"],
        "Recall@20": measured(lists, protocol.test, 20)["recall"],
        "request_seconds": _request_seconds(hr.Recommender.load(model, device=device), protocol.train),
    }


def _seconds(*arguments: object) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "headrace", *map(str, arguments)], check=True)
    return time.perf_counter() - start


def _request_seconds(recommender: hr.Recommender, events: pd.DataFrame) -> float:
    """The median time of `predict` for one user's whole history, as an Arrow table."""
    users, times = events.user.drop_duplicates().sample(frac=1, random_state=0)[:_REQUESTS], []
    for _, own in events[events.user.isin(users)].groupby("user"):
        request = pa.Table.from_pandas(own[["user", "item", "time"]], preserve_index=False)
        start = time.perf_counter()
        recommender.predict(request)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--complete-journey", type=Path, help="The folder with transactions.parquet.")
    parser.add_argument("--cut", default="2017-12-18", help="The first day of Complete Journey's test.")
    parser.add_argument("--movielens", type=Path, help="The folder with ml-100k.inter.")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seeds", type=int, default=1)
    add_json_flag(parser)
    given, protocols, results = parser.parse_args(), {}, []
    if given.complete_journey:
        protocols["Complete Journey"] = complete_journey(given.complete_journey, given.cut)
    if given.movielens:
        protocols["MovieLens-100k"] = movielens(given.movielens)
    if not protocols:
        parser.error("give --complete-journey or --movielens")
    for name, protocol in protocols.items():
        for seed in range(given.seeds):
            with tempfile.TemporaryDirectory() as folder:
                figures = run(protocol, Path(folder), given.device, seed)
            results.append({"data": name, "seed": seed, **figures})
            write_result(given, results)
            shown = "; ".join(f"{figure} {value:.4g}" for figure, value in figures.items())
            print(f"{name}, seed {seed}: {shown}", flush=True)


if __name__ == "__main__":
    main()
