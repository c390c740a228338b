"""The command of a benchmark over generated events, in which each engine is one function."""

import shutil
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path

import pyarrow as pa

from benchmarks.arguments import add_names, timing_parser
from benchmarks.comparison import compare
from benchmarks.criteo_shaped import Logs
from benchmarks.measure import Measurement, Runs, measure
from benchmarks.report import HEADRACE, Report


def run_workload(
    name: str,
    function: str,
    description: str,
    engines: Sequence[str],
    generate: Callable[[Path, int], Logs],
    differences: Callable[[pa.Table, pa.Table], list[str]],
    argv: list[str] | None,
) -> int:
    """Time `function` of each `benchmarks.<name>.with_<engine>`, and give the exit status."""
    parser = timing_parser(description)
    add_names(parser, "--engines", engines)
    arguments = parser.parse_args(argv)
    report = Report(name, arguments)
    logs, chosen = generate(arguments.data, arguments.rows), sorted(arguments.engines, key=engines.index)
    time_engine = partial(_time_engine, name, function)
    compare(chosen, logs, time_engine, lambda ours, theirs, _: differences(ours, theirs), arguments, report)
    return report.finish()


def _time_engine(
    name: str, function: str, engine: str, logs: Logs, out: Path, device: str, runs: Runs
) -> tuple[Measurement, None]:
    work = partial(getattr(import_module(f"benchmarks.{name}.with_{engine}"), function), logs, out)
    place = {"device": device} if engine == HEADRACE else {}
    reset = partial(shutil.rmtree, out, ignore_errors=True)
    return measure(partial(work, **place), runs, reset=reset, **place), None
