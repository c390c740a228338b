"""Allocation, and copies between the host and a device that go through pinned memory.

PyTorch's pinned allocator reuses a buffer only after the event of the last copy from it, so a small
buffer may be dropped as soon as its copy is queued. The copy of a large one is waited for.
"""

import math
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.runtime import pinned
from headrace.runtime.device import synchronize

_POOLED_FROM_BYTES = 1 << 18
_SHARED_FROM_BYTES = 1 << 14


def empty(shape: int | tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    count = math.prod(shape) if isinstance(shape, tuple) else shape
    if device.type == "cpu" and count * dtype.itemsize >= _POOLED_FROM_BYTES:
        # Arrow's pool reuses its pages and asks for huge ones. PyTorch would fault in fresh, small ones.
        return torch.from_numpy(
            np.ndarray(shape, numpy_dtype(dtype), pa.allocate_buffer(count * dtype.itemsize))
        )
    return torch.empty(shape, dtype=dtype, device=device)


def staging(count: int, device: torch.device) -> Tensor:
    """Bytes on the host, to fill and then `send` to `device`."""
    if device.type == "cpu":
        return empty(count, torch.uint8, device)
    if count >= pinned.MIN_BYTES:
        return pinned.pinned_bytes(count, device)
    return torch.empty(count, dtype=torch.uint8, pin_memory=True)


def send(staged: Tensor, target: Tensor) -> Tensor:
    """Copy all of a `staging` buffer to `target`. The buffer may be dropped afterwards."""
    return target.copy_(staged, non_blocking=len(staged) < pinned.MIN_BYTES)


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """`array` as a tensor on `device`. On the CPU it shares memory, so nothing may write to it."""
    tensor = torch.from_numpy(_as_writable(np.ascontiguousarray(array)))
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def download(tensor: Tensor) -> NDArray[Any]:
    """`tensor` on the host for a short while: a GPU's lands in pinned memory, which is scarce."""
    if not tensor.is_cuda:
        return tensor.numpy()
    target = staging(tensor.nbytes, tensor.device).view(tensor.dtype).view(tensor.shape)
    target.copy_(tensor, non_blocking=True)
    synchronize(tensor.device)
    return target.numpy()


@cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return torch.empty(0, dtype=dtype).numpy().dtype


class _WritableView:
    def __init__(self, array: NDArray[Any]) -> None:
        self._owner = array
        self.__array_interface__ = {**array.__array_interface__, "data": (array.ctypes.data, False)}


def _as_writable(array: NDArray[Any]) -> NDArray[Any]:
    # PyTorch has no read-only tensors, and Numba would compile each kernel again for read-only arrays.
    if array.flags.writeable and array.flags.aligned:
        return array
    is_worth_sharing = array.nbytes >= _SHARED_FROM_BYTES and array.flags.aligned
    return np.asarray(_WritableView(array)) if is_worth_sharing else array.copy()
