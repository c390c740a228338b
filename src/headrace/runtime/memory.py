"""How much memory this process may use, on its device and on the host."""

import re
import threading
from dataclasses import dataclass
from numbers import Integral

import psutil
import torch

from headrace.distributed.world import current_world, ranks_per_gpu
from headrace.errors import HeadraceError
from headrace.runtime.cgroups import cgroup_room
from headrace.runtime.device import check_usable

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*([kmgt]i?)?b?\s*", re.IGNORECASE)

# The rest of what is free is left to the model and to other programs.
_SHARE_OF_FREE = 0.6

_this_thread = threading.local()


@dataclass(frozen=True)
class Budget:
    """Bytes that may be held at once. On the CPU, `device` and `host` are the same memory."""

    device: int
    host: int

    @property
    def smallest(self) -> int:
        return min(self.device, self.host)


def budget_for(device: torch.device, memory_limit: int | None) -> Budget:
    """The budget that `memory_limit` sets, or without one this rank's share of the memory that is free."""
    if memory_limit is not None:
        return Budget(memory_limit, memory_limit)
    available, allowed = psutil.virtual_memory().available, cgroup_room()
    free_on_host = available if allowed is None else min(available, allowed)
    host = int(free_on_host * _SHARE_OF_FREE / current_world().local_size)
    if device.type == "cpu":
        return Budget(host, host)
    check_usable(device)
    free, _ = torch.cuda.mem_get_info(device)
    reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return Budget(int((free / _ranks_on(device) + reusable) * _SHARE_OF_FREE), host)


def work_within(budget: Budget) -> None:
    """Say what budget this thread's work has, for as long as the thread lives."""
    _this_thread.budget = budget


def budget_in_force(device: torch.device) -> Budget:
    return getattr(_this_thread, "budget", None) or budget_for(device, None)


def _ranks_on(gpu: torch.device) -> int:
    """How many ranks may be using it. Asking them would make every budget a collective call."""
    if known := ranks_per_gpu():
        return known
    world, gpus = current_world(), torch.cuda.device_count()
    if gpu.index == world.local_rank % gpus:
        return -(-world.local_size // gpus)
    return world.local_size


def parse_size(argument: str, size: int | str) -> int:
    """Bytes from a number or from text. An error names `argument`.

    >>> parse_size("memory_limit", "2GB"), parse_size("memory_limit", "1KiB")
    (2000000000, 1024)
    """
    nbytes = 0
    if isinstance(size, Integral) and not isinstance(size, bool):
        nbytes = int(size)
    elif isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        nbytes = int(float(match[1]) * _UNITS[(match[2] or "").lower()])
    if nbytes <= 0:
        raise HeadraceError(f"{argument}={size!r} is not a size. Give bytes, or text such as '2GB'.")
    return nbytes


def format_size(nbytes: float) -> str:
    for unit in ("t", "g", "m", "k"):
        if nbytes >= _UNITS[unit]:
            return f"{nbytes / _UNITS[unit]:.1f}{unit.upper()}B"
    return f"{nbytes:.0f}B"
