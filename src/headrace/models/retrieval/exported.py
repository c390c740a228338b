"""The part of a TwoTower that is exported: from histories to query vectors."""

import copy

from torch import Tensor, nn

from headrace.loader import Batch
from headrace.models.retrieval.two_tower import TwoTower


class QueryTower(nn.Module):
    """Maps a Batch to each row's "query". It holds the items' vectors, and not the tower that made them."""

    vectors: Tensor

    def __init__(self, model: TwoTower) -> None:
        super().__init__()
        self.register_buffer("vectors", model.item_vectors())
        counts = nn.Module()
        counts.register_buffer("popularity", model.items.popularity)
        self.model = copy.copy(model)
        self.model._modules = model._modules | {"items": counts}

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return {"query": self.model._queries(batch, self.vectors)}
