"""The logarithm of a softmax's sum, in bounded memory: over some keys, or over a sharded catalogue."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from headrace.distributed.row_shards import blocks_of
from headrace.models.embedding_table import ROWS_AT_ONCE
from headrace.models.layers import working_dtype
from headrace.models.next_item.softmax import LEFT_OUT

_MAX_LOGITS = {"cpu": 2**24, "other": 2**27}
# Tensor cores need the rows of the logits to be aligned.
_ALIGNMENT = 8


def log_sums_of_all(
    queries: Tensor, table_of: Callable[[Tensor], Tensor], count: int, rows: Tensor, ids: Tensor
) -> Tensor:
    """`log_sums` with a table of `count` ids, whose rows `table_of` gives a block at a time."""

    def of_block(block: Tensor, queries: Tensor) -> Tensor:
        own = (ids >= block[0]) & (ids <= block[-1])
        return log_sums(queries, table_of(block), rows[own], ids[own] - block[0])

    return over_blocks(of_block, queries, count).logsumexp(0)


def over_blocks(work: Callable[[Tensor, Tensor], Tensor], queries: Tensor, count: int) -> Tensor:
    """What `work` makes of each block of `count` ids and the queries, stacked.

    The backward pass does each block's work again, so that only one block's keys are ever held.
    """
    parts = []
    for block in blocks_of(range(count), ROWS_AT_ONCE):
        own = partial(work, torch.arange(block.start, block.stop, device=queries.device))
        if queries.requires_grad:
            # The reentrant checkpoint repeats all of the work at one known point, as its collectives need.
            # Calling it by way of `checkpoint` would import torch._dynamo, which takes a second.
            parts.append(CheckpointFunction.apply(own, True, queries))
        else:
            parts.append(own(queries))
    return torch.stack(parts)


def with_last(vectors: Tensor, numbers: Tensor) -> Tensor:
    """Each vector, then zeros up to an aligned length, and last its number."""
    return torch.cat([pad(vectors, (0, -(vectors.shape[1] + 1) % _ALIGNMENT)), numbers.unsqueeze(1)], dim=1)


def log_sums(queries: Tensor, table: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """For each query, the logsumexp of its logits with the table, but for the pairs of `rows` and `columns`.

    The last number of a query is 1, and that of the table's rows their bias.
    """
    if spare := -len(table) % _ALIGNMENT:
        filler = pad(table.new_zeros(spare, table.shape[1] - 1), (0, 1), value=LEFT_OUT)
        table = torch.cat([table, filler])
    step = max(1, _MAX_LOGITS.get(table.device.type, _MAX_LOGITS["other"]) // len(table))
    if len(queries) <= step:
        return _block_of_log_sums(queries, table, rows, columns)
    blocks = []
    for start in range(0, len(queries), step):
        own = (rows >= start) & (rows < start + step)
        arguments = queries[start : start + step], table, rows[own] - start, columns[own]
        blocks.append(checkpoint(_block_of_log_sums, *arguments, use_reentrant=False))
    return torch.cat(blocks)


def _block_of_log_sums(queries: Tensor, table: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    dtype = working_dtype(table)
    with torch.autocast(table.device.type, enabled=False):
        sums: Tensor = _LogSums.apply(queries.to(dtype), table.to(dtype), rows, columns)  # type: ignore[no-untyped-call]
    return sums


class _LogSums(torch.autograd.Function):
    """Keeps the softmax and scales the gradients' small factors, which saves passes over the logits."""

    @staticmethod
    def forward(context: Any, queries: Tensor, table: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        logits = queries @ table.T
        logits.index_put_((rows, columns), logits.new_full((), LEFT_OUT))
        probabilities = logits.softmax(1)
        context.save_for_backward(queries, table, probabilities)
        return logits.amax(1).float() - probabilities.amax(1).float().log()

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        queries, table, probabilities = context.saved_tensors
        scales = gradient.unsqueeze(1).to(queries.dtype)
        return (probabilities @ table) * scales, probabilities.T @ (queries * scales), None, None
