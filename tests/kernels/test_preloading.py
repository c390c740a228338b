import os
import subprocess
import sys
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from headrace.kernels.cuda import preloading
from headrace.runtime.device import CPU


@pytest.fixture
def unloaded(monkeypatch):
    """What is left to load, with the CPU in a GPU's place."""
    monkeypatch.setattr(preloading, "may_start_early", lambda _: True)
    yield preloading._unloaded(CPU)
    preloading._unloaded.cache_clear()


def preloaders():
    return [each for each in threading.enumerate() if each.name == "headrace-preload"]


def test_all_are_loaded_in_a_long_block_and_then_no_thread_starts(unloaded):
    with preloading.preloading(CPU):
        for thread in preloaders():
            thread.join(60)
    assert not unloaded
    with preloading.preloading(CPU):
        assert not preloaders()


def test_an_error_in_the_block_stops_the_loading_and_leaves_the_rest(unloaded):
    def until_the_block_ends(_):
        begun.set()
        _, has_ended = threading.current_thread()._args
        has_ended.wait(60)

    begun, rest = threading.Event(), list(unloaded)
    unloaded.appendleft(until_the_block_ends)
    with pytest.raises(KeyError), preloading.preloading(CPU):
        raise KeyError(begun.wait(60))
    assert not preloaders()
    assert list(unloaded) == rest


@pytest.mark.gpu
@pytest.mark.parametrize("is_to_fork", [False, True])
def test_opening_parquet_starts_cuda_unless_the_program_means_to_fork(tmp_path, is_to_fork):
    pq.write_table(pa.table({"x": [1]}), file := tmp_path / "x.parquet")
    script = f"import headrace, torch; headrace.Dataset({str(file)!r}); print(torch.cuda.is_initialized())"
    variables = os.environ | {"PYTORCH_NVML_BASED_CUDA_CHECK": str(int(is_to_fork))}
    printed = subprocess.check_output([sys.executable, "-c", script], env=variables, text=True, timeout=240)
    assert printed.strip() == str(not is_to_fork)
