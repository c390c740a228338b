"""Sessions in Headrace, with default settings."""

from pathlib import Path

import headrace as hr
from benchmarks.criteo_shaped import Logs
from benchmarks.sessions import ENCODED, KEPT_EVENTS, LISTED
from headrace import ops


def sessions(logs: Logs, out: Path, *, device: str = "cpu") -> None:
    events = (ENCODED >> ops.Categorify()) + "session" + "time"
    aggs = dict.fromkeys(LISTED, "list") | {"item": ["list", "count"]}
    grouped = events >> ops.Groupby("session", sort_cols="time", aggs=aggs)
    latest = grouped[[f"{name}_list" for name in LISTED]] >> ops.ListSlice(-KEPT_EVENTS)
    raw = hr.Dataset(logs.files, device=device)
    hr.Workflow(grouped["session", "item_count"] + latest).fit(raw).transform(raw).to_parquet(out)
