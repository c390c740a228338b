"""Runs each export in a folder on the rows beside it, with its own script. Importing Headrace would fail."""

import runpy
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.feather

sys.modules["headrace"] = None
root = Path(sys.argv[1])
for rows in sorted(root.glob("*.rows")):
    name, _, _ = rows.name.split(".")
    exported = runpy.run_path(str(root / name / "predict.py"))["Export"]()
    predictions = exported.predict(pa.feather.read_table(rows), top_k=4)
    pa.feather.write_feather(predictions, rows.with_suffix(".predictions"))
