"""What a CUDA graph is to a GPU, for a few rows on the CPU: a forward pass as a flat list of calls.

The model's own code runs once while its operations are noted. Every tensor is then kept, so views and
constants need no call at all, and the other operations write to where they wrote before. They are the same
operations on the same shapes, so the result has the same digits.
"""

import threading
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from headrace.loader.batch import Batch
from headrace.loader.ragged import Ragged
from headrace.loader.replay import Outputs, addresses_in

MAX_ROWS = 32
"""With more, the calls are a small share of the time."""
_MAX_RECORDINGS, _MAX_BYTES = 64, 4 << 20
_CALLS_BEFORE_RECORDING = 2


class _Operation(NamedTuple):
    function: Any
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    result: Any


class _Recording(NamedTuple):
    inputs: list[Tensor]
    calls: list[Callable[[], object]]
    outputs: Outputs


class Recordings:
    """Those of one function of a batch, which must read its tensors only through PyTorch's operations.

    Threads may share it. A copy or a pickle starts empty.
    """

    def __init__(self) -> None:
        self._recordings: dict[Hashable, _Recording | None] = {}
        self._calls: Counter[Hashable] = Counter()
        self._addresses: list[int] | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Recordings, ()

    def run(self, model: nn.Module, function: Callable[[Batch], Outputs], batch: Batch) -> Outputs | None:
        """The function's outputs. None if it has no recording for such a batch, or another thread has it."""
        if batch.num_rows > MAX_ROWS or torch.is_autocast_enabled("cpu") or not self._lock.acquire(False):
            return None
        try:
            if (addresses := addresses_in(model)) is None:
                return None
            if addresses != self._addresses:
                self._recordings, self._calls, self._addresses = {}, Counter(), addresses
            given = list(batch._tensors())
            key = batch._start, batch.num_rows, *[each.shape for each in given]
            if key not in self._recordings and self._is_worth_recording(key):
                self._recordings[key] = _recorded(function, batch)
            if (recording := self._recordings.get(key)) is None:
                return None
            with torch.inference_mode():
                for buffer, tensor in zip(recording.inputs, given, strict=True):
                    buffer.copy_(tensor)
                for call in recording.calls:
                    call()
                return tuple([each.clone() for each in recording.outputs])
        finally:
            self._lock.release()

    def _is_worth_recording(self, key: Hashable) -> bool:
        if len(self._calls) > _MAX_RECORDINGS**2:
            self._calls.clear()
        self._calls[key] += 1
        return self._calls[key] > _CALLS_BEFORE_RECORDING and len(self._recordings) < _MAX_RECORDINGS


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
    """None if the work depends on the values, or holds so much memory that it is mostly arithmetic."""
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
        operations = recorder.operations
        changed = {
            at for each in operations if each.function._schema.is_mutable for at in _memory(each.result)
        }
        constant, calls, held = set[int](), [], 0
        for operation in operations:
            read, written = _memory((operation.arguments, operation.options)), _memory(operation.result)
            if _depends_on_values(operation):
                return None
            if operation.function._schema.is_mutable:
                calls.append(partial(operation.function, *operation.arguments, **operation.options))
            elif read <= constant and changed.isdisjoint(written):
                constant |= written
            elif not written <= read:  # Otherwise it made a view.
                calls.append(_repeating(operation, not changed.isdisjoint(written)))
                held += sum(each.nbytes for each in tree_leaves(operation.result))
    return _Recording(list(own._tensors()), calls, outputs) if held <= _MAX_BYTES else None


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


def _repeating(operation: _Operation, is_changed_later: bool) -> Callable[[], object]:
    """A call that writes the operation's result again: with `out` if PyTorch has that, or else by a copy."""
    function, arguments, options, result = operation
    name = function.overloadpacket.__name__
    if name in ("_to_copy", "clone"):
        return partial(result.copy_, arguments[0])
    if name == "relu":
        return partial(torch.clamp_min, arguments[0], 0, out=result)
    if name == "isnan":
        return partial(torch.ne, arguments[0], arguments[0], out=result)
    if (
        name == "constant_pad_nd"
        and not is_changed_later
        and not any(arguments[1][::2])
        and min(arguments[1]) >= 0
    ):
        return partial(result[tuple(map(slice, arguments[0].shape))].copy_, arguments[0])
    if name == "embedding":
        flat = arguments[1].view(-1) if arguments[1].is_contiguous() else None
        if flat is not None:
            return partial(torch.index_select, arguments[0], 0, flat, out=result.view(len(flat), -1))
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
