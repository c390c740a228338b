"""A transformer over packed tokens.

The tokens are cut into blocks of at least `max_length`. All that a token may see is then in its own
block or the next one on either side, so one fused attention call over those windows serves the batch.
In bfloat16 on a GPU, a causal one runs in the kernels of `kernels.transformer` instead.
"""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention, silu

from headrace.errors import HeadraceError
from headrace.kernels import transformer as kernels
from headrace.kernels.cpu import transformer as cpu_kernels
from headrace.kernels.cpu.primitives import Array
from headrace.kernels.cuda import is_traced
from headrace.models.layers import working_dtype
from headrace.models.next_item.config import NextItemConfig
from headrace.models.next_item.encoders import INITIAL_STD, IdVectors
from headrace.models.next_item.packing import Tokens, block_size
from headrace.models.next_item.softmax import LEFT_OUT
from headrace.models.scoring import SharedContext, is_made_of

# cuDNN's kernel is left out: it builds a plan for each new shape, and the number of blocks varies.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_kernel_choice = SharedContext()
_SHIFTED_TOKENS = 3
_MAX_COPIES = 4
FEW_SESSIONS = 256


@dataclass(frozen=True)
class _Windows:
    """`keys` lists the tokens of each block's window. `mask`, [blocks, heads, block, window], is added.

    If only some tokens are `asked` for, each of those is a block of its own.
    """

    keys: Tensor
    mask: Tensor
    asked: Tensor | None = None

    def of_asked(self, per_token: Tensor) -> Tensor:
        return per_token if self.asked is None else per_token.index_select(0, self.asked)


class _AttentionMask(nn.Module):
    """Builds the attention mask, with a penalty that grows with distance (ALiBi)."""

    steps: Tensor
    slopes: Tensor
    penalties: Tensor

    def __init__(self, config: NextItemConfig) -> None:
        super().__init__()
        self.causal = config.objective == "causal"
        streams = 2 if config.objective == "permutation" else 1
        block = streams * block_size(config.max_length)
        steps = torch.arange(-block, block if self.causal else 2 * block)
        distances = torch.arange(block).unsqueeze(1) // streams - steps // streams
        slopes = 0.5 * 16 ** -(torch.arange(config.attention_heads) / config.attention_heads)
        penalties = -slopes.view(-1, 1, 1) * distances.abs()
        if self.causal:
            penalties.masked_fill_((distances < 0) | (distances >= config.max_length), LEFT_OUT)
        self.register_buffer("steps", steps, persistent=False)
        self.register_buffer("slopes", slopes, persistent=False)
        self.register_buffer("penalties", penalties, persistent=False)

    def forward(self, tokens: Tokens, dtype: torch.dtype) -> _Windows:
        shape = (-1, 1, tokens.block, 1)
        keys = tokens.index[:: tokens.block].view(-1, 1, 1, 1) + self.steps
        # A token always sees itself, so no row of the mask is empty.
        hidden = keys < tokens.first.view(shape)
        if not self.causal:
            hidden |= keys > tokens.last.view(shape)
        keys = keys.clamp_(0, tokens.index.shape[0] - 1)
        if tokens.order is not None:
            hidden |= tokens.order[keys] > tokens.order.view(shape)
        return _Windows(keys.flatten(), self.penalties.to(dtype).masked_fill(hidden, LEFT_OUT))

    def of_few(self, tokens: Tokens, asked: Tensor, dtype: torch.dtype) -> _Windows:
        """Under the causal objective, each asked token sees what the first token of a block would."""
        window = slice(1, tokens.block + 1)
        keys = asked.view(-1, 1, 1, 1) + self.steps[window]
        hidden = keys < tokens.first.index_select(0, asked).view(-1, 1, 1, 1)
        mask = self.penalties[:, :1, window].to(dtype).masked_fill(hidden, LEFT_OUT)
        return _Windows(keys.clamp_(min=0).flatten(), mask, asked)


class _Attention(nn.Module):
    def __init__(self, config: NextItemConfig) -> None:
        super().__init__()
        self.heads, self.dropout = config.attention_heads, config.inner_dropout
        self.inputs = _linear(config.width, 3 * config.width)
        self.output = _linear(config.width, config.width)

    def forward(self, states: Tensor, windows: _Windows) -> Tensor:
        (blocks, _, block, window), width = windows.mask.shape, states.shape[1]
        queries, pairs = self.inputs(states).split([width, 2 * width], dim=1)
        pairs = pairs.index_select(0, windows.keys).view(blocks, window, 2, self.heads, width // self.heads)
        keys, values = (each.transpose(1, 2) for each in pairs.unbind(2))
        queries = (
            windows.of_asked(queries).view(blocks, block, self.heads, width // self.heads).transpose(1, 2)
        )
        mixed = scaled_dot_product_attention(
            queries, keys, values, windows.mask, self.dropout if self.training else 0.0
        )
        output: Tensor = self.output(mixed.transpose(1, 2).reshape(-1, width))
        return output


class _TokenShift(nn.Module):
    """Adds to each token a learnt share of the few before it: a causal convolution within each channel."""

    lags: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.shares = nn.Parameter(torch.zeros(_SHIFTED_TOKENS, width))
        self.register_buffer("lags", torch.arange(_SHIFTED_TOKENS, 0, -1).unsqueeze(1), persistent=False)

    def forward(self, states: Tensor, tokens: Tokens) -> Tensor:
        earlier = pad(states, (0, 0, _SHIFTED_TOKENS, -1)).unfold(0, _SHIFTED_TOKENS, 1).transpose(1, 2)
        in_segment = (tokens.index - tokens.first).view(-1, 1, 1) >= self.lags
        return states + (earlier * in_segment * self.shares).sum(1)


class _GatedFeedForward(nn.Module):
    """SwiGLU."""

    def __init__(self, config: NextItemConfig) -> None:
        super().__init__()
        width = config.width
        self.inputs, self.output = _linear(width, 4 * width), _linear(2 * width, width)
        self.dropout = nn.Dropout(config.inner_dropout)

    def forward(self, states: Tensor) -> Tensor:
        gates, values = self.inputs(states).chunk(2, dim=1)
        output: Tensor = self.output(self.dropout(silu(gates) * values))
        return output


class _Layer(nn.Module):
    def __init__(self, config: NextItemConfig) -> None:
        super().__init__()
        self.attention, self.feed_forward = _Attention(config), _GatedFeedForward(config)
        self.attention_norm, self.feed_forward_norm = nn.LayerNorm(config.width), nn.LayerNorm(config.width)
        self.dropout = nn.Dropout(config.inner_dropout)

    def forward(self, states: Tensor, windows: _Windows) -> Tensor:
        states = self.attention_norm(windows.of_asked(states) + self.dropout(self.attention(states, windows)))
        output: Tensor = self.feed_forward_norm(states + self.dropout(self.feed_forward(states)))
        return output


class Transformer(nn.Module):
    """Maps [tokens, width] to the same shape."""

    def __init__(self, config: NextItemConfig) -> None:
        super().__init__()
        check_heads_divide_width(config)
        self.sight = _AttentionMask(config)
        # A distance does not tell before from after, so a token that sees both needs a position too.
        self.positions = None if self.sight.causal else IdVectors(config.max_length, config.width)
        self.dropout = nn.Dropout(config.dropout)
        # In a permutation, the token before one that asks for an event is the one that shows it.
        self.shift = None if config.objective == "permutation" else _TokenShift(config.width)
        self.layers = nn.ModuleList(_Layer(config) for _ in range(config.layers))
        self._can_fuse = self.sight.causal and kernels.can_fuse(
            config.width, config.attention_heads, config.max_length
        )

    def forward(self, inputs: Tensor, tokens: Tokens, asked: Tensor | None = None) -> Tensor:
        """With `asked`, it gives only the states of those tokens."""
        if asked is not None and self._takes_cpu_kernels(inputs, asked):
            first = tokens.first.numpy()
            return torch.from_numpy(
                self.last_states(inputs.numpy(), first, asked.numpy(), tokens.limit, tokens)
            )
        is_fused = inputs.is_cuda and self._is_fused(inputs)
        # The last layer can leave out the other tokens, but then copies a window for each that is asked.
        # An exported model cannot choose by the size of a batch.
        if asked is not None and (
            is_fused
            or not self.sight.causal
            or torch.compiler.is_exporting()
            or not 0 < len(asked) * tokens.block <= _MAX_COPIES * len(tokens)
        ):
            return self.forward(inputs, tokens).index_select(0, asked)
        if is_fused:
            return self._fused(inputs.float(), tokens)
        if self.positions is not None:
            inputs = inputs + self.positions(tokens.from_end)
        states: Tensor = self.dropout(inputs * math.sqrt(inputs.shape[1]))
        if self.shift is not None:
            states = self.shift(states, tokens)
        dtype, layers = working_dtype(states), list(self.layers)
        last = [] if asked is None else [self.sight.of_few(tokens, asked, dtype)]
        others = [self.sight(tokens, dtype)] * (len(layers) - len(last)) if len(layers) > len(last) else []
        with _attention_kernels(states.device):
            for layer, windows in zip(layers, others + last, strict=True):
                states = layer(states, windows)
        return states

    def _is_fused(self, inputs: Tensor) -> bool:
        if not self._can_fuse or torch.compiler.is_compiling() or working_dtype(inputs) != torch.bfloat16:
            return False
        return self._is_plain()

    def _is_plain(self) -> bool:
        return self.sight.slopes.dtype == torch.float32 and is_made_of(self, PLAIN_MODULES)

    def _takes_cpu_kernels(self, inputs: Tensor, asked: Tensor) -> bool:
        return (
            inputs.is_cpu
            and type(inputs) is Tensor
            and not is_traced()
            and not (self.training or torch.is_grad_enabled())
            and asked.shape[0] <= FEW_SESSIONS
            and working_dtype(inputs) == torch.float32
            and self.sight.causal
            and self._is_plain()
        )

    def last_states(
        self, inputs: Array, first: Array, asked: Array, limit: int, tokens: Tokens | None = None
    ) -> Array:
        """`forward` for prediction in the CPU's kernels. `first` has the first token of each one's session.

        The layers before the last are mostly matrix products, so they stay with PyTorch and need `tokens`.
        """
        assert self.shift is not None
        states, (*earlier, last) = np.empty(inputs.shape, np.float32), self.layers
        cpu_kernels.shift(states, np.ascontiguousarray(inputs), self.shift.shares.numpy(), first)
        if earlier:
            windows = self.sight(tokens, torch.float32)
            for layer in earlier:
                states = layer(torch.from_numpy(states), windows).numpy()
        assert isinstance(last, _Layer)
        attention, feed_forward, norm = last.attention, last.feed_forward, last.attention_norm
        linears = attention.inputs, attention.output, feed_forward.inputs, feed_forward.output
        vectors = [each.bias for each in linears]
        vectors += [norm.weight, norm.bias, last.feed_forward_norm.weight, last.feed_forward_norm.bias]
        out = np.empty((asked.shape[0], inputs.shape[1]), np.float32)
        cpu_kernels.layer(
            *(out, states, first, asked, self.sight.slopes.numpy(), limit),
            tuple([each.weight.contiguous().numpy() for each in linears]),  # type: ignore[arg-type]
            tuple([each.numpy() for each in vectors]),
            norm.eps,
        )
        return out

    def _fused(self, inputs: Tensor, tokens: Tokens) -> Tensor:
        assert self.shift is not None
        first = tokens.first.where(tokens.is_live, tokens.index)
        states, rounded = kernels.shift(inputs, self.shift.shares, first, self.dropout.p * self.training)
        for layer in self.layers:
            assert isinstance(layer, _Layer)
            attention, feed_forward, dropout = (
                layer.attention,
                layer.feed_forward,
                layer.dropout.p * self.training,
            )
            mixed = kernels.attend(attention.inputs(rounded), first, self.sight.slopes, tokens.limit, dropout)
            norm = layer.attention_norm
            states, rounded = kernels.add_norm(
                states, attention.output(mixed), norm.weight, norm.bias, dropout
            )
            changes = feed_forward.output(kernels.gate(feed_forward.inputs(rounded), dropout))
            norm = layer.feed_forward_norm
            states, rounded = kernels.add_norm(states, changes, norm.weight, norm.bias, dropout)
        return states


PLAIN_MODULES = {
    *(Transformer, _AttentionMask, _TokenShift, _Layer, _Attention, _GatedFeedForward),
    *(nn.ModuleList, nn.Linear, nn.LayerNorm, nn.Dropout),
}


def check_heads_divide_width(config: NextItemConfig) -> None:
    if config.width % config.attention_heads:
        raise HeadraceError(
            f"width={config.width} cannot be split among attention_heads={config.attention_heads}. "
            "Make the width a multiple of it."
        )


def _attention_kernels(device: torch.device) -> AbstractContextManager[object]:
    """PyTorch keeps the choice of kernels for the whole process, and not for each thread."""
    if device.type != "cuda":
        return nullcontext()
    if torch.compiler.is_compiling():
        return sdpa_kernel(_KERNELS)
    return _kernel_choice.hold(None, lambda: sdpa_kernel(_KERNELS))


def _linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=INITIAL_STD)
    nn.init.zeros_(layer.bias)
    return layer
