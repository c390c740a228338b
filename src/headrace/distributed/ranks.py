"""Collectives of Python objects between the ranks' hosts. In a plain process each just runs its work."""

import math
import os
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch.distributed.rendezvous import rendezvous

from headrace.distributed.world import current_world, launched_by_torchrun, restart_count
from headrace.errors import HeadraceError

Result = TypeVar("Result")

# A rank may wait here while another reads or writes a whole dataset.
_PATIENCE = timedelta(hours=24)
NO_LAUNCHER = "RANK is set but MASTER_ADDR is not. Start the job with torchrun, or unset RANK."

_is_forked_from_rank = False


def _note_fork() -> None:
    """A child has its parent's sockets but not the threads behind them, so a collective there would hang."""
    global _is_forked_from_rank
    _is_forked_from_rank |= dist.is_initialized() or _private_group.cache_info().currsize > 0


os.register_at_fork(after_in_child=_note_fork)


def leave_group() -> None:
    _group_beside.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()


@contextmanager
def connection_errors() -> Iterator[None]:
    """Around the start of a group. Gloo listens where the host's name points, which others may not reach."""
    try:
        yield
    except RuntimeError as error:
        if "gloo" not in str(error).lower():
            raise
        raise HeadraceError(
            f"The ranks could not connect to each other: {error}. Unless another rank has failed, set "
            "GLOO_SOCKET_IFNAME to the network interface that joins the machines, or to lo on one machine."
        ) from error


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


def from_first_rank(work: Callable[[], Result]) -> Result:
    """Run `work` on rank 0, and give every rank its result."""
    is_first = current_world().rank == 0
    return on_every_rank(lambda: [work()] if is_first else [])[0][0]


def check_same_on_every_rank(what: str, describe: Callable[[], object]) -> None:
    """Stop every rank unless `describe` gives all of them the same. `what` is a plural, such as "datasets".

    Let it give a dict of facts by name, and the error names the one that differs. Floats may differ in
    their last digits, as those computed on unlike devices do.
    """
    if current_world().size == 1:
        return
    (first_what, first), *others = on_every_rank(lambda: (what, describe()))
    for rank, (other_what, other) in enumerate(others, 1):
        if other_what != first_what:
            raise HeadraceError(
                f"Rank 0 came to compare {first_what} while rank {rank} came to compare {other_what}. "
                "Let every rank make the same calls, in the same order."
            )
        if (difference := _difference(first, other, rank)) is not None:
            raise HeadraceError(
                f"Ranks 0 and {rank} were given different {what}{difference}. "
                "Give every rank the same: Headrace divides the rows itself."
            )


def _difference(first: object, other: object, rank: int) -> str | None:
    if not (isinstance(first, Mapping) and isinstance(other, Mapping)):
        return None if _are_equal(first, other) else ""
    for name in {**first, **other}:
        if name not in first or name not in other or not _are_equal(first[name], other[name]):
            here, there = (f"{facts[name]!r:.200}" if name in facts else "absent" for facts in (first, other))
            return f": {name} is {here} on rank 0, but {there} on rank {rank}"
    return None


def _are_equal(first: object, other: object) -> bool:
    if isinstance(first, float) and isinstance(other, float):
        return math.isclose(first, other, rel_tol=1e-6, abs_tol=1e-9) or (
            math.isnan(first) and math.isnan(other)
        )
    if isinstance(first, list | tuple) and isinstance(other, list | tuple):
        return len(first) == len(other) and all(map(_are_equal, first, other))
    return first == other


def all_gather_int(number: int) -> list[int]:
    """Every rank's number. It goes from host to host, so no GPU is waited for."""
    if current_world().size == 1:
        return [number]
    return [int(each) for each in _exchange(_host_group(), torch.tensor([number], device="cpu"))]


def all_to_all_bytes(sent: Sequence[bytes], expected: Sequence[int]) -> list[memoryview]:
    """Send each rank its bytes, from host to host, and receive the `expected` number from each."""
    # A spare byte, since an empty buffer cannot become a tensor.
    source = torch.frombuffer(bytearray().join([*sent, b"\0"]), dtype=torch.uint8)[:-1]
    target = torch.empty(sum(expected), dtype=torch.uint8, device="cpu")
    _host_group().alltoall_base(target, source, list(expected), list(map(len, sent))).wait()
    return [part.numpy().data for part in target.split(list(expected))]


def all_to_all_rows(sent: NDArray[np.int64]) -> NDArray[np.int64]:
    """Send each rank its row, from host to host, and receive one from each. It costs least of these calls."""
    received = np.empty_like(sent)
    _host_group().alltoall_base(torch.from_numpy(received), torch.from_numpy(sent), [], []).wait()
    return received


def _host_group() -> Any:
    if _is_forked_from_rank:
        raise HeadraceError(
            "This process was forked from one of torchrun's ranks, and cannot work with the other ranks. "
            "Make this call in the rank itself, or give it a frame, which one process handles alone."
        )
    with connection_errors():
        return _group_beside(dist.group.WORLD) if dist.is_initialized() else _private_group()


@cache
def _group_beside(default_group: object) -> Any:
    return dist.new_group(backend="gloo", timeout=_PATIENCE)


@cache
def _private_group() -> Any:
    """A group that leaves the caller free to start the default one later."""
    if not launched_by_torchrun():
        raise HeadraceError(NO_LAUNCHER)
    store, rank, size = next(rendezvous("env://", timeout=_PATIENCE))
    own_keys = dist.PrefixStore(f"headrace/{restart_count()}", store)  # type: ignore[attr-defined]
    return dist.ProcessGroupGloo(own_keys, rank, size, _PATIENCE)


def _all_gather(group: Any, payload: bytes) -> list[Any]:
    """What each rank pickled."""
    padded = bytearray(payload.ljust(max(all_gather_int(len(payload)))))
    received = _exchange(group, torch.frombuffer(padded, dtype=torch.uint8))
    return [pickle.loads(tensor.numpy().data) for tensor in received]


def _exchange(group: Any, tensor: torch.Tensor) -> list[torch.Tensor]:
    received = [torch.empty_like(tensor) for _ in range(group.size())]
    group.allgather([received], [tensor]).wait()
    return received
