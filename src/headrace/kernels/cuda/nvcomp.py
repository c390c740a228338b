"""nvCOMP's batched decompression, through its C interface."""

import ctypes
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headrace.kernels.buffers import upload
from headrace.kernels.cpu.primitives import Array
from headrace.runtime.device import current_stream_handle

_MAJOR_VERSION = "6"


class _DefaultOptions(ctypes.Structure):
    _fields_ = (("zeros", ctypes.c_char * 64),)


@cache
def library() -> Any:
    """The loaded library, or None. Only one major version has the signatures used here."""
    with suppress(ImportError, OSError):
        package = import_module("nvidia.libnvcomp")
        if package.__version__.split(".")[0] == _MAJOR_VERSION:
            return package.load_library()
    return None


def inflate(codec: str, buffer: Tensor, blocks: Array) -> Tensor:
    """Queue the blocks, which must be sound. Returns which of them failed, on the device."""
    device, count, base = buffer.device, len(blocks), buffer.data_ptr()
    size, pointer = ctypes.c_size_t, ctypes.c_void_p
    columns = [blocks["at"] + base, blocks["stored"], blocks["size"], blocks["target"] + base]
    sources, stored, sizes, targets = upload(np.stack(columns), device)
    written = torch.empty(count, dtype=torch.int64, device=device)
    statuses = torch.empty(count, dtype=torch.int32, device=device)
    stream, scratch_bytes = pointer(current_stream_handle(device)), size()

    with torch.cuda.device(device):
        largest, total = size(int(blocks["size"].max())), size(int(blocks["size"].sum()))
        query = f"nvcompBatched{codec.title()}DecompressGetTempSize"
        _call(query, size(count), largest, _DefaultOptions(), ctypes.byref(scratch_bytes), total, stream)
        scratch = torch.empty(scratch_bytes.value, dtype=torch.uint8, device=device)
        _call(
            f"nvcompBatched{codec.title()}DecompressAsync",
            *(pointer(tensor.data_ptr()) for tensor in (sources, stored, sizes, written)),
            size(count),
            pointer(scratch.data_ptr()),
            scratch_bytes,
            pointer(targets.data_ptr()),
            _DefaultOptions(),
            pointer(statuses.data_ptr()),
            stream,
        )
    return torch.logical_or(statuses != 0, written != sizes)


def _call(function: str, *arguments: object) -> None:
    if status := getattr(library(), function)(*arguments):
        raise RuntimeError(f"{function} failed with nvCOMP status {status}")
