"""Rolling in Headrace, with default settings."""

from pathlib import Path

import headrace as hr
from benchmarks.criteo_shaped import Logs
from benchmarks.rolling import AGGS, HISTORY, WINDOWS
from headrace import ops


def workflow() -> hr.Workflow:
    amounts = ["amount"] >> ops.Rolling("user", "time", windows=list(WINDOWS), aggs=AGGS)
    return hr.Workflow(["user", "time"] + amounts + (["item"] >> ops.History("user", "time", length=HISTORY)))


def features(logs: Logs, out: Path, *, device: str = "cpu") -> None:
    workflow().fit_transform(hr.Dataset(logs.files, device=device)).to_parquet(out)
