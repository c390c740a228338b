"""DLRM (Naumov et al., 2019): the columns' vectors interact by the dot product of each pair."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from headrace.models.embeddings import Pooling
from headrace.models.layers import aligned, joined_and_aligned, perceptron
from headrace.models.ranking import RankingConfig, RankingModel
from headrace.runtime.device import DeviceLike
from headrace.schema import Schema


class DLRM(RankingModel):
    """Maps a Batch to one logit per row, from the columns tagged "categorical" and "continuous".

    Args:
        schema: A fitted workflow's `output_schema`. Continuous columns should be standardised.
        width: The length of each column's vector.
        bottom_layers: Sizes of the hidden layers that turn the continuous columns into one vector.
        top_layers: Sizes of the hidden layers after the dot products.
        dropout: For the ids' vectors and the top layers.
        pooling: How the vectors of a list of ids become one.
        plain: Build the published model: no regression beside it, and numbers read as they are.
        table_device: Where the table is made. "meta" leaves that to `Trainer(shard_tables=True)`.
    """

    def __init__(
        self,
        schema: Schema,
        *,
        width: int = 16,
        bottom_layers: Sequence[int] = (64,),
        top_layers: Sequence[int] = (128, 64),
        dropout: float = 0.0,
        pooling: Pooling = "mean",
        plain: bool = False,
        table_device: DeviceLike = None,
    ) -> None:
        config = RankingConfig(width, bottom_layers, top_layers, dropout, pooling, plain)
        super().__init__(schema, config, table_device)
        first, *others = (*config.top_layers, 1)
        pairs = _LinearOverPairs(config.width, self.vector_count, first)
        self.top = perceptron(pairs, others, dropout=config.dropout)

    def _interact(self, vectors: list[Tensor]) -> Tensor:
        stacked = joined_and_aligned(vectors)
        # The top layers also see the bottom's vector or, without one, the mean of the columns' vectors.
        logits: Tensor = self.top((vectors[0].mean(1), torch.bmm(stacked, stacked.mT).flatten(1)))
        return logits


class _LinearOverPairs(nn.Linear):
    """A linear layer over one vector and then the dot product of each pair, in the order of `triu_indices`.

    It takes the whole square of products, and spreads its weights over that. Picking the pairs out of every
    row would cost more than multiplying the rest by zero, above all in the backward pass.
    """

    places: Tensor

    def __init__(self, width: int, vector_count: int, outputs: int) -> None:
        first, second = torch.triu_indices(vector_count, vector_count, offset=1)
        super().__init__(width + len(first), outputs)
        self.register_buffer("places", first * aligned(vector_count) + second, persistent=False)

    def forward(self, input: tuple[Tensor, Tensor]) -> Tensor:  # type: ignore[override]
        vector, products = input
        for_vector, for_pairs = self.weight.split([vector.shape[1], len(self.places)], dim=1)
        spread = for_pairs.new_zeros(self.out_features, products.shape[1]).index_copy(
            1, self.places, for_pairs
        )
        return torch.addmm(linear(vector, for_vector.contiguous(), self.bias), products, spread.T)
