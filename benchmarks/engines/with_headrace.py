"""Preprocess in Headrace, with default settings."""

from pathlib import Path

import pyarrow as pa

import headrace as hr
from benchmarks.criteo_shaped import CATEGORICAL, COLUMNS, CONTINUOUS, LABEL, Logs
from headrace import ops


def preprocess_workflow(max_size: int = 0) -> hr.Workflow:
    label = [LABEL] >> ops.AddTags(["target"])
    counts = CONTINUOUS >> ops.FillMissing() >> ops.Clip(min_value=0) >> ops.LogOp() >> ops.Normalize()
    return hr.Workflow(label + counts + (CATEGORICAL >> ops.Categorify(max_size=max_size)))


def preprocess(logs: Logs, out: Path, *, device: str = "cpu") -> hr.Workflow:
    if logs.form == "tsv":
        dtypes = {name: pa.string() if name in CATEGORICAL else pa.int32() for name in COLUMNS}
        raw = hr.Dataset(logs.files, names=COLUMNS, sep="\t", dtypes=dtypes, device=device)
    else:
        raw = hr.Dataset(logs.files, device=device)
    workflow = preprocess_workflow().fit(raw)
    workflow.transform(raw).to_parquet(out)
    return workflow
