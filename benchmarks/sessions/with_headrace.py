"""Sessions in Headrace, with default settings."""

from pathlib import Path

import headrace as hr
from benchmarks.criteo_shaped import Logs
from benchmarks.sessions import ENCODED, KEPT_EVENTS, LISTED
from headrace import ops


def sessions_workflow() -> hr.Workflow:
    events = (ENCODED >> ops.Categorify()) + "session" + "time"
    aggs = dict.fromkeys(LISTED, "list") | {"item": ["list", "count"]}
    grouped = events >> ops.Groupby("session", sort_cols="time", aggs=aggs)
    latest = grouped[[f"{name}_list" for name in LISTED]] >> ops.ListSlice(-KEPT_EVENTS)
    return hr.Workflow(grouped["session", "item_count"] + latest)


def sessions(logs: Logs, out: Path, *, device: str = "cpu") -> None:
    raw = hr.Dataset(logs.files, device=device)
    sessions_workflow().fit(raw).transform(raw).to_parquet(out)
