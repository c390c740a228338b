"""Time Preprocess (fit, transform and write) in Headrace, Polars, DuckDB and pyarrow.

Each engine runs in a process of its own, and its output is compared with the first engine's.
"""

import shutil
import sys
from functools import partial
from importlib import import_module
from pathlib import Path

import pyarrow as pa

from benchmarks.arguments import add_names, timing_parser
from benchmarks.comparison import compare
from benchmarks.criteo_shaped import FORMS, Logs, generate
from benchmarks.measure import Measurement, Runs, measure
from benchmarks.outputs import differences
from benchmarks.report import HEADRACE, Report

ENGINES = (HEADRACE, "pyarrow", "polars", "duckdb")
LOSES_ROW_ORDER = {"duckdb"}


def time_engine(
    engine: str, logs: Logs, out: Path, device: str, runs: Runs
) -> tuple[Measurement, int | None]:
    """The measurement, and for Polars the size of its output with snappy, which all forms share."""
    module = import_module(f"benchmarks.engines.with_{engine}")
    work = partial(module.preprocess, logs, out)
    reset = partial(shutil.rmtree, out, ignore_errors=True)
    if engine == HEADRACE:
        return measure(partial(work, device=device), runs, device=device, reset=reset), None
    return measure(work, runs, reset=reset), module.snappy_size(out) if (engine, logs.form) == (
        "polars",
        "int32",
    ) else None


def differences_between(actual: pa.Table, expected: pa.Table, engines: set[str]) -> list[str]:
    return differences(actual, expected, ordered=not engines & LOSES_ROW_ORDER)


def main(argv: list[str] | None = None) -> int:
    parser = timing_parser(__doc__)
    add_names(parser, "--forms", FORMS)
    add_names(parser, "--engines", ENGINES)
    arguments = parser.parse_args(argv)
    report = Report("preprocess", arguments)
    for logs in generate(arguments.data, arguments.rows, arguments.forms):
        compare(
            sorted(arguments.engines, key=ENGINES.index),
            logs,
            time_engine,
            differences_between,
            arguments,
            report,
        )
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
