"""Time Rolling (three windows, History and write) in Headrace, Polars and DuckDB.

Each engine runs in a process of its own, and its output is compared with the first engine's.
"""

import shutil
from functools import partial
from importlib import import_module
from pathlib import Path

from benchmarks.arguments import add_names, timing_parser
from benchmarks.comparison import compare
from benchmarks.criteo_shaped import Logs
from benchmarks.measure import Measurement, Runs, measure
from benchmarks.report import HEADRACE, Report
from benchmarks.rolling.events import generate
from benchmarks.rolling.outputs import differences

ENGINES = (HEADRACE, "polars", "duckdb")


def time_engine(engine: str, logs: Logs, out: Path, device: str, runs: Runs) -> tuple[Measurement, None]:
    work = partial(import_module(f"benchmarks.rolling.with_{engine}").features, logs, out)
    place = {"device": device} if engine == HEADRACE else {}
    reset = partial(shutil.rmtree, out, ignore_errors=True)
    return measure(partial(work, **place), runs, reset=reset, **place), None


def main(argv: list[str] | None = None) -> int:
    parser = timing_parser(__doc__)
    add_names(parser, "--engines", ENGINES)
    arguments = parser.parse_args(argv)
    report = Report("rolling", arguments.rows, arguments.device, arguments.json)
    logs, engines = generate(arguments.data, arguments.rows), sorted(arguments.engines, key=ENGINES.index)
    compare(engines, logs, time_engine, lambda ours, theirs, _: differences(ours, theirs), arguments, report)
    return report.finish()
