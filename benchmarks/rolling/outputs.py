"""Find where two engines' features differ."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.machine import CORES
from benchmarks.outputs import ATOL, RTOL
from benchmarks.rolling import AGGS, WINDOWS

NUMBERS = ["user", "time", *(f"user_amount_{agg}_{window}" for agg in AGGS for window in WINDOWS)]
COLUMNS = [*NUMBERS, "item_history"]


def differences(actual: pa.Table, expected: pa.Table) -> list[str]:
    """The rows may be in any order."""
    for table in (actual, expected):
        if wrong := sorted(set(table.column_names) ^ set(COLUMNS)):
            return [f"missing or extra columns {', '.join(wrong)}"]
    if len(actual) != len(expected):
        return [f"{len(actual):,} rows against {len(expected):,}"]

    def is_equal(name: str) -> bool:
        if name not in NUMBERS:
            ours, theirs = (
                table[name].cast(pa.large_list(pa.int32())).take(order) for table, order in in_order
            )
            return ours.equals(theirs)
        ours, theirs = (table[name].to_numpy()[order] for table, order in in_order)
        if ours.dtype.kind != "f":
            return np.array_equal(ours, theirs)
        return np.allclose(ours, theirs, RTOL, ATOL, equal_nan=True)

    with ThreadPoolExecutor(min(CORES, 6)) as pool:
        orders = pool.map(
            lambda table: pc.cast(table["time"], pa.int64()).to_numpy().argsort(), (actual, expected)
        )
        in_order = list(zip((actual, expected), orders, strict=True))
        checks = zip(COLUMNS[::-1], pool.map(is_equal, COLUMNS[::-1]), strict=True)
        return [f"the values of {name}" for name, is_right in checks if not is_right]
