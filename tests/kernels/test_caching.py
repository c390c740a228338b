import os
import subprocess
import sys

SCRIPT = """
import sys, pyarrow as pa, pyarrow.parquet as pq, headrace as hr
from headrace import ops
pq.write_table(pa.table({"a": ["x", "y", None] * 9, "b": [1, 2, None] * 9}), sys.argv[1] + "/in.parquet")
raw = hr.Dataset(sys.argv[1] + "/in.parquet", device="cpu")
encoded = hr.Workflow(["a", "b"] >> ops.Categorify()).fit_transform(raw)
written = encoded.to_parquet(sys.argv[1] + "/out", overwrite=True)
assert len(list(hr.Loader(written, 9, shuffle=True))) == 3
"""


def test_a_second_process_compiles_nothing(tmp_path):
    command, environment = [sys.executable, "-c", SCRIPT, tmp_path], os.environ | {"NUMBA_DEBUG_CACHE": "1"}
    _, second = (subprocess.check_output(command, env=environment, text=True) for _ in range(2))
    assert "data loaded from" in second
    assert "data saved to" not in second
