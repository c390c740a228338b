"""Print results as they arrive, keep them as JSON, and end with a table."""

import argparse
import traceback
from dataclasses import dataclass, field

from benchmarks.machine import describe_machine
from benchmarks.measure import Measurement
from benchmarks.results import write_result

HEADRACE = "headrace"

_DISPLAY_NAMES = {
    HEADRACE: "Headrace",
    "duckdb": "DuckDB",
    "faiss": "FAISS's flat index",
    "fastapi": "FastAPI",
    "litserve": "LitServe",
    "nvtabular": "NVTabular",
    "plain": "Plain PyTorch",
    "polars": "Polars",
    "polars_streaming": "Polars, streaming",
    "resident": "The model alone",
    "torch": "PyTorch",
    "tuned": "Tuned PyTorch",
}


def display_name(engine: str) -> str:
    return _DISPLAY_NAMES.get(engine, engine)


@dataclass(frozen=True)
class Result:
    """One engine on one case. Without a measurement, `note` says why it was skipped or failed."""

    case: str
    engine: str
    measurement: Measurement | None = None
    note: str = ""
    failed: bool = False
    bytes_written: int | None = None
    snappy_bytes: int | None = None


@dataclass
class Report:
    benchmark: str
    arguments: argparse.Namespace
    results: list[Result] = field(default_factory=list)

    def __post_init__(self) -> None:
        machine, self.rows = describe_machine(), self.arguments.rows
        print(
            f"{self.benchmark}: {self.rows:,} rows from the page cache, device {self.arguments.device}, "
            f"{machine['cores']} cores of {machine['cpu']}",
            flush=True,
        )

    def add(self, result: Result) -> None:
        self.results.append(result)
        timed = result.measurement
        figures = f"{timed.seconds:.3f} s (first run {timed.first_seconds:.2f} s); " if timed else ""
        print(f"{result.case}, {result.engine}: {figures}{result.note}", flush=True)
        write_result(self.arguments, self.results)

    def finish(self) -> int:
        """Print the table and return the exit status."""
        header = ["case", "engine", "median s", "first s", "process s", "M rows/s", "vs fastest peer"]
        lines = [[*header, "host MB", "GPU MB", "written MB", "note"], *map(self._cells, self.results)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        print()
        for *cells, note in lines:
            aligned = [
                cell.ljust(widths[at]) if at < 2 else cell.rjust(widths[at]) for at, cell in enumerate(cells)
            ]
            print(*aligned, note, sep="  ", flush=True)
        for result in self.results:
            if ratio := self.size_against_snappy(result):
                print(f"{result.case}: Headrace's output is {ratio:.2f}x the size of Polars' snappy output")
        return int(any(result.failed for result in self.results))

    def fastest_peer_seconds(self, case: str) -> float | None:
        """A wrong output sets no bar."""
        peers = [
            peer.measurement.seconds
            for peer in self.results
            if peer.case == case and peer.engine != HEADRACE and peer.measurement and not peer.failed
        ]
        return min(peers, default=None)

    def speedup(self, result: Result) -> float | None:
        """How many times as fast as the fastest peer. A wrong output earns no ratio."""
        bar = self.fastest_peer_seconds(result.case)
        return bar / result.measurement.seconds if bar and result.measurement and not result.failed else None

    def size_against_snappy(self, result: Result) -> float | None:
        sizes = [peer.snappy_bytes for peer in self.results if peer.case == result.case and peer.snappy_bytes]
        if result.engine != HEADRACE or not result.bytes_written or not sizes:
            return None
        return result.bytes_written / sizes[0]

    def _cells(self, result: Result) -> list[str]:
        timed, speedup = result.measurement, self.speedup(result)
        if not timed:
            return [result.case, result.engine, *["-"] * 8, result.note]
        sizes = (timed.peak_host_bytes, timed.peak_gpu_bytes, result.bytes_written)
        return [
            result.case,
            result.engine,
            f"{timed.seconds:.3f}",
            f"{timed.first_seconds:.2f}",
            f"{timed.process_seconds:.2f}" if timed.process_seconds else "-",
            f"{self.rows / timed.seconds / 1e6:.2f}",
            f"{speedup:.2f}x" if speedup else "-",
            *(f"{size / 1e6:,.0f}" if size else "-" for size in sizes),
            result.note,
        ]


def failure(case: str, engine: str, error: Exception) -> Result:
    """The result of an engine that raised. Its traceback is printed, and the other engines still run."""
    traceback.print_exception(error)
    return Result(case, engine, note=f"FAILED: {type(error).__name__}", failed=True)
