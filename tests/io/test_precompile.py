import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace as hr
from headrace.io.parquet import pages, precompile

SCRIPT = """
import multiprocessing, os, torch
from headrace.io.parquet import precompile
from headrace.kernels.cpu.primitives import bit_length, shift_right

precompile.ON_HOST[:], precompile.WITHOUT_GPU[:] = [(bit_length, [0])], [(shift_right, [0, 0])]
precompile.core_count = lambda: 3
reader, writer = os.pipe()
precompile.precompile(torch.device("cpu"))
children = multiprocessing.active_children()
os.close(writer)
assert os.read(reader, 1) == b""
for child in children:
    child.join()
print(len(children), bit_length(5), shift_right(8, 1))
print(len(bit_length.stats.cache_hits), len(shift_right.stats.cache_hits))
precompile.precompile.cache_clear()
precompile.precompile(torch.device("cpu"))
print(len(multiprocessing.active_children()))
"""


@pytest.mark.slow
def test_children_fill_an_empty_cache_for_their_parent(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True, timeout=240)
    assert printed.splitlines() == ["2 3 4", "1 1", "0"]


def test_the_signatures_are_those_of_real_calls(tmp_path):
    keys = np.random.default_rng(0).integers(0, 5000, 50_000, np.int32)
    pq.write_table(pa.table({"key": keys}), tmp_path / "in.parquet")
    raw = hr.Dataset(tmp_path / "in.parquet", device="cpu")
    hr.Workflow(["key"] >> hr.ops.Categorify()).fit_transform(raw).to_parquet(tmp_path / "out")
    # Numba does not note the helpers of a kernel that it loads from its cache.
    part, page = np.zeros(1, pages.PART)[0], np.zeros(1, pages.PAGE)[0]
    pages.read_header.py_func(np.zeros(1, np.uint8), 0, 1, part, page, pages.header_room())
    for kernel, arguments in [precompile.FOOTER, *precompile.ON_HOST, *precompile.WITHOUT_GPU]:
        assert precompile.signature(arguments) in kernel.signatures, kernel
