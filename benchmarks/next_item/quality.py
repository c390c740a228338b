"""Run `headrace train next-item` on Beauty or Diginetica with several seeds, and compare with the papers.

Beauty holds out each user's last item, and excludes seen items. Diginetica has SR-GNN's split, as train,
valid and test.parquet with the columns session, item and position, and allows seen items.
Arguments after `--` go to that command. The exit status is 1 if item ids alone fall short of the target.
"""

import io
import json
import statistics
import sys
import time
from contextlib import nullcontext, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow.csv
import pyarrow.parquet as pq

from benchmarks.arguments import add_names
from benchmarks.next_item import beauty
from benchmarks.results import write_result
from headrace.cli.app import app
from headrace.cli.display import showing_status

INPUTS = ("ids", "attributes")


@dataclass(frozen=True)
class Protocol:
    """A data set's folder and metrics, their published values, and which of those is the target."""

    folder: str
    metrics: tuple[str, str]
    published: dict[str, tuple[float, float]]
    target: str


PROTOCOLS = {
    "beauty": Protocol(
        "amazon-beauty",
        ("hr@10", "ndcg@10"),
        {
            "SASRec, one negative": (0.0605, 0.0318),
            "BERT4Rec, tuned": (0.0730, 0.0406),
            "SASRec, sampled softmax": (0.0921, 0.0531),
            "HSTU": (0.0945, 0.0543),
            "BSARec": (0.1008, 0.0611),
        },
        "SASRec, sampled softmax",
    ),
    "diginetica": Protocol(
        "diginetica-sessions",
        ("hr@20", "mrr@20"),
        {"SR-GNN": (0.5073, 0.1759), "GCE-GNN": (0.5422, 0.1904)},
        "GCE-GNN",
    ),
}


def data_options(arguments, folder: Path) -> list:
    """The command's options that name the data. Beauty is first written to `folder`."""
    data = arguments.data
    if arguments.dataset == "diginetica":
        held_out = ["--valid", data / "valid.parquet", "--test", data / "test.parquet"]
        return [data / "train.parquet", *held_out, "--session", "session", "--time", "position"]
    pyarrow.csv.write_csv(beauty.events(data, arguments.users), folder / "events.csv")
    if "attributes" in arguments.inputs:
        pq.write_table(beauty.attributes(data), folder / "items.parquet")
    return [folder / "events.csv", "--session", "user", "--time", "time", "--exclude-seen"]


def train(folder: Path, inputs: str, seed: int, options: list, metrics: tuple[str, str]) -> dict:
    """In this process, so that imports and compilation are paid once. Its tables are not shown."""
    out = folder / f"{inputs}-{seed}"
    line = ["train", "next-item", "--item", "item", "--out", out, "--seed", seed]
    line += ["--items", folder / "items.parquet"] if inputs == "attributes" else []
    started = time.perf_counter()
    with redirect_stdout(io.StringIO()):
        app([*map(str, [*line, *options])], standalone_mode=False)
    run = json.loads((out / "metrics.json").read_text())
    run |= {"inputs": inputs, "seed": seed, "seconds": time.perf_counter() - started}
    figures = ", ".join(f"{metric} {run['valid'][metric]:.4f}" for metric in metrics)
    print(f"{inputs}, seed {seed}: valid {figures}, in {run['seconds']:.0f} s", flush=True)
    return run


def show(name: str, figures: list[float | None]) -> None:
    print(f"{name:<36}" + "".join(f"{'' if each is None else f'{each:.4f}':>15}" for each in figures))


def main() -> int:
    parser = beauty.parser(__doc__)
    parser.add_argument("--dataset", choices=PROTOCOLS, default="beauty", help="default: %(default)s")
    parser.add_argument("--seeds", default="0,1,2", help="default: %(default)s")
    parser.add_argument("--verbose", action="store_true", help="show each epoch's validation")
    parser.add_argument("--validation-only", action="store_true", help="hide the test figures, for tuning")
    add_names(parser, "--inputs", INPUTS)
    parser.add_argument("options", nargs="*", help="for the command, after --")
    arguments = parser.parse_args()
    protocol = PROTOCOLS[arguments.dataset]
    if arguments.data == parser.get_default("data"):
        arguments.data = arguments.data.with_name(protocol.folder)
    if arguments.dataset == "diginetica":
        if arguments.users:
            parser.error("--users is for Beauty.")
        arguments.inputs = ["ids"]

    def means(runs: list[dict], part: str) -> list[float]:
        return [statistics.mean(run[part][metric] for run in runs) for metric in protocol.metrics]

    jobs = [(inputs, int(seed)) for inputs in arguments.inputs for seed in arguments.seeds.split(",")]
    options = ["--device", arguments.device, *arguments.options]
    status = showing_status() if arguments.verbose else nullcontext()
    with TemporaryDirectory(prefix="beauty-") as temporary, status:
        folder = Path(temporary)
        options += data_options(arguments, folder)
        runs = [train(folder, *job, options, protocol.metrics) for job in jobs]

    parts = ["valid"] if arguments.validation_only else ["valid", "test"]
    for run in runs if arguments.validation_only else ():
        del run["test"], run["popularity"]["test"]
    write_result(arguments, runs)
    print(
        f"\n{'':<36}" + "".join(f"{f'{part} {metric}':>15}" for part in parts for metric in protocol.metrics)
    )
    show("Popularity", [each for part in parts for each in means([runs[0]["popularity"]], part)])
    by_inputs = {inputs: [run for run in runs if run["inputs"] == inputs] for inputs in arguments.inputs}
    for inputs, own in by_inputs.items():
        show(f"Headrace, {inputs}, mean of {len(own)}", [each for part in parts for each in means(own, part)])
    if arguments.validation_only or arguments.users:
        return 0
    for name, figures in protocol.published.items():
        show(f"Published: {name}", [None, None, *figures])
    target = protocol.published[protocol.target]
    reached = means(by_inputs["ids"], "test") if "ids" in by_inputs else target
    return int(any(ours < theirs for ours, theirs in zip(reached, target, strict=True)))


if __name__ == "__main__":
    sys.exit(main())
