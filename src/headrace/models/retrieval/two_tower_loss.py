"""TwoTower's loss: each event is predicted from the rest of its user's history, by a softmax over items.

A query is a sum, so the query without one event follows from the whole by a subtraction. The target is scored
by that query. All other items are scored by the whole one, which differs little. A user then takes one row of
logits, however many events they have.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import embedding_bag, pad, softplus
from torch.utils.checkpoint import checkpoint

from headrace.models.layers import working_dtype
from headrace.models.next_item.softmax import LEFT_OUT

_MAX_LOGITS = {"cpu": 2**24, "other": 2**27}
# Tensor cores need the rows of the logits to be aligned.
_ALIGNMENT = 8
_TINY = 1e-8
# What is left of a sum after a subtraction is mostly rounding error below this share of its square.
_MIN_REST = 1e-4


class Pairs(NamedTuple):
    """The distinct items of some rows, in order of row.

    `strengths` is how much of an item a history has, and `left_out` how much of that the target takes away.
    """

    rows: Tensor
    items: Tensor
    strengths: Tensor
    left_out: Tensor

    def sums(self, vectors: Tensor, weights: Tensor, row_count: int) -> Tensor:
        """For each row, the sum of its items' vectors, each times its strength and its pair's weight."""
        starts = torch.searchsorted(self.rows, torch.arange(row_count, device=vectors.device))
        return embedding_bag(
            self.items, vectors, starts, mode="sum", per_sample_weights=self.strengths * weights
        )


def leave_one_out_loss(
    pairs: Pairs,
    input_weights: Tensor,
    row_weights: Tensor,
    candidates: tuple[Tensor, Tensor, Tensor],
    *,
    temperature: float,
    exclude_seen: bool,
    context: Tensor | None = None,
) -> Tensor:
    """The summed loss, in which a row's pairs share its weight by their strengths.

    Args:
        pairs: Their items are places among the candidates.
        input_weights: For each pair, what multiplies its strength in the query.
        row_weights: One for each row.
        candidates: Their unit vectors, their biases, and the logarithm of their weight in a softmax's sum.
        temperature: Cosines are divided by it.
        exclude_seen: Whether a row's own items are left out of its softmax.
        context: For each row, a vector that its sum starts from.
    """
    keys, biases, log_weights = candidates
    rows, own_keys = pairs.rows, keys.index_select(0, pairs.items)
    sums = pairs.sums(keys, input_weights, len(row_weights))
    sums = sums if context is None else sums + context
    squares = sums.square().sum(1) + _TINY
    dots, own_squares = (sums.index_select(0, rows) * own_keys).sum(1), squares.index_select(0, rows)
    taken, own_biases = pairs.left_out * input_weights, biases.index_select(0, pairs.items)
    rest = own_squares - 2 * taken * dots + taken.square()
    has_rest = rest.detach() > _MIN_REST * own_squares.detach()
    targets = (dots - taken) * torch.where(has_rest, rest, 1.0).rsqrt() / temperature + own_biases

    queries = pad(sums * (squares.rsqrt() / temperature).unsqueeze(1), (0, 1), value=1.0)
    table = torch.cat([keys, (biases + log_weights).unsqueeze(1)], dim=1)
    others = _log_sums(queries, table, pairs).index_select(0, rows)
    if not exclude_seen:
        # A row's own items are all there, so they need no weights. Each competes with all but itself.
        own = dots * own_squares.rsqrt() / temperature + own_biases
        top = own.new_full(row_weights.shape, LEFT_OUT).scatter_reduce_(0, rows, own.detach(), "amax")[rows]
        shares = (own - top).exp()
        totals = torch.zeros_like(row_weights).index_add(0, rows, shares).index_select(0, rows)
        others = others.logaddexp((totals - shares).clamp(min=_TINY).log() + top)
    weights = row_weights / torch.zeros_like(row_weights).index_add_(0, rows, pairs.strengths)
    return (softplus(others - targets) * (weights[rows] * pairs.strengths * has_rest)).sum()


def _log_sums(queries: Tensor, table: Tensor, pairs: Pairs) -> Tensor:
    """For each query, the logsumexp of its logits with all the candidates but its own items."""
    if spare := -len(table) % _ALIGNMENT:
        filler = pad(table.new_zeros(spare, table.shape[1] - 1), (0, 1), value=LEFT_OUT)
        table = torch.cat([table, filler])
    step = max(1, _MAX_LOGITS.get(table.device.type, _MAX_LOGITS["other"]) // len(table))
    if len(queries) <= step:
        return _block_of_log_sums(queries, table, pairs.rows, pairs.items)
    blocks = []
    for start in range(0, len(queries), step):
        own = (pairs.rows >= start) & (pairs.rows < start + step)
        arguments = queries[start : start + step], table, pairs.rows[own] - start, pairs.items[own]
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
