"""Sessions in Polars' streaming engine. It sorts within each group, which may suit many cores better."""

from functools import partial

import polars as pl

from benchmarks.sessions import KEPT_EVENTS, LISTED, with_polars


def _by_streaming(events: pl.LazyFrame) -> pl.DataFrame:
    latest = pl.struct(LISTED).sort_by("time").tail(KEPT_EVENTS).alias("latest")
    lists = {f"{name}_list": pl.col("latest").list.eval(pl.element().struct.field(name)) for name in LISTED}
    grouped = events.group_by("session").agg(with_polars.ITEM_COUNT, latest)
    return grouped.select("session", "item_count", **lists).collect(engine="streaming")


sessions = partial(with_polars.sessions, group=_by_streaming)
