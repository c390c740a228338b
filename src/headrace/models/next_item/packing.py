"""A batch's sessions as one run of tokens, with no padding between them.

    lists     [a b c] [] [d e f g h]        with a limit of 3
    tokens     a b c | d e | f g h | . . .  segments, cut from each session's end, and then dead tokens

A body with sliding-window attention needs no cuts: `unsegmented` makes each session one segment.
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


class PackedSessions:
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
        self.starts = self.offsets[:-1]

    @cached_property
    def lengths(self) -> Tensor:
        return self.offsets.diff()

    def values(self, name: str, events: Tensor) -> Tensor:
        """What another list column holds for these events."""
        lists = self.batch[name]
        is_ragged = isinstance(lists, Ragged)
        values: Tensor = lists.values if is_ragged else lists.flatten(0, min(1, lists.dim() - 1))
        if values.shape[0] != self.size or is_ragged != (self._places is None):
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
    """Tensors with an entry for each token. Dead tokens come last, in row `len(ends)`.

    Attributes:
        index: 0, 1, 2 and so on, up to a whole number of blocks.
        events: The event that a token shows.
        first: The first token of its segment.
        ends: For each row, the end of its tokens.
        limit: The most tokens that the body sees at once.
        block: At least `limit`.
        segments: There are no more segments than this, dead ones aside.
        order: If given, each event has two tokens, and one may see only those whose order is not higher.
    """

    index: Tensor
    events: Tensor
    rows: Tensor
    first: Tensor
    ends: Tensor
    limit: int
    block: int
    segments: int
    order: Tensor | None = None

    def __len__(self) -> int:
        return len(self.index)

    @cached_property
    def is_live(self) -> Tensor:
        return self.rows < self.ends.shape[0]

    @cached_property
    def last(self) -> Tensor:
        """The last token of its segment."""
        return torch.searchsorted(self.first, self.first, right=True) - 1

    @property
    def from_end(self) -> Tensor:
        """How many events follow it in its segment."""
        following = self.last - self.index
        return following if self.order is None else following // 2

    @property
    def is_final(self) -> Tensor:
        return self.is_live & (self.index == self.last)

    def doubled(self, order: Tensor) -> "Tokens":
        """Every token twice in a row, at one position."""
        events, rows, first = (_twice(each) for each in (self.events, self.rows, 2 * self.first))
        index = torch.arange(2 * self.index.shape[0], device=order.device)
        sizes = 2 * self.limit, 2 * self.block, self.segments
        return Tokens(index, events, rows, first, 2 * self.ends, *sizes, order)


def unsegmented(sessions: PackedSessions, limit: int) -> Tokens:
    """A token for each event, and a segment for each session, however long."""
    ends, block = sessions.offsets[1:], block_size(limit)
    index, rows = _numbered(sessions.size, block, ends)
    events, first = index.clamp(max=sessions.size), sessions.offsets[rows]
    return Tokens(index, events, rows, first, ends, limit, block, sessions.rows)


def pack(
    sessions: PackedSessions,
    limit: int,
    *,
    drop_last: bool = False,
    add_slot: bool = False,
    latest: bool = False,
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
    index, rows = _numbered(size, block, ends)
    is_dead = rows == sessions.rows
    final, start, shift = pad(torch.stack([ends - 1, ends - lengths, stops - ends]), (0, 1))[:, rows]
    last = index + (final - index).remainder_(limit)
    first = torch.where(is_dead, index, torch.maximum(last - (limit - 1), start))
    events = (index + shift).masked_fill_(index >= final if add_slot else is_dead, sessions.size)
    return Tokens(index, events, rows, first, ends, limit, block, segments)


def places_of_true(flags: Tensor, size: int) -> Tensor:
    """Like `nonzero`, but filled up to `size` with `len(flags)`."""
    return torch.searchsorted(flags.cumsum(0), torch.arange(1, size + 1, device=flags.device))


def _numbered(size: int, block: int, ends: Tensor) -> tuple[Tensor, Tensor]:
    """The index and row of each token, in enough blocks for `size`."""
    # A graph that is traced with several blocks would refuse a batch of one block.
    blocks = size // block + 2 if torch.compiler.is_exporting() else max(1, -(-size // block))
    index = torch.arange(blocks * block, device=ends.device)
    return index, torch.searchsorted(ends, index, right=True)


def _twice(values: Tensor) -> Tensor:
    return torch.stack([values, values], 1).flatten()
