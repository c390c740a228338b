"""What keeps a process usable after `fork`, as multiprocessing, gunicorn and DataLoader workers call it.

A child has only the thread that forked, so whatever waits there for another thread waits for ever. Importing
this module deals with OpenMP's workers and with locks. `threads.py` restarts the thread pools, and
`device.py` refuses the GPU, which cannot be recovered.
"""

import ctypes
import os
import threading
import weakref

import torch
from numba.core.compiler_lock import global_compiler_lock

_OMP_PAUSE_SOFT = 1
_stop_openmp_workers = getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)


class ForkSafeLock:
    """A reentrant lock that a forked child finds free, even if another thread held it at the fork.

    What it guards must be usable when left halfway, as a cache that is filled in one assignment is.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()


_locks: weakref.WeakSet[ForkSafeLock] = weakref.WeakSet()


def _before_fork() -> None:
    # A compilation that is cut off would leave LLVM halfway, so the fork waits for it.
    global_compiler_lock.acquire()
    if _stop_openmp_workers:  # Parent and child each start new ones when they next need them.
        _stop_openmp_workers(_OMP_PAUSE_SOFT)


def _in_child() -> None:
    global_compiler_lock.release()
    if not _stop_openmp_workers:  # Before OpenMP 5, all that a child can do is to leave the workers unused.
        torch.set_num_threads(1)
    for each in _locks:
        if each._lock.acquire(blocking=False):
            each._lock.release()
        else:
            each._lock = threading.RLock()


os.register_at_fork(
    before=_before_fork, after_in_parent=global_compiler_lock.release, after_in_child=_in_child
)
