"""Running a model the same way in training, evaluation and prediction: its mode, wrappers and health."""

import math
import os
import sys
import threading
from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from headrace.errors import HeadraceError
from headrace.loader import Batch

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


def modules_of(model: nn.Module) -> list[nn.Module]:
    """Those of `model.modules()` in another order, in a tenth of the time."""
    found, seen = [model], {id(model)}
    for module in found:
        for child in module.__dict__["_modules"].values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def tensors_of(model: nn.Module) -> list[Tensor]:
    """Its parameters and buffers, likewise."""
    return [
        tensor
        for module in modules_of(model)
        for tensor in (*module._parameters.values(), *module._buffers.values())
        if tensor is not None
    ]


def is_made_of(model: nn.Module, kinds: Container[type]) -> bool:
    """Whether a kernel may do its work, since it would skip no hook and no module of another kind."""
    modules = [model]
    for module in modules:
        held = module.__dict__
        if held["_forward_hooks"] or held["_forward_pre_hooks"] or type(module) not in kinds:
            return False
        if held["_modules"]:
            modules += [each for each in held["_modules"].values() if each is not None]
    return True


def device_of(model: nn.Module) -> torch.device | None:
    """That of its first parameter, or else of its first buffer."""
    pending = [model]
    while pending:
        module = pending.pop()
        for tensor in module._parameters.values():
            if tensor is not None:
                return tensor.device
        pending += [each for each in reversed(module._modules.values()) if each is not None]
    return next((tensor.device for tensor in model.buffers()), None)


def needs_every_rank(model: nn.Module) -> bool:
    """Whether the model's forward pass is a collective, which all ranks must enter equally often."""
    return any(getattr(module, "is_collective", False) or _is_torchrecs(module) for module in model.modules())


def _is_torchrecs(module: nn.Module) -> bool:
    """Whether TorchRec has sharded it. If TorchRec was never imported, it cannot have."""
    types = sys.modules.get("torchrec.distributed.types")
    return types is not None and isinstance(module, types.ShardedModule)


@contextmanager
def in_mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    """Hold the model in training or evaluation mode, for one thread that has it to itself."""
    before = model.training
    model.train(training)
    try:
        yield
    finally:
        model.train(before)


class SharedContext:
    """Enters a context for the first thread that needs it, and leaves it when the last one is done.

    A context that saves, changes and restores shared state is wrong when threads enter it side by side: the
    first to leave undoes the change for all. One context is held for each `key`.
    """

    def __init__(self) -> None:
        self._held: dict[object, tuple[int, AbstractContextManager[object]]] = {}
        self._lock = lock = threading.Lock()
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

    def hold(self, key: object, context: Callable[[], AbstractContextManager[object]]) -> "_Hold":
        return _Hold(self, key, context)


class _Hold(NamedTuple):
    shared: SharedContext
    key: object
    context: Callable[[], AbstractContextManager[object]]

    def __enter__(self) -> None:
        with self.shared._lock:
            users, entered = self.shared._held.get(self.key) or (0, self.context())
            if not users:
                entered.__enter__()
            self.shared._held[self.key] = users + 1, entered

    def __exit__(self, *exception: object) -> None:
        with self.shared._lock:
            users, entered = self.shared._held.pop(self.key)
            if users > 1:
                self.shared._held[self.key] = users - 1, entered
            else:
                entered.__exit__(None, None, None)


_evaluations = SharedContext()


def evaluation_mode(model: nn.Module) -> AbstractContextManager[None]:
    """Turn dropout off, and leave it off until the last thread that is predicting with the model is done."""
    return _evaluations.hold(id(model), partial(_without_training, model))


def _without_training(model: nn.Module) -> AbstractContextManager[None]:
    modules = [model]
    for module in modules:
        held = module.__dict__  # A module's own way to find an attribute takes three times as long.
        if held["training"]:
            return _turned_off(model)
        if held["_modules"]:
            modules += [each for each in held["_modules"].values() if each is not None]
    return nullcontext()


@contextmanager
def _turned_off(model: nn.Module) -> Iterator[None]:
    training = {module for module in modules_of(model) if module.training}
    model.eval()
    try:
        yield
    finally:
        model.train()
        for module in set(model.modules()) - training:
            module.training = False
