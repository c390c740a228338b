"""Running a model that gives one logit per row, the same way in training, evaluation and prediction."""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from headrace.errors import HeadraceError
from headrace.loader import Batch
from headrace.runtime.memory import budget_for
from headrace.runtime.threads import parallel_chunks

# A CPU is fastest on what fits its cache, and a GPU on few launches.
_SCORING_ROWS = {"cpu": 2048, "cuda": 65536}
_MIN_ROWS = 16

_diverged: WeakKeyDictionary[nn.Module, list[tuple[int, int]]] = WeakKeyDictionary()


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


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside any wrappers that DistributedDataParallel and `torch.compile` put around it."""
    while True:
        # Naming the class of a compiled module would import torch._dynamo, which takes a second.
        inner = (
            model.module if isinstance(model, DistributedDataParallel) else model._modules.get("_orig_mod")
        )
        if inner is None:
            return model
        model = inner


def largest_weight(model: nn.Module) -> tuple[str, float]:
    """The name and magnitude of the largest of this rank's weights. NaN counts as infinite.

    It reads each tensor once, copies none, and waits once for each device. Buffers do not count: a mask may
    hold infinity, and an item table holds NaN for what is missing.
    """
    buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}
    extremes: dict[torch.device, dict[str, Tensor]] = {}
    for name, tensor in model.state_dict().items():
        is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_meta
        if is_plain and name not in buffers and tensor.is_floating_point() and tensor.numel():
            extremes.setdefault(tensor.device, {})[name] = tensor.amax().maximum(-tensor.amin()).double()
    magnitudes: dict[str, float] = {}
    for by_name in extremes.values():
        found = torch.stack(list(by_name.values())).nan_to_num(math.inf, math.inf)
        magnitudes.update(zip(by_name, found.tolist(), strict=True))
    return max(magnitudes.items(), key=lambda entry: entry[1], default=("", 0.0))


def mark_diverged(model: nn.Module) -> None:
    """Have `check_finite_weights` refuse the model until its weights change.

    Weights can be finite, and yet so large that every forward pass overflows.
    """
    _diverged[unwrapped(model)] = _versions(model)


def check_finite_weights(model: nn.Module) -> None:
    """Refuse a model whose training diverged."""
    name, magnitude = largest_weight(model)
    if magnitude == math.inf:
        cause = f"The model's {name!r} holds NaN or infinity, as after a fit that diverged"
    elif _diverged.get(unwrapped(model)) == _versions(model):
        cause = "The model's last fit diverged"
    else:
        return
    raise HeadraceError(
        f"{cause}, so its scores would mean nothing. Build a new model, and train it with a lower "
        "learning_rate (--learning-rate) or as the fit's own error advises."
    )


def _versions(model: nn.Module) -> list[tuple[int, int]]:
    """PyTorch counts the writes to each tensor."""
    return [(id(weight), weight._version) for weight in model.parameters() if not weight.is_inference()]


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
