"""Adagrad for the rows of embedding tables that a batch touches, and AdamW for everything else.

Gradients here are of the loss summed over a batch's rows. An id's step then depends on the evidence
about that id, and not on how many other rows share the batch.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from headrace.models.embeddings import FusedEmbedding
from headrace.training.plan import Plan
from headrace.training.row_adagrad import RowAdagrad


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
        self._tables = {
            table: RowAdagrad(table, table.new_tensor(plan.table_learning_rate)) for table in tables
        }
        self._dense = None
        if dense:
            self._dense = torch.optim.AdamW(
                dense, plan.learning_rate, weight_decay=plan.weight_decay, fused=True
            )

    def step(self) -> None:
        """Apply the gradients, and drop them."""
        for table, optimizer in self._tables.items():
            if (gradient := table.grad) is not None:
                gradient = gradient if gradient.is_sparse else gradient.to_sparse(1)
                optimizer.step(gradient._indices()[0], gradient._values())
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
