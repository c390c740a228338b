"""A batch at fixed addresses, as a CUDA graph needs its input."""

import math
from collections import defaultdict

import torch
from torch import Tensor

from headrace.loader.batch import Batch
from headrace.loader.ragged import Ragged


def list_sizes(batch: Batch) -> list[int]:
    """The values in each ragged column."""
    return [len(column.values) for column in batch._pieces()[2].values() if isinstance(column, Ragged)]


class BatchSlot:
    """Preallocated tensors into which the batches of one loader are copied.

    It takes batches with the rows of `first`, and up to `slack` times its values in each list column. A list
    column's values are followed by zeros, which its offsets leave out.
    """

    def __init__(self, first: Batch, slack: float) -> None:
        layout, blocks, loose = first._pieces()
        self._blocks = [block.new_empty(block.shape) for block in blocks]
        self._loose = {name: _room_for(column, slack) for name, column in loose.items()}
        self.batch = Batch._of_blocks(layout, self._blocks, self._loose, range(first.num_rows), {})
        self.capacities = list_sizes(self.batch)

    def fill(self, batch: Batch) -> None:
        _, blocks, loose = batch._pieces()
        for target, block in zip(self._blocks, blocks, strict=True):
            target.copy_(block)
        # There may be dozens of list columns, so their tensors are copied in one call for each type.
        copies: dict[torch.dtype, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        spare = []
        for name, room in self._loose.items():
            column = loose[name]
            if isinstance(room, Ragged) and isinstance(column, Ragged):
                copies[room.offsets.dtype].append((room.offsets, column.offsets))
                room, column = room.values, column.values
                if column.shape != room.shape:
                    spare.append(room)
                    room = room[: len(column)]
            assert isinstance(room, Tensor)
            assert isinstance(column, Tensor)
            copies[room.dtype].append((room, column))
        if spare:
            torch._foreach_zero_(spare)
        for pairs in copies.values():
            torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])


def _room_for(column: Tensor | Ragged, slack: float) -> Tensor | Ragged:
    if isinstance(column, Tensor):
        return column.new_empty(column.shape)
    size, *rest = column.values.shape
    return Ragged(column.values.new_empty(math.ceil(size * slack), *rest), torch.empty_like(column.offsets))
