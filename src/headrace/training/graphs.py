"""Replays a training step as a CUDA graph: launching its hundreds of kernels takes longer than they run.

A graph has fixed shapes and addresses. So each batch is copied into a slot, whose list columns have room to
spare, and a few graphs with slots of different sizes cover a loader's batches.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

from headrace.loader import Batch
from headrace.loader.slot import BatchSlot, list_sizes
from headrace.runtime.cuda_graphs import capture

Result = TypeVar("Result")

_SLACK = 1.1
_MAX_WASTE = 1.3
_MAX_GRAPHS = 12
# A capture costs about two steps, and the first steps set up what cannot be set up during one.
_STEPS_BEFORE_CAPTURE = 2


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


@dataclass(frozen=True)
class _Recording(Generic[Result]):
    graph: torch.cuda.CUDAGraph
    slot: BatchSlot
    result: Result


class GraphedStep(Generic[Result]):
    """A training step that is captured as a CUDA graph and replayed, for the batches of one loader.

    `step` must never wait for the device, and change nothing on the host. What is to last goes into tensors
    that were there before it. Those that it returns hold their values only until the next call.
    """

    def __init__(self, step: Callable[[Batch], Result], device: torch.device) -> None:
        self._step, self._device = step, device
        self._recordings: list[_Recording[Result]] = []
        self._unrecorded_steps: Counter[int] = Counter()
        self._sizes_seen: set[tuple[int, ...]] = set()

    def __call__(self, batch: Batch) -> Result:
        recording = self._recording_for(batch)
        if recording is None:
            self._unrecorded_steps[batch.num_rows] += 1
            if not self._recordings:
                self._sizes_seen.add(tuple(list_sizes(batch)))
            return self._step(batch)
        recording.slot.fill(batch)
        recording.graph.replay()
        return recording.result

    def _recording_for(self, batch: Batch) -> _Recording[Result] | None:
        sizes = list_sizes(batch)
        fitting = [
            each
            for each in self._recordings
            if each.slot.batch.num_rows == batch.num_rows
            and all(map(int.__le__, sizes, each.slot.capacities))
        ]
        best = min(fitting, key=lambda each: sum(each.slot.capacities), default=None)
        is_snug = best is not None and sum(best.slot.capacities) <= _MAX_WASTE * sum(sizes) + len(sizes)
        if is_snug or len(self._recordings) == _MAX_GRAPHS:
            return best
        if batch.num_rows == 0 or self._unrecorded_steps[batch.num_rows] < _STEPS_BEFORE_CAPTURE:
            return None
        # If the lists are all of one length, room to spare would only add work.
        is_constant = not self._recordings and self._sizes_seen == {tuple(sizes)}
        self._recordings.append(self._record(BatchSlot(batch, 1.0 if is_constant else _SLACK)))
        return self._recordings[-1]

    def _record(self, slot: BatchSlot) -> _Recording[Result]:
        # No graph needs what another left behind, so all can work in the same memory.
        sibling = self._recordings[0].graph if self._recordings else None
        graph, result = capture(lambda: self._step(slot.batch), self._device, sibling)
        return _Recording(graph, slot, result)


class GraphedCalls:
    """Likewise, kinds of work that take no batch and give no result, each of which needs only one graph."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self._unrecorded_calls: Counter[Hashable] = Counter()

    def run(self, kind: Hashable, work: Callable[[], None]) -> None:
        """All work of one `kind` makes the same calls, on tensors with the same shapes and addresses."""
        if kind not in self._graphs and len(self._graphs) < _MAX_GRAPHS:
            if self._unrecorded_calls[kind] == _STEPS_BEFORE_CAPTURE:
                self._graphs[kind], _ = capture(work, self._device, next(iter(self._graphs.values()), None))
            self._unrecorded_calls[kind] += 1
        if kind in self._graphs:
            self._graphs[kind].replay()
        else:
            work()
