"""Data parallelism: every rank has the whole model, and ranks exchange the table rows that a step touches."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from headrace.distributed.collectives import broadcast
from headrace.kernels.adagrad import RowGradients, sum_of_gradients
from headrace.models.embeddings import FusedEmbedding
from headrace.models.next_item.encoders import IdVectors
from headrace.tasks.hyperparameters import Hyperparameters
from headrace.training.optimisers import RowAdagrad


class Replicated:
    """The Parallelism of a model that is whole on every rank.

    Its tables are those of the ranking models, and any embedding with `sparse=True`.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.model = model.to(device)
        self._rate = torch.zeros((), dtype=torch.float32, device=device)
        self._tables: dict[str, tuple[nn.Parameter, RowAdagrad]] = {}
        self._row_gradients: dict[Tensor, list[RowGradients]] = {}

    @contextmanager
    def fitting(self, hyperparameters: Hyperparameters) -> Iterator[None]:
        modules = list(self.model.modules())
        fused = [each for each in modules if isinstance(each, FusedEmbedding)]
        switched = [each.table for each in fused if not each.table.sparse]
        try:
            for table in switched:
                table.sparse = True
            sparse = {
                each.weight
                for each in modules
                if isinstance(each, nn.Embedding | nn.EmbeddingBag | IdVectors) and each.sparse
            }
            self._tables = {
                name: (weight, RowAdagrad(weight.detach(), self._rate))
                for name, weight in self._trained().items()
                if weight in sparse
            }
            self._row_gradients = {weight: [] for weight, _ in self._tables.values()}
            for embedding in fused:
                embedding.row_gradients = self._row_gradients.get(embedding.table.weight)
            yield
        finally:
            self._tables, self._row_gradients = {}, {}
            for embedding in fused:
                embedding.row_gradients = None
            for table in switched:
                table.sparse = False

    def dense_parameters(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self._trained().items() if name not in self._tables}

    def sharded_rows(self) -> dict[str, int]:
        return {}

    def set_table_rate(self, rate: float) -> None:
        if self._tables:
            self._rate.fill_(rate)

    def take_table_gradients(self) -> dict[str, RowGradients]:
        return {
            name: _take_gradient(table, self._row_gradients[table])
            for name, (table, _) in self._tables.items()
        }

    def step_tables(self, gradients: Mapping[str, RowGradients]) -> None:
        for name, each in gradients.items():
            self._tables[name][1].step(each)

    def broadcast_weights(self) -> None:
        sharded = self.sharded_rows()
        broadcast(each for name, each in self.weights().items() if name not in sharded)

    def weights(self) -> dict[str, Tensor]:
        return {name: each for name, each in self.model.state_dict().items() if isinstance(each, Tensor)}

    def table_state(self) -> dict[str, Tensor]:
        return {name: optimizer.squares for name, (_, optimizer) in self._tables.items()}

    def _trained(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}


def _take_gradient(table: nn.Parameter, reported: list[RowGradients]) -> RowGradients:
    """That of every use of the table: its `grad` and what lookups `reported`. Both are left empty."""
    parts, gradient, table.grad = [*reported], table.grad, None
    reported.clear()
    if gradient is not None:
        if not gradient.is_sparse:  # The model also uses the table outside its lookup.
            gradient = gradient.to_sparse(1)
        parts.append(RowGradients(gradient._indices()[0], gradient._values().detach()))
    if not parts:
        return RowGradients(table.new_empty(0, dtype=torch.int64), table.new_empty(0, table.shape[1]))
    return sum_of_gradients(parts)
