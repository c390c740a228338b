"""Layers that the models share: perceptrons, and encodings of continuous features.

A GPU's tensor cores are fastest on matrices whose sides are multiples of 8. Inputs are therefore widened with
zeros where they are joined anyway, and weights, which are small, are widened to match as they are used.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from headrace.errors import HeadraceError, whole_number
from headrace.kernels.cuda import is_traced
from headrace.loader import Batch
from headrace.schema import Schema

_ALIGNMENT = 8

# Ramps that together cover two standard deviations either side of the mean.
_RAMPS = 8
_LOWEST = -2.0
_RAMP_LENGTH = 0.5


def joined_and_aligned(parts: Sequence[Tensor]) -> Tensor:
    """The parts side by side along dimension 1, and then zeros up to an aligned size."""
    size = sum(part.shape[1] for part in parts)
    zeros = parts[0].new_zeros(parts[0].shape[0], -size % _ALIGNMENT, *parts[0].shape[2:])
    return torch.cat([*parts, zeros], dim=1)


def working_dtype(values: Tensor) -> torch.dtype:
    """The type in which they would be multiplied by a matrix. Casting to it early halves later copies."""
    kind = values.device.type
    is_cast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_cast else values.dtype


def has_hooks(model: nn.Module) -> bool:
    kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    return any(getattr(module, kind) for module in model.modules() for kind in kinds) or any(
        weight._backward_hooks or weight._post_accumulate_grad_hooks for weight in model.parameters()
    )


def can_bypass(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether a kernel may do the work of a `kind` of module in its place, since nothing would notice."""
    return type(module) is kind and not is_traced() and not has_hooks(module)


class WidenedLinear(nn.Linear):
    """A linear layer whose input may be followed by zeros."""

    def forward(self, input: Tensor) -> Tensor:
        extra = input.shape[-1] - self.in_features
        return linear(input, pad(self.weight, (0, extra)) if extra else self.weight, self.bias)


def perceptron(first: nn.Linear, sizes: Sequence[int], *, dropout: float = 0.0) -> nn.Sequential:
    """`first` and then linear layers with outputs of the given sizes, with no activation after the last."""
    layers: list[nn.Module] = [first]
    for inputs, outputs in pairwise([first.out_features, *sizes]):
        layers += [nn.ReLU(), nn.Dropout(dropout), nn.Linear(inputs, outputs)]
    return nn.Sequential(*layers)


def layer_sizes(argument: str, sizes: Sequence[int]) -> tuple[int, ...]:
    if not isinstance(sizes, Sequence):
        raise HeadraceError(f"{argument} must be a list of sizes, such as [128, 64], not {sizes!r}.")
    return tuple(whole_number(f"Each of {argument}", size, minimum=1) for size in sizes)


class PiecewiseLinear(nn.Module):
    """Maps a Batch of standardised columns to [rows, `width`], widened with zeros.

    Each column gives its value, whether it is missing (NaN), and how far it is along each ramp.
    """

    ramp_centres: Tensor

    def __init__(self, columns: Schema) -> None:
        super().__init__()
        self.names = columns.names
        self.width = len(columns) * (2 + _RAMPS)
        centres = torch.tensor([_LOWEST + _RAMP_LENGTH * (ramp + 0.5) for ramp in range(_RAMPS)])
        self.register_buffer("ramp_centres", centres, persistent=False)

    def forward(self, batch: Batch) -> Tensor:
        values = batch.stack(self.names).float().contiguous()
        ramps = ((values.unsqueeze(2) - self.ramp_centres) / _RAMP_LENGTH).clamp(-0.5, 0.5).nan_to_num()
        # asinh leaves ordinary values nearly as they are, and keeps an outlier from swamping the rest.
        parts = [values.nan_to_num().asinh(), values.isnan().float(), ramps.flatten(1)]
        return joined_and_aligned(parts).to(working_dtype(values))


class Unchanged(nn.Module):
    """Maps a Batch to its columns' values, widened with zeros. A missing value is 0."""

    def __init__(self, columns: Schema) -> None:
        super().__init__()
        self.names = columns.names
        self.width = len(columns)

    def forward(self, batch: Batch) -> Tensor:
        return joined_and_aligned([batch.stack(self.names).float().nan_to_num()])
