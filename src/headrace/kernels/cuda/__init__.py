"""Compiles the `.cu` files beside this one with NVRTC, and launches their kernels.

Every kernel parameter is a pointer or a 64-bit integer. CuPy caches the binaries on disk, keyed on the text
that it is given but not on any file which that text includes. So no source has an `#include`, and what they
share is put in front of each.
"""

from functools import cache
from importlib.resources import files
from typing import Any

import torch
from torch import Tensor

from headrace.runtime.device import cupy, current_stream_handle
from headrace.runtime.forking import ForkSafeLock

BLOCK = 256
WARP = 32

_compiling = ForkSafeLock()


def launch(
    kernel: str,
    threads: int,
    *arguments: Tensor | int | None,
    block: int = BLOCK,
    columns: int = 1,
    macros: tuple[str, ...] = (),
) -> None:
    """Run "file.kernel" with at least `threads` threads for each of `columns` (blockIdx.y).

    It runs on the device of the first argument, in PyTorch's current stream there. The file is compiled once
    for each choice of `macros`, which are written as "NAME=value".
    """
    if threads == 0 or columns == 0:
        return
    first = arguments[0]
    assert isinstance(first, Tensor)
    device = first.device
    values = tuple(_parameter(argument, device) for argument in arguments)
    with torch.cuda.device(device), _cupy_stream(device.index, current_stream_handle(device)):
        _function(kernel, device.index, macros)((-(-threads // block), columns), (block,), values)


def is_traced() -> bool:
    """Whether PyTorch is recording its own operations, among which a launch would be missing."""
    return torch.compiler.is_compiling() or bool(torch.jit.is_tracing())  # type: ignore[attr-defined,no-untyped-call]


def source_of(name: str) -> str:
    """The text that is compiled for `name`.cu."""
    folder = files(__package__)
    return (folder / "prelude.cuh").read_text() + (folder / f"{name}.cu").read_text()


def _parameter(argument: Tensor | int | None, device: torch.device) -> int:
    if not isinstance(argument, Tensor):
        return int(argument or 0)
    assert argument.device == device, f"a tensor on {argument.device} was given to a kernel on {device}"
    assert argument.is_contiguous()
    return argument.data_ptr()


@cache
def _function(kernel: str, device_index: int, macros: tuple[str, ...]) -> Any:
    name, function = kernel.split(".")
    with _compiling:
        return _module(name, device_index, macros).get_function(function)


@cache
def _module(name: str, device_index: int, macros: tuple[str, ...]) -> Any:
    return cupy().RawModule(code=source_of(name), options=("--std=c++17", *(f"-D{each}" for each in macros)))


class _StreamHandle:
    def __init__(self, handle: int) -> None:
        self._handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


@cache
def _cupy_stream(device_index: int, handle: int) -> Any:
    return cupy().cuda.Stream.from_external(_StreamHandle(handle))
