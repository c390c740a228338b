"""A batch's sessions as one run of tokens, with no padding between them.

    lists     [a b c] [] [d e f g h]        with a limit of 3
    tokens     a b c | d e | f g h | . . .  segments, cut from each session's end, and then dead tokens

Every shape follows from the number of values and rows, so the host never waits for the device.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from headrace.errors import HeadraceError
from headrace.loader import Batch, Ragged

# The fused attention kernels need the rows of a mask to be aligned.
_ALIGNMENT = 16


def block_size(limit: int) -> int:
    return -(-limit // _ALIGNMENT) * _ALIGNMENT


class Sessions:
    """The events of a batch, numbered from 0. Event `size` stands for none, and its values are zeros."""

    def __init__(self, batch: Batch, item: str) -> None:
        self.batch, self.rows, self._item = batch, batch.num_rows, item
        lists = batch[item]
        self._places: Tensor | None = None
        if isinstance(lists, Ragged):
            self.size, self.offsets = len(lists.values), lists.offsets
            self.ids = pad(lists.values.long(), (0, 2))
        elif lists.dim() == 2:  # Padded lists, whose padding is dropped here.
            self.size, is_event = lists.numel(), lists != 0
            self.offsets = pad(is_event.sum(1).cumsum(0), (1, 0))
            self._places = places_of_true(is_event.flatten(), self.size + 2)
            self.ids = pad(lists.flatten().long(), (0, 1))[self._places]
        else:
            raise HeadraceError(f"Column {item!r} must have a list of item ids in each row. Use ops.Groupby.")
        self.starts, self.lengths = self.offsets[:-1], self.offsets.diff()

    def values(self, name: str, events: Tensor) -> Tensor:
        """What another list column holds for these events."""
        lists = self.batch[name]
        is_ragged = isinstance(lists, Ragged)
        values: Tensor = lists.values if is_ragged else lists.flatten(0, min(1, lists.dim() - 1))
        if len(values) != self.size or is_ragged != (self._places is None):
            raise HeadraceError(
                f"Column {name!r} does not have one value for each item of {self._item!r}. Slice and pad "
                "both alike or, if it describes the whole session, tag it 'context'."
            )
        values = torch.cat([values, values.new_zeros(1, *values.shape[1:])])
        return values[events if self._places is None else self._places[events]]

    def totals(self, per_event: Tensor) -> Tensor:
        """Each session's sum."""
        return pad(per_event.cumsum(0), (1, 0))[self.offsets].diff()


@dataclass(frozen=True)
class Tokens:
    """Tensors with an entry for each token. A dead token is a segment of its own, in row `len(ends)`.

    Attributes:
        index: 0, 1, 2 and so on, up to a whole number of blocks.
        events: The event that a token shows.
        first: The first token of its segment.
        last: The last one.
        from_end: How many events follow it in its segment.
        ends: For each row, the end of its tokens.
        limit: No segment is longer.
        block: At least `limit`.
        segments: There are no more segments than this, dead ones aside.
        order: If given, a token may see only those whose order is not above its own.
    """

    index: Tensor
    events: Tensor
    rows: Tensor
    is_live: Tensor
    first: Tensor
    last: Tensor
    from_end: Tensor
    ends: Tensor
    limit: int
    block: int
    segments: int
    order: Tensor | None = None

    def __len__(self) -> int:
        return len(self.index)

    @cached_property
    def is_final(self) -> Tensor:
        """Whether a token is the last of a segment."""
        return self.is_live & (self.index == self.last)

    def doubled(self, order: Tensor) -> "Tokens":
        """Every token twice in a row, at one position."""
        events, rows, first, last, from_end = _twice(
            torch.stack([self.events, self.rows, 2 * self.first, 2 * self.last + 1, self.from_end])
        )
        index = torch.arange(2 * len(self), device=order.device)
        sizes = 2 * self.limit, 2 * self.block, self.segments
        return Tokens(
            index, events, rows, _twice(self.is_live), first, last, from_end, 2 * self.ends, *sizes, order
        )


def pack(
    sessions: Sessions, limit: int, *, drop_last: bool = False, add_slot: bool = False, latest: bool = False
) -> Tokens:
    """Lay sessions out in segments of at most `limit` tokens.

    Args:
        drop_last: Leave out each session's last event.
        add_slot: End each session with a token that shows no event.
        latest: Keep only each session's last segment.
    """
    lengths = (sessions.lengths - 1).clamp_(min=0) if drop_last else sessions.lengths
    size, segments = sessions.size, sessions.rows + sessions.size // limit
    if add_slot:
        lengths, size = lengths + 1, size + sessions.rows
    stops = sessions.starts + lengths
    if latest:
        lengths, size, segments = lengths.clamp(max=limit), min(size, sessions.rows * limit), sessions.rows
    ends, block = lengths.cumsum(0), block_size(limit)

    index = torch.arange(max(1, -(-size // block)) * block, device=ends.device)
    rows = torch.searchsorted(ends, index, right=True)
    is_live = rows < sessions.rows
    final, start, shift = pad(torch.stack([ends - 1, ends - lengths, stops - ends]), (0, 1))[:, rows]
    from_end = (final - index).clamp_(min=0).remainder_(limit)
    last = index + from_end
    first = torch.maximum(last - (limit - 1), start).where(is_live, index)
    events = (index + shift).masked_fill_(index >= final if add_slot else ~is_live, sessions.size)
    return Tokens(index, events, rows, is_live, first, last, from_end, ends, limit, block, segments)


def places_of_true(flags: Tensor, size: int) -> Tensor:
    """Like `nonzero`, but filled up to `size` with `len(flags)`."""
    return torch.searchsorted(flags.cumsum(0), torch.arange(1, size + 1, device=flags.device))


def _twice(values: Tensor) -> Tensor:
    return torch.stack([values, values], -1).flatten(-2)
