"""DLRM (Naumov et al., 2019), added to a logistic regression on the same features.

    ids     -> one vector per column --+-> dot product of each pair -> top layers -+-> logit
    numbers -> bottom layers ----------+                                           |
    both    -> one weight per id, one curve per number ----------------------------+

The regression learns from few rows, and the rest adds the interactions that more rows can show.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

from headrace.errors import HeadraceError, whole_number
from headrace.loader import Batch
from headrace.models.continuous import PiecewiseLinear
from headrace.models.embeddings import FusedEmbedding
from headrace.models.features import tagged_features
from headrace.schema import Schema, Tags

_INITIAL_STD = 0.03


@dataclass(frozen=True)
class DLRMConfig:
    """DLRM's arguments, as they are saved."""

    width: int
    bottom_layers: tuple[int, ...]
    top_layers: tuple[int, ...]
    dropout: float


class DLRM(nn.Module):
    """Maps a Batch to one logit per row, from the columns tagged "categorical" and "continuous".

    `width` is the length of each column's vector, and `bottom_layers` and `top_layers` are the sizes of
    the hidden layers. Continuous columns should be standardised, and may hold nulls.
    """

    pairs: Tensor

    def __init__(
        self,
        schema: Schema,
        *,
        width: int = 16,
        bottom_layers: Sequence[int] = (64,),
        top_layers: Sequence[int] = (128, 64),
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        if not isinstance(dropout, int | float) or not 0 <= dropout < 1:
            raise HeadraceError(f"dropout must be at least 0 and less than 1, not {dropout!r}.")
        self.schema = tagged_features(schema)
        self.config = config = DLRMConfig(
            whole_number("width", width, minimum=1),
            _layer_sizes("bottom_layers", bottom_layers),
            _layer_sizes("top_layers", top_layers),
            float(dropout),
        )
        categorical, continuous = self.schema.tagged(Tags.CATEGORICAL), self.schema.tagged(Tags.CONTINUOUS)

        self.embedding: FusedEmbedding | None = None
        if categorical:
            # An id's last number is its weight in the regression, so that one lookup serves both parts.
            self.embedding = FusedEmbedding(categorical, config.width + 1, initial_std=_INITIAL_STD)
            nn.init.zeros_(self.embedding.table.weight[:, -1])
        self.encoding: PiecewiseLinear | None = None
        if continuous:
            self.encoding = PiecewiseLinear(continuous)
            self.bottom = _layers([self.encoding.width, *config.bottom_layers, config.width], dropout=0.0)
            self.curves = nn.Linear(self.encoding.width, 1, bias=False)
            nn.init.zeros_(self.curves.weight)

        vector_count = len(categorical) + bool(continuous)
        first, second = torch.triu_indices(vector_count, vector_count, offset=1)
        self.register_buffer("pairs", first * vector_count + second, persistent=False)
        self.dropout = nn.Dropout(config.dropout)
        self.top = _layers([config.width + len(self.pairs), *config.top_layers, 1], config.dropout)

    def forward(self, batch: Batch) -> Tensor:
        vectors, terms = [], []
        if self.encoding is not None:
            numbers = self.encoding(batch)
            vectors.append(self.bottom(numbers).unsqueeze(1))
            terms.append(self.curves(numbers))
        if self.embedding is not None:
            embedded, weights = self.dropout(self.embedding(batch)).split(self.config.width, dim=2)
            vectors.append(embedded)
            terms.append(weights.sum(1))

        stacked = torch.cat(vectors, dim=1)
        products = torch.bmm(stacked, stacked.mT).flatten(1).index_select(1, self.pairs)
        # The top layers also see the bottom's vector or, without one, the mean of the columns' vectors.
        terms.append(self.top(torch.cat([vectors[0].mean(1), products], dim=1)))
        return torch.cat(terms, dim=1).sum(1)


def _layer_sizes(argument: str, sizes: Sequence[int]) -> tuple[int, ...]:
    if not isinstance(sizes, Sequence):
        raise HeadraceError(f"{argument} must be a list of sizes, such as [128, 64], not {sizes!r}.")
    return tuple(whole_number(f"Each of {argument}", size, minimum=1) for size in sizes)


def _layers(sizes: Sequence[int], dropout: float) -> nn.Sequential:
    """Linear layers of the given sizes, with no activation after the last."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(sizes):
        layers += [nn.Linear(inputs, outputs), nn.ReLU(), nn.Dropout(dropout)]
    return nn.Sequential(*layers[:-2])
