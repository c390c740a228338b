"""Preprocess in Headrace, with default settings."""

from pathlib import Path

import pyarrow as pa

import headrace as hr
from benchmarks.criteo_shaped import CATEGORICAL, COLUMNS, CONTINUOUS, LABEL, Logs
from headrace import ops


def preprocess(logs: Logs, out: Path, *, device: str = "cpu") -> hr.Workflow:
    if logs.form == "tsv":
        dtypes = {name: pa.string() if name in CATEGORICAL else pa.int32() for name in COLUMNS}
        raw = hr.Dataset(logs.files, names=COLUMNS, sep="\t", dtypes=dtypes, device=device)
    else:
        raw = hr.Dataset(logs.files, device=device)
    label = [LABEL] >> ops.AddTags(["target"])
    counts = CONTINUOUS >> ops.FillMissing() >> ops.Clip(min_value=0) >> ops.LogOp() >> ops.Normalize()
    ids = CATEGORICAL >> ops.Categorify()
    workflow = hr.Workflow(label + counts + ids).fit(raw)
    workflow.transform(raw).to_parquet(out)
    return workflow
