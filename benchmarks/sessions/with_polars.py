"""Sessions in Polars, by one sort in memory. On two cores no other plan took less processor time."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import polars as pl

from benchmarks.criteo_shaped import Logs
from benchmarks.engines.with_polars import vocabulary_of
from benchmarks.machine import CORES
from benchmarks.sessions import ENCODED, KEPT_EVENTS, LISTED

ITEM_COUNT = pl.len().cast(pl.Int32).alias("item_count")


def _by_sorting(events: pl.LazyFrame) -> pl.DataFrame:
    in_order = events.collect(engine="streaming").lazy().sort("session", "time")
    latest = pl.col(LISTED).tail(KEPT_EVENTS).name.suffix("_list")
    return in_order.group_by("session").agg(ITEM_COUNT, latest).collect(engine="in-memory")


def sessions(logs: Logs, out: Path, group: Callable[[pl.LazyFrame], pl.DataFrame] = _by_sorting) -> None:
    raw = pl.read_parquet(logs.files)
    vocabularies = pl.collect_all([vocabulary_of(raw, name) for name in ENCODED], engine="streaming")
    events = raw.lazy()
    for name, vocabulary in zip(ENCODED, vocabularies, strict=True):
        events = events.join(vocabulary.lazy(), on=name).drop(name).rename({"id": name})
    result = group(events)

    # A file has one writer thread, so many cores need many files.
    out.mkdir()
    with ThreadPoolExecutor(CORES) as pool:
        writes = [
            pool.submit(
                rows.write_parquet,
                out / f"part-{part:05}.parquet",
                compression="uncompressed",
                statistics=False,
            )
            for part, rows in enumerate(result.iter_slices(-(-len(result) // CORES)))
        ]
    for write in writes:
        write.result()
