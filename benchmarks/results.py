"""A benchmark's result as JSON, with all that is needed to judge it and to repeat it."""

import argparse
import json
import os
import subprocess
import time
from dataclasses import asdict, dataclass, is_dataclass
from pathlib import Path

from benchmarks.machine import describe_machine
from benchmarks.measure import Measurement

ROOT = Path(__file__).parents[1]
_STARTED = time.monotonic()


@dataclass(frozen=True)
class KeptResult:
    """A file that `write_result` wrote. Its name is that of a step, and ends in `-gpu` or `-cpu`."""

    name: str
    commit: str | None
    machine: dict
    arguments: dict
    benchmark_seconds: float
    results: list[dict]

    @classmethod
    def read(cls, file: Path) -> "KeptResult":
        kept = cls(file.stem, **json.loads(file.read_text()))
        if any(each.get("failed") for each in kept.results):
            raise ValueError(f"{file} holds a failed or wrong run. Measure again, or delete it.")
        if kept.commit is None:
            raise ValueError(
                f"{file} names no commit. Outside a git checkout, measure with HEADRACE_COMMIT set."
            )
        return kept

    @property
    def gpu(self) -> str | None:
        on_gpu = self.name.endswith("-gpu") and self.arguments.get("device") != "cpu"
        return self.machine["gpus"][0] if on_gpu and self.machine["gpus"] else None

    def measurements(self) -> dict[str, dict[str, Measurement]]:
        """Those of a `Report`, by case and then by engine."""
        cases: dict[str, dict[str, Measurement]] = {}
        for each in self.results:
            if each["measurement"]:
                cases.setdefault(each["case"], {})[each["engine"]] = Measurement(**each["measurement"])
        return cases


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")


def write_result(arguments: argparse.Namespace, results: object) -> None:
    """Write to the file of `--json`, if there is one. Call it after each case, so a cut run keeps the rest.

    `results` holds every raw time, and not only medians. A run has `failed` if it is wrong, and not if it
    only misses a target, so that slow runs are published too. Paths are left out of the arguments.
    """
    if arguments.json is None:
        return
    document = {
        "commit": _commit(),
        "machine": describe_machine(),
        "arguments": {name: value for name, value in vars(arguments).items() if not isinstance(value, Path)},
        "benchmark_seconds": round(time.monotonic() - _STARTED, 1),
        "results": results,
    }
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    arguments.json.write_text(json.dumps(document, indent=1, default=_plain) + "\n")


def _plain(value: object) -> object:
    if is_dataclass(value):
        return asdict(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _commit() -> str | None:
    """HEADRACE_COMMIT names it in a copy whose history is missing or out of date."""

    def git(*arguments: str) -> str:
        return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True).stdout.strip()

    if (named := os.environ.get("HEADRACE_COMMIT")) or not (ROOT / ".git").exists():
        return named
    is_edited = git("status", "--porcelain", "--", "src", "benchmarks/*.py")
    return git("rev-parse", "--short", "HEAD") + ("-dirty" if is_edited else "")
