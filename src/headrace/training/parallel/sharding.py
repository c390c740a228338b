"""Sharding by rows: each rank holds, and trains, every n-th row of a model's embedding tables.

`shard` divides the tables, `Sharded` trains them, and `joined` puts them together again for saving.
"""

import logging
import math
import mmap
import os
import tempfile
from collections import Counter
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn

from headrace.distributed.collectives import all_to_all, broadcast, group_size
from headrace.distributed.ranks import check_same_on_every_rank, on_every_rank
from headrace.distributed.row_shards import RowShard, blocks_of
from headrace.distributed.world import current_world, is_later_rank
from headrace.errors import HeadraceError
from headrace.models.embedding_table import ROWS_AT_ONCE, keep_shard, shards_of, tables_of
from headrace.models.next_item.encoders import IdVectors
from headrace.models.next_item.items import ItemVectors
from headrace.models.scoring import unwrapped
from headrace.runtime.device import CPU
from headrace.tasks.registry import family_of
from headrace.training.parallel.replicated import Replicated
from headrace.training.randomness import seeded

_log = logging.getLogger(__name__)

# A lookup takes several collectives, which cost more than summing a small table's gradient does.
_MIN_ROWS_OF_FEATURE = 2**16


class Sharded(Replicated):
    """The Parallelism of a model with sharded tables. All else in it is replicated.

    A lookup's backward pass brings a row's gradients from all ranks to the one that holds it.
    """

    def sharded_rows(self) -> dict[str, int]:
        return {name: each.rows for name, each in shards_of(self.model).items()}


def shard(model: nn.Module, device: torch.device, *, are_alike: bool = False) -> None:
    """Divide the model's tables among the ranks, and move all of it to `device`. Every rank calls it.

    A table on the meta device is drawn, and is never whole. Any other gets rank 0's values, which need not be
    sent if the ranks' models `are_alike`.
    """
    _check_can_shard(model)
    tables = {name: table for name, table in tables_of(model).items() if table.shard is None}
    weights = {name: model.get_parameter(name).detach() for name in tables}
    check_same_on_every_rank(
        "models",
        lambda: {
            f"the table {name!r}": f"{list(weight.shape)}{' on the meta device' * weight.is_meta}"
            for name, weight in weights.items()
        },
    )
    of_items = [each.ids for each in model.modules() if isinstance(each, ItemVectors)]

    def read(weight: Tensor, rows: range) -> Tensor:
        block = weight[rows.start : rows.stop]
        if not are_alike:
            broadcast([block := block.to(device, copy=True)])
        return block

    for name, table in tables.items():
        weight = weights.pop(name)
        is_whole = (
            isinstance(table, IdVectors) and table not in of_items and len(weight) < _MIN_ROWS_OF_FEATURE
        )
        own = RowShard(len(weight), *((0, 1) if is_whole else (current_world().rank, group_size())))
        if weight.is_meta:
            with seeded(int(torch.randint(2**62, (), device="cpu")), device):
                keep_shard(table, own, device, None)
        elif group_size() > 1:
            keep_shard(table, own, device, partial(read, weight))
    model.to(device)


def joined(model: nn.Module, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """On rank 0, the model's `state_dict` as if it were not sharded. Every rank calls it."""
    return dict(state) | {name: _joined_rows(state[name], own) for name, own in shards_of(model).items()}


def warn_of_no_tables(model_class: type) -> None:
    if not is_later_rank():
        _log.warning(
            "%s has no embedding tables for shard_tables (--shard-tables), so each rank holds all of it.",
            model_class.__name__,
        )


def _check_can_shard(model: nn.Module) -> None:
    family, name = family_of(model), type(model).__name__
    if not family.saved_classes or unwrapped(model) is not model:
        raise HeadraceError(
            f"shard_tables works for the models in hr.models, without a wrapper, and not for {name}. "
            "Leave it out, or shard your module with TorchRec itself and feed it Batch.to_torchrec()."
        )
    uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    if tied := [table for table in tables_of(model) if uses[model.get_parameter(table)] > 1]:
        raise HeadraceError(
            f"The table {tied[0]!r} is tied to another weight, and sharding it would part the two. "
            "Untie them, or leave out shard_tables."
        )
    if not family.can_shard:
        warn_of_no_tables(type(model))


def _joined_rows(part: Tensor, shard: RowShard) -> Tensor:
    """On rank 0, the table of which each rank has a `part`. Elsewhere it has no rows."""
    whole = torch.empty(0, *part.shape[1:], dtype=part.dtype, device=CPU)

    def make_room() -> None:
        nonlocal whole
        if shard.rank == 0:
            whole = _mapped((shard.rows, *part.shape[1:]), part.dtype)

    on_every_rank(make_room)
    ranks = range(shard.ranks)
    for block in blocks_of(range(shard.rows), ROWS_AT_ONCE):
        own = part[shard.within(block)[1]]
        among = [RowShard(shard.rows, rank, shard.ranks).within(block)[0] for rank in ranks]
        counts = [len(block[each]) * (shard.rank == 0) for each in among]
        received = all_to_all(own, [len(own) * (rank == 0) for rank in ranks], counts)
        for each, rows in zip(among, received.split(counts), strict=True):
            whole[block.start : block.stop][each] = rows.cpu()
    return whole


def _mapped(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """A tensor in a temporary file, so that no memory has to hold it.

    The file has no name, so it goes with the tensor however the process ends.
    """
    size = math.prod(shape) * dtype.itemsize
    try:
        with tempfile.TemporaryFile() as file:
            # Reserving the room makes a full disk an error here, and not a signal at some later write.
            os.posix_fallocate(file.fileno(), 0, size)
            memory = mmap.mmap(file.fileno(), size)
    except OSError as error:
        raise HeadraceError(
            f"Joining the sharded tables needs {size / 1e9:.1f} GB in {tempfile.gettempdir()}: "
            f"{error.strerror}. Set TMPDIR to a folder on a disk with room."
        ) from error
    return torch.frombuffer(memory, dtype=dtype).view(shape)
