"""Which task and layout a model gets."""

import torch
from torch import nn

from headrace.errors import HeadraceError
from headrace.tasks.family import Task
from headrace.tasks.registry import family_of
from headrace.training.parallel.parallelism import Parallelism
from headrace.training.parallel.replicated import Replicated
from headrace.training.parallel.sharding import Sharded, shard, sharded_embedding


def task_for(model: nn.Module, device: torch.device, evaluation: object) -> Task:
    return family_of(model).task(model, device, evaluation)


def layout_for(model: nn.Module, device: torch.device, *, shard_tables: bool) -> Parallelism:
    """It moves the model to `device`."""
    if shard_tables:
        shard(model, device)
    if (embedding := sharded_embedding(model)) is not None:
        return Sharded(model, embedding)
    if any(weight.is_meta for weight in model.parameters()):
        raise HeadraceError(
            "The model has weights on the meta device, which hold no values. For a table made with "
            "table_device='meta', pass shard_tables=True."
        )
    return Replicated(model, device)
