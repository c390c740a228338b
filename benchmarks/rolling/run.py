"""Time Rolling (three windows, History and write) in Headrace, Polars and DuckDB.

Each engine runs in a process of its own, and its output is compared with the first engine's.
"""

from benchmarks.event_workload import run_workload
from benchmarks.report import HEADRACE
from benchmarks.rolling.events import generate
from benchmarks.rolling.outputs import differences

ENGINES = (HEADRACE, "polars", "duckdb")


def main(argv: list[str] | None = None) -> int:
    return run_workload("rolling", "features", __doc__, ENGINES, generate, differences, argv)
