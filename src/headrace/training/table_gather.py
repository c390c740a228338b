"""Gathering the gradients of the replicated tables from all ranks, with one collective for each table.

NCCL takes only dense tensors of one size. So a rank's message is a matrix as wide as the table: its first
rows hold the bytes of the uses, and the others the values, both padded to those of the rank that has most.
Every rank gets the same, and its update gives equal bits for equal inputs, so the copies cannot drift.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.distributed.collectives import all_gather_ints, group_size, start_all_gather
from headrace.distributed.world import current_world
from headrace.kernels.adagrad import RowGradients

# The rows of a message come in multiples of this, which aligns the int32 uses of every rank.
_ROW_MULTIPLE = 8


class _Size(NamedTuple):
    """The size of a table's gradient. It travels as bfloat16 unless that of some rank `is_wider`."""

    uses: int
    values: int
    is_wider: int

    @classmethod
    def of(cls, gradients: RowGradients) -> "_Size":
        rows, values, _ = gradients
        return cls(len(rows), len(values), len(values) > 0 and values.dtype != torch.bfloat16)


class OwnGradients(NamedTuple):
    """A rank's gradient of one table. It may have the `message` for when no other rank's is larger."""

    gradients: RowGradients
    message: Tensor | None


class Gathered(NamedTuple):
    """Every rank's messages. Those with equal `place` have equal shapes and addresses."""

    messages: dict[str, tuple[Tensor, int]]
    """For each table that some rank has used, the stack of its messages, and the uses in each."""
    place: Hashable

    def gradients(self) -> dict[str, RowGradients]:
        """The uses on all ranks, in the order of the ranks."""

        def unpacked(stack: Tensor, uses: int) -> RowGradients:
            numbers = stack.flatten(1).view(torch.int32)[:, : 2 * uses].unflatten(1, (2, uses))
            rows, sources = numbers.transpose(0, 1).contiguous().flatten(1)
            return RowGradients(rows, stack.flatten(0, 1), sources)

        return {name: unpacked(*each) for name, each in self.messages.items()}


class TableGather:
    """The gathering of each step, for the tables in `dtypes`. A result lasts until the next one starts."""

    def __init__(self, dtypes: Mapping[str, torch.dtype]) -> None:
        self._dtypes = dtypes
        self._buffers: dict[str, Tensor] = {}
        self._stacks: dict[str, Tensor] = {}

    def prepared(self, gradients: Mapping[str, RowGradients]) -> dict[str, OwnGradients]:
        """The part that needs no other rank, which a CUDA graph can hold."""

        def own(each: RowGradients, dtype: torch.dtype) -> OwnGradients:
            return OwnGradients(each, _message(each, _Size.of(each), dtype) if each.values.is_cuda else None)

        return {name: own(gradients[name], dtype) for name, dtype in self._dtypes.items()}

    def start(self, own: Mapping[str, OwnGradients]) -> Callable[[], Gathered]:
        """The result waits for the other ranks' messages.

        The hosts know the sizes, and tell each other while the devices still compute the values.
        """
        if not own:
            return lambda: Gathered({}, ())
        gradients = {name: _compacted(each.gradients, self._dtypes[name]) for name, each in own.items()}
        sizes = list(map(_Size.of, gradients.values()))
        largest = [_Size(*each) for each in all_gather_ints(sizes).max(0).tolist()]
        messages, waits = {}, []
        for (name, (_, message)), size, padded in zip(own.items(), sizes, largest, strict=True):
            if padded.uses:
                if message is None or size != padded:
                    message = _message(gradients[name], padded, self._dtypes[name])
                messages[name] = (stack := self._stack(name, message)), padded.uses
                waits.append(start_all_gather(message, stack))

        def gathered() -> Gathered:
            for wait in waits:
                wait()
            return Gathered(messages, (*largest, *(stack.data_ptr() for stack, _ in messages.values())))

        return gathered

    def _stack(self, name: str, message: Tensor) -> Tensor:
        """Room for the messages of all ranks. It moves only when it must grow."""
        last = self._stacks.get(name)
        if last is None or last.shape[1:] != message.shape or last.dtype != message.dtype:
            nbytes = group_size() * message.nbytes
            if name not in self._buffers or len(self._buffers[name]) < nbytes:
                self._buffers[name] = message.new_empty(nbytes, dtype=torch.uint8)
            self._stacks[name] = self._buffers[name][:nbytes].view(message.dtype).view(-1, *message.shape)
        return self._stacks[name]


def _compacted(gradients: RowGradients, dtype: torch.dtype) -> RowGradients:
    """On the CPU, with each row once. For a GPU the host would have to wait, to learn how many those are."""
    if gradients.values.is_cuda:
        return gradients
    rows, values = gradients.expanded(dtype)
    distinct, slots = rows.unique(return_inverse=True)
    return RowGradients(
        distinct, values.new_zeros(len(distinct), values.shape[1]).index_add_(0, slots, values)
    )


def _message(own: RowGradients, size: _Size, dtype: torch.dtype) -> Tensor:
    """Its sources count the rows of all the ranks' messages, end to end. No use points at the padding."""
    rows, values, sources = own
    dtype, width = dtype if size.is_wider else torch.bfloat16, values.shape[1]
    first_value = -(-2 * size.uses * torch.int32.itemsize // (width * dtype.itemsize))
    length = ((first_value + size.values) // _ROW_MULTIPLE + 1) * _ROW_MULTIPLE
    message = values.new_empty(length, width, dtype=dtype)
    message[first_value : first_value + len(values)] = values
    uses = message.view(-1).view(torch.int32)[: 2 * size.uses].view(2, size.uses)
    uses[:, len(rows) :] = -1
    uses[0, : len(rows)] = rows
    places = torch.arange(len(rows), device=rows.device) if sources is None else sources
    uses[1, : len(rows)] = places + (current_world().rank * length + first_value)
    return message
