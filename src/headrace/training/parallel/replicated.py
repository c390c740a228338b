"""Data parallelism: every rank has the whole model, and ranks exchange the table rows that a step touches."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from headrace.distributed.collectives import all_gather, broadcast, is_alone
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

    def step_tables(self) -> None:
        sharded = self.sharded_rows()
        for name, (table, optimizer) in self._tables.items():
            gradients = _take_gradient(table, self._row_gradients[table])
            if not (is_alone() or name in sharded):
                gradients = RowGradients(*_all_reduce_rows(*gradients.expanded(table.dtype)))
            optimizer.step(gradients)

    def broadcast_weights(self) -> None:
        sharded = self.sharded_rows()
        broadcast(each for name, each in self.weights().items() if name not in sharded)

    def weights(self) -> dict[str, Tensor]:
        return {name: each for name, each in self.model.state_dict().items() if isinstance(each, Tensor)}

    def table_state(self) -> dict[str, Tensor]:
        return {name: optimizer.squares for name, (_, optimizer) in self._tables.items()}

    def whole(self, parts: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return dict(parts)

    def own_part(self, whole: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return dict(whole)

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


def _all_reduce_rows(rows: Tensor, gradient_rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each row once. NCCL takes no sparse tensors, so ids and rows travel as dense ones.

    A GPU adds what falls on one row in no fixed order. No rank sends a row twice, and the ranks' parts are
    added one after another, so all get the same bits and the replicas cannot drift apart.
    """
    return _sums_by_row(*all_gather(*_sums_by_row([rows], [gradient_rows])))


def _sums_by_row(rows: list[Tensor], gradient_rows: list[Tensor]) -> tuple[Tensor, Tensor]:
    distinct, slots = torch.cat(rows).unique(return_inverse=True)
    sums = gradient_rows[0].new_zeros(len(distinct), gradient_rows[0].shape[1])
    for some_slots, part in zip(slots.split([len(part) for part in rows]), gradient_rows, strict=True):
        sums.index_add_(0, some_slots, part)
    return distinct, sums
