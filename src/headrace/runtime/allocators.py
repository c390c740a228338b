"""Catching failed allocations, and returning to the system the freed memory that allocators keep."""

import ctypes
import os
import weakref
from collections.abc import Callable
from typing import TypeVar

import psutil
import pyarrow as pa
import torch

from headrace.runtime.device import device_scope
from headrace.runtime.forking import ForkSafeLock
from headrace.runtime.memory import Budget
from headrace.runtime.pinned import release_free_blocks

Result = TypeVar("Result")

_malloc_trim, _mallopt, _prctl = (
    getattr(ctypes.CDLL(None), name, None) for name in ("malloc_trim", "mallopt", "prctl")
)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _MAX_MMAP_THRESHOLD = -1, -3, 32 << 20
_GLIBC_SETTINGS = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES")
_PR_SET_THP_DISABLE, _PR_GET_THP_DISABLE = 41, 42

# PyTorch's allocators of plain and of pinned host memory raise a bare RuntimeError.
_FAILURE_TEXTS = ("DefaultCPUAllocator", "std::bad_alloc", "CUDA error: out of memory")
_CHECKS_PER_BUDGET = 32
_HOST_GROWTH_SHARE, _DEVICE_CACHE_SHARE = 0.25, 0.6
_SHARE_FOR_HEAP_END = 1 / 16
# What the pools may already keep when a sweeper starts. Under a small budget it always sweeps.
_UNSEEN_BYTES = 64 << 20


def unless_out_of_memory(work: Callable[[], Result]) -> Result | None:
    """`work()`, or None if an allocation failed. The error is dropped, since it holds the work's tensors."""
    try:
        return work()
    except (MemoryError, torch.OutOfMemoryError):
        return None
    except RuntimeError as error:
        if any(text in str(error) for text in _FAILURE_TEXTS):
            return None
        raise


def return_freed_memory(device: torch.device) -> None:
    """Give the system what Arrow's pool and glibc keep of freed memory, which can double what is resident."""
    if device.type == "cpu":
        _return_host_memory(device)


class LeanAllocators:
    """While one of these lives, the process's allocators keep little that a sweep cannot return.

    Arrow's pool asks for huge pages but returns only the parts that it has used, and over a long job the rest
    adds up. glibc keeps up to 64 MB at the end of each thread's heap, which `malloc_trim` does not reach.
    """

    _current: Callable[[], "LeanAllocators | None"] = staticmethod(lambda: None)

    def __init__(self, budget: Budget) -> None:
        # What the program or its launcher has chosen stays.
        if not _process_control(_PR_GET_THP_DISABLE, 0):
            _process_control(_PR_SET_THP_DISABLE, 1)
            weakref.finalize(self, _process_control, _PR_SET_THP_DISABLE, 0)
        if _mallopt and _malloc_trim and not any(name in os.environ for name in _GLIBC_SETTINGS):
            # From here on glibc does not raise these two by itself, so they are left where it would stop.
            _mallopt(_M_MMAP_THRESHOLD, _MAX_MMAP_THRESHOLD)
            _mallopt(_M_TRIM_THRESHOLD, int(budget.host * _SHARE_FOR_HEAP_END))
            weakref.finalize(self, _mallopt, _M_TRIM_THRESHOLD, 2 * _MAX_MMAP_THRESHOLD)

    @classmethod
    def under(cls, budget: Budget) -> "LeanAllocators | None":
        """None for a budget so large that this would only cost time."""
        if budget.host * _HOST_GROWTH_SHARE > _UNSEEN_BYTES:
            return None
        if (lean := cls._current()) is None:
            cls._current = weakref.ref(lean := cls(budget))
        return lean


def _process_control(option: int, value: int) -> int:
    """-1 where the system has no such option."""
    return int(_prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))) if _prctl else -1


class Sweeper:
    """Returns freed memory to the system during a pass, once there is enough to matter to the budget."""

    def __init__(self, device: torch.device, budget: Budget) -> None:
        self._device, self._budget = device, budget
        self._counting = ForkSafeLock()
        self._resident = psutil.Process().memory_info().rss
        # Asking a GPU's allocator is slow, so under a large budget the first check comes late.
        self._unseen_bytes = min(0, _UNSEEN_BYTES - int(budget.smallest * _HOST_GROWTH_SHARE))

    def note(self, nbytes: int) -> None:
        """Call it in the thread that has just worked on `nbytes`, because some pools are the thread's own."""
        with self._counting:
            self._unseen_bytes += nbytes
            if self._unseen_bytes < self._budget.smallest // _CHECKS_PER_BUDGET:
                return
            self._unseen_bytes = 0
        self._sweep_host(_HOST_GROWTH_SHARE)
        if self._device.type == "cuda":
            cached = torch.cuda.memory_reserved(self._device) - torch.cuda.memory_allocated(self._device)
            if cached > self._budget.device * _DEVICE_CACHE_SHARE:
                torch.cuda.empty_cache()

    def finish(self) -> None:
        """The next sweeper will take what is resident now for its zero."""
        self._sweep_host(_HOST_GROWTH_SHARE / 2)

    def _sweep_host(self, share: float) -> None:
        if psutil.Process().memory_info().rss - self._resident > self._budget.host * share - _UNSEEN_BYTES:
            _return_host_memory(self._device)


def _return_host_memory(device: torch.device) -> None:
    pa.default_memory_pool().release_unused()
    if _malloc_trim:
        _malloc_trim(0)
    # Pinned buffers are rounded up to powers of two, and some of every size are kept.
    if device.type == "cuda":
        release_free_blocks(device)
        if empty_pinned_cache := getattr(torch._C, "_host_emptyCache", None):
            with device_scope(device):
                empty_pinned_cache()
