"""Adagrad for the rows of an embedding table that a batch touches."""

import torch
from torch import Tensor

from headrace.errors import HeadraceError
from headrace.kernels.adagrad import MAX_ROWS, update_rows

# Every row starts as if it had seen some hundreds of examples, so that a rare id moves little.
INITIAL_SQUARES = 100.0


class RowAdagrad:
    """One accumulator per row of `table`. `learning_rate` is on its device, and may change between steps."""

    def __init__(self, table: Tensor, learning_rate: Tensor) -> None:
        if table.dtype not in (torch.float32, torch.float64):
            raise HeadraceError(
                f"An embedding table is {table.dtype}, too coarse for small steps. Call model.float(): "
                "the Trainer uses bfloat16 where that is safe."
            )
        if len(table) > MAX_ROWS:
            raise HeadraceError(
                f"An embedding table has {len(table):,} rows, and one device can train {MAX_ROWS:,}. "
                "Pass shard_tables=True, or give Categorify a max_size."
            )
        self._table = table.detach()
        self._learning_rate = learning_rate
        self.squares = torch.full((len(table),), INITIAL_SQUARES, dtype=table.dtype, device=table.device)

    def step(self, rows: Tensor, gradient_rows: Tensor) -> None:
        """A row occurs once for each use, and its gradient is the sum."""
        rate = self._learning_rate.to(self._table.dtype)
        update_rows(self._table, self.squares, rate, rows.contiguous(), gradient_rows.detach().contiguous())
