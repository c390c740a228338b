import subprocess
import sys
import threading

import pytest
import torch

import headrace as hr
from headrace.runtime import device as devices
from headrace.runtime.memory import parse_size
from headrace.runtime.threads import ThreadPool, spread


@pytest.mark.parametrize(
    ("text", "nbytes"), [("2GB", 2 * 10**9), ("1.5 mb", 1_500_000), ("4KiB", 4096), (7, 7)]
)
def test_sizes(text, nbytes):
    assert parse_size("memory_limit", text) == nbytes


@pytest.mark.parametrize("size", ["lots", "-1GB", 0, 0.5, True])
def test_a_bad_size_names_its_argument(size):
    with pytest.raises(hr.HeadraceError, match="memory_limit"):
        parse_size("memory_limit", size)


@pytest.mark.parametrize("asked", ["cuda:99", "tpu", "meta", -1])
def test_a_missing_device_is_an_error_and_never_a_fallback(asked):
    with pytest.raises(hr.HeadraceError, match=r"asked for|unknown"):
        devices.resolve_device(asked)


@pytest.mark.parametrize(("visible", "local_rank", "index"), [(4, 2, 2), (1, 2, 0), (2, 2, None)])
def test_the_local_rank_picks_the_gpu(monkeypatch, visible, local_rank, index):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    for name, value in {"RANK": 7, "WORLD_SIZE": 8, "LOCAL_RANK": local_rank}.items():
        monkeypatch.setenv(name, str(value))
    if index is None:
        with pytest.raises(hr.HeadraceError, match="no more ranks"):
            devices.resolve_device(None)
    else:
        assert devices.resolve_device(None) == devices.resolve_device("cuda") == torch.device("cuda", index)


@pytest.mark.slow
def test_importing_makes_no_cuda_call():
    script = "import sys, torch; from headrace import *; assert not torch.cuda.is_initialized(); "
    assert subprocess.run([sys.executable, "-c", script + "assert 'cupy' not in sys.modules"]).returncode == 0


def test_a_pool_keeps_order_passes_errors_on_and_leaves_nothing(device):
    threads, torch_threads = threading.active_count(), torch.get_num_threads()
    with ThreadPool(device) as pool:
        nested = pool.map(lambda n: spread(lambda k: spread(abs, [-k, n]), range(n)), range(20), ahead=5)
        assert list(nested) == [[[k, n] for k in range(n)] for n in range(20)]
        with pytest.raises(ZeroDivisionError):
            list(pool.map(lambda n: spread(lambda k: 1 / k, range(-n, n)), [9], ahead=1))
    assert (threading.active_count(), torch.get_num_threads()) == (threads, torch_threads)
