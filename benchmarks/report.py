"""Print results as they arrive, keep them as JSON, and end with a table."""

import json
import traceback
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmarks.machine import describe_machine
from benchmarks.measure import Measurement

HEADRACE = "headrace"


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
    rows: int
    device: str
    json_file: Path | None = None
    results: list[Result] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.machine = describe_machine()
        print(
            f"{self.benchmark}: {self.rows:,} rows from the page cache, device {self.device}, "
            f"{self.machine['cores']} cores of {self.machine['cpu']}",
            flush=True,
        )

    def add(self, result: Result) -> None:
        self.results.append(result)
        timed = result.measurement
        figures = f"{timed.seconds:.3f} s (first run {timed.first_seconds:.2f} s); " if timed else ""
        print(f"{result.case}, {result.engine}: {figures}{result.note}", flush=True)
        # Saved every time, so that a run cut short keeps what it measured.
        if self.json_file:
            self.json_file.parent.mkdir(parents=True, exist_ok=True)
            self.json_file.write_text(json.dumps(self._as_json(), indent=2) + "\n")

    def finish(self) -> int:
        """Print the table and return the exit status."""
        header = ["case", "engine", "median s", "first s", "M rows/s", "vs fastest peer"]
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
            return [result.case, result.engine, *["-"] * 7, result.note]
        sizes = (timed.peak_host_bytes, timed.peak_gpu_bytes, result.bytes_written)
        return [
            result.case,
            result.engine,
            f"{timed.seconds:.3f}",
            f"{timed.first_seconds:.2f}",
            f"{self.rows / timed.seconds / 1e6:.2f}",
            f"{speedup:.2f}x" if speedup else "-",
            *(f"{size / 1e6:,.0f}" if size else "-" for size in sizes),
            result.note,
        ]

    def _as_json(self) -> dict[str, object]:
        return {
            "benchmark": self.benchmark,
            "rows": self.rows,
            "device": self.device,
            "machine": self.machine,
            "results": [
                {
                    **asdict(result),
                    "seconds": result.measurement.seconds if result.measurement else None,
                    "speedup": self.speedup(result),
                    "size_against_snappy": self.size_against_snappy(result),
                }
                for result in self.results
            ],
        }


def failure(case: str, engine: str, error: Exception) -> Result:
    """The result of an engine that raised. Its traceback is printed, and the other engines still run."""
    traceback.print_exception(error)
    return Result(case, engine, note=f"FAILED: {type(error).__name__}", failed=True)
