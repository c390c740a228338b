"""Rolling in Polars, with the user and the time packed into one integer.

The windows then need no groups. That beat `rolling(group_by=...)` and `over`, and lists made from shifts.
"""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import polars as pl

from benchmarks.criteo_shaped import Logs
from benchmarks.machine import CORES
from benchmarks.rolling import HISTORY, WINDOWS

TIME_BITS = 40


def _with_features(events: pl.DataFrame) -> pl.DataFrame:
    moment, row = pl.col("moment"), pl.int_range(pl.len())
    # Its sliding sum of float32 drifts beyond the tolerance.
    amount, columns = pl.col("amount").cast(pl.Float64), []
    for name, length in WINDOWS.items():
        count = (row - moment.search_sorted(moment - length)).cast(pl.Int32)
        total = amount.rolling_sum_by("moment", f"{length}i", closed="left").fill_null(0).cast(pl.Float32)
        mean = pl.when(count > 0).then(total / count).cast(pl.Float32)
        found = {"count": count, "sum": total, "mean": mean}
        columns += [column.alias(f"user_amount_{agg}_{name}") for agg, column in found.items()]
    numbered = events.select("item", place=(row + pl.col("user") * HISTORY).set_sorted())
    lists = numbered.rolling("place", period=f"{HISTORY}i", closed="left").agg("item")["item"]
    return events.lazy().select("user", "time", *columns).collect().with_columns(item_history=lists)


def features(logs: Logs, out: Path) -> None:
    time = pl.col("time").cast(pl.Int64)
    moment = pl.col("user") * (1 << TIME_BITS) + (time - time.min())
    events = pl.read_parquet(logs.files).with_columns(moment=moment).sort("moment")

    # A rolling window and a file each have one thread, so many cores need many parts, of whole users.
    firsts = events["user"].gather_every(-(-len(events) // CORES))
    bounds = [*events["user"].search_sorted(firsts, "left").unique().sort(), len(events)]

    def write_part(part: int) -> None:
        rows = _with_features(events[bounds[part] : bounds[part + 1]])
        rows.write_parquet(out / f"part-{part:05}.parquet", compression="uncompressed", statistics=False)

    out.mkdir()
    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(write_part, range(len(bounds) - 1)))
