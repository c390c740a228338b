"""DCN-v2's stack of low-rank cross layers, with a backward pass that is written out for bfloat16 on a GPU.

Autograd passes over each layer's activations thirteen times, which takes longer than the matrix products.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from headrace.kernels import cuda

_QUAD, _EXAMPLES_PER_SUM = 4, 32


class CrossWeights(NamedTuple):
    """One layer, which maps `crossed` to `crossed + original * (crossed @ down.T @ up.T + bias)`."""

    down: Tensor
    up: Tensor
    bias: Tensor


def can_cross(original: Tensor) -> bool:
    return original.is_cuda and original.dtype == torch.bfloat16 and original.shape[1] % _QUAD == 0


def cross(original: Tensor, layers: Sequence[CrossWeights]) -> Tensor:
    """The last layer's output. The first one's `crossed` is `original`."""
    weights = [weight.to(original.dtype) for layer in layers for weight in layer]
    crossed: Tensor = _Cross.apply(original.contiguous(), *weights)  # type: ignore[no-untyped-call]
    return crossed


class _Cross(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, original: Tensor, *weights: Tensor) -> Tensor:
        crossed, saved = original, []
        for down, up, bias in zip(weights[::3], weights[1::3], weights[2::3], strict=True):
            low = crossed @ down.T
            projected = torch.addmm(bias, low, up.T)
            saved += [down, up, crossed, low, projected]
            crossed = torch.addcmul(crossed, original, projected)
        context.save_for_backward(*saved)
        return crossed

    @staticmethod
    @once_differentiable
    def backward(context: Any, of_result: Tensor) -> tuple[Tensor, ...]:
        saved, of_crossed = context.saved_tensors, of_result.contiguous()
        original = saved[2]
        (examples, size), groups = original.shape, -(-len(original) // _EXAMPLES_PER_SUM)
        of_original, of_projected = torch.empty_like(original), torch.empty_like(original)
        of_bias = original.new_empty(groups, size, dtype=torch.float32)
        of_weights: list[Tensor] = []
        for at in reversed(range(0, len(saved), 5)):
            down, up, crossed, low, projected = saved[at : at + 5]
            is_last, is_first = at + 5 == len(saved), at == 0
            tensors = of_projected, of_original, of_bias, of_crossed, original, projected
            sizes = examples, size // _QUAD, not is_last, is_first
            cuda.launch("cross.backward", groups * size // _QUAD, *tensors, *sizes)
            of_low = of_projected @ up
            of_weights[:0] = of_low.T @ crossed, of_projected.T @ low, of_bias.sum(0)
            if is_first:
                of_original.addmm_(of_low, down)
            elif is_last:  # The gradient that was given may have other readers.
                of_crossed = of_crossed.addmm(of_low, down)
            else:
                of_crossed.addmm_(of_low, down)
        return of_original, *of_weights
