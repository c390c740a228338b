"""From a model with one table to a model whose columns are spread over the ranks."""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn

from headrace.distributed.ranks import check_same_on_every_rank
from headrace.errors import HeadraceError
from headrace.models.embeddings import FusedEmbedding
from headrace.models.ranking.base import TABLE
from headrace.models.scoring import unwrapped
from headrace.tasks.registry import family_of
from headrace.training.parallel.sharding.embedding import ShardedEmbedding, run_name
from headrace.training.parallel.sharding.gathering import joined_columns
from headrace.training.parallel.sharding.tables import require_torchrec
from headrace.training.randomness import seeded

_BLOCK_ROWS = 2**18


def shard(model: nn.Module, device: torch.device) -> None:
    """Divide the model's table among the ranks, and move the rest to `device`. Every rank calls it.

    A table on the meta device is never made whole. Without a process group there is one rank, which holds it.
    """
    if not family_of(model).can_shard or unwrapped(model) is not model:
        raise HeadraceError(
            f"shard_tables works for hr.models.DLRM and hr.models.DCN, not for {type(model).__name__}. "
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
    return rest | {TABLE: joined_columns(embedding, columns)}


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
    for block in rows.split(_BLOCK_ROWS):
        block.copy_(whole.shape.initialise(block.new_empty(block.shape)))
