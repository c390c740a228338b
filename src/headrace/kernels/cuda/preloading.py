"""Loading the usual GPU kernels while the host opens files.

CUDA loads each of PyTorch's kernels at its first use, which takes up to a tenth of a second and needs no GIL.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache

import torch
from torch import Tensor

from headrace.kernels.cuda import nvcomp
from headrace.runtime.device import bind_device, may_start_early

FirstUse = Callable[[Tensor], object]

# Those that nearly every pass needs come first.
_FIRST_USES: tuple[FirstUse, ...] = (
    Tensor.double,
    lambda _: nvcomp.library(),
    lambda ids: torch.cat([ids, ids]),
    lambda ids: ids[ids],
    Tensor.sum,
    lambda ids: ids.cumsum(0),
    Tensor.sort,
)
# PyTorch sorts fewer values with another kernel.
_VALUES = 8192


@contextmanager
def preloading(device: torch.device) -> Iterator[None]:
    """Load kernels in a thread for as long as the block lasts. None is left running after it."""
    if not may_start_early(device) or not _unloaded(device):
        yield
        return
    has_ended = threading.Event()
    thread = threading.Thread(target=_load, args=[device, has_ended], name="headrace-preload")
    thread.start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()


@cache
def _unloaded(device: torch.device) -> deque[FirstUse]:
    return deque(_FIRST_USES)


def _load(device: torch.device, has_ended: threading.Event) -> None:
    # The work that needs the GPU raises its errors again. An IndexError means that all are loaded.
    with suppress(RuntimeError, IndexError):
        bind_device(device)
        ids = torch.zeros(_VALUES, dtype=torch.int64, device=device)
        while not has_ended.is_set():
            _unloaded(device).popleft()(ids)
