"""Time `predict` of small requests: Criteo's rows, Beauty's sessions of 20, and sessions among many items.

The requests all differ. The ways to answer take ten turns each, and a turn starts with an untimed call:

    arrow      an Arrow table in and out
    python     a list of dicts in, and lists out
    pandas     a pandas frame in and out, in the baseline too; not for the catalogue
    index      as arrow, through `with_index`; only for the catalogue, on the CPU
    plain      only PyTorch's product of a query with the items, and its top 10; only for the catalogue
    baseline   as arrow, with the version of Headrace in --baseline, which also makes the models

The exit status is 1 if the answers of two ways differ, or the index's recall is over 0.02 short.
"""

import argparse
import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from benchmarks.arguments import add_names, positive
from benchmarks.machine import describe_machine
from benchmarks.results import add_json_flag, write_result

CASES = ("criteo", "beauty", "catalogue")
WARM_UP, TURNS = 4, 10
# The baseline takes a second for a request of a large catalogue.
SLOW_SHARE = 25


class Version:
    """A worker process that imports Headrace from `source`, or as this one does."""

    def __init__(self, arguments: argparse.Namespace, source: Path | None, stack: ExitStack) -> None:
        environment = os.environ | {"OMP_NUM_THREADS": str(arguments.threads)}
        if source is not None:
            environment["PYTHONPATH"] = f"{source}{os.pathsep}{Path(__file__).parents[2]}"
        settings = [
            str(arguments.data),
            arguments.items,
            arguments.width,
            arguments.device,
            arguments.threads,
        ]
        command = [sys.executable, "-m", "benchmarks.predict.worker", json.dumps(settings)]
        pipe = subprocess.PIPE
        self._process = stack.enter_context(
            subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, text=True)
        )

    def ask(self, *message: object) -> dict:
        print(json.dumps(message), file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            raise SystemExit(f"A worker stopped at {message[0]!r}.")
        return json.loads(line)


def in_turns(ways: dict[str, Version], case: str, size: int, calls: int) -> dict[str, dict[str, list]]:
    results, step = {way: {"seconds": [], "answers": []} for way in ways}, -(-calls // TURNS)
    count = calls + WARM_UP
    for way, version in ways.items():
        is_slow = case == "catalogue" and way == "baseline"
        version.ask("time", way, size, count, calls, calls + (1 if is_slow else WARM_UP))
    for first in range(0, calls, step):
        for way, version in ways.items():
            own = max(1, step // SLOW_SHARE) if case == "catalogue" and way == "baseline" else step
            timed = version.ask("time", way, size, count, first, min(calls, first + own))
            results[way]["seconds"] += timed["seconds"]
            results[way]["answers"] += enumerate(timed["answers"], first)
    return results


def compared(way: str, answers: list, expected: dict[int, dict], recall: float) -> tuple[str, bool]:
    """A note on the answers beside those of the way `arrow`, and whether they pass."""
    if way == "plain":
        return "", True
    if way == "index":
        pairs = [
            pair for at, each in answers for pair in zip(each["items"], expected[at]["items"], strict=True)
        ]
        found = np.mean([len(set(ours) & set(exact)) / len(exact) for ours, exact in pairs])
        return f"recall {found:.3f}", bool(found >= recall - 0.02)
    # Items with equal scores may swap places, so the scores are compared.
    name = "score" if "score" in expected[0] else "scores"
    agrees = all(np.allclose(each[name], expected[at][name], 1e-4, 1e-4) for at, each in answers)
    return "" if agrees else "DIFFERS", agrees


def parsed() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_names(parser, "--cases", CASES)
    add_names(parser, "--ways", ("python", "pandas", "index", "plain"))
    parser.add_argument("--baseline", type=Path, metavar="SRC", help="the src folder of another version")
    parser.add_argument("--sizes", type=positive, nargs="+", default=[1, 64], help="rows or sessions a call")
    parser.add_argument("--calls", type=positive, default=500, help="of size 1 (default: %(default)s)")
    parser.add_argument("--items", type=positive, default=2_000_000, help="default: %(default)s")
    parser.add_argument("--width", type=positive, default=64, help="default: %(default)s")
    parser.add_argument("--recall", type=float, default=0.95, help="default: %(default)s")
    parser.add_argument("--threads", type=positive, default=1, help="default: %(default)s")
    parser.add_argument("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    data, models = os.environ.get("HEADRACE_TEST_DATA", "shared/data"), Path(__file__).parents[1] / "data"
    parser.add_argument("--data", type=Path, default=data, help="with criteo/ and amazon-beauty/")
    parser.add_argument("--models", type=Path, default=models, help="where the models are kept")
    add_json_flag(parser)
    return parser.parse_args()


def main() -> int:
    arguments, records = parsed(), []
    arguments.models.mkdir(parents=True, exist_ok=True)
    print(f"predict on {arguments.device}, with {arguments.threads} of {describe_machine()['cpu']}'s threads")
    print(
        f"{'case':11}{'size':>5}  {'way':10}{'calls':>6}{'p50 ms':>10}{'p99 ms':>10}{'over arrow':>12}  note"
    )
    with ExitStack() as stack:
        ours = Version(arguments, None, stack)
        others = {"baseline": Version(arguments, arguments.baseline, stack)} if arguments.baseline else {}
        for case in arguments.cases:
            is_large = case == "catalogue"
            name = f"{case}-{arguments.items}-{arguments.width}" if is_large else case
            for version in (*others.values(), ours):
                version.ask("load", case, str(arguments.models / name))
            fits = {
                "python": True,
                "pandas": not is_large,
                "plain": is_large,
                "index": is_large and arguments.device == "cpu",
            }
            ways = {"arrow": ours} | {way: ours for way in arguments.ways if fits[way]} | others
            if others and "pandas" in ways:
                ways["its pandas"] = others["baseline"]
            if "index" in ways:
                built = ours.ask("index", arguments.recall)
                print(
                    f"The index took {built['seconds']:.1f} s, and reports a recall of {built['recall']:.3f}."
                )
            for size in arguments.sizes:
                results = in_turns(
                    ways, case, size, arguments.calls if size == 1 else max(1, arguments.calls // 5)
                )
                expected, own = dict(results["arrow"]["answers"]), np.median(results["arrow"]["seconds"])
                for way, result in results.items():
                    note, passes = compared(way, result["answers"], expected, arguments.recall)
                    record = {"case": case, "size": size, "way": way, "note": note, "failed": not passes}
                    records.append(record | {"seconds": np.round(result["seconds"], 6)})
                    write_result(arguments, records)
                    median, slow = np.quantile(result["seconds"], [0.5, 0.99])
                    times = f"{1000 * median:10.2f}{1000 * slow:10.2f}{median / own:12.2f}"
                    print(f"{case:11}{size:5}  {way:10}{len(result['seconds']):6}{times}  {note}", flush=True)
    return int(any(each["failed"] for each in records))
