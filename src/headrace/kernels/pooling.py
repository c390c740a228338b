"""The lookup and pooling of all of a batch's ids in one CUDA kernel.

PyTorch's own operations make a vector for each id, and again for its gradient. Here a list of ids only ever
has one of each, which `adagrad.update_rows` takes as it is.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from headrace.kernels import cuda
from headrace.kernels.adagrad import RowGradients

_QUAD = 4


class Bags(NamedTuple):
    """The ids of a batch, in a bag for each example and column. The flat columns come first.

    `flat` is [examples, columns]. Each list column, of which there is at least one, has its `values` and
    int64 `offsets`. Values of 0, and any beyond the last offset, do not count. An id's row of the table is
    the id plus its column's entry in the int64 `first_rows`.
    """

    flat: Tensor
    values: Sequence[Tensor]
    offsets: Sequence[Tensor]
    first_rows: Tensor


def pool_rows(
    table: Tensor,
    bags: Bags,
    *,
    mean: bool,
    dtype: torch.dtype,
    report: Callable[[RowGradients], None] | None,
) -> Tensor:
    """Each bag's sum or mean, as [examples, columns, row length] in float32 or bfloat16. Sums are in float32.

    The float32 table gets no `grad`. The backward pass gives its gradient to `report`, if there is one.
    """
    if report is None:
        return _pooled(table, bags, mean, dtype, for_backward=False)[0]
    pooled: Tensor = _Pool.apply(table, bags, mean, dtype, report)  # type: ignore[no-untyped-call]
    return pooled


def look_up_rows(table: Tensor, rows: Tensor, report: Callable[[RowGradients], None]) -> Tensor:
    """`table[rows]` on any device, whose gradient likewise goes to `report`."""
    found: Tensor = _LookUp.apply(table, rows, report)  # type: ignore[no-untyped-call]
    return found


def _pooled(
    table: Tensor, bags: Bags, mean: bool, dtype: torch.dtype, *, for_backward: bool
) -> tuple[Tensor, Any, Any, Tensor | None]:
    (examples, flat), (table_rows, length) = bags.flat.shape, table.shape
    columns = flat + len(bags.values)
    ids = torch.cat([bags.flat.T.flatten(), *bags.values] if flat else [*bags.values]).int()
    starts = list(accumulate(map(len, bags.values[:-1]), initial=examples * flat))
    bounds = torch.stack(torch._foreach_add([*bags.offsets], starts)).long()
    pooled = table.new_empty(examples, columns, length, dtype=dtype)
    scales = table.new_empty(examples, columns, 1) if mean else None
    rows, sources = (
        torch.full((2, len(ids)), -1, dtype=ids.dtype, device=ids.device) if for_backward else [None] * 2
    )
    in_quads = length % _QUAD == 0 and table.data_ptr() % (_QUAD * table.itemsize) == 0
    kind, width = ("quads", length // _QUAD) if in_quads else ("values", length)
    tensors = pooled, rows, sources, scales, table, ids, bounds, bags.first_rows
    sizes = table_rows, width, examples, flat, columns
    cuda.launch(f"pooling.{kind}_{dtype.itemsize}", examples * columns * width, *tensors, *sizes)
    return pooled, rows, sources, scales


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, table: Tensor, bags: Bags, mean: bool, dtype: torch.dtype, report: object
    ) -> Tensor:
        pooled, *saved = _pooled(table, bags, mean, dtype, for_backward=True)
        context.save_for_backward(*saved)
        context.report = report
        return pooled

    @staticmethod
    @once_differentiable
    def backward(context: Any, of_pooled: Tensor) -> tuple[None, ...]:
        rows, sources, scales = context.saved_tensors
        of_sums = of_pooled if scales is None else of_pooled * scales
        context.report(RowGradients(rows, of_sums.flatten(0, 1), sources))
        return (None,) * 5


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, table: Tensor, rows: Tensor, report: object) -> Tensor:
        context.save_for_backward(rows)
        context.report = report
        return table.index_select(0, rows)

    @staticmethod
    @once_differentiable
    def backward(context: Any, of_found: Tensor) -> tuple[None, ...]:
        context.report(RowGradients(context.saved_tensors[0], of_found))
        return (None,) * 3
