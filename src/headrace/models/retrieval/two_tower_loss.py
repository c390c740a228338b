"""TwoTower's loss: each event is predicted from the rest of its user's history, by a softmax over items.

A query is a sum, so the query without one event follows from the whole by a subtraction. The target is scored
by that query. All other items are scored by the whole one, which differs little. A user then takes one row of
logits, however many events they have.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad, softplus

from headrace.models.next_item.log_sums import log_sums
from headrace.models.next_item.softmax import LEFT_OUT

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


def softmax_table(keys: Tensor, biases: Tensor, log_weights: Tensor) -> Tensor:
    return torch.cat([keys, (biases + log_weights).unsqueeze(1)], dim=1)


def leave_one_out_loss(
    pairs: Pairs,
    input_weights: Tensor,
    row_weights: Tensor,
    candidates: tuple[Tensor, Tensor, Tensor],
    *,
    temperature: float,
    exclude_seen: bool,
    context: Tensor | None = None,
    log_sums_of: Callable[[Tensor], Tensor] | None = None,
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
        log_sums_of: Gives the queries' `log_sums`, if the softmax has other items than the candidates.
    """
    keys, biases, _ = candidates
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
    totals = (
        log_sums_of(queries)
        if log_sums_of
        else log_sums(queries, softmax_table(*candidates), rows, pairs.items)
    )
    others = totals.index_select(0, rows)
    if not exclude_seen:
        # A row's own items are all there, so they need no weights. Each competes with all but itself.
        own = dots * own_squares.rsqrt() / temperature + own_biases
        top = own.new_full(row_weights.shape, LEFT_OUT).scatter_reduce_(0, rows, own.detach(), "amax")[rows]
        shares = (own - top).exp()
        totals = torch.zeros_like(row_weights).index_add(0, rows, shares).index_select(0, rows)
        others = others.logaddexp((totals - shares).clamp(min=_TINY).log() + top)
    weights = row_weights / torch.zeros_like(row_weights).index_add_(0, rows, pairs.strengths)
    return (softplus(others - targets) * (weights[rows] * pairs.strengths * has_rest)).sum()
