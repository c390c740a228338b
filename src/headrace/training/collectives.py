"""Tensors between the ranks of a fit. In a plain process each function changes nothing.

Under NCCL none of them makes the host wait for the GPU. Gloo is given copies on the host.
"""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor

from headrace.runtime.ranks import numbers_of_ranks


def rank_count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def summed(tensor: Tensor) -> Tensor:
    """The sum over ranks. It may be `tensor` itself, changed."""
    if rank_count() == 1:
        return tensor
    sent = _sendable(tensor)
    dist.all_reduce(sent)
    return sent.to(tensor.device)


def joined(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Each tensor of all ranks, end to end. They have one length on a rank, which may differ among ranks."""
    if rank_count() == 1:
        return tensors
    # A length is known on the host, so the hosts can tell each other while the GPUs go on.
    lengths = numbers_of_ranks(len(tensors[0]))
    return tuple(_joined(tensor, lengths) for tensor in tensors)


def take_from_first_rank(tensors: Iterable[Tensor]) -> None:
    if rank_count() == 1:
        return
    for tensor in tensors:
        sent = _sendable(tensor.detach())
        dist.broadcast(sent, 0)
        tensor.detach().copy_(sent)


def _joined(tensor: Tensor, lengths: list[int]) -> Tensor:
    sent, longest = _sendable(tensor), max(lengths)
    if longest == 0:
        return tensor
    if len(sent) < longest:
        sent = torch.cat([sent, sent.new_zeros(longest - len(sent), *sent.shape[1:])])
    parts = sent.new_empty(len(lengths), *sent.shape).unbind()
    dist.all_gather(list(parts), sent)
    return torch.cat([part[:length] for part, length in zip(parts, lengths, strict=True)]).to(tensor.device)


def _sendable(tensor: Tensor) -> Tensor:
    return (tensor if "nccl" in dist.get_backend() else tensor.cpu()).contiguous()
