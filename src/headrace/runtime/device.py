"""Choosing a device, and binding it in a thread.

The current CUDA device and stream belong to the thread, and a new thread starts on GPU 0. So a GPU
always has an index here, and every thread enters `device_scope` before it touches one.
"""

import os
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any, TypeVar

import torch

from headrace.distributed.world import current_world
from headrace.errors import HeadraceError, install_hint

CPU = torch.device("cpu")
# The variable in which a Dask worker is told its device.
WORKER_DEVICE = "HEADRACE_WORKER_DEVICE"

DeviceLike = str | int | torch.device | None
Item = TypeVar("Item")

_forked_after_cuda = False


def is_usable(device: torch.device) -> bool:
    """False for a GPU in a process that was forked after CUDA had started, where no call to CUDA can work."""
    return not (_forked_after_cuda and device.type == "cuda")


def check_usable(device: torch.device) -> None:
    if not is_usable(device):
        raise HeadraceError(
            "This process was forked from one that had started CUDA, so it cannot use a GPU. Start it with "
            "multiprocessing's 'spawn' method, first use Headrace after the fork (gunicorn without "
            "--preload), or use the device 'cpu'."
        )


def may_start_early(device: torch.device) -> bool:
    """Whether to start on a GPU before work needs it. Not where the program keeps CUDA unstarted to fork."""
    will_fork = os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK") == "1" and not torch.cuda.is_initialized()
    return device.type == "cuda" and not will_fork


class ForkGuard(Generator[Item, None, None]):
    """A generator that works on a device, and is refused in a forked child that cannot use it.

    The check is outside the generator, because an error inside would run its clean-up, which calls CUDA.
    """

    def __init__(self, items: Generator[Item, None, None], device: torch.device) -> None:
        self._items, self._device = items, device

    def __next__(self) -> Item:
        if _forked_after_cuda:
            check_usable(self._device)
        return next(self._items)

    def send(self, value: None) -> Item:
        return next(self)

    def throw(self, *error: Any) -> Item:
        return self._items.throw(*error)


def _note_fork() -> None:
    global _forked_after_cuda
    _forked_after_cuda = torch.cuda._is_in_bad_fork()


_note_fork()
os.register_at_fork(after_in_child=_note_fork)


def resolve_device(device: DeviceLike) -> torch.device:
    """The CPU, or a GPU with its index. `None` is this rank's GPU if the machine has any."""
    if device is None:
        return _existing_gpu(None) if torch.cuda.is_available() else CPU
    try:
        asked = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError):
        asked = None
    if asked is None or asked.type not in ("cpu", "cuda"):
        raise HeadraceError(f"The device {device!r} is unknown. Use 'cpu', 'cuda' or 'cuda:N'.")
    return CPU if asked.type == "cpu" else _existing_gpu(asked.index)


def _existing_gpu(index: int | None) -> torch.device:
    if not torch.cuda.is_available():
        cause = "no GPU is visible" if torch.version.cuda else "this PyTorch was built without CUDA"
        raise HeadraceError(f"A GPU was asked for, but {cause}. Use the device 'cpu' to run without one.")
    check_usable(torch.device("cuda"))
    count = torch.cuda.device_count()
    if index is None:
        # With one GPU visible, the launcher has already chosen for this rank.
        index = 0 if count == 1 else _own_gpu_index()
    if index >= count:
        raise HeadraceError(
            f"cuda:{index} was asked for, but the visible GPUs end at cuda:{count - 1}. "
            "Name one of them, or start no more ranks on this machine than it has GPUs."
        )
    return torch.device("cuda", index)


def _own_gpu_index() -> int:
    """The GPU that the caller has bound, or else the local rank's. GPU 0 is current without being bound."""
    bound = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    return bound or current_world().local_rank


def cuda_extra(name: str) -> ModuleType:
    """A module that the extra `cuda12` or `cuda13` installs."""
    try:
        return import_module(name)
    except ImportError as error:
        major = (torch.version.cuda or "13").split(".")[0]
        raise HeadraceError(
            f"Headrace needs {name} to do this on a GPU. {install_hint(f'cuda{major}')}"
        ) from error


def bind_device(device: torch.device) -> None:
    """Make `device` current in this thread, and leave it so. CuPy follows PyTorch in this."""
    if device.type == "cuda":
        check_usable(device)
        torch.cuda.set_device(device)


@contextmanager
def device_scope(device: torch.device) -> Iterator[None]:
    """Make `device` current in a caller's thread, and restore the caller's own afterwards."""
    if device.type == "cpu":
        yield
        return
    check_usable(device)
    with torch.cuda.device(device):
        yield


def current_stream_handle(device: torch.device) -> int:
    # What compiled PyTorch code calls. torch.cuda.current_stream takes longer than cutting a batch does.
    return int(torch._C._cuda_getCurrentRawStream(device.index))


def synchronize(device: torch.device) -> None:
    """Wait for this thread's stream, after which any stream may read what it wrote."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
