"""Time Preprocess (fit, transform and write) in Headrace, Polars, DuckDB and pyarrow.

Each engine runs in a process of its own, and its output is compared with the first engine's.
"""

import argparse
import shutil
import sys
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.arguments import add_names, timing_parser
from benchmarks.criteo_shaped import FORMS, Logs, generate
from benchmarks.measure import Measurement, in_fresh_process, measure
from benchmarks.outputs import bytes_in, differences, read_output
from benchmarks.report import HEADRACE, Report, Result, failure

ENGINES = (HEADRACE, "pyarrow", "polars", "duckdb")
LOSES_ROW_ORDER = {"duckdb"}


def time_engine(engine: str, logs: Logs, out: Path, device: str, runs: int) -> tuple[Measurement, int | None]:
    """The engine's measurement, and for Polars the size of its output with snappy."""
    module = import_module(f"benchmarks.engines.with_{engine}")
    work = partial(module.preprocess, logs, out)
    reset = partial(shutil.rmtree, out, ignore_errors=True)
    if engine == HEADRACE:
        return measure(partial(work, device=device), runs, device=device, reset=reset), None
    return measure(work, runs, reset=reset), module.snappy_size(out) if engine == "polars" else None


def compare_engines(logs: Logs, arguments: argparse.Namespace, report: Report) -> None:
    reference_engine = reference = None
    for engine in sorted(arguments.engines, key=ENGINES.index):
        if not find_spec(engine):
            report.add(Result(logs.form, engine, note="skipped: not installed"))
            continue
        runs = arguments.runs if engine == HEADRACE else arguments.peer_runs or arguments.runs
        with TemporaryDirectory(prefix="output-", dir=arguments.data) as scratch:
            out = Path(scratch) / engine
            try:
                timed, snappy_bytes = in_fresh_process(time_engine, engine, logs, out, arguments.device, runs)
                written, output = bytes_in(out), read_output(out)
            except Exception as error:
                report.add(failure(logs.form, engine, error))
                continue
        if reference is None:
            reference_engine, reference = engine, output
            wrong, note = [], "the reference for any others"
        else:
            wrong = differences(output, reference, ordered=not {engine, reference_engine} & LOSES_ROW_ORDER)
            note = f"DIFFERS from {reference_engine}: {'; '.join(wrong[:3])}"
            note = note if wrong else f"equals {reference_engine}"
        del output
        report.add(Result(logs.form, engine, timed, note, bool(wrong), written, snappy_bytes))


def main(argv: list[str] | None = None) -> int:
    parser = timing_parser(__doc__)
    add_names(parser, "--forms", FORMS)
    add_names(parser, "--engines", ENGINES)
    arguments = parser.parse_args(argv)
    report = Report("preprocess", arguments.rows, arguments.device, arguments.json)
    for logs in generate(arguments.data, arguments.rows, arguments.forms):
        compare_engines(logs, arguments, report)
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
