"""The steps of a causal transformer between its matrix products, fused for training in bfloat16 on a GPU.

In PyTorch's own operations they take most of a step, since each passes over memory many times.
The residual stream is float32, in a pair with its rounding to bfloat16, which the next product reads.
`first` has the first token of each token's segment, and `dropout` is a probability.
"""

from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from headrace.kernels import cuda

_QUAD = 4
_MAX_WIDTH, _MAX_HEAD_WIDTH = 512, 128
# Beyond this, attention on tensor cores is faster when sessions are of full length.
_MAX_LIMIT = 128
_TOKENS_PER_SUM = 8


def can_fuse(width: int, heads: int, limit: int) -> bool:
    """Whether the kernels take a transformer of this shape, whose tokens each see at most `limit`."""
    fits = width <= _MAX_WIDTH and width // heads <= _MAX_HEAD_WIDTH and limit <= _MAX_LIMIT
    return fits and width % (heads * _QUAD) == 0


def shift(inputs: Tensor, shares: Tensor, first: Tensor, dropout: float) -> tuple[Tensor, Tensor]:
    """The inputs times the root of their width, dropped out, plus `shares` of the three tokens before."""
    return cast(tuple[Tensor, Tensor], _apply(_Shift, inputs, shares, first, dropout=dropout))


def attend(inputs: Tensor, first: Tensor, slopes: Tensor, limit: int, dropout: float) -> Tensor:
    """Causal attention with a slope for each head (ALiBi), from queries, keys and values side by side."""
    return cast(Tensor, _apply(_Attend, inputs, first, slopes, limit, dropout=dropout))


def gate(inputs: Tensor, dropout: float) -> Tensor:
    """SwiGLU, from gates and values side by side, and dropout."""
    return cast(Tensor, _apply(_Gate, inputs, dropout=dropout))


def add_norm(
    states: Tensor, changes: Tensor, gains: Tensor, biases: Tensor, dropout: float
) -> tuple[Tensor, Tensor]:
    """The LayerNorm of the states plus the changes, which are dropped out."""
    return cast(tuple[Tensor, Tensor], _apply(_AddNorm, states, changes, gains, biases, dropout=dropout))


def _apply(function: Any, *inputs: Any, dropout: float) -> Any:
    # The seed is drawn on the device, so each replay of a CUDA graph has its own.
    seed = torch.randint(2**32, (1,), device=inputs[0].device)
    return function.apply(*_contiguous(*inputs), seed, int(dropout * 2**32))


def _contiguous(*values: Any) -> list[Any]:
    return [each.contiguous() if isinstance(each, Tensor) else each for each in values]


def _pair_like(states: Tensor) -> tuple[Tensor, Tensor]:
    return torch.empty_like(states), torch.empty_like(states, dtype=torch.bfloat16)


class _Shift(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, inputs: Tensor, shares: Tensor, first: Tensor, seed: Tensor, below: int
    ) -> tuple[Tensor, Tensor]:
        pair, tokens, quads = _pair_like(inputs), len(inputs), inputs.shape[1] // _QUAD
        context.set_materialize_grads(False)
        context.save_for_backward(inputs, shares, first, seed)
        context.sizes = below, tokens, quads
        cuda.launch("transformer.shift", tokens * quads, *pair, inputs, shares, first, seed, *context.sizes)
        return pair

    @staticmethod
    @once_differentiable
    def backward(context: Any, *of_pair: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, (_, tokens, quads) = context.saved_tensors, context.sizes
        groups = -(-tokens // _TOKENS_PER_SUM)
        of_inputs, of_shares = torch.empty_like(saved[0]), saved[1].new_empty(groups, *saved[1].shape)
        given = *_contiguous(*of_pair), *saved, *context.sizes
        cuda.launch("transformer.shift_backward", groups * quads, of_inputs, of_shares, *given)
        return of_inputs, of_shares.sum(0), None, None, None


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, inputs: Tensor, first: Tensor, slopes: Tensor, limit: int, seed: Tensor, below: int
    ) -> Tensor:
        tokens, heads, width = len(inputs), len(slopes), inputs.shape[1] // 3
        results = inputs.new_empty(tokens, width), slopes.new_empty(tokens, heads)
        given = *results, inputs, first, slopes, seed
        context.save_for_backward(*given)
        context.sizes = below, tokens, heads, width // heads // _QUAD, limit
        cuda.launch("transformer.attend", tokens * heads * cuda.WARP, *given, *context.sizes)
        return results[0]

    @staticmethod
    @once_differentiable
    def backward(context: Any, of_out: Tensor) -> tuple[Tensor | None, ...]:
        out, log_sums, inputs, *others = context.saved_tensors
        gradients = torch.empty_like(inputs), torch.empty_like(log_sums), of_out.contiguous()
        threads, given = log_sums.numel() * cuda.WARP, (log_sums, inputs, *others, *context.sizes)
        cuda.launch("transformer.attend_backward_queries", threads, *gradients, out, *given)
        cuda.launch("transformer.attend_backward_keys", threads, *gradients, *given)
        return gradients[0], None, None, None, None, None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, seed: Tensor, below: int) -> Tensor:
        out = inputs.new_empty(len(inputs), inputs.shape[1] // 2)
        context.save_for_backward(inputs, seed)
        context.sizes = below, len(out), out.shape[1] // _QUAD
        cuda.launch("transformer.gate", out.numel() // _QUAD, out, inputs, seed, *context.sizes)
        return out

    @staticmethod
    @once_differentiable
    def backward(context: Any, of_out: Tensor) -> tuple[Tensor | None, ...]:
        inputs, seed = context.saved_tensors
        of_inputs, given = torch.empty_like(inputs), (of_out.contiguous(), inputs, seed, *context.sizes)
        cuda.launch("transformer.gate_backward", of_out.numel() // _QUAD, of_inputs, *given)
        return of_inputs, None, None


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, states: Tensor, changes: Tensor, gains: Tensor, biases: Tensor, seed: Tensor, below: int
    ) -> tuple[Tensor, Tensor]:
        pair = _pair_like(states)
        context.set_materialize_grads(False)
        context.save_for_backward(states, changes, gains, seed)
        context.sizes = below, len(states), states.shape[1] // _QUAD
        given = states, changes, gains, biases, seed, *context.sizes
        cuda.launch("transformer.add_norm", len(states) * cuda.WARP, *pair, *given)
        return pair

    @staticmethod
    @once_differentiable
    def backward(context: Any, *of_pair: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = context.saved_tensors
        groups = -(-len(saved[0]) // _TOKENS_PER_SUM)
        of_inputs, of_weights = _pair_like(saved[0]), saved[0].new_empty(groups, 2, saved[0].shape[1])
        given = *_contiguous(*of_pair), *saved, *context.sizes
        cuda.launch("transformer.add_norm_backward", groups * cuda.WARP, *of_inputs, of_weights, *given)
        return *of_inputs, *of_weights.sum(0), None, None
