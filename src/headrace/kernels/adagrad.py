"""A step of Adagrad for some rows of a table, with one accumulator for each row."""

import torch
from torch import Tensor

from headrace.kernels import cuda
from headrace.kernels.cpu import adagrad as cpu
from headrace.kernels.sorting import order_of_integers

MAX_ROWS = 2**31
_LONG_ROW = 192


def update_rows(table: Tensor, squares: Tensor, rate: Tensor, rows: Tensor, gradients: Tensor) -> None:
    """A row's gradient is the sum of `gradients` over its places in the int64 `rows`.

    The other tensors are all float32 or all float64. The host never waits, and equal inputs give equal
    bits, so the copies of a table on several ranks stay the same.
    """
    count, length = gradients.shape
    if count == 0:
        return
    if not table.is_cuda:
        uses = order_of_integers(rows).numpy()
        cpu.update_rows(table.numpy(), squares.numpy(), float(rate), rows.numpy(), uses, gradients.numpy())
        return
    in_order, places = torch.sort(rows.int(), stable=True)
    sums, tiles, size = torch.empty_like(gradients), -(-count // cuda.WARP), table.itemsize
    cuda.launch(f"adagrad.sum_tiles_{size}", tiles * length, sums, in_order, places, gradients, count, length)
    # A warp updates its rows one after another, so long rows are spread over more warps.
    span = cuda.WARP if length < _LONG_ROW else 2
    given = table, squares, rate, sums, in_order, count, length, span
    cuda.launch(f"adagrad.update_rows_{size}", -(-count // span) * cuda.WARP, *given)
