"""A batch at fixed addresses, as a CUDA graph needs its input."""

import math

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
        for name, room in self._loose.items():
            column = loose[name]
            if isinstance(room, Ragged) and isinstance(column, Ragged):
                room.offsets.copy_(column.offsets)
                room.values.zero_()[: len(column.values)].copy_(column.values)
            else:
                assert isinstance(room, Tensor)
                assert isinstance(column, Tensor)
                room.copy_(column)


def _room_for(column: Tensor | Ragged, slack: float) -> Tensor | Ragged:
    if isinstance(column, Tensor):
        return column.new_empty(column.shape)
    size, *rest = column.values.shape
    return Ragged(column.values.new_empty(math.ceil(size * slack), *rest), torch.empty_like(column.offsets))
