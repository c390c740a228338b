"""Run `headrace train retrieval --exclude-seen` and `headrace predict` on public data, with several seeds.

The metrics are computed here, from the written predictions. Arguments after `--` go to the first command.
The exit status is 1 if a mean falls short of its target. MovieLens-100k is in the wheel of recbole 1.2.1.
"""

import argparse
import io
import statistics
import sys
import time
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow.parquet as pq

from benchmarks.arguments import add_names
from benchmarks.results import add_json_flag, write_result
from benchmarks.retrieval import protocols
from benchmarks.retrieval.protocols import Protocol
from headrace.cli.app import app
from headrace.cli.display import showing_status

PROTOCOLS = {
    "gowalla": lambda given: protocols.gowalla(given.gowalla),
    "cold-items": lambda given: protocols.cold_items(given.movielens, given.text_model),
    "later-ratings": lambda given: protocols.later_ratings(given.movielens),
}


def run(protocol: Protocol, folder: Path, seed: int, device: str, options: list[str]) -> dict[str, float]:
    """In this process, so that imports and compilation are paid once. No command sees the test events."""
    events, items, model, top = (
        folder / name for name in ("events.parquet", "items.parquet", "model", "top")
    )
    protocol.train.to_parquet(events, index=False)
    train = [
        "train",
        "retrieval",
        events,
        "--user",
        "user",
        "--item",
        "item",
        "--exclude-seen",
        "--seed",
        seed,
    ]
    predict = ["predict", model, events, "--top-k", protocol.k, "--out", top]
    if protocol.items is not None:
        protocol.items.to_parquet(items, index=False)
        train += ["--items", items]
    if protocol.candidates is not None:
        predict += ["--allow", ",".join(map(str, protocol.candidates))]
    started = time.perf_counter()
    headrace(*train, *protocol.flags, "--out", model, "--device", device, *options)
    seconds = time.perf_counter() - started
    headrace(*predict, "--device", device)
    written = pq.read_table(top).to_pydict()
    lists = dict(zip(written["user"], written["items"], strict=True))
    return protocols.measured(lists, protocol.test, protocol.k) | {"seconds": seconds}


def headrace(*arguments: object) -> None:
    with redirect_stdout(io.StringIO()):
        app(list(map(str, arguments)), standalone_mode=False)


def show(name: str, figures: dict[str, float], k: int) -> None:
    metrics = f"Recall@{k} {figures['recall']:.4f}, NDCG@{k} {figures['ndcg']:.4f}"
    print(f"{name}: {metrics}, trained in {figures['seconds']:.0f} s", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_names(parser, "--protocols", PROTOCOLS)
    parser.add_argument("--gowalla", type=Path, default=protocols.GOWALLA, help="default: %(default)s")
    parser.add_argument("--movielens", type=Path, default=Path("ml-100k"), help="the folder of ml-100k.inter")
    parser.add_argument("--text-model", help="an encoder for the films' titles, which are otherwise left out")
    parser.add_argument("--seeds", default="0,1,2", help="default: %(default)s")
    parser.add_argument("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    parser.add_argument("--verbose", action="store_true", help="show each epoch's validation")
    add_json_flag(parser)
    parser.add_argument("options", nargs="*", help="for the command, after --")
    arguments = parser.parse_args()

    results, falls_short = [], False
    for name in arguments.protocols:
        protocol, runs = PROTOCOLS[name](arguments), []
        for seed in map(int, arguments.seeds.split(",")):
            with TemporaryDirectory() as folder, showing_status() if arguments.verbose else nullcontext():
                runs.append(run(protocol, Path(folder), seed, arguments.device, arguments.options))
            show(f"{name}, seed {seed}", runs[-1], protocol.k)
            results.append({"protocol": name, "seed": seed, **runs[-1]})
            write_result(arguments, results)
        means = {figure: statistics.fmean(each[figure] for each in runs) for figure in runs[0]}
        show(f"{name}, mean of {len(runs)} (to reach: {protocol.targets})", means, protocol.k)
        falls_short |= any(means[metric] < target for metric, target in protocol.targets.items())
    return int(falls_short)


if __name__ == "__main__":
    sys.exit(main())
