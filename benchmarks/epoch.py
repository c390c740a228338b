"""Time a shuffled epoch, from preprocessed files to batches on the device.

Headrace's Loader runs beside a hand-written pyarrow loader. The same rows are stored twice, by Headrace
and by pyarrow with its defaults, and the hand-written loader is credited with its better time of the two.
"""

import argparse
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow.parquet as pq
import torch

from benchmarks.arguments import add_names, timing_parser, warm_runs
from benchmarks.checksum import Checksum, Stacked, checksum, stored_rows
from benchmarks.criteo_shaped import CATEGORICAL, CONTINUOUS, LABEL, Logs, generate
from benchmarks.machine import CORES
from benchmarks.measure import Measurement, Runs, in_fresh_process, measure, measure_process
from benchmarks.outputs import parquet_files, read_output
from benchmarks.pyarrow_loader import WINDOW_ROWS, shuffled_batches
from benchmarks.report import HEADRACE, Report, Result, failure

ENGINES = (HEADRACE, "pyarrow")


@dataclass(frozen=True)
class Case:
    batch_size: int
    stack: bool


CASES = (Case(65_536, stack=False), Case(4_096, stack=True))


def batches(engine: str, folder: Path, case: Case, device: str) -> Iterator[Stacked | torch.Tensor]:
    """One epoch: of each batch, its stacked counts, stacked ids and label, or else its label alone."""
    if engine != HEADRACE:
        for blocks in shuffled_batches(parquet_files(folder), case.batch_size, device):
            yield blocks.stacked() if case.stack else blocks.label()
        return
    import headrace as hr

    with hr.Loader(hr.Dataset(folder, device=device), case.batch_size, shuffle=True) as loader:
        for batch in loader:
            label = batch[LABEL]
            yield (batch.stack(CONTINUOUS), batch.stack(CATEGORICAL), label) if case.stack else label


def time_epoch(engine: str, folder: Path, case: Case, device: str, runs: int) -> tuple[Measurement, Checksum]:
    def epoch() -> None:
        for batch in batches(engine, folder, case, device):
            if not case.stack:
                batch.sum()

    timed = measure(epoch, Runs(runs), device=device)
    return timed, checksum(batches(engine, folder, Case(case.batch_size, stack=True), device), device)


def store_rows(logs: Logs, scratch: Path, device: str) -> Checksum:
    """Write the preprocessed rows into a folder named after each writer."""
    from benchmarks.engines.with_headrace import preprocess

    preprocess(logs, scratch / HEADRACE, device=device)
    table = read_output(scratch / HEADRACE).replace_schema_metadata()
    (scratch / "pyarrow").mkdir()

    def write(start: int) -> None:
        pq.write_table(table.slice(start, WINDOW_ROWS), scratch / "pyarrow" / f"part-{start:012}.parquet")

    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(write, range(0, len(table), WINDOW_ROWS)))
    return checksum(stored_rows(parquet_files(scratch / HEADRACE), device), device)


def run_case(
    engine: str, case: Case, scratch: Path, stored: Checksum, arguments: argparse.Namespace
) -> Result:
    name = f"batch {case.batch_size}{' stacked' if case.stack else ''}"
    runs = warm_runs(arguments, is_peer=engine != HEADRACE)
    results = []
    for writer in [arguments.written_by] if engine == HEADRACE else ENGINES:
        try:
            timed, seen = measure_process(time_epoch, engine, scratch / writer, case, arguments.device, runs)
        except Exception as error:
            return failure(name, engine, error)
        if fault := seen.fault(stored):
            return Result(name, engine, timed, f"WRONG on {writer}'s files: {fault}", failed=True)
        results.append(Result(name, engine, timed, f"{writer}'s files, every row once"))
    return min(results, key=lambda result: result.measurement.seconds)


def main(argv: list[str] | None = None) -> int:
    parser = timing_parser(__doc__)
    add_names(parser, "--engines", ENGINES)
    parser.add_argument("--written-by", choices=ENGINES, default=HEADRACE, help="whose files Headrace loads")
    arguments = parser.parse_args(argv)
    report = Report("epoch", arguments)
    (logs,) = generate(arguments.data, arguments.rows, ["int32"])
    with TemporaryDirectory(prefix="output-", dir=arguments.data) as scratch:
        stored = in_fresh_process(store_rows, logs, Path(scratch), arguments.device)
        for engine in arguments.engines:
            for case in CASES:
                report.add(run_case(engine, case, Path(scratch), stored, arguments))
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
