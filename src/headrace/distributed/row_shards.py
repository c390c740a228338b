"""A table that is divided among the ranks by rows, and the lookup of any rank's rows in it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.distributed.collectives import all_to_all, exchange_counts

# No table has so many rows, so an id beyond its end stays with one rank, which refuses it.
_ROW_BITS = 40


@dataclass(frozen=True)
class RowShard:
    """One rank's part of a table of `rows` rows: `table[rank::ranks]`.

    Frequent ids are small, so this spreads the lookups evenly, where blocks of rows would not.

    >>> list(RowShard(rows=8, rank=1, ranks=3).own)
    [1, 4, 7]
    """

    rows: int
    rank: int
    ranks: int

    @property
    def own(self) -> range:
        return range(self.rank, self.rows, self.ranks)

    def within(self, rows: range) -> tuple[slice, slice]:
        """Where this rank's part of some consecutive rows lies among them, and where in its shard."""
        start, stop = (len(range(self.rank, end, self.ranks)) for end in (rows.start, rows.stop))
        return slice((self.rank - rows.start) % self.ranks, None, self.ranks), slice(start, stop)

    def own_ids(self, rows: range, at_once: int, device: torch.device) -> Iterator[tuple[Tensor, slice]]:
        """This rank's ids among `rows` and their places in its shard, in as many parts on every rank."""
        for block in blocks_of(rows, at_once * self.ranks):
            among, places = self.within(block)
            yield torch.arange(block.start, block.stop, device=device)[among].contiguous(), places

    def places_of(self, ids: Tensor) -> Tensor:
        """Each id's place in this rank's shard, or a negative number if it has none."""
        return torch.where(ids % self.ranks == self.rank, ids // self.ranks, -1)

    def look_up(self, read: Callable[[Tensor], Tensor], ids: Tensor) -> Tensor:
        """The rows of int64 `ids`, where `read` gives a rank's own rows by their places in its shard.

        Every rank calls it, with ids of its own or none. A row travels once however often a rank asks for it,
        and its gradient goes back the same way, so `read`'s backward pass gets that of all ranks.
        """
        keys = (ids % self.ranks << _ROW_BITS) + ids // self.ranks
        distinct, uses = keys.flatten().unique(return_inverse=True)
        bounds = torch.arange(self.ranks + 1, device=ids.device) << _ROW_BITS
        wanted = torch.searchsorted(distinct, bounds).diff().tolist()
        asked = exchange_counts(wanted, f"a lookup among {self.rows} rows")
        places = all_to_all(distinct & (1 << _ROW_BITS) - 1, wanted, asked)
        found = all_to_all(read(places), asked, wanted)
        return found.index_select(0, uses).view(*ids.shape, *found.shape[1:])


def blocks_of(rows: range, size: int) -> Iterator[range]:
    return (rows[start : start + size] for start in range(0, len(rows), size))
