"""Time engines on one case, each in a process of its own, and compare each output with the first one's."""

import argparse
import math
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa

from benchmarks.arguments import warm_runs
from benchmarks.criteo_shaped import Logs
from benchmarks.measure import Measurement, Runs, measure_process
from benchmarks.outputs import bytes_in, read_output
from benchmarks.report import HEADRACE, Report, Result, failure

TimeEngine = Callable[[str, Logs, Path, str, Runs], tuple[Measurement, int | None]]
Differences = Callable[[pa.Table, pa.Table, set[str]], list[str]]

# A peer that takes this many times as long as another sets no ratio, so it gets one warm run.
_HOPELESS = 1.3


def compare(
    engines: Sequence[str],
    logs: Logs,
    time_engine: TimeEngine,
    differences: Differences,
    arguments: argparse.Namespace,
    report: Report,
) -> None:
    first: tuple[str, pa.Table] | None = None
    for engine in engines:
        if not find_spec(engine.partition("_")[0]):
            report.add(Result(logs.form, engine, note="skipped: not installed"))
            continue
        count = warm_runs(arguments, is_peer=engine != HEADRACE)
        runs = Runs(count, _HOPELESS * (report.fastest_peer_seconds(logs.form) or math.inf))
        with TemporaryDirectory(prefix="output-", dir=arguments.data) as scratch:
            out = Path(scratch) / engine
            try:
                timed, snappy_bytes = measure_process(time_engine, engine, logs, out, arguments.device, runs)
                written, output = bytes_in(out), read_output(out)
            except Exception as error:
                report.add(failure(logs.form, engine, error))
                continue
        wrong, note = [], "the reference for any others"
        if first is None:
            first = engine, output
        else:
            wrong = differences(output, first[1], {engine, first[0]})
            note = f"DIFFERS from {first[0]}: {'; '.join(wrong[:3])}" if wrong else f"equals {first[0]}"
        del output
        report.add(Result(logs.form, engine, timed, note, bool(wrong), written, snappy_bytes))
