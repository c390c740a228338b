"""A step of Adagrad for some rows of a table, with one accumulator for each row."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.kernels import cuda
from headrace.kernels.cpu import adagrad as cpu
from headrace.kernels.sorting import order_of_integers

MAX_ROWS = 2**31
_CUDA_TYPES = {torch.float64: "double", torch.float32: "float", torch.bfloat16: "u16"}


class RowGradients(NamedTuple):
    """The gradient of a table, as its uses: the i-th adds `values[sources[i]]` to that of the row `rows[i]`.

    The ids of a pooled list share one of the values, which is why `sources` (int32) exists. There, a row of
    -1 is no use. Without `sources`, each use has a value of its own.
    """

    rows: Tensor
    values: Tensor
    sources: Tensor | None = None

    def expanded(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """An int64 row and a value for each use. It may wait for the device."""
        if self.sources is None:
            return self.rows.long(), self.values.to(dtype)
        is_use = self.rows >= 0
        return self.rows[is_use].long(), self.values[self.sources[is_use]].to(dtype)


def sum_of_gradients(parts: Sequence[RowGradients]) -> RowGradients:
    if len(parts) == 1:
        return parts[0]
    firsts = accumulate((len(part.values) for part in parts), initial=0)
    sources = [
        (torch.arange(len(rows), dtype=torch.int32, device=rows.device) if own is None else own) + first
        for (rows, _, own), first in zip(parts, firsts, strict=False)
    ]
    rows, values = torch.cat([part.rows for part in parts]), torch.cat([part.values for part in parts])
    return RowGradients(rows, values, torch.cat(sources))


def update_rows(table: Tensor, squares: Tensor, rate: Tensor, gradients: RowGradients) -> None:
    """The first three are all float32 or all float64, and so are the gradients unless they are bfloat16.

    The host never waits, and equal inputs give equal bits, so the copies of a table on several ranks stay
    the same.
    """
    count, length = len(gradients.rows), table.shape[1]
    if count == 0:
        return
    if not table.is_cuda:
        rows, values = (each.contiguous() for each in gradients.expanded(table.dtype))
        uses = order_of_integers(rows).numpy()
        cpu.update_rows(table.numpy(), squares.numpy(), float(rate), rows.numpy(), uses, values.numpy())
        return
    in_order, places = torch.sort(gradients.rows.int(), stable=True)
    edges = table.new_empty(-(-count // cuda.WARP), 2, length)
    macros = (
        f"COLUMNS_PER_LANE={-(-length // cuda.WARP)}",
        f"VALUE={_CUDA_TYPES[table.dtype]}",
        f"GRADIENT={_CUDA_TYPES[gradients.values.dtype]}",
    )
    given = table, squares, rate, edges, in_order, count, length
    uses_of_values = places, gradients.sources, gradients.values.contiguous()
    cuda.launch("adagrad.within_tiles", count, *given, *uses_of_values, macros=macros)
    cuda.launch("adagrad.across_tiles", count, *given, macros=macros)
