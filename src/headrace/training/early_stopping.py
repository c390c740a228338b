"""Early stopping: which validation was best, and a copy of the weights that it had."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from headrace.metrics import Metrics
from headrace.tasks.family import Criterion

_MAX_BYTES_ON_DEVICE = 256 << 20


def best_validation(history: Sequence[Metrics], criterion: Criterion) -> int:
    """Of equally good validations, the first."""
    best = 0
    for index, metrics in enumerate(history):
        if criterion.prefers(metrics, history[best]):
            best = index
    return best


def room_for(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Empty tensors for a copy: on the device if they are small, since a table may take most of a GPU."""
    is_small = sum(tensor.nbytes for tensor in weights.values()) <= _MAX_BYTES_ON_DEVICE
    return {
        name: torch.empty_like(tensor, device=None if is_small else "cpu") for name, tensor in weights.items()
    }


@torch.no_grad()
def copy_into(targets: Mapping[str, Tensor], sources: Mapping[str, Tensor]) -> None:
    for name, target in targets.items():
        target.copy_(sources[name])
