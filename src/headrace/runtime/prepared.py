"""Tensors that are built once for each device, and then read by all of its threads."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from headrace.runtime.device import synchronize
from headrace.runtime.forking import ForkSafeLock

Built = TypeVar("Built")


class Prepared:
    """A thread-safe cache of what has been built for each device. A copy made by pickling starts empty."""

    def __init__(self) -> None:
        self._built: dict[tuple[str, torch.device], Any] = {}
        self._building = ForkSafeLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Prepared, ()

    def get(self, name: str, device: torch.device, build: Callable[[], Built]) -> Built:
        with self._building:
            if (name, device) not in self._built:
                self._built[name, device] = build()
                synchronize(device)  # Other threads will read it on their own streams.
            built: Built = self._built[name, device]
        return built
