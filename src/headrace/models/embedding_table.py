"""What all embedding tables share: each is whole, or is one rank's shard of a table divided by rows."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import replace
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from headrace.distributed.row_shards import RowShard, blocks_of
from headrace.errors import HeadraceError
from headrace.runtime.device import DeviceLike, resolve_device
from headrace.runtime.setting import Setting

ROWS_AT_ONCE = 2**15
"""The most rows of a sharded table that are drawn, moved or scored in one piece."""

_device: ContextVar[torch.device | None] = ContextVar("table_device", default=None)


@runtime_checkable
class EmbeddingTable(Protocol):
    """A module with a row of `holder.weight` for each id. With a `shard`, it has only this rank's rows.

    It is no base class, since the fingerprint of a user's model covers the bases of its modules.
    """

    shard: RowShard | None

    @property
    def holder(self) -> nn.Module: ...

    def initialise(self, rows: Tensor, first: int) -> Tensor:
        """Draw the first values of the rows from `first` on, in place."""


def tables_of(model: nn.Module) -> dict[str, EmbeddingTable]:
    """Its tables, by the names of their weights in its `state_dict`."""
    names = {module: name for name, module in model.named_modules()}
    return {f"{names[each.holder]}.weight": each for each in names if isinstance(each, EmbeddingTable)}


def shards_of(model: nn.Module) -> dict[str, RowShard]:
    """Likewise, the shards of those that are sharded."""
    return {name: table.shard for name, table in tables_of(model).items() if table.shard is not None}


def check_is_whole(model: nn.Module, purpose: str) -> None:
    if shards_of(model):
        raise HeadraceError(
            f"{purpose} needs all the items on one device, and the tables of this {type(model).__name__} are "
            "sharded. Save it, and load that folder without shard_tables."
        )


def tables_on(device: DeviceLike) -> AbstractContextManager[None]:
    """Have the tables that are built within it made on `device`. On "meta" they hold nothing yet."""
    if device is None:
        return nullcontext()
    return Setting(_device, torch.device("meta") if str(device) == "meta" else resolve_device(device))


def new_rows(table: EmbeddingTable, count: int, length: int) -> Tensor:
    """All the rows of a new table, on the device that `tables_on` has chosen."""
    rows = torch.empty(count, length, device=_device.get())
    # Drawing on the meta device imports torch._dynamo, which takes a second.
    return rows if rows.is_meta else table.initialise(rows, 0)


def replace_rows(table: EmbeddingTable, rows: Tensor) -> None:
    holder = table.holder
    holder.weight = nn.Parameter(rows, holder.get_parameter("weight").requires_grad)
    if isinstance(holder, nn.Embedding):
        holder.num_embeddings = len(rows)


@torch.no_grad()
def keep_shard(
    table: EmbeddingTable, shard: RowShard, device: torch.device, read: Callable[[range], Tensor] | None
) -> None:
    """Leave the table the rows of `shard`, on `device`. `read` gives any block of the whole.

    Without it they are drawn. Each rank draws every block, so no row depends on the number of ranks.
    """
    old = table.holder.get_parameter("weight")
    own = torch.empty(len(shard.own), old.shape[1], dtype=old.dtype, device=device)
    for block in blocks_of(range(shard.rows), ROWS_AT_ONCE):
        rows = read(block) if read else table.initialise(own.new_empty(len(block), own.shape[1]), block.start)
        among, places = shard.within(block)
        own[places] = rows[among]
    replace_rows(table, own)
    table.shard = shard if shard.ranks > 1 else None


@torch.no_grad()
def grow_shard(table: EmbeddingTable, rows: int, moves: Iterable[tuple[range, int]]) -> None:
    """Grow a sharded table to `rows`, with each run of old rows at a new start. Every rank calls it."""
    assert table.shard is not None
    old, old_shard, shard = table.holder.get_parameter("weight"), table.shard, replace(table.shard, rows=rows)
    keep_shard(table, shard, old.device, None)
    weight = table.holder.get_parameter("weight")
    for run, start in moves:
        for ids, places in shard.own_ids(range(start, start + len(run)), ROWS_AT_ONCE, old.device):
            weight[places] = old_shard.look_up(old.__getitem__, ids + (run.start - start))
