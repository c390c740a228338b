"""Find where two engines' features differ."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.machine import CORES
from benchmarks.outputs import ATOL, RTOL
from benchmarks.rolling import AGGS, WINDOWS

NUMBERS = ["user", "time", *(f"user_amount_{agg}_{window}" for agg in AGGS for window in WINDOWS)]
LISTS = "item_history"
COLUMNS = [*NUMBERS, LISTS]
_ROWS_AT_ONCE = 1_000_000


def differences(actual: pa.Table, expected: pa.Table) -> list[str]:
    """The rows may be in any order."""
    for table in (actual, expected):
        if wrong := sorted(set(table.column_names) ^ set(COLUMNS)):
            return [f"missing or extra columns {', '.join(wrong)}"]
    if len(actual) != len(expected):
        return [f"{len(actual):,} rows against {len(expected):,}"]

    def numbers_agree(name: str) -> bool:
        ours, theirs = (table[name].to_numpy()[order] for table, order in zip(tables, orders, strict=True))
        if ours.dtype.kind != "f":
            return np.array_equal(ours, theirs)
        return np.allclose(ours, theirs, RTOL, ATOL, equal_nan=True)

    def lists_agree(start: int) -> bool:
        ours, theirs = (
            own.take(order[start : start + _ROWS_AT_ONCE]) for own, order in zip(lists, orders, strict=True)
        )
        return ours.equals(theirs)

    tables = actual, expected
    with ThreadPoolExecutor(CORES) as pool:
        sorting = pool.map(lambda table: pc.cast(table["time"], pa.int64()).to_numpy().argsort(), tables)
        joining = pool.map(
            lambda table: table[LISTS].cast(pa.large_list(pa.int32())).combine_chunks(), tables
        )
        orders, lists = list(sorting), list(joining)
        checks = dict(zip(NUMBERS, pool.map(numbers_agree, NUMBERS), strict=True))
        checks[LISTS] = all(pool.map(lists_agree, range(0, len(actual), _ROWS_AT_ONCE)))
    return [f"the values of {name}" for name in COLUMNS[::-1] if not checks[name]]
