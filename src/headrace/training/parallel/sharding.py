"""Table-wise sharding: each column of a model's embedding table is whole on one rank.

`shard` divides a model's table, `Sharded` trains it, and `joined` puts it together again for saving.
"""

import math
import mmap
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn

from headrace.distributed.collectives import broadcast
from headrace.distributed.ranks import check_same_on_every_rank, on_every_rank
from headrace.errors import HeadraceError
from headrace.models.embeddings import FusedEmbedding
from headrace.models.ranking.base import TABLE
from headrace.models.scoring import unwrapped
from headrace.runtime.device import CPU
from headrace.tasks.hyperparameters import Hyperparameters
from headrace.tasks.registry import family_of
from headrace.training.parallel.sharded_embedding import ShardedEmbedding, require_torchrec, run_name
from headrace.training.randomness import seeded

__all__ = ["TABLE", "Sharded", "joined", "named_runs", "shard", "sharded_embedding"]

_DRAWN_ROWS = 2**18
# The allocator may keep several of the received blocks, so they are small.
_SENT_ROWS = 2**15


class Sharded:
    """The Parallelism of a sharded model.

    Its checkpoints are those of an unsharded model, so either can resume the other's.
    """

    def __init__(self, model: nn.Module, embedding: ShardedEmbedding) -> None:
        self.model, self._embedding = model, embedding

    @contextmanager
    def fitting(self, hyperparameters: Hyperparameters) -> Iterator[None]:
        if hyperparameters.accumulation > 1:
            raise HeadraceError(
                "Sharded tables are updated in every backward pass, so their gradients cannot be "
                f"accumulated. Leave out accumulation={hyperparameters.accumulation}, or shard_tables."
            )
        self._embedding.tables.reset_optimizer()
        try:
            yield
        finally:
            self.set_table_rate(0.0)

    def dense_parameters(self) -> dict[str, nn.Parameter]:
        return {name: each for name, each in self.model.named_parameters() if each.requires_grad}

    def set_table_rate(self, rate: float) -> None:
        self._embedding.tables.set_rate(rate)

    def step_tables(self) -> None:
        """The backward pass has done it."""

    def broadcast_weights(self) -> None:
        broadcast([*self.model.parameters(), *self.model.buffers()])

    def weights(self) -> dict[str, Tensor]:
        return dict(self.model.state_dict())

    def table_state(self) -> dict[str, Tensor]:
        return {run_name(TABLE, name): squares for name, squares in self._embedding.tables.squares.items()}

    def whole(self, parts: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return joined(self.model, parts)

    def own_part(self, whole: Mapping[str, Tensor]) -> dict[str, Tensor]:
        rest, runs = dict(whole), self._embedding.shape.runs
        table = rest.pop(TABLE)
        return rest | {
            run_name(TABLE, name): table[runs[name].start : runs[name].stop]
            for name in self._embedding.tables.rows
        }


def shard(model: nn.Module, device: torch.device) -> None:
    """Divide the model's table among the ranks, and move the rest to `device`. Every rank calls it.

    A table on the meta device is never made whole. Without a process group there is one rank, which holds it.
    """
    if not family_of(model).can_shard or unwrapped(model) is not model:
        raise HeadraceError(
            f"shard_tables works for hr.models.DLRM, DCN and MMoE, not for {type(model).__name__}. "
            "Leave it out, or shard your module with TorchRec itself and feed it Batch.to_torchrec()."
        )
    require_torchrec()
    if isinstance(whole := model.embedding, FusedEmbedding):
        weight, shape = whole.table.weight.detach(), whole.shape
        # Before TorchRec uses up random numbers, which it does for this rank's columns only.
        seed = int(torch.randint(2**62, (), device="cpu")) if weight.is_meta else 0
        if dist.is_initialized():
            check_same_on_every_rank("models", lambda: shape)
            sharded = ShardedEmbedding(shape, whole.pooling, device, learns=whole.table.weight.requires_grad)
            _fill(sharded.tables.rows, whole, seed)
            model.add_module("embedding", sharded)
        elif weight.is_meta:
            weight = torch.empty_like(weight, device=device)
            _fill({name: weight[run.start : run.stop] for name, run in shape.runs.items()}, whole, seed)
            whole.table.weight = nn.Parameter(weight)
    model.to(device)


def sharded_embedding(model: nn.Module) -> ShardedEmbedding | None:
    embedding = getattr(model, "embedding", None)
    return embedding if isinstance(embedding, ShardedEmbedding) else None


def named_runs(model: nn.Module) -> dict[str, Tensor]:
    """This rank's `state_dict`, with a ranking model's table cut by column, whether it is sharded or not."""
    state = dict(model.state_dict())
    if family_of(model).can_shard and TABLE in state and isinstance(model.embedding, FusedEmbedding):
        table = state.pop(TABLE)
        for name, run in model.embedding.shape.runs.items():
            state[run_name(TABLE, name)] = table[run.start : run.stop]
    return state


def joined(model: nn.Module, parts: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """On rank 0, tensors that are named as in the model's `state_dict`, as if it were not sharded.

    Every rank calls it. The columns' parts may be their rows, or their rows' accumulators.
    """
    if (embedding := sharded_embedding(model)) is None:
        return dict(parts)
    rest = dict(parts)
    columns = {name: rest.pop(run_name(TABLE, name)) for name in embedding.tables.rows}
    return rest | {TABLE: _joined_columns(embedding, columns)}


def _fill(columns: Mapping[str, Tensor], whole: FusedEmbedding, first_seed: int) -> None:
    """Copy the columns' rows from `whole` or, if it has no values, draw them."""
    weight = whole.table.weight.detach()
    for index, (name, run) in enumerate(whole.shape.runs.items()):
        if name not in columns:
            continue
        if weight.is_meta:
            # With a seed for each column, its rows do not depend on the rank that draws them.
            with seeded(first_seed + index, columns[name].device):
                _draw(columns[name], whole)
        else:
            columns[name].copy_(weight[run.start : run.stop])


def _draw(rows: Tensor, whole: FusedEmbedding) -> None:
    # PyTorch draws other numbers into a view with gaps between its rows, so these go by way of a copy.
    for block in rows.split(_DRAWN_ROWS):
        block.copy_(whole.shape.initialise(block.new_empty(block.shape)))


def _joined_columns(embedding: ShardedEmbedding, columns: Mapping[str, Tensor]) -> Tensor:
    """On rank 0, the `columns` of all ranks in the order of an unsharded table. Elsewhere it has no rows."""
    rank = dist.get_rank()
    wire = embedding.device if "nccl" in dist.get_backend() else CPU
    # With more ranks than columns, some have none from which to learn the shape.
    row_shape = max(
        on_every_rank(lambda: max((tuple(part.shape[1:]) for part in columns.values()), default=()))
    )
    whole = torch.empty(0, *row_shape, device=CPU)

    def make_room() -> None:
        nonlocal whole
        if rank == 0:
            whole = _mapped((sum(embedding.shape.sizes), *row_shape))

    on_every_rank(make_room)
    for name, run in embedding.shape.runs.items():
        owner = embedding.owners[name]
        for start in range(0, len(run) if rank in (0, owner) else 0, _SENT_ROWS):
            rows = run[start : start + _SENT_ROWS]
            if rank == owner:
                block = columns[name][start : start + len(rows)]
            else:
                block = torch.empty(len(rows), *row_shape, device=wire)
                dist.recv(block, owner)
            if rank == 0:
                whole[rows.start : rows.stop] = block
            else:
                dist.send(block.to(wire).contiguous(), 0)
    return whole


def _mapped(shape: tuple[int, ...]) -> Tensor:
    """A tensor in a temporary file, so that no memory has to hold it.

    The file has no name, so it goes with the tensor however the process ends.
    """
    size = math.prod(shape) * torch.float32.itemsize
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
    return torch.frombuffer(memory, dtype=torch.float32).view(shape)
