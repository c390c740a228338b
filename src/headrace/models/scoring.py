"""Running a model that gives one logit per row, the same way in training, evaluation and prediction."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from headrace.errors import HeadraceError
from headrace.loader import Batch
from headrace.runtime.memory import budget_for
from headrace.runtime.threads import parallel_chunks

# A CPU is fastest on what fits its cache, and a GPU on few launches.
_SCORING_ROWS = {"cpu": 2048, "cuda": 65536}
_MIN_ROWS = 16


def logits_of(model: nn.Module, batch: Batch) -> Tensor:
    """The model's output as float32 of shape [rows]."""
    output = model(batch)
    if not isinstance(output, Tensor) or output.shape not in ((batch.num_rows,), (batch.num_rows, 1)):
        found = f"shape {list(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
        raise HeadraceError(
            f"{type(model).__name__} returned {found} for a batch of {batch.num_rows} rows. "
            "Return a tensor with one logit per row."
        )
    return output.reshape(-1).float()


def needs_every_rank(model: nn.Module) -> bool:
    """Whether the model's forward pass is a collective, which all ranks must enter equally often."""
    return any(getattr(module, "is_collective", False) or _is_torchrecs(module) for module in model.modules())


def _is_torchrecs(module: nn.Module) -> bool:
    """Whether TorchRec has sharded it. If TorchRec was never imported, it cannot have."""
    types = sys.modules.get("torchrec.distributed.types")
    return types is not None and isinstance(module, types.ShardedModule)


@contextmanager
def in_mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    before = model.training
    model.train(training)
    try:
        yield
    finally:
        model.train(before)


def rows_that_fit(columns: int, device: torch.device, memory_limit: int | None) -> int:
    """A power of two of rows whose activations take at most about a quarter of the budget."""
    bytes_per_row = 8 * columns * (columns + 32)  # Every pair of columns interacts.
    rows = budget_for(device, memory_limit).device // (4 * bytes_per_row)
    return 1 << (max(rows, _MIN_ROWS).bit_length() - 1)


def scoring_rows(columns: int, device: torch.device, memory_limit: int | None) -> int:
    """The rows to score at once in each of the threads that work on a dataset."""
    share = rows_that_fit(columns, device, memory_limit) // parallel_chunks(device)
    return max(_MIN_ROWS, min(_SCORING_ROWS[device.type], share))
