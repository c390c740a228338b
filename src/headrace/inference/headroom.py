"""Taking early the memory that a long job on a GPU would otherwise take bit by bit.

PyTorch keeps freed blocks, and asks the driver for another whenever none fits. With lists of uneven length,
each new largest chunk or batch would add a block, hours into a job and when others may have taken the room.
So once the pipeline is full, its pools get spare blocks, within the budget.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TypeVar

import torch

from headrace.execution.passes import Pass
from headrace.kernels.buffers import staging
from headrace.runtime.allocators import unless_out_of_memory
from headrace.runtime.threads import GPU_STREAMS

Item = TypeVar("Item")

# By then each stream has worked on several chunks, and the job is long enough not to notice the pause.
_WARM_CHUNKS = 6 * GPU_STREAMS
# Both are well below the shares at which a pass hands cached memory back.
_MAX_SHARE_OF_DEVICE, _MAX_SHARE_OF_HOST = 0.3, 0.1
_SMALLEST_PINNED_BYTES = 1 << 20


def with_headroom(chunks: Iterable[Item], scan: Pass) -> Iterator[Item]:
    """The `chunks` of `scan`, unchanged."""
    for number, chunk in enumerate(chunks):
        if number == _WARM_CHUNKS and scan.pool.device.type == "cuda":
            unless_out_of_memory(lambda: _reserve_on_device(scan))
            unless_out_of_memory(lambda: _reserve_pinned(scan))
        yield chunk


def _reserve_on_device(scan: Pass) -> None:
    """Each stream has a pool, which splits a large block as needed. This doubles what is free in it."""
    device, free = scan.pool.device, Counter[int]()
    for segment in torch.cuda.memory_snapshot():
        if segment["device"] == device.index:
            free[segment["stream"]] += segment["total_size"] - segment["allocated_size"]
    # The pool's streams do the same work, but are at different points in it.
    for_chunk = max(free[stream.cuda_stream] for stream in scan.pool.streams)
    own = torch.cuda.current_stream(device)
    sizes = [(stream, for_chunk) for stream in scan.pool.streams] + [(own, free[own.cuda_stream])]
    room = scan.budget.device * _MAX_SHARE_OF_DEVICE - free.total()
    share = min(1.0, room / max(1, sum(size for _, size in sizes)))
    for stream, size in sizes if share > 0 else ():
        with torch.cuda.stream(stream):
            torch.empty(int(size * share), dtype=torch.uint8, device=device)


def _reserve_pinned(scan: Pass) -> None:
    """There is a pool for each power of two. A short chunk or a slow write calls on a seldom used one."""
    chunk_bytes, room = scan.largest_chunk_bytes(_WARM_CHUNKS), scan.budget.host * _MAX_SHARE_OF_HOST
    size, held = _SMALLEST_PINNED_BYTES, []
    while size <= chunk_bytes and (room := room - GPU_STREAMS * size) > 0:
        held += [staging(size, scan.pool.device) for _ in range(GPU_STREAMS)]
        size *= 2
