"""A transformer over packed tokens.

The tokens are cut into blocks no shorter than a segment. All that a token may see is then in its own
block or the next one on either side, so one fused attention call over those windows serves the batch.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention, silu

from headrace.errors import HeadraceError
from headrace.models.next_item.config import NextItemConfig
from headrace.models.next_item.features import INITIAL_STD, IdVectors
from headrace.models.next_item.packing import Tokens, block_size

# cuDNN's kernel is left out: it builds a plan for each new shape, and the number of blocks varies.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class _Windows:
    """`keys` lists the tokens of each block's window. `mask`, [blocks, heads, block, window], is added."""

    keys: Tensor
    mask: Tensor


class _Sight(nn.Module):
    """What each token sees, and how much less for its distance (ALiBi)."""

    steps: Tensor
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
            penalties.masked_fill_((distances < 0) | (distances >= config.max_length), -math.inf)
        self.register_buffer("steps", steps, persistent=False)
        self.register_buffer("penalties", penalties, persistent=False)

    def forward(self, tokens: Tokens, dtype: torch.dtype) -> _Windows:
        shape = (-1, 1, tokens.block, 1)
        keys = tokens.index[:: tokens.block].view(-1, 1, 1, 1) + self.steps
        # A token always sees itself, so no row of the mask is empty.
        hidden = keys < tokens.first.view(shape)
        if not self.causal:
            hidden |= keys > tokens.last.view(shape)
        keys = keys.clamp_(0, len(tokens) - 1)
        if tokens.order is not None:
            hidden |= tokens.order[keys] > tokens.order.view(shape)
        return _Windows(keys.flatten(), torch.where(hidden, -math.inf, self.penalties.to(dtype)))


class _Attention(nn.Module):
    def __init__(self, config: NextItemConfig) -> None:
        super().__init__()
        self.heads, self.dropout = config.attention_heads, config.inner_dropout
        self.inputs = _linear(config.width, 3 * config.width)
        self.output = _linear(config.width, config.width)

    def forward(self, states: Tensor, windows: _Windows) -> Tensor:
        (blocks, _, block, window), width = windows.mask.shape, states.shape[1]
        queries, pairs = self.inputs(states).split([width, 2 * width], dim=1)
        pairs = pairs.index_select(0, windows.keys).view(blocks, window, 2, self.heads, -1)
        keys, values = (each.transpose(1, 2) for each in pairs.unbind(2))
        queries = queries.view(blocks, block, self.heads, -1).transpose(1, 2)
        mixed = scaled_dot_product_attention(
            queries, keys, values, windows.mask, self.dropout if self.training else 0.0
        )
        output: Tensor = self.output(mixed.transpose(1, 2).reshape(-1, width))
        return output


class _GatedFeedForward(nn.Module):
    """SwiGLU."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.inputs, self.output = _linear(width, 4 * width), _linear(2 * width, width)

    def forward(self, states: Tensor) -> Tensor:
        gates, values = self.inputs(states).chunk(2, dim=1)
        output: Tensor = self.output(silu(gates) * values)
        return output


class _Layer(nn.Module):
    def __init__(self, config: NextItemConfig) -> None:
        super().__init__()
        self.attention, self.feed_forward = _Attention(config), _GatedFeedForward(config.width)
        self.attention_norm, self.feed_forward_norm = nn.LayerNorm(config.width), nn.LayerNorm(config.width)
        self.dropout = nn.Dropout(config.inner_dropout)

    def forward(self, states: Tensor, windows: _Windows) -> Tensor:
        states = states + self.dropout(self.attention(self.attention_norm(states), windows))
        change: Tensor = self.dropout(self.feed_forward(self.feed_forward_norm(states)))
        return states + change


class Transformer(nn.Module):
    """Maps [tokens, width] to the same shape."""

    def __init__(self, config: NextItemConfig) -> None:
        super().__init__()
        check_heads_divide_width(config)
        self.sight = _Sight(config)
        # A distance does not tell before from after, so a token that sees both needs a position too.
        self.positions = None if self.sight.causal else IdVectors(config.max_length, config.width)
        self.dropout = nn.Dropout(config.dropout)
        self.layers = nn.ModuleList(_Layer(config) for _ in range(config.layers))
        self.norm = nn.LayerNorm(config.width)

    def forward(self, inputs: Tensor, tokens: Tokens) -> Tensor:
        if self.positions is not None:
            inputs = inputs + self.positions(tokens.from_end)
        states = self.dropout(inputs * math.sqrt(inputs.shape[1]))
        windows = self.sight(tokens, product_dtype(states))
        with sdpa_kernel(_KERNELS):
            for layer in self.layers:
                states = layer(states, windows)
        normalised: Tensor = self.norm(states)
        return normalised


def check_heads_divide_width(config: NextItemConfig) -> None:
    if config.width % config.attention_heads:
        raise HeadraceError(
            f"width={config.width} cannot be split among attention_heads={config.attention_heads}. "
            "Make the width a multiple of it."
        )


def product_dtype(tensor: Tensor) -> torch.dtype:
    """The type in which this tensor would be multiplied by a matrix."""
    kind = tensor.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else tensor.dtype


def _linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=INITIAL_STD)
    nn.init.zeros_(layer.bias)
    return layer
