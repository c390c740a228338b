"""A multi-gate mixture of experts (Ma et al., 2018): one ranking model for several targets.

features -> embeddings -> interaction -+-> experts --> mixed by each target's gate -> its tower -+-> outputs
                                       +-> gates                                                 |
features -> one weight per id and one curve per continuous feature, for each target -------------+
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from headrace.errors import HeadraceError, whole_number
from headrace.kernels.interaction import interact
from headrace.loader import Batch
from headrace.models.embeddings import Pooling, TableShape
from headrace.models.features import tagged_features
from headrace.models.layers import WidenedLinear, perceptron, working_dtype
from headrace.models.ranking.base import RankingConfig, RankingModel, table_columns
from headrace.models.ranking.dcn import CrossLayer, CrossNetwork
from headrace.models.ranking.history import HistoryPooling
from headrace.runtime.device import DeviceLike
from headrace.schema import Schema, Tags

Interaction = Literal["dot", "cross"]

_CROSS_LAYERS, _CROSS_RANK = 2, 64


@dataclass(frozen=True)
class Targets:
    """The columns that a model predicts, and the one that weights its rows."""

    labels: tuple[str, ...]
    regression: tuple[str, ...] = ()
    weight: str | None = None

    @property
    def names(self) -> tuple[str, ...]:
        """In the order of the model's outputs."""
        return self.labels + self.regression

    @property
    def columns(self) -> tuple[str, ...]:
        return self.names if self.weight is None else (*self.names, self.weight)


@dataclass(frozen=True)
class MMoEConfig(RankingConfig):
    """MMoE's arguments, as they are saved."""

    labels: tuple[str, ...]
    regression: tuple[str, ...]
    weight: str | None
    experts: int
    interaction: Interaction

    def __post_init__(self) -> None:
        super().__post_init__()
        self._keep(experts=whole_number("experts", self.experts, minimum=1))
        if self.interaction not in get_args(Interaction):
            raise HeadraceError(f"interaction={self.interaction!r} is unknown. Use 'dot' or 'cross'.")
        if not self.top_layers:
            raise HeadraceError("top_layers is empty, but its first size is that of an expert. Give one.")
        if not self.targets.names:
            raise HeadraceError(
                "MMoE has nothing to predict. Name columns in labels or regression, or tag the labels with "
                "ops.AddTags(['target'])."
            )
        columns = self.targets.columns
        for name in columns:
            if not isinstance(name, str):
                raise HeadraceError(
                    f"labels, regression and weight must name columns, and {name!r} is no name."
                )
            if columns.count(name) > 1:
                raise HeadraceError(f"{name!r} is named twice in labels, regression and weight. Keep one.")

    @property
    def targets(self) -> Targets:
        return Targets(self.labels, self.regression, self.weight)


class MMoE(RankingModel):
    """Maps a Batch to [rows, targets]: a logit for each of `labels`, then a value for each of `regression`.

    A target or weight is never a feature. A row whose target is null does not count for that target.

    Args:
        labels: Columns of 0 and 1. By default, those tagged "target" that have no other role here.
        regression: Columns of numbers.
        weight: A column that says how much each row counts, in the loss and in the metrics.
        experts: How many experts the targets share.
        interaction: "dot" for the embeddings and their products as in DLRM, or "cross" as in DCN.
        top_layers: The size of an expert, and then those of the hidden layers of each target's tower.

    The other arguments are those of `DLRM`.

    >>> import pyarrow as pa
    >>> import headrace as hr
    >>> schema = hr.Schema([hr.ColumnSchema("shop", pa.int32(), {"categorical"}, cardinality=10)])
    >>> model = MMoE(schema, labels=["click", "buy"], regression=["spent"])
    >>> model(hr.Batch({"shop": torch.tensor([3, 4])})).shape
    torch.Size([2, 3])
    """

    config: MMoEConfig
    offsets: Tensor
    scales: Tensor
    is_scaled: Tensor
    mean_weight: Tensor

    def __init__(
        self,
        schema: Schema,
        *,
        labels: str | Sequence[str] | None = None,
        regression: str | Sequence[str] = (),
        weight: str | None = None,
        experts: int = 4,
        interaction: Interaction = "dot",
        width: int = 16,
        bottom_layers: Sequence[int] = (64,),
        top_layers: Sequence[int] = (64, 32),
        dropout: float = 0.0,
        pooling: Pooling = "mean",
        history: HistoryPooling = "attention",
        embed_continuous: bool = False,
        factorization_machine: bool = False,
        table_device: DeviceLike = None,
    ) -> None:
        tagged_features(schema)  # It refuses what is no Schema.
        regression = _names(regression)
        if labels is None:
            labels = [name for name in schema.tagged(Tags.TARGET).names if name not in (*regression, weight)]
        shared = width, bottom_layers, top_layers, dropout, pooling, False
        own = _names(labels), regression, weight, experts, interaction
        config = MMoEConfig(
            *shared,
            *own,
            history=history,
            embed_continuous=embed_continuous,
            factorization_machine=factorization_machine,
        )
        self.targets, outputs = config.targets, len(config.targets.names)
        features = Schema(column for column in schema if column.name not in self.targets.columns)
        super().__init__(features, config, table_device, outputs)

        if interaction == "dot":
            vectors = self.row_count + 1
            inputs, crosses = vectors * config.width + self.vector_count * (self.vector_count - 1) // 2, 0
        else:
            inputs, crosses = self.vector_count * config.width, _CROSS_LAYERS
        self.cross = CrossNetwork(CrossLayer(inputs, _CROSS_RANK) for _ in range(crosses))
        size, first, *others = (*config.top_layers, 1)
        self.experts = WidenedLinear(inputs, config.experts * size)
        self.gates = WidenedLinear(inputs, outputs * config.experts)
        self.towers = nn.ModuleList(
            perceptron(nn.Linear(size, first), others, dropout=config.dropout) for _ in range(outputs)
        )
        # The Trainer sets these from the training rows, so that the layers work near 0 in any unit.
        self.register_buffer("offsets", torch.zeros(outputs))
        self.register_buffer("scales", torch.ones(outputs))
        self.register_buffer("is_scaled", torch.zeros(1))
        self.register_buffer("mean_weight", torch.ones(1))

    def forward(self, batch: Batch) -> Tensor:
        config, outputs = self.config, len(self.towers)
        bottom, rows, terms = self._encode(batch)
        vectors, weights = rows.split([config.width, rows.shape[2] - config.width], dim=2)
        if self.row_count:
            terms.append(weights.sum(1))
        features = self._interactions(bottom, vectors)
        experts = self.dropout(self.experts(features).relu()).unflatten(1, (1, config.experts, -1))
        gates = self.gates(features).unflatten(1, (outputs, config.experts, 1)).softmax(2)
        mixtures = (gates * experts).sum(2).unbind(1)
        tops = torch.cat([tower(each) for tower, each in zip(self.towers, mixtures, strict=True)], dim=1)
        return torch.addcmul(self.offsets, self.scales, sum(terms, tops.to(self.offsets.dtype)))

    def activation_bytes(self) -> int:
        mixed = self.config.experts * self.config.top_layers[0]
        return super().activation_bytes() + 16 * len(self.towers) * mixed

    def saved_arguments(self) -> dict[str, object]:
        return {name: value for name, value in super().saved_arguments().items() if name != "plain"}

    def _interactions(self, bottom: Tensor | None, vectors: Tensor) -> Tensor:
        dtype = working_dtype(vectors)
        if not self.cross:
            lead = vectors.mean(1) if bottom is None else bottom
            products = interact(lead, vectors, lead_pairs=bottom is not None, dtype=dtype)[0]
            # From products alone, the effect of a single column is learnt slowly.
            return torch.cat([vectors.to(dtype).flatten(1), products], dim=1)
        parts = [vectors.to(dtype)] if bottom is None else [bottom.unsqueeze(1), vectors.to(dtype)]
        crossed: Tensor = self.cross(torch.cat(parts, dim=1).flatten(1))
        return crossed

    def _interaction_bytes(self) -> int:
        crossed = 8 * (len(self.cross) + 1) * self.vector_count * self.config.width
        return crossed + (0 if self.cross else super()._interaction_bytes())

    def _table_shape(self, features: Schema) -> TableShape:
        # An id's row is its vector, and then its weight for each target.
        length = self.config.width + len(self.targets.names)
        return TableShape.of(table_columns(features), length, has_weights=False)


def _names(given: str | Sequence[str]) -> tuple[str, ...]:
    return tuple(given) if isinstance(given, Sequence) and not isinstance(given, str) else (given,)
