"""Joining the ranks' columns into one tensor that no memory has to hold: it is a mapped temporary file."""

import math
import mmap
import os
import tempfile
from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from headrace.distributed.ranks import on_every_rank
from headrace.errors import HeadraceError
from headrace.runtime.device import CPU
from headrace.training.parallel.sharding.embedding import ShardedEmbedding

_BLOCK_ROWS = 2**18


def joined_columns(embedding: ShardedEmbedding, columns: Mapping[str, Tensor]) -> Tensor:
    """On rank 0, the `columns` of all ranks in the order of an unsharded table. Elsewhere it has no rows."""
    rank = dist.get_rank()
    wire = embedding.device if "nccl" in dist.get_backend() else CPU
    # With more ranks than columns, some have none from which to learn the shape.
    row_shape = max(
        on_every_rank(lambda: max((tuple(part.shape[1:]) for part in columns.values()), default=()))
    )
    whole = torch.empty(0, *row_shape, device=CPU)

    def make_room() -> None:
        nonlocal whole
        if rank == 0:
            whole = _mapped((sum(embedding.shape.sizes), *row_shape))

    on_every_rank(make_room)
    for name, run in embedding.shape.runs.items():
        owner = embedding.owners[name]
        for start in range(0, len(run) if rank in (0, owner) else 0, _BLOCK_ROWS):
            rows = run[start : start + _BLOCK_ROWS]
            if rank == owner:
                block = columns[name][start : start + len(rows)]
            else:
                block = torch.empty(len(rows), *row_shape, device=wire)
                dist.recv(block, owner)
            if rank == 0:
                whole[rows.start : rows.stop] = block
            else:
                dist.send(block.to(wire).contiguous(), 0)
    return whole


def _mapped(shape: tuple[int, ...]) -> Tensor:
    """The file has no name, so it goes with the tensor however the process ends."""
    size = math.prod(shape) * torch.float32.itemsize
    try:
        with tempfile.TemporaryFile() as file:
            # Reserving the room makes a full disk an error here, and not a signal at some later write.
            os.posix_fallocate(file.fileno(), 0, size)
            memory = mmap.mmap(file.fileno(), size)
    except OSError as error:
        raise HeadraceError(
            f"Joining the sharded tables needs {size / 1e9:.1f} GB in {tempfile.gettempdir()}: "
            f"{error.strerror}. Set TMPDIR to a folder on a disk with room."
        ) from error
    return torch.frombuffer(memory, dtype=torch.float32).view(shape)
