"""Builds dictionaries and packs bits, for all the columns and row groups of a chunk at once.

The tables hold addresses of tensors on one device, which the caller keeps alive.
"""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from headrace.kernels import cuda
from headrace.kernels.buffers import download, empty, upload
from headrace.kernels.cpu import encode as cpu
from headrace.kernels.cpu.primitives import Array, Bytes, record
from headrace.runtime.threads import spread

# Codes are 16 bits. A row group with more distinct values gains little from a dictionary.
MAX_ENTRIES = 1 << 16

# `count` values of `width` (4 or 8) bytes get uint16 `codes` into `entries`, which has room for `room`.
# Unless `picks` is 0, it holds an int32 for each that picks it from among `choices` values.
DICTIONARY = record("values", "picks", "choices", "count", "width", "codes", "entries", "room")

# `literal_bytes` ready-made bytes go to `target`. Then come `bytes` more, which are the `count` items of
# `item_bytes` (1 or 2) at `source`, in `bits` bits each, lowest first and padded with zeros.
PIECE = record("target", "literal_at", "literal_bytes", "source", "count", "item_bytes", "bits", "bytes")

_DICTIONARY_BLOCK = 1024
_DICTIONARY_BLOCKS = 264
_TASKS_ON_CPU = 32


def build_dictionaries(jobs: Array, device: torch.device) -> Array:
    """The number of entries of each, or 0 if they do not fit. Their order is unspecified."""
    if device.type == "cpu" or len(jobs) == 0:
        sizes = np.zeros(len(jobs), np.int64)
        spread(lambda part: cpu.build_dictionaries(jobs[part], sizes[part]), _shares(len(jobs)))
        return sizes
    blocks, capacity = min(len(jobs), _DICTIONARY_BLOCKS), 1 << (2 * int(jobs["room"].max())).bit_length()
    tables, on_device = empty(blocks * capacity, torch.int32, device), empty(len(jobs), torch.int64, device)
    arguments = (upload(jobs.view(np.int64), device), len(jobs), tables, capacity, on_device)
    cuda.launch("encode.build_dictionaries", blocks * _DICTIONARY_BLOCK, *arguments, block=_DICTIONARY_BLOCK)
    return download(on_device)


def assemble(pieces: Array, literals: Bytes, size: int, device: torch.device) -> Tensor:
    """`size` bytes, made of the pieces."""
    target = empty(size, torch.uint8, device)
    if device.type == "cuda":
        table = upload(pieces.view(np.int64), device)
        cuda.launch("encode.assemble", len(pieces) * cuda.BLOCK, target, table, upload(literals, device))
    else:
        spread(lambda part: cpu.assemble(target.numpy(), pieces[part], literals), _shares(len(pieces)))
    return target


def _shares(count: int) -> list[slice]:
    step = max(1, count // _TASKS_ON_CPU)
    return [slice(*bounds) for bounds in pairwise([*range(0, count, step), count])]
