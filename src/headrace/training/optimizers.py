"""Adagrad for the rows of embedding tables that a batch touches, and AdamW for everything else.

Gradients here are of the loss summed over a batch's rows. An id's step then depends on the evidence
about that id, and not on how many other rows share the batch.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from headrace.models.embeddings import FusedEmbedding
from headrace.training.plan import Plan

# Every row starts as if it had seen some hundreds of examples, so that a rare id moves little.
_INITIAL_SQUARES = 100.0


class RowAdagrad:
    """Adagrad with one accumulator per row of a table, which takes sparse gradients."""

    def __init__(self, table: Tensor, learning_rate: float) -> None:
        self._table = table
        self._learning_rate = learning_rate
        self._squares = torch.full((len(table),), _INITIAL_SQUARES, dtype=table.dtype, device=table.device)
        self._slot_of_row = torch.empty(len(table), dtype=torch.int32, device=table.device)

    @torch.no_grad()
    def step(self) -> None:
        gradient = self._table.grad
        if gradient is None:
            return
        if not gradient.is_sparse:  # The model also uses the table outside its lookup.
            gradient = gradient.to_sparse(1)
        rows, values = gradient._indices()[0], gradient._values()
        # A row occurs once per use, and its gradient is the sum. coalesce() would sort, and make the host
        # wait for the count of distinct rows. Instead one use of each row, no matter which, gathers the
        # sum, and the others stay zero and so add nothing below.
        self._slot_of_row.scatter_(0, rows, torch.arange(len(rows), dtype=torch.int32, device=rows.device))
        slots = self._slot_of_row.index_select(0, rows).long()
        sums = values.new_zeros(values.shape).index_add_(0, slots, values)
        self._squares.index_add_(0, rows, sums.square().sum(1))
        scales = self._squares.index_select(0, rows).rsqrt_().mul_(-self._learning_rate)
        self._table.index_add_(0, rows, sums.mul_(scales.unsqueeze(1)))


class Optimizers:
    """All the optimisers of one model. Make it inside `sparse_gradients`."""

    def __init__(self, model: nn.Module, plan: Plan) -> None:
        self._model = model
        tables = {
            module.weight
            for module in model.modules()
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
        }
        dense = [parameter for parameter in model.parameters() if parameter not in tables]
        self._tables = [RowAdagrad(table, plan.table_learning_rate) for table in tables]
        self._dense = None
        if dense:
            self._dense = torch.optim.AdamW(
                dense, plan.learning_rate, weight_decay=plan.weight_decay, fused=True
            )

    def step(self) -> None:
        """Apply the gradients, and drop them."""
        for table in self._tables:
            table.step()
        if self._dense is not None:
            self._dense.step()
        self._model.zero_grad()


@contextmanager
def sparse_gradients(model: nn.Module) -> Iterator[None]:
    """Make the model's fused tables give gradients for the touched rows only."""
    tables = [module.table for module in model.modules() if isinstance(module, FusedEmbedding)]
    before = [table.sparse for table in tables]
    for table in tables:
        table.sparse = True
    try:
        yield
    finally:
        for table, sparse in zip(tables, before, strict=True):
            table.sparse = sparse
