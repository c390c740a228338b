"""Large blocks of pinned memory, which are kept for reuse.

PyTorch pins under 2 GB a second, and holds the GIL meanwhile. These blocks have huge pages, and other threads
go on while one is pinned. Unlike PyTorch's, a block is reused as soon as it is dropped, so a copy from it
must have ended by then.
"""

import mmap
import weakref
from collections import defaultdict
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.runtime import cuda_driver
from headrace.runtime.threads import spread

MIN_BYTES = 16 << 20
# Without it, a fork could leave the parent with other pages than those that the GPU writes to.
_MADV_WIPEONFORK = 18

_free: dict[int, list[NDArray[np.uint8]]] = defaultdict(list)


def pinned_bytes(count: int, device: torch.device) -> Tensor:
    """Its block's size is the next power of two."""
    size = 1 << (count - 1).bit_length()
    try:
        block = _free[size].pop()
    except IndexError:
        block = _new_block(size, device)
    weakref.finalize(lent := block[:count], _free[size].append, block).atexit = False
    return torch.from_numpy(lent)


def release_free_blocks(device: torch.device) -> None:
    for blocks in list(_free.values()):
        with suppress(IndexError):
            while True:
                block = blocks.pop()
                cuda_driver.unpin(device.index, block.ctypes.data)


def _new_block(size: int, device: torch.device) -> NDArray[np.uint8]:
    try:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"{size:,} bytes cannot be allocated") from error
    for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):
        with suppress(OSError):
            pages.madvise(advice)
    block = np.frombuffer(pages, np.uint8)
    # The driver would fault the pages in on one core.
    spread(lambda start: block[start : start + MIN_BYTES : mmap.PAGESIZE].fill(0), range(0, size, MIN_BYTES))
    cuda_driver.pin(device.index, block.ctypes.data, size)
    return block
