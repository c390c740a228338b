"""Time Sessions (Categorify, Groupby in order of time, ListSlice and write) in Headrace, Polars and DuckDB.

Each engine runs in a process of its own, and its output is compared with the first engine's.
"""

from benchmarks.event_workload import run_workload
from benchmarks.report import HEADRACE
from benchmarks.sessions.events import generate
from benchmarks.sessions.outputs import differences

ENGINES = (HEADRACE, "polars", "polars_streaming", "duckdb")


def main(argv: list[str] | None = None) -> int:
    return run_workload("sessions", "sessions", __doc__, ENGINES, generate, differences, argv)
