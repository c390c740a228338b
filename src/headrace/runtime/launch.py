"""Starting a rank: binding its device, and joining the process group."""

import os
from dataclasses import dataclass

import torch
import torch.distributed as dist

from headrace.distributed.exits import leave_after_success
from headrace.distributed.ranks import NO_LAUNCHER, connection_errors, leave_group, on_every_rank
from headrace.distributed.world import adopt_srun_tasks, current_world, launched_by_torchrun
from headrace.errors import HeadraceError
from headrace.runtime.device import DeviceLike, bind_device, resolve_device


@dataclass(frozen=True)
class Rank:
    """What `init` returns: this process's device, its rank, and the number of ranks."""

    device: torch.device
    rank: int
    world_size: int


def init(*, device: DeviceLike = None, backend: str | None = None) -> Rank:
    """Bind this rank's device for PyTorch and CuPy, and start the process group under torchrun or srun.

    `backend` is by default NCCL if every rank has a GPU of its own, and else Gloo.
    It is harmless in a plain process, and when a process group already exists.
    """
    resolved = resolve_device(device)
    if backend == "nccl" and resolved.type == "cpu":
        raise HeadraceError("backend='nccl' needs a GPU, but the device is the CPU. Use 'gloo'.")
    if backend not in (None, "nccl", "gloo"):
        raise HeadraceError(
            f"backend={backend!r} is unknown. Use 'nccl' or 'gloo', or start the process group yourself."
        )
    bind_device(resolved)
    if not dist.is_initialized():
        adopt_srun_tasks()
    if launched_by_torchrun() and not dist.is_initialized():
        backend = backend or _default_backend(resolved)
        with connection_errors():
            dist.init_process_group(backend, device_id=resolved if backend == "nccl" else None)
        leave_after_success(leave_group)
    world = current_world()
    return Rank(resolved, world.rank, world.size)


def join_ranks(device: DeviceLike) -> torch.device:
    """`init` where there are ranks. A plain process keeps its current device."""
    if launched_by_torchrun():
        return init(device=device).device
    if current_world().size > 1 and not dist.is_initialized():
        raise HeadraceError(NO_LAUNCHER)
    return resolve_device(device)


def _default_backend(device: torch.device) -> str:
    """NCCL refuses two ranks on one GPU. An index cannot tell: a launcher may show each rank only its own."""
    if device.type == "cpu":
        return "gloo"
    # Ranks that each have an NCCL_HOSTID pose as machines, and NCCL then lets them share a GPU.
    host = os.environ.get("NCCL_HOSTID")
    gpus = on_every_rank(lambda: (host, str(torch.cuda.get_device_properties(device).uuid)))
    return "nccl" if len(set(gpus)) == len(gpus) else "gloo"
