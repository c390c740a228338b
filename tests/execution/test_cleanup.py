"""Spill files never outlive their use."""

import gc
import os
import resource
import signal
import stat
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

import headrace as hr
from headrace import ops
from headrace.runtime.scratch import Scratch

HOLDER = """
import sys
from headrace.runtime.scratch import Scratch
scratch = Scratch()
scratch.new_file().write_text("rows")
print(scratch.path, flush=True)
sys.stdin.read()
"""


def grouped(device):
    table = pa.table({"key": np.arange(50_000) % 5000, "x": np.arange(50_000)})
    raw = hr.Dataset(table, device=device, memory_limit="2MB")
    return hr.Workflow(["x"] >> ops.Groupby("key")).transform(raw)


def test_only_the_result_stays_and_only_until_it_is_dropped(device, spill_root):
    gc.disable()
    try:
        result = grouped(device)
        assert result.num_rows == 5000
        (folder,) = spill_root.iterdir()
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
        # The result is 440 kB, and the rows that were partitioned 800 kB.
        assert sum(file.stat().st_size for file in folder.iterdir()) < 480_000
        del result
        assert not folder.exists()
    finally:
        gc.enable()


def test_ctrl_c(device, spill_root, monkeypatch):
    apply, seen = ops.Groupby.apply, []

    def interrupted(*arguments):
        if not seen:
            seen.extend(spill_root.glob("*/*"))
            os.kill(os.getpid(), signal.SIGINT)
        return apply(*arguments)

    monkeypatch.setattr(ops.Groupby, "apply", interrupted)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            grouped(device).to_arrow()
    finally:
        signal.signal(signal.SIGINT, handler)
    assert seen
    assert not any(spill_root.iterdir())


def test_a_write_that_fails_names_the_folder_and_the_fix(device, spill_root):
    assert grouped(device).num_rows == 5000  # Compiled code is cached before files are limited.
    result, limits = grouped(device), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(hr.HeadraceError, match=rf"{spill_root}.*File too large.*TMPDIR.*memory_limit"):
            result.to_arrow()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not any(spill_root.iterdir())
    assert result.num_rows == 5000


def test_a_missing_tmpdir_is_an_error(monkeypatch, spill_root):
    monkeypatch.setenv("TMPDIR", str(spill_root / "missing"))
    with pytest.raises(hr.HeadraceError, match=r"missing failed: No such file.*TMPDIR"):
        Scratch()


@pytest.mark.slow
def test_the_folder_of_a_killed_process_goes_and_that_of_a_live_one_stays(spill_root):
    (spill_root / "headrace-spill-notes").mkdir()
    command = [sys.executable, "-c", HOLDER]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        folder = spill_root / holder.stdout.readline().strip()
        Scratch()
        assert len(list(folder.iterdir())) == 1
        holder.kill()
    assert folder.exists()
    Scratch()
    assert [entry.name for entry in spill_root.iterdir()] == ["headrace-spill-notes"]
