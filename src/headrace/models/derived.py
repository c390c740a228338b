"""A cache for what is costly to derive from a model's weights, such as the index of its item vectors."""

import ctypes
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from headrace.distributed.collectives import on_any_rank
from headrace.runtime.forking import ForkSafeLock

T = TypeVar("T")

# Categorify gives the most frequent ids the first rows, so nearly every step of training changes these.
_COMPARED_VALUES = 4096


class Derived(Generic[T]):
    """One value, which is made again whenever the tensors that it came from have changed. Threads share it.

    It notices a tensor that was replaced, moved or written to. PyTorch does not count the writes of fused
    kernels and CUDA graphs, so the Trainer counts its own, and for other training loops the first values of
    each tensor are compared too. A copy or a pickle starts empty.

    >>> weights, total = torch.ones(3), Derived()
    >>> total.get([weights], weights.sum), total.get([weights.mul_(2)], weights.sum)
    (tensor(3.), tensor(6.))
    """

    def __init__(self, *, compares_values: bool = True) -> None:
        """Comparing values waits for the device, which a training step must not do."""
        self._compares_values, self._lock = compares_values, ForkSafeLock()
        self._held: tuple[list[object], list[weakref.ref[Tensor]], T] | None = None

    def get(self, sources: Iterable[Tensor], make: Callable[[], T], *, together: bool = False) -> T:
        """If the ranks make it `together`, all do so whenever one must."""
        tensors = list(sources)
        marks = [self._mark(tensor) for tensor in tensors]
        with self._lock:
            held = self._held
            # A new tensor may take the address of one that is gone.
            is_stale = held is None or held[0] != marks or any(each() is None for each in held[1])
            if (on_any_rank(is_stale) if together else is_stale) or held is None:
                held = self._held = None  # The old value's memory is freed first.
                with torch.inference_mode(False), torch.no_grad():
                    held = self._held = marks, [weakref.ref(tensor) for tensor in tensors], make()
            return held[2]

    def clear(self) -> None:
        self._held = None

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Derived, compares_values=self._compares_values), ()

    def _mark(self, tensor: Tensor) -> object:
        mark = id(tensor), tensor.device, None if tensor.is_inference() else tensor._version
        if not (self._compares_values or tensor.is_inference()):
            return mark
        address = tensor.data_ptr()
        if type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and tensor.is_contiguous() and address:
            return (
                mark,
                address,
                ctypes.string_at(address, min(tensor.nbytes, _COMPARED_VALUES * tensor.itemsize)),
            )
        first = tensor.detach().reshape(-1)[:_COMPARED_VALUES]
        return mark, address, first.cpu().view(torch.uint8).numpy().tobytes()


def count_writes(model: nn.Module) -> None:
    """Tell PyTorch, and so every `Derived`, that fused kernels or a CUDA graph have changed the weights."""
    torch.autograd.graph.increment_version(list(model.parameters()))
