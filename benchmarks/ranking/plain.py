"""DLRM in plain PyTorch, with bf16 on a GPU and sparse SGD. Nothing here comes from Headrace."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

LEARNING_RATE = 0.1


@dataclass(frozen=True)
class Sizes:
    width: int
    bottom_layers: tuple[int, ...]
    top_layers: tuple[int, ...]


class PlainDLRM(nn.Module):
    """As it is usually written: a table for each column, and the pairs picked out by indexing."""

    def __init__(self, counts: int, cardinalities: Sequence[int], sizes: Sizes) -> None:
        super().__init__()
        vectors = len(cardinalities) + 1
        self.register_buffer("pairs", torch.triu_indices(vectors, vectors, offset=1))
        self.tables = nn.ModuleList(
            nn.Embedding(rows, sizes.width, sparse=True) for rows in self.table_rows(cardinalities)
        )
        for table in self.tables:
            nn.init.normal_(table.weight, std=0.03)
        self.bottom = _perceptron([counts, *sizes.bottom_layers, sizes.width])
        self.top = _perceptron([sizes.width + self.pairs.shape[1], *sizes.top_layers, 1])[:-1]

    def forward(self, counts: Tensor, ids: Tensor) -> Tensor:
        dense = self.bottom(counts)
        vectors = torch.cat([dense.unsqueeze(1), self.look_up(ids).to(dense.dtype)], dim=1)
        return self.top(torch.cat([dense, self.pick_pairs(vectors @ vectors.mT)], dim=1)).squeeze(1)

    def table_rows(self, cardinalities: Sequence[int]) -> Sequence[int]:
        return cardinalities

    def look_up(self, ids: Tensor) -> Tensor:
        return torch.stack([table(column) for table, column in zip(self.tables, ids.T, strict=True)], dim=1)

    def pick_pairs(self, products: Tensor) -> Tensor:
        return products[:, self.pairs[0], self.pairs[1]]


class TunedDLRM(PlainDLRM):
    """The same function in fewer and cheaper calls: one table, and a gather whose gradient needs no sort."""

    def __init__(self, counts: int, cardinalities: Sequence[int], sizes: Sizes) -> None:
        super().__init__(counts, cardinalities, sizes)
        self.register_buffer("first_rows", torch.tensor([0, *accumulate(cardinalities[:-1])]))
        self.register_buffer("places", self.pairs[0] * (len(cardinalities) + 1) + self.pairs[1])

    def table_rows(self, cardinalities: Sequence[int]) -> Sequence[int]:
        return [sum(cardinalities)]

    def look_up(self, ids: Tensor) -> Tensor:
        return self.tables[0](ids + self.first_rows)

    def pick_pairs(self, products: Tensor) -> Tensor:
        return products.flatten(1).index_select(1, self.places)


def train(model: PlainDLRM, batches: Sequence[tuple[Tensor, Tensor, Tensor]]) -> float:
    """One pass over counts, ids and labels that are on the model's device. Returns the last loss."""
    optimizer = torch.optim.SGD(model.parameters(), lr=LEARNING_RATE)
    for counts, ids, labels in batches:
        with torch.autocast(counts.device.type, torch.bfloat16, enabled=counts.is_cuda):
            loss = binary_cross_entropy_with_logits(model(counts, ids).float(), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss.item()


def _perceptron(sizes: Sequence[int]) -> nn.Sequential:
    return nn.Sequential(*(layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())))
