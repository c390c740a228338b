"""The Trainer's view of a sharded model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor, nn

from headrace.distributed.collectives import broadcast
from headrace.errors import HeadraceError
from headrace.models.ranking.base import TABLE
from headrace.tasks.hyperparameters import Hyperparameters
from headrace.training.parallel.sharding.converting import joined
from headrace.training.parallel.sharding.embedding import ShardedEmbedding, run_name


class Sharded:
    """A Layout. Its checkpoints are those of an unsharded model, so either can resume the other's."""

    def __init__(self, model: nn.Module, embedding: ShardedEmbedding) -> None:
        self.model, self._embedding = model, embedding

    @contextmanager
    def fitting(self, plan: Hyperparameters) -> Iterator[None]:
        if plan.accumulation > 1:
            raise HeadraceError(
                "Sharded tables are updated in every backward pass, so their gradients cannot be "
                f"accumulated. Leave out accumulation={plan.accumulation}, or shard_tables."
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

    def agree(self) -> None:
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
