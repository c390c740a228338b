"""DLRM (Naumov et al., 2019): the columns' vectors interact by the dot product of each pair."""

from collections.abc import Sequence

from torch import Tensor

from headrace.kernels.interaction import interact
from headrace.models.embeddings import Pooling
from headrace.models.layers import WidenedLinear, perceptron, working_dtype
from headrace.models.ranking.base import RankingConfig, RankingModel
from headrace.models.ranking.history import HistoryPooling
from headrace.runtime.device import DeviceLike
from headrace.schema import Schema


class DLRM(RankingModel):
    """A DLRM. It maps a Batch to one logit per row, from the columns tagged "categorical" and "continuous".

    Args:
        schema: A fitted workflow's `output_schema`. Continuous columns should be standardised.
        width: The embedding dimension.
        bottom_layers: Sizes of the hidden layers that turn the continuous columns into one vector.
        top_layers: Sizes of the hidden layers after the dot products.
        dropout: For the ids' vectors and the top layers.
        pooling: How the vectors of a list of ids become one.
        history: How a history is pooled: by "attention" to its candidate, or by its "mean". A history is a
            list of ids whose property "history_of" names the candidate's column, whose vectors it shares.
        embed_continuous: Give each continuous feature a vector of its own, which interacts as an id's does.
        factorization_machine: Add the vectors' dot products straight to the logit. It suits few columns.
        plain: Build the published model: no regression beside it, and continuous features as they are.
        table_device: Where the table is made. "meta" leaves that to `Trainer(shard_tables=True)`.

    >>> import pyarrow as pa
    >>> import torch
    >>> import headrace as hr
    >>> schema = hr.Schema([hr.ColumnSchema("shop", pa.int32(), {"categorical"}, cardinality=10)])
    >>> DLRM(schema)(hr.Batch({"shop": torch.tensor([3, 4, 5])})).shape
    torch.Size([3])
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
        history: HistoryPooling = "attention",
        embed_continuous: bool = False,
        factorization_machine: bool = False,
        plain: bool = False,
        table_device: DeviceLike = None,
    ) -> None:
        config = RankingConfig(
            width,
            bottom_layers,
            top_layers,
            dropout,
            pooling,
            plain,
            history=history,
            embed_continuous=embed_continuous,
            factorization_machine=factorization_machine,
        )
        super().__init__(schema, config, table_device)
        first, *others = (*config.top_layers, 1)
        inputs = config.width + self.vector_count * (self.vector_count - 1) // 2
        self.top = perceptron(WidenedLinear(inputs, first), others, dropout=config.dropout)

    def _interact(self, bottom: Tensor | None, rows: Tensor) -> tuple[Tensor, Tensor]:
        # The top layers also see the bottom's vector or, without one, the mean of the columns' vectors.
        lead = rows[:, :, : self.config.width].mean(1) if bottom is None else bottom
        features, weights = interact(lead, rows, lead_pairs=bottom is not None, dtype=working_dtype(rows))
        return self.top(features), weights
