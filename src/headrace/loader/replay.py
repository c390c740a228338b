"""Replays the GPU's work on a small request as a CUDA graph, since launching it takes longer than running it.

A graph has fixed shapes and addresses. So the inputs are copied into buffers that are padded with zeros to a
power of two, and a few graphs cover all sizes. Graphs are used only within `replaying`, because capturing one
pays only where the same weights answer many requests.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from headrace.loader.batch import Batch
from headrace.loader.ragged import Ragged
from headrace.runtime.cuda_graphs import capture, capture_stream
from headrace.runtime.forking import ForkSafeLock
from headrace.runtime.setting import Setting

MAX_ROWS = 512
"""With more rows, the launches are a small share of the time."""
_MAX_GRAPHS = 64
_CALLS_BEFORE_CAPTURE = 2
_MIN_VALUES_PER_ROW = 32
_DEVICE_TYPE = "cuda"

Outputs = tuple[Tensor, ...]

_is_replaying = ContextVar("is_replaying", default=False)
# All graphs take turns, because they share cuBLAS's workspace.
_turn = ForkSafeLock()
_last_streams: dict[torch.device, torch.cuda.Stream] = {}


def replaying() -> AbstractContextManager[None]:
    """Let this thread's calls use graphs."""
    return Setting(_is_replaying, True)


def may_replay(device: torch.device, rows: int) -> bool:
    return (
        _is_replaying.get()
        and device.type == _DEVICE_TYPE
        and 0 < rows <= MAX_ROWS
        and not torch.is_autocast_enabled(device.type)
    )


def padded_rows(rows: int) -> int:
    return 1 << (rows - 1).bit_length()


class Padded(NamedTuple):
    """An input of a graph, whose first dimension is filled up to `length` with zeros."""

    tensor: Tensor
    length: int
    never_changes: bool = False
    """If so, it is not copied again for as long as it is the same tensor."""


def padded_lists(lists: Ragged) -> list[Padded]:
    """Its values and offsets, which `lists_of` puts together again."""
    rows = padded_rows(len(lists))
    capacity = padded_rows(max(lists.values.shape[0], _MIN_VALUES_PER_ROW * rows))
    return [Padded(lists.values, capacity), Padded(lists.offsets, rows + 1)]


def lists_of(values: Tensor, offsets: Tensor) -> Ragged:
    """The added rows are empty, and the added values lie beyond the last offset."""
    return Ragged(values, offsets.cummax(0).values)


class _Graph(NamedTuple):
    graph: Any
    inputs: list[Tensor]
    outputs: Outputs
    last_inputs: list[Tensor]

    def fill(self, inputs: Sequence[Padded]) -> None:
        for place, (tensor, length, never_changes) in enumerate(inputs):
            buffer, last, size = self.inputs[place], self.last_inputs[place], tensor.shape[0]
            if never_changes and tensor is last:
                continue
            if size < last.shape[0]:
                buffer.zero_()
            (buffer if size == length else buffer[:size]).copy_(tensor)
            self.last_inputs[place] = tensor


class Replays:
    """The graphs of some functions, which never wait for the device and give a row for each row.

    Threads may share it. A copy or a pickle starts empty.
    """

    def __init__(self) -> None:
        self._graphs: dict[Hashable, _Graph] = {}
        self._calls: Counter[Hashable] = Counter()
        self._addresses: list[int] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Replays, ()

    def run(
        self, key: Hashable, function: Callable[..., Outputs], inputs: Sequence[Padded], rows: int
    ) -> Outputs | None:
        """The first `rows` of the function's outputs, or None if it has no graph for such inputs yet.

        `key` must tell apart all that the function does, besides reading its inputs.
        """
        key = key, *[(length, tensor.dtype, tensor.shape[1:]) for tensor, length, _ in inputs]
        device = inputs[0].tensor.device
        with _turn:
            if key not in self._graphs and not self._is_worth_capturing(key):
                return None
            _follow_last_replay(device)
            graph = self._graphs.get(key) or self._graphs.setdefault(key, self._record(function, inputs))
            graph.fill(inputs)
            graph.graph.replay()
            return tuple([(each if each.shape[0] == rows else each[:rows]).clone() for each in graph.outputs])

    def run_model(
        self, model: nn.Module, key: Hashable, function: Callable[[Batch], Outputs], batch: Batch
    ) -> Outputs | None:
        """Likewise for a function of a batch, which reads the model's weights wherever they now are."""
        if (addresses := addresses_in(model)) is None:
            return None
        layout, blocks, loose = batch._pieces()
        rows = padded_rows(batch.num_rows)
        inputs = [Padded(block.T, rows) for block in blocks]
        for column in loose.values():
            inputs += padded_lists(column) if isinstance(column, Ragged) else [Padded(column, rows)]

        def of_tensors(*tensors: Tensor) -> Outputs:
            given = iter(tensors)
            own = [next(given).T.contiguous() for _ in blocks]
            columns = {
                name: lists_of(next(given), next(given)) if isinstance(column, Ragged) else next(given)
                for name, column in loose.items()
            }
            return function(Batch._of_blocks(layout, own, columns, range(rows), {}))

        with _turn:
            if addresses != self._addresses:
                self._graphs, self._calls, self._addresses = {}, Counter(), addresses
            return self.run((key, *layout.places.items()), of_tensors, inputs, batch.num_rows)

    def _is_worth_capturing(self, key: Hashable) -> bool:
        if len(self._calls) > _MAX_GRAPHS**2:
            self._calls.clear()
        self._calls[key] += 1
        return self._calls[key] > _CALLS_BEFORE_CAPTURE and len(self._graphs) < _MAX_GRAPHS

    def _record(self, function: Callable[..., Outputs], inputs: Sequence[Padded]) -> _Graph:
        with torch.inference_mode(False), torch.no_grad():
            buffers = [tensor.new_zeros(length, *tensor.shape[1:]) for tensor, length, _ in inputs]
            # The outputs are copied at once, so all the graphs can work in the same memory.
            sibling = next((each.graph for each in self._graphs.values()), None)
            graph, outputs = _captured(lambda: function(*buffers), buffers[0].device, sibling)
        return _Graph(graph, buffers, outputs, list(buffers))


def _captured(work: Callable[[], Outputs], device: torch.device, sibling: Any) -> tuple[Any, Outputs]:
    stream = capture_stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        work()  # It compiles and sets up what cannot be during a capture.
    stream.synchronize()
    return capture(work, device, sibling)


def _follow_last_replay(device: torch.device) -> None:
    if device.type == "cuda":
        stream = torch.cuda.current_stream(device)
        if (last := _last_streams.get(device, stream)) != stream:
            stream.wait_stream(last)
        _last_streams[device] = stream


def addresses_in(model: nn.Module) -> list[int] | None:
    """Of its tensors. None if a graph would skip a hook."""
    modules, tensors = [model], list[Tensor | None]()
    for module in modules:
        held = module.__dict__  # A module's own way to find an attribute takes three times as long.
        if held["_forward_hooks"] or held["_forward_pre_hooks"]:
            return None
        if held["_modules"]:
            modules += [each for each in held["_modules"].values() if each is not None]
        tensors += held["_parameters"].values()
        tensors += held["_buffers"].values()
    return [*map(id, modules), *[each.data_ptr() for each in tensors if each is not None]]
