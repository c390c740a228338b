"""Decompresses blocks from one part of a buffer into another.

nvCOMP's behaviour on a damaged block is undefined. So it gets only blocks known to be sound: snappy
that a kernel of ours has walked, and zstd whose checksum matched. The host inflates the rest.
"""

from typing import Literal

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from headrace.kernels import cuda
from headrace.kernels.buffers import download, upload
from headrace.kernels.cpu import gather, snappy
from headrace.kernels.cpu.primitives import Array, Bytes, record
from headrace.kernels.cuda import nvcomp

Codec = Literal["snappy", "zstd"]

# `stored` bytes at `at` inflate to `size` bytes at `target`.
BLOCK = record("at", "stored", "target", "size")


def has_nvcomp(device: torch.device) -> bool:
    return device.type == "cuda" and nvcomp.library() is not None


def inflate_on_host(codec: Codec, buffer: Bytes, blocks: Array) -> bool:
    """Whether all blocks were sound. Their targets must follow one another without gaps."""
    if codec == "snappy":
        return snappy.inflate_all(buffer, blocks)
    # Zstd frames that are joined inflate to their joined contents, so one call does for all.
    offsets = np.concatenate([[0], np.cumsum(blocks["stored"])])
    frames = np.empty(offsets[-1], np.uint8)
    gather.gather_ranges(frames, offsets, buffer, blocks["at"].copy())
    start, size = int(blocks["target"][0]), int(blocks["size"].sum())
    try:
        inflated = pa.Codec("zstd").decompress(frames, size)
    except (OSError, pa.ArrowException):
        return False
    buffer[start : start + size] = np.frombuffer(inflated, np.uint8)
    return True


def inflate_on_gpu(codec: Codec, buffer: Tensor, blocks: Array) -> Array:
    """Which of the blocks failed."""
    if codec == "snappy":
        damaged = torch.empty(len(blocks), dtype=torch.bool, device=buffer.device)
        table = upload(blocks.view(np.int64), buffer.device)
        cuda.launch("snappy.check_blocks", len(blocks) * cuda.WARP, buffer, table, len(blocks), damaged)
        if (found := download(damaged)).any():
            return found
    return download(nvcomp.inflate(codec, buffer, blocks))
