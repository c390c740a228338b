"""DCN-v2 (Wang et al., 2021), stacked: the columns' vectors interact in low-rank cross layers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from headrace.errors import whole_number
from headrace.kernels.cross import CrossWeights, can_cross, cross
from headrace.models.embeddings import Pooling
from headrace.models.layers import can_bypass, perceptron, working_dtype
from headrace.models.ranking.base import RankingConfig, RankingModel
from headrace.models.ranking.history import HistoryPooling
from headrace.runtime.device import DeviceLike
from headrace.schema import Schema


@dataclass(frozen=True)
class DCNConfig(RankingConfig):
    """DCN's arguments, as they are saved."""

    cross_layers: int
    cross_rank: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self._keep(
            cross_layers=whole_number("cross_layers", self.cross_layers, minimum=1),
            cross_rank=whole_number("cross_rank", self.cross_rank, minimum=1),
        )


class DCN(RankingModel):
    """A DCN-v2. It maps a Batch to one logit per row, from the columns tagged "categorical" and "continuous".

    Args:
        cross_layers: Each one raises the degree of the interactions by one.
        cross_rank: The rank of each cross layer's matrix.

    The other arguments are those of `DLRM`.
    """

    def __init__(
        self,
        schema: Schema,
        *,
        width: int = 16,
        cross_layers: int = 2,
        cross_rank: int = 64,
        bottom_layers: Sequence[int] = (64,),
        top_layers: Sequence[int] = (128, 64),
        dropout: float = 0.0,
        pooling: Pooling = "mean",
        history: HistoryPooling = "attention",
        embed_continuous: bool = False,
        factorization_machine: bool = False,
        plain: bool = False,
        table_device: DeviceLike = None,
    ) -> None:
        shared = width, bottom_layers, top_layers, dropout, pooling, plain
        config = DCNConfig(
            *shared,
            cross_layers,
            cross_rank,
            history=history,
            embed_continuous=embed_continuous,
            factorization_machine=factorization_machine,
        )
        super().__init__(schema, config, table_device)
        if self.embedding is not None:
            self.embedding.follows_autocast = True
        size = self.vector_count * config.width
        self.cross = CrossNetwork(CrossLayer(size, config.cross_rank) for _ in range(config.cross_layers))
        first, *others = (*config.top_layers, 1)
        self.top = perceptron(nn.Linear(size, first), others, dropout=config.dropout)

    def _interact(self, bottom: Tensor | None, rows: Tensor) -> tuple[Tensor, Tensor]:
        vectors, width = rows.to(working_dtype(rows)), self.config.width
        if self.config.plain:  # The backward pass of a split is a copy, even if one part is empty.
            weights = vectors.new_zeros(vectors.shape[0], 1, 1)
        else:
            vectors, weights = vectors.split([width, rows.shape[2] - width], dim=2)
        joined = vectors.flatten(1)
        crossed = self.cross(joined if bottom is None else torch.cat([bottom, joined], dim=1))
        return self.top(crossed), weights.sum((1, 2)).unsqueeze(1)

    def _interaction_bytes(self) -> int:
        return 8 * (len(self.cross) + 1) * self.vector_count * self.config.width


class CrossNetwork(nn.ModuleList):
    """A stack of CrossLayers, from the joined vectors to their crosses."""

    def forward(self, original: Tensor) -> Tensor:
        if can_cross(original) and all(can_bypass(layer, CrossLayer) for layer in self):
            layers: Any = self
            return cross(
                original, [CrossWeights(each.down.weight, each.up.weight, each.up.bias) for each in layers]
            )
        crossed = original
        for layer in self:
            crossed = layer(original, crossed)
        return crossed


class CrossLayer(nn.Module):
    """One low-rank cross layer."""

    def __init__(self, size: int, rank: int) -> None:
        super().__init__()
        self.down = nn.Linear(size, rank, bias=False)
        self.up = nn.Linear(rank, size)
        nn.init.zeros_(self.up.bias)

    def forward(self, original: Tensor, crossed: Tensor) -> Tensor:
        return torch.addcmul(crossed, original, self.up(self.down(crossed)))
