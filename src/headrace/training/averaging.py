"""A moving average of weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

# Early on, the average spans about this share of the steps so far, so the first weights soon fade.
_EARLY_SPAN = 1 / 9


def ema_update_rate(decay: float, step: int) -> float:
    """The share of the average that a step, counted from 0, replaces. The first replaces all of it."""
    return max(1 - decay, 1 / (1 + _EARLY_SPAN * step))


class WeightAverage:
    """`rate` is on the weights' device, and may change between steps. Without weights it does nothing."""

    def __init__(self, weights: Mapping[str, Tensor], rate: Tensor) -> None:
        self._weights, self._rate = [weight.detach() for weight in weights.values()], rate
        self._averages = [weight.clone() for weight in self._weights]
        self.state = dict(zip(weights, self._averages, strict=True))

    def update(self) -> None:
        if self._weights:
            # _foreach_lerp_ takes one rate for all only as a number, which a CUDA graph would fix for ever.
            changes = torch._foreach_sub(self._weights, self._averages)
            torch._foreach_mul_(changes, self._rate)
            torch._foreach_add_(self._averages, changes)

    def replace_weights(self) -> None:
        if self._weights:
            torch._foreach_copy_(self._weights, self._averages)

    @contextmanager
    def in_place_of_weights(self) -> Iterator[None]:
        own = [weight.clone() for weight in self._weights]
        self.replace_weights()
        try:
            yield
        finally:
            if own:
                torch._foreach_copy_(self._weights, own)
