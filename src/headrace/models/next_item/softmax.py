"""Cross-entropy over a catalogue, in full or estimated from a sample, a block of logits at a time."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from headrace.kernels.softmax import softmax_rows
from headrace.models.layers import working_dtype

# A CPU is fastest on what fits its cache, and a GPU on few launches.
_LOGITS_AT_ONCE = {"cpu": 2**22, "other": 2**27}
_MIN_ROWS = 32
# Tensor cores need the rows of the logits to be aligned.
_ALIGNMENT = 8
_SAMPLING_POWER = 0.75

# A logit that a softmax ignores. It is finite in every type, so it leads to no NaN.
LEFT_OUT = -1e4


def rows_at_once(items: int, device: torch.device) -> int:
    """How many rows of logits to hold."""
    return max(_MIN_ROWS, _LOGITS_AT_ONCE.get(device.type, _LOGITS_AT_ONCE["other"]) // items)


@dataclass(frozen=True)
class Sample:
    """The negatives of a sampled softmax: sorted `ids`, after a first one that stands for nothing.

    Dividing an item's term by how often it is expected (the logQ correction) makes the sum of a softmax an
    unbiased estimate of the full one. `log_weights` does so when added to the logits.
    """

    ids: Tensor
    log_weights: Tensor

    def columns_of(self, ids: Tensor) -> Tensor:
        """Where each id is in the sample, or 0."""
        columns = torch.searchsorted(self.ids, ids).clamp_(max=len(self.ids) - 1)
        return columns * (self.ids[columns] == ids)


class Sampler:
    """Draws negatives among the ids that are `eligible`, in a time that does not depend on their number.

    Popular items are likelier, as they make up most of the softmax's sum.
    """

    def __init__(self, popularity: Tensor, first_item: int, eligible: Tensor) -> None:
        self._first_item = first_item
        self._weights = (popularity[first_item:] + 1).double().pow_(_SAMPLING_POWER) * eligible[first_item:]
        self._bounds = self._weights.cumsum(0)
        self._last = torch.searchsorted(self._bounds, self._bounds[-1:])

    def draw(self, samples: int) -> Sample:
        bounds, places = self._bounds, torch.arange(samples, device=self._bounds.device)
        # One draw from each of equal stretches: they come sorted, and vary less than independent ones.
        stretch = bounds[-1] / samples
        points = (torch.rand_like(places, dtype=bounds.dtype) + places) * stretch
        drawn = torch.searchsorted(bounds, points, right=True).minimum(self._last)
        # The first of equal draws stands for them all, so that an id has one column.
        repeats = torch.searchsorted(drawn, drawn, right=True) - places
        log_weights = (repeats * stretch / self._weights[drawn]).log_().float()
        log_weights.masked_fill_(torch.searchsorted(drawn, drawn) != places, LEFT_OUT)
        return Sample(pad(drawn + self._first_item, (1, 0)), pad(log_weights, (1, 0), value=LEFT_OUT))


@dataclass(frozen=True)
class Rivals:
    """More logits for each row of a softmax, as [rows, count]. They replace the row's logits in `columns`."""

    columns: Tensor
    logits: Tensor


@dataclass(frozen=True)
class Targets:
    """The targets of a softmax: each row's column, whether the row counts, and the label smoothing."""

    columns: Tensor
    counted: Tensor
    smoothing: float


def cross_entropy(
    queries: Tensor,
    keys: Tensor,
    log_weights: Tensor,
    targets: Targets,
    own_logits: Tensor | None = None,
    rivals: Rivals | None = None,
) -> Tensor:
    """The summed loss of the logits `queries @ keys.T + log_weights`.

    `own_logits` take the place of those in the targets' columns, which is how a target joins a sample.
    """
    learns = torch.is_grad_enabled()
    dtype = working_dtype(keys)
    with torch.autocast(keys.device.type, enabled=False):
        of_rivals = (None, None) if rivals is None else (rivals.logits, rivals.columns)
        inputs = queries, keys, own_logits, *of_rivals, log_weights, targets, dtype, learns
        loss: Tensor = _CrossEntropy.apply(*inputs)  # type: ignore[no-untyped-call]
    return loss


class _CrossEntropy(torch.autograd.Function):
    """Works out the gradients along with the loss, so that no logits are kept or made twice."""

    @staticmethod
    def forward(
        context: Any,
        queries: Tensor,
        keys: Tensor,
        own_logits: Tensor | None,
        rival_logits: Tensor | None,
        rival_columns: Tensor | None,
        log_weights: Tensor,
        targets: Targets,
        dtype: torch.dtype,
        learns: bool,
    ) -> Tensor:
        columns, counted = targets.columns.unsqueeze(1), targets.counted.unsqueeze(1)
        smoothing, queries = targets.smoothing, queries * counted
        # The rivals get the last columns, whose keys are zeros.
        spare = 0 if rival_logits is None else rival_logits.shape[1]
        table, bias = _aligned(keys, spare, dtype, 0), _aligned(log_weights, spare, dtype, LEFT_OUT)
        factors = queries.to(dtype)
        picked, probabilities, of_queries, of_rivals, of_keys = [], [], [], [], None
        step = rows_at_once(len(keys), keys.device)
        for start in range(0, len(queries), step):
            rows = slice(start, start + step)
            logits = torch.addmm(bias, factors[rows], table.T)
            if rival_logits is not None and rival_columns is not None:
                logits.scatter_(1, rival_columns[rows], LEFT_OUT)
                logits[:, -spare:] = rival_logits[rows]
            if own_logits is not None:
                logits.scatter_(1, columns[rows], own_logits[rows, None].to(dtype))
            picked.append(logits.gather(1, columns[rows]))
            errors = softmax_rows(logits)
            del logits
            probabilities.append(errors.gather(1, columns[rows]))
            if learns:
                if own_logits is None:
                    errors.scatter_(1, columns[rows], probabilities[-1] - (1 - smoothing))
                else:
                    errors.scatter_(1, columns[rows], 0)
                if spare:
                    of_rivals.append(errors[:, -spare:] * counted[rows])
                of_queries.append(errors @ table)
                part = errors.T @ factors[rows]
                of_keys = part.to(keys.dtype) if of_keys is None else of_keys.add_(part)
            del errors

        # Smoothing needs only the mean of a row's logits, which is the logit of the mean key.
        shares = log_weights.softmax(0)
        mean_key, all_queries = shares @ keys, queries.sum(0)
        probability = _joined(probabilities).to(keys.dtype)
        if of_keys is not None:
            context.save_for_backward(
                torch.sub(_joined(of_queries), mean_key, alpha=smoothing).mul_(counted),
                of_keys[: len(keys)].addr_(shares, all_queries, alpha=-smoothing),
                None if own_logits is None else ((probability - (1 - smoothing)) * counted).squeeze(1),
                _joined(of_rivals).to(keys.dtype) if spare else None,
            )
        gains = (
            probability.clamp_(min=torch.finfo(probability.dtype).tiny)
            .log_()
            .sub_(_joined(picked), alpha=smoothing)
        )
        return gains.mul_(counted).sum().add_(all_queries @ mean_key, alpha=smoothing).neg_()

    @staticmethod
    @once_differentiable
    def backward(context: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [None if each is None else each * scale for each in context.saved_tensors]
        return *gradients, None, None, None, None, None


def _aligned(values: Tensor, spare: int, dtype: torch.dtype, filler: float) -> Tensor:
    spare += -(len(values) + spare) % _ALIGNMENT
    if spare == 0:
        return values.to(dtype)
    aligned = values.new_full((len(values) + spare, *values.shape[1:]), filler, dtype=dtype)
    aligned[: len(values)].copy_(values)
    return aligned


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
