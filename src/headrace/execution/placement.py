"""Where the user asked for a dataset's work to run. This is the one place that chooses an executor."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from headrace.distributed.world import current_world
from headrace.execution.dask.executor import DaskExecutor, check_client
from headrace.execution.executor import Executor
from headrace.execution.local import LocalExecutor
from headrace.execution.passes import WorkerContext
from headrace.execution.ranks import RankExecutor
from headrace.runtime.device import DeviceLike, resolve_device


@dataclass(frozen=True)
class Placement:
    """A Dataset's `device`, `memory_limit` and `client`. A client's workers each resolve `device` there."""

    device: DeviceLike
    memory_limit: int | None
    client: Any = None

    def __post_init__(self) -> None:
        if self.client is None:
            object.__setattr__(self, "device", resolve_device(self.device))
        else:
            check_client(self.client)

    @property
    def local_device(self) -> torch.device:
        """Where this process reads rows itself, as a Loader does even if there is a client."""
        is_resolved = self.client is None and isinstance(self.device, torch.device)
        return self.device if is_resolved else resolve_device(self.device)  # type: ignore[return-value]

    def local_context(self) -> WorkerContext:
        return LocalExecutor(self.local_device, self.memory_limit).context()

    def executor(self) -> Executor:
        """It is chosen at each use, because a process group may start after the Dataset is made."""
        if self.client is not None:
            return DaskExecutor(self.client, self.device, self.memory_limit)
        if (world := current_world()).size > 1:
            return RankExecutor(self.local_device, self.memory_limit, world)
        return LocalExecutor(self.local_device, self.memory_limit)

    def beside_model(self, device: torch.device) -> Self:
        """For rows that go to a model on `device`. Workers get a copy of the model on their own devices."""
        return replace(self, device=device) if self.client is None else self
