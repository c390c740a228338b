"""Starting a rank, and the little that ranks must tell each other outside of training."""

import atexit
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from headrace.errors import HeadraceError
from headrace.runtime.device import DeviceLike, bind_device, resolve_device
from headrace.runtime.world import current_world, launched_by_torchrun, restart_count

Result = TypeVar("Result")

# A rank may wait here while another reads or writes a whole dataset.
_PATIENCE = timedelta(hours=24)
_NO_LAUNCHER = "RANK is set but MASTER_ADDR is not. Start the job with torchrun, or unset RANK."


@dataclass(frozen=True)
class Rank:
    device: torch.device
    rank: int
    world_size: int


def init(*, device: DeviceLike = None, backend: str | None = None) -> Rank:
    """Bind this rank's device for PyTorch and CuPy, and start the process group under torchrun.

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
    if launched_by_torchrun() and not dist.is_initialized():
        backend = backend or _default_backend(resolved)
        dist.init_process_group(backend, device_id=resolved if backend == "nccl" else None)
        atexit.register(_leave_group)
    world = current_world()
    return Rank(resolved, world.rank, world.size)


def join_ranks(device: DeviceLike) -> torch.device:
    """`init` where there are ranks. A plain process keeps its current device."""
    if launched_by_torchrun():
        return init(device=device).device
    if current_world().size > 1 and not dist.is_initialized():
        raise HeadraceError(_NO_LAUNCHER)
    return resolve_device(device)


def _default_backend(device: torch.device) -> str:
    """NCCL refuses two ranks on one GPU. An index cannot tell: a launcher may show each rank only its own."""
    if device.type == "cpu":
        return "gloo"
    gpus = on_every_rank(lambda: str(torch.cuda.get_device_properties(device).uuid))
    return "nccl" if len(set(gpus)) == len(gpus) else "gloo"


def _leave_group() -> None:
    _group_beside.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()


def on_every_rank(work: Callable[[], Result]) -> list[Result]:
    """Run `work` here, and return the results of all ranks. If one fails, all raise and none waits."""
    if current_world().size == 1:
        return [work()]
    # Joining first lets the others see that this rank died, if it does.
    group = _host_group()
    try:
        payload = pickle.dumps((None, work()))
    except Exception as error:
        _all_gather(group, pickle.dumps((str(error) or type(error).__name__, None)))
        raise
    outcomes = _all_gather(group, payload)
    for rank, (failure, _) in enumerate(outcomes):
        if failure:
            raise HeadraceError(f"Rank {rank} failed: {failure}")
    return [result for _, result in outcomes]


def on_first_rank(work: Callable[[], object]) -> None:
    """The others wait for it, and raise if it fails."""
    is_first = current_world().rank == 0

    def work_if_first() -> None:
        if is_first:
            work()

    on_every_rank(work_if_first)


def check_same_on_every_rank(what: str, describe: Callable[[], object]) -> None:
    if current_world().size > 1:
        first, *others = on_every_rank(describe)
        if differing := [rank for rank, other in enumerate(others, 1) if other != first]:
            raise HeadraceError(
                f"Ranks 0 and {differing[0]} were given different {what}. "
                "Give every rank the same: Headrace divides the rows itself."
            )


def numbers_of_ranks(number: int) -> list[int]:
    """Every rank's number. It goes from host to host, so no GPU is waited for."""
    if current_world().size == 1:
        return [number]
    return [int(each) for each in _exchange(_host_group(), torch.tensor([number], device="cpu"))]


def _host_group() -> Any:
    return _group_beside(dist.group.WORLD) if dist.is_initialized() else _private_group()


@cache
def _group_beside(default_group: object) -> Any:
    return dist.new_group(backend="gloo", timeout=_PATIENCE)


@cache
def _private_group() -> Any:
    """A group that leaves the caller free to start the default one later."""
    if not launched_by_torchrun():
        raise HeadraceError(_NO_LAUNCHER)
    store, rank, size = next(rendezvous("env://", timeout=_PATIENCE))
    own_keys = dist.PrefixStore(f"headrace/{restart_count()}", store)  # type: ignore[attr-defined]
    return dist.ProcessGroupGloo(own_keys, rank, size, _PATIENCE)


def _all_gather(group: Any, payload: bytes) -> list[Any]:
    """What each rank pickled."""
    padded = bytearray(payload.ljust(max(numbers_of_ranks(len(payload)))))
    received = _exchange(group, torch.frombuffer(padded, dtype=torch.uint8))
    return [pickle.loads(tensor.numpy().data) for tensor in received]


def _exchange(group: Any, tensor: torch.Tensor) -> list[torch.Tensor]:
    received = [torch.empty_like(tensor) for _ in range(group.size())]
    group.allgather([received], [tensor]).wait()
    return received
