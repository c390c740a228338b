"""What a CUDA graph is to a GPU, for a few rows on the CPU: a forward pass as a flat list of calls.

The model's own code runs once while its operations are noted. Every tensor is then kept, so views and
constants need no call at all, and the other operations write to where they wrote before.
"""

from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from headrace.loader.batch import Batch
from headrace.loader.numpy_calls import Array, Calls, numpy_calls
from headrace.loader.ragged import Ragged
from headrace.loader.replay import Outputs, addresses_in
from headrace.runtime.forking import ForkSafeLock

MAX_ROWS = 16
"""With more, the calls are a small share of the time."""
_MAX_RECORDINGS, _MAX_BYTES = 64, 4 << 20
_READING_NO_VALUES = ("new_zeros.", "new_ones.", "new_full.", "zeros_like.", "ones_like.", "full_like.")


class _Operation(NamedTuple):
    function: Any
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    result: Any


class _Recording(NamedTuple):
    inputs: list[Array]
    calls: Calls
    outputs: list[Array]


class Recordings:
    """Those of one function of a batch, which must read its tensors only through PyTorch's operations.

    Threads may share it. A copy or a pickle starts empty.
    """

    def __init__(self) -> None:
        self._recordings: dict[Hashable, _Recording | None] = {}
        self._addresses: list[int] | None = None
        self._lock = ForkSafeLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Recordings, ()

    def run(self, model: nn.Module, function: Callable[[Batch], Outputs], batch: Batch) -> Outputs | None:
        """The function's outputs, or None if it has no recording for such a batch.

        A shape is recorded at its first call or never, so equal batches always get the same digits.
        """
        if batch.num_rows > MAX_ROWS or torch.is_autocast_enabled("cpu"):
            return None
        if (addresses := addresses_in(model)) is None:
            return None
        given = [each.numpy() for each in batch._tensors()]
        key = batch._start, batch.num_rows, *[each.shape for each in given]
        with self._lock:
            if addresses != self._addresses:
                self._recordings, self._addresses = {}, addresses
            if key not in self._recordings and len(self._recordings) < _MAX_RECORDINGS:
                self._recordings[key] = _recorded(function, batch)
            if (recording := self._recordings.get(key)) is None:
                return None
            for buffer, array in zip(recording.inputs, given, strict=True):
                buffer[...] = array
            with np.errstate(all="ignore"):
                for call in recording.calls:
                    call()
            return tuple([torch.from_numpy(each.copy()) for each in recording.outputs])


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operations: list[_Operation] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it, which takes a second.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.operations.append(_Operation(func, args, kwargs or {}, result))
        return result


def _recorded(function: Callable[[Batch], Outputs], batch: Batch) -> _Recording | None:
    """None if the work depends on the values, or reads so much memory that it is mostly arithmetic."""
    with torch.inference_mode(False), torch.no_grad():
        blocks = [each.clone() for each in batch._blocks]
        loose = {
            name: Ragged(each.values.clone(), each.offsets.clone())
            if isinstance(each, Ragged)
            else each.clone()
            for name, each in batch._loose.items()
        }
        rows = range(batch._start, batch._start + batch.num_rows)
        own = Batch._of_blocks(batch._layout, blocks, loose, rows, {})
        with _Recorder() as recorder:
            outputs = function(own)
        # Detached from their weights' gradients, the calls need no `no_grad` around them.
        operations = [
            _Operation(each[0], *tree_map_only(Tensor, Tensor.detach, each[1:]))
            for each in recorder.operations
        ]
        changed = {
            at for each in operations if each.function._schema.is_mutable for at in _memory(each.result)
        }
        constant, calls, held = set[int](), list[Callable[[], object]](), 0
        for operation in operations:
            read, written = _memory((operation.arguments, operation.options)), _memory(operation.result)
            if operation.function.__name__.startswith(_READING_NO_VALUES):
                read = set()
            if _depends_on_values(operation):
                return None
            if operation.function._schema.is_mutable:
                calls.append(partial(operation.function, *operation.arguments, **operation.options))
            elif read <= constant and changed.isdisjoint(written):
                constant |= written
            elif not written <= read:  # Otherwise it made a view.
                name = operation.function.__name__
                calls += numpy_calls(name, *operation[1:]) or [_repeating(operation)]
                # A lookup reads only a few rows of its table.
                touched = operation.result if name.startswith(("embedding", "index")) else operation[1:]
                held += sum(each.nbytes for each in tree_leaves(touched) if isinstance(each, Tensor))
        if held > _MAX_BYTES or any(each.dtype == torch.bfloat16 for each in outputs):
            return None
        return _Recording(
            [each.numpy() for each in own._tensors()], calls, [each.numpy() for each in outputs]
        )


def _memory(tensors: object) -> set[int]:
    """The address of each one's storage. An empty tensor has none."""
    leaves = [each for each in tree_leaves(tensors) if isinstance(each, Tensor) and each.numel()]
    return {each.untyped_storage().data_ptr() for each in leaves}


def _depends_on_values(operation: _Operation) -> bool:
    tags = operation.function.tags
    if operation.function is torch.ops.aten.index.Tensor:
        return any(each is not None and each.dtype == torch.bool for each in operation.arguments[1])
    return any(
        tag in tags
        for tag in (torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output, torch.Tag.inplace_view)
    )


def _repeating(operation: _Operation) -> Callable[[], object]:
    """A call that writes the operation's result again: with `out` if PyTorch has that, or else by a copy."""
    function, arguments, options, result = operation
    name = function.overloadpacket.__name__
    with suppress(AttributeError, TypeError, RuntimeError):
        direct = partial(getattr(torch._C._VariableFunctions, name), *arguments, **options, out=result)
        direct()
        return direct

    def by_copy() -> None:
        made = function(*arguments, **options)
        for kept, new in zip(
            *(each if type(each) is tuple else (each,) for each in (result, made)), strict=True
        ):
            kept.copy_(new)

    return by_copy
