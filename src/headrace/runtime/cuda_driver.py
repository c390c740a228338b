"""The few calls to CUDA's driver that PyTorch does not offer, or offers only with a long start.

They go through ctypes, because importing CuPy for them takes a third of a second in every process.
"""

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

_OUT_OF_MEMORY = 2
_STREAM_NON_BLOCKING = _PINNED_FOR_EVERY_GPU = 1


def new_stream(device: torch.device) -> torch.cuda.Stream:
    """A stream that lasts as long as the process. The first of PyTorch's own brings 127 others with it."""
    handle = ctypes.c_void_p()
    _call_on(device.index, "cuStreamCreate", ctypes.byref(handle), _STREAM_NON_BLOCKING)
    return torch.cuda.ExternalStream(handle.value or 0, device)


def load_module(index: int, binary: bytes) -> ctypes.c_void_p:
    _call_on(index, "cuModuleLoadData", ctypes.byref(module := ctypes.c_void_p()), binary)
    return module


def find_kernel(index: int, module: ctypes.c_void_p, name: str) -> ctypes.c_void_p:
    _call_on(index, "cuModuleGetFunction", ctypes.byref(kernel := ctypes.c_void_p()), module, name.encode())
    return kernel


def launch_kernel(
    index: int, kernel: ctypes.c_void_p, grid: tuple[int, int], block: int, stream: int, values: Sequence[int]
) -> None:
    """Each of the kernel's parameters has 64 bits."""
    parameters = (kind := ctypes.c_int64 * len(values))(*values)
    first = ctypes.addressof(parameters)
    addresses = kind(*range(first, first + ctypes.sizeof(parameters), 8))
    shape = *grid, 1, block, 1, 1
    _call_on(index, "cuLaunchKernel", kernel, *shape, 0, ctypes.c_void_p(stream), addresses, None)


def pin(index: int, address: int, size: int) -> None:
    place = ctypes.c_void_p(address), ctypes.c_size_t(size)
    _call_on(index, "cuMemHostRegister_v2", *place, _PINNED_FOR_EVERY_GPU)


def unpin(index: int, address: int) -> None:
    _call_on(index, "cuMemHostUnregister", ctypes.c_void_p(address))


def _call_on(index: int, function: str, *arguments: object) -> None:
    """Call it in the context of that GPU, and leave the thread's own as it was."""
    stack = _library(keeps_gil=True)
    _check("cuCtxPushCurrent", stack.cuCtxPushCurrent_v2(_context(index)))
    try:
        _check(function, getattr(_library(keeps_gil=False), function)(*arguments))
    finally:
        stack.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))


@cache
def _context(index: int) -> ctypes.c_void_p:
    """The primary one, which is also PyTorch's."""
    torch.cuda.init()
    driver, gpu, context = _library(keeps_gil=False), ctypes.c_int(), ctypes.c_void_p()
    _check("cuDeviceGet", driver.cuDeviceGet(ctypes.byref(gpu), index))
    _check("cuDevicePrimaryCtxRetain", driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), gpu))
    return context


@cache
def _library(*, keeps_gil: bool) -> Any:
    return (ctypes.PyDLL if keeps_gil else ctypes.CDLL)("libcuda.so.1")


def _check(function: str, status: int) -> None:
    if status:
        _library(keeps_gil=True).cuGetErrorString(status, ctypes.byref(text := ctypes.c_char_p()))
        kind = torch.OutOfMemoryError if status == _OUT_OF_MEMORY else RuntimeError
        raise kind(f"{function} failed with CUDA error {status}: {(text.value or b'unknown').decode()}")
