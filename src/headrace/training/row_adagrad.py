"""Adagrad for the rows of an embedding table that a batch touches."""

import torch
from torch import Tensor

# Every row starts as if it had seen some hundreds of examples, so that a rare id moves little.
INITIAL_SQUARES = 100.0


class RowAdagrad:
    """One accumulator per row of `table`. `learning_rate` is on its device, and may change between steps."""

    def __init__(self, table: Tensor, learning_rate: Tensor) -> None:
        self._table = table
        self._learning_rate = learning_rate
        self.squares = torch.full((len(table),), INITIAL_SQUARES, dtype=table.dtype, device=table.device)
        self._slot_of_row = torch.empty(len(table), dtype=torch.int32, device=table.device)

    @torch.no_grad()
    def step(self, rows: Tensor, gradient_rows: Tensor) -> None:
        # A row occurs once per use, and its gradient is the sum. coalesce() would sort, and make the host
        # wait for the count of distinct rows. Instead one use of each row, no matter which, gathers the
        # sum, and the others stay zero and so add nothing below.
        self._slot_of_row.scatter_(0, rows, torch.arange(len(rows), dtype=torch.int32, device=rows.device))
        slots = self._slot_of_row.index_select(0, rows).long()
        sums = gradient_rows.new_zeros(gradient_rows.shape).index_add_(0, slots, gradient_rows)
        self.squares.index_add_(0, rows, sums.square().sum(1))
        scales = self.squares.index_select(0, rows).rsqrt_().mul_(self._learning_rate)
        self._table.index_add_(0, rows, sums.mul_(scales.unsqueeze(1)), alpha=-1)
