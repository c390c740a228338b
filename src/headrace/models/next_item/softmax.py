"""Cross-entropy over a catalogue, in full or estimated from a sample. Each function gives a sum."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad, softplus

from headrace.models.next_item.transformer import product_dtype

# A CPU is fastest on what fits its cache, and a GPU on few launches.
_LOGITS_AT_ONCE = {"cpu": 2**22, "cuda": 2**28}
_FEWEST_ROWS = 32
# Tensor cores need the rows of the logits to be aligned.
_ALIGNMENT = 8
# Finite, so that a row with nothing left gives no NaN.
_LEFT_OUT = -1e4
_SAMPLING_POWER = 0.75


def rows_at_once(items: int, device: torch.device) -> int:
    """How many rows of logits to hold."""
    return max(_FEWEST_ROWS, _LOGITS_AT_ONCE[device.type] // items)


def full_cross_entropy(queries: Tensor, items: Tensor, targets: Tensor, first_item: int) -> Tensor:
    """The loss of the logits `queries @ items.T`.

    Ids below `first_item` are not in the softmax, and such a target counts for nothing.
    """
    learns = torch.is_grad_enabled()
    loss: Tensor = _FullCrossEntropy.apply(queries, items, targets, first_item, learns)
    return loss


class _FullCrossEntropy(torch.autograd.Function):
    """Takes a block of rows with its gradients, so that no logits are kept or made twice."""

    @staticmethod
    def forward(
        context: Any,
        queries: Tensor,
        items: Tensor,
        targets: Tensor,
        first_item: int,
        learns: bool,
    ) -> Tensor:
        dtype, count, step = product_dtype(items), len(items), rows_at_once(len(items), items.device)
        table = (
            items.to(dtype)
            if count % _ALIGNMENT == 0
            else pad(items.to(dtype), (0, 0, 0, -count % _ALIGNMENT))
        )
        targets = targets.unsqueeze(1)
        counted = targets >= first_item
        queries = (queries * counted).to(dtype)
        chances, query_gradients, item_gradient = [], [], None
        with torch.autocast(items.device.type, enabled=False):
            for start in range(0, len(queries), step):
                rows = slice(start, start + step)
                logits = queries[rows] @ table.T
                logits[:, :first_item].fill_(_LEFT_OUT)
                logits[:, count:].fill_(_LEFT_OUT)
                errors = logits.softmax(1)
                del logits
                chances.append(errors.gather(1, targets[rows]))
                if learns:
                    errors.scatter_(1, targets[rows], chances[-1] - 1)
                    query_gradients.append(errors @ table)
                    part = errors.T @ queries[rows]
                    item_gradient = (
                        part.to(items.dtype) if item_gradient is None else item_gradient.add_(part)
                    )
        if item_gradient is not None:
            context.save_for_backward(_joined(query_gradients) * counted, item_gradient[:count])
        chance = _joined(chances).to(items.dtype).clamp_(min=torch.finfo(torch.float32).tiny)
        return -(chance.log_() * counted).sum()

    @staticmethod
    @once_differentiable
    def backward(context: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        of_queries, of_items = context.saved_tensors
        return of_queries.to(scale.dtype) * scale, of_items * scale, None, None, None


def draw_items(popularity: Tensor, first_item: int, samples: int) -> tuple[Tensor, Tensor]:
    """Ids drawn with replacement, in rising order, and the log of how often each is expected.

    Popular items are likelier, as they make up most of a softmax's sum.
    """
    weights = (popularity[first_item:] + 1).double().pow_(_SAMPLING_POWER)
    bounds = weights.cumsum(0)
    # One draw from each of equal stretches: they come sorted, and vary less than independent ones.
    points = torch.rand(samples, dtype=bounds.dtype, device=bounds.device)
    points += torch.arange(samples, device=bounds.device)
    stretch = bounds[-1] / samples
    drawn = torch.searchsorted(bounds, points * stretch).clamp_(max=len(bounds) - 1)
    return drawn + first_item, (weights[drawn] / stretch).log_().float()


def sampled_cross_entropy(
    target_logits: Tensor, logits: Tensor, drawn: Tensor, log_expected: Tensor, left_out: Tensor
) -> Tensor:
    """Each row's loss, from its `logits` for the sorted ids `drawn`. `left_out` includes its target.

    Dividing a drawn item's term by how often it is expected (the logQ correction) makes the sum an
    unbiased estimate of the full one. The target is always there, so it needs no correction.
    """
    # The first of equal draws stands for them all, so that an id has one column to leave out.
    firsts = torch.searchsorted(drawn, drawn)
    repeats = torch.searchsorted(drawn, drawn, right=True) - firsts
    is_repeat = firsts != torch.arange(len(drawn), device=drawn.device)
    corrections = (repeats.log() - log_expected).masked_fill_(is_repeat, _LEFT_OUT)
    columns = torch.searchsorted(drawn, left_out).clamp_(max=len(drawn) - 1)
    logits = (logits + corrections).scatter_add_(1, columns, (drawn[columns] == left_out) * _LEFT_OUT)
    return softplus(logits.logsumexp(1) - target_logits)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
