"""Launches the kernels of the `.cu` files beside this one. A parameter is a pointer or a 64-bit integer."""

import ctypes
from functools import cache

import torch
from torch import Tensor

from headrace.kernels.cuda.compiler import binary_of
from headrace.runtime import cuda_driver
from headrace.runtime.device import current_stream_handle
from headrace.runtime.forking import ForkSafeLock

BLOCK = 256
WARP = 32

_loading = ForkSafeLock()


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
    values = [_parameter(argument, device) for argument in arguments]
    function, grid = _function(kernel, device.index, macros), (-(-threads // block), columns)
    cuda_driver.launch_kernel(device.index, function, grid, block, current_stream_handle(device), values)


def is_traced() -> bool:
    """Whether PyTorch is recording its own operations, among which a launch would be missing."""
    return torch.compiler.is_compiling() or bool(torch.jit.is_tracing())  # type: ignore[attr-defined,no-untyped-call]


def _parameter(argument: Tensor | int | None, device: torch.device) -> int:
    if not isinstance(argument, Tensor):
        return int(argument or 0)
    assert argument.device == device, f"a tensor on {argument.device} was given to a kernel on {device}"
    assert argument.is_contiguous()
    return argument.data_ptr()


@cache
def _function(kernel: str, index: int, macros: tuple[str, ...]) -> ctypes.c_void_p:
    name, function = kernel.split(".")
    with _loading:
        return cuda_driver.find_kernel(index, _module(name, index, macros), function)


@cache
def _module(name: str, index: int, macros: tuple[str, ...]) -> ctypes.c_void_p:
    return cuda_driver.load_module(index, binary_of(name, torch.cuda.get_device_capability(index), macros))
