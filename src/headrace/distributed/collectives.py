"""Collectives of tensors between the ranks of a fit. In a plain process each changes nothing.

Under NCCL none of them makes the host wait for the GPU. Gloo is given copies on the host.
"""

import struct
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from headrace.distributed.ranks import all_gather_int, all_to_all_bytes, all_to_all_rows
from headrace.errors import HeadraceError

_PURPOSE_AND_COUNT = struct.Struct("<Iq")


def group_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_alone() -> bool:
    return group_size() == 1


def on_any_rank(flag: bool) -> bool:
    return any(all_gather_int(int(flag)))


def all_reduce(tensor: Tensor) -> Tensor:
    """The sum over ranks. It may be `tensor` itself, changed."""
    if is_alone():
        return tensor
    sent = _sendable(tensor)
    dist.all_reduce(sent)
    return sent.to(tensor.device)


def start_all_reduce(tensor: Tensor) -> Callable[[], None]:
    """Begin to sum a contiguous tensor over the ranks, in place. Call the result before using it."""
    sent = _sendable(tensor)
    work: Any = dist.all_reduce(sent, async_op=True)

    def wait() -> None:
        work.wait()
        tensor.copy_(sent)  # Nothing is copied if they are the same.

    return wait


def start_all_gather(tensor: Tensor, stack: Tensor) -> Callable[[], None]:
    """Begin to fill `stack` with the ranks' tensors, all of one shape. Call the result before using it."""
    sent = _sendable(tensor)
    received = stack if sent.device == stack.device else torch.empty_like(stack, device=sent.device)
    # PyTorch 2.13 renamed it.
    gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    work: Any = gather(received.flatten(0, 1), sent, async_op=True)

    def wait() -> None:
        work.wait()
        stack.copy_(received)

    return wait


def all_gather_ints(numbers: ArrayLike) -> NDArray[np.int64]:
    """The ranks' arrays, which have one shape, stacked. They go from host to host, in one round."""
    return all_to_all_rows(np.array([numbers] * group_size(), np.int64))


def all_gather(*tensors: Tensor) -> list[list[Tensor]]:
    """For each tensor, that of every rank. They have one length on a rank, which may differ among ranks."""
    if is_alone():
        return [[tensor] for tensor in tensors]
    # A length is known on the host, so the hosts can tell each other while the GPUs go on.
    lengths = all_gather_int(len(tensors[0]))
    return [_gathered(tensor, lengths) for tensor in tensors]


def all_gather_cat(*tensors: Tensor) -> tuple[Tensor, ...]:
    """What `all_gather` gives, end to end."""
    return tuple(torch.cat(parts) for parts in all_gather(*tensors))


def exchange_counts(sent: Sequence[int], purpose: str) -> list[int]:
    """Tell each rank, from host to host, how many rows this one will send it. Give how many each will send.

    Rows that were meant for another `purpose` would give wrong results, so that is refused on every rank.
    """
    own = zlib.crc32(purpose.encode())
    messages = [_PURPOSE_AND_COUNT.pack(own, count) for count in sent]
    received = list(map(_PURPOSE_AND_COUNT.unpack, all_to_all_bytes(messages, list(map(len, messages)))))
    if any(theirs != own for theirs, _ in received):
        raise HeadraceError(
            "The ranks asked different things of a model whose tables are sharded. Let every rank make the "
            "same calls, in the same order and with the same top_k and exclude_seen."
        )
    return [count for _, count in received]


def all_to_all(rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
    """Send each rank so many of the rows, in order, and give those from each. The gradient goes back.

    If the rows have a gradient, every rank's loss must depend on the result, even where that is empty.
    """
    exchanged: Tensor = _AllToAll.apply(rows, sent, received)  # type: ignore[no-untyped-call]
    return exchanged


def broadcast(tensors: Iterable[Tensor]) -> None:
    if is_alone():
        return
    for tensor in tensors:
        sent = _sendable(tensor.detach())
        dist.broadcast(sent, 0)
        tensor.detach().copy_(sent)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        context.counts, source = (received, sent), _sendable(rows)
        target = source.new_empty(sum(received), *source.shape[1:])
        dist.all_to_all_single(target, source, received, sent)
        return target.to(rows.device)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return all_to_all(gradient, *context.counts), None, None


def _gathered(tensor: Tensor, lengths: list[int]) -> list[Tensor]:
    sent, longest = _sendable(tensor), max(lengths)
    if longest == 0:
        return [tensor] * len(lengths)
    if len(sent) < longest:
        sent = torch.cat([sent, sent.new_zeros(longest - len(sent), *sent.shape[1:])])
    parts = [torch.empty_like(sent) for _ in lengths]
    dist.all_gather(parts, sent)
    return [part[:length].to(tensor.device) for part, length in zip(parts, lengths, strict=True)]


def _sendable(tensor: Tensor) -> Tensor:
    # A group that was started without naming a backend has NCCL for GPUs, and says so only here.
    on_gpu = tensor.is_cuda and "cuda:nccl" in dist.get_backend_config()
    return (tensor if on_gpu else tensor.cpu()).contiguous()
