"""Capturing work on a GPU as a CUDA graph."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import TypeVar

import torch

from headrace.runtime.forking import ForkSafeLock

Result = TypeVar("Result")

capturing = ForkSafeLock()
"""Held during a capture, in which PyTorch refuses to draw random numbers on that GPU in any other thread."""


def capture(
    work: Callable[[], Result], device: torch.device, sibling: torch.cuda.CUDAGraph | None
) -> tuple[torch.cuda.CUDAGraph, Result]:
    """Record `work` without running it. The graph works in the memory of `sibling`, if there is one."""
    graph = torch.cuda.CUDAGraph()
    with capturing, torch.cuda.stream(capture_stream(device)), _without_collection():
        # Other threads go on allocating and waiting meanwhile.
        graph.capture_begin(None if sibling is None else sibling.pool(), capture_error_mode="thread_local")
        try:
            result = work()
        except BaseException:
            with suppress(RuntimeError):
                graph.capture_end()
            raise
        graph.capture_end()
    return graph, result


@cache
def capture_stream(device: torch.device) -> torch.cuda.Stream:
    # PyTorch hands out the streams of one priority in turn, so an ordinary one might also be a loader's.
    return torch.cuda.Stream(device, priority=-1)


@contextmanager
def _without_collection() -> Iterator[None]:
    """Freeing another graph would spoil the capture."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
