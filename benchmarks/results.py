"""Write a benchmark's result as JSON, with all that is needed to judge it and to repeat it."""

import argparse
import json
import os
import subprocess
import time
from dataclasses import asdict, is_dataclass
from pathlib import Path

import psutil

from benchmarks.machine import describe_machine

ROOT = Path(__file__).parents[1]


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")


def write_result(arguments: argparse.Namespace, results: object) -> None:
    """Write to the file of `--json`, if there is one. Call it after each case, so a cut run keeps the rest.

    `results` holds every raw time, and not only medians. Paths are left out of the arguments.
    """
    if arguments.json is None:
        return
    document = {
        "commit": _commit(),
        "machine": describe_machine(),
        "arguments": {name: value for name, value in vars(arguments).items() if not isinstance(value, Path)},
        "benchmark_seconds": round(time.time() - psutil.Process().create_time(), 1),
        "results": results,
    }
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    arguments.json.write_text(json.dumps(document, indent=1, default=_plain) + "\n")


def _plain(value: object) -> object:
    if is_dataclass(value):
        return asdict(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _commit() -> str | None:
    """HEADRACE_COMMIT names it in a copy without git's history."""

    def git(*arguments: str) -> str:
        return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True).stdout.strip()

    if not (ROOT / ".git").exists():
        return os.environ.get("HEADRACE_COMMIT")
    is_edited = git("status", "--porcelain", "--", "src", "benchmarks/*.py")
    return git("rev-parse", "--short", "HEAD") + ("-dirty" if is_edited else "")
