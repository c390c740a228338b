"""What the ranking models share: all but the way in which the columns' vectors interact.

    categorical -> one embedding per column --+-> interaction -> top layers -+-> logit
    continuous  -> bottom layers -------------+                              |
    both        -> one weight per id, one curve per continuous feature ------+

The last line is a logistic regression. It learns from few rows, and the rest adds the interactions that more
rows can show. A plain model, as published, lacks it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self, get_args

import pyarrow as pa
import torch
from torch import Tensor, nn

from headrace.errors import HeadraceError, whole_number
from headrace.loader import Batch
from headrace.models.embeddings import FusedEmbedding, Pooling, TableShape
from headrace.models.features import fix_for_untagged, grown_features, tagged_features, warn_of_unread
from headrace.models.layers import PiecewiseLinear, Unchanged, WidenedLinear, layer_sizes, perceptron
from headrace.runtime.device import DeviceLike, resolve_device
from headrace.schema import ColumnSchema, Schema, Tags

TABLE = "embedding.table.weight"
"""The name of the embedding table in a ranking model's `state_dict`."""


@dataclass(frozen=True)
class RankingConfig:
    """The arguments that all the models take, as they are saved."""

    width: int
    bottom_layers: Sequence[int]
    top_layers: Sequence[int]
    dropout: float
    pooling: Pooling
    plain: bool

    def __post_init__(self) -> None:
        if not isinstance(self.dropout, int | float) or not 0 <= self.dropout < 1:
            raise HeadraceError(f"dropout must be at least 0 and less than 1, not {self.dropout!r}.")
        if self.pooling not in get_args(Pooling):
            raise HeadraceError(f"pooling={self.pooling!r} is unknown. Use 'mean' or 'sum'.")
        if not isinstance(self.plain, bool):
            raise HeadraceError(f"plain must be True or False, not {self.plain!r}.")
        self._keep(
            width=whole_number("width", self.width, minimum=1),
            bottom_layers=layer_sizes("bottom_layers", self.bottom_layers),
            top_layers=layer_sizes("top_layers", self.top_layers),
            dropout=float(self.dropout),
        )

    def _keep(self, **checked: object) -> None:
        """Store values in the types that JSON takes."""
        for name, value in checked.items():
            object.__setattr__(self, name, value)


class RankingModel(nn.Module):
    """Maps a Batch to one logit per row, from the columns tagged "categorical" and "continuous"."""

    # The forward pass never waits for the device, and its shapes follow from those of the batch.
    is_capturable = True

    def __init__(
        self, schema: Schema, config: RankingConfig, table_device: DeviceLike, outputs: int = 1
    ) -> None:
        super().__init__()
        self.schema, self.config = tagged_features(schema), config
        unread = schema.excluding_by_name(self.schema.names)
        warn_of_unread(type(self).__name__, unread, _fix_for_unread, stacklevel=3)
        categorical, continuous = self.schema.tagged(Tags.CATEGORICAL), self.schema.tagged(Tags.CONTINUOUS)
        self.vector_count = len(categorical) + bool(continuous)

        self.embedding: FusedEmbedding | None = None
        if categorical:
            if table_device is not None and str(table_device) != "meta":
                table_device = resolve_device(table_device)
            self.embedding = FusedEmbedding(
                self._table_shape(self.schema), config.pooling, device=table_device
            )
        self.encoding: PiecewiseLinear | Unchanged | None = None
        if continuous:
            self.encoding = Unchanged(continuous) if config.plain else PiecewiseLinear(continuous)
            first, *others = (*config.bottom_layers, config.width)
            self.bottom = perceptron(WidenedLinear(self.encoding.width, first), others)
            if config.plain:
                self.bottom.append(nn.ReLU())
            else:
                self.curves = WidenedLinear(self.encoding.width, outputs, bias=False)
                nn.init.zeros_(self.curves.weight)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, batch: Batch) -> Tensor:
        bottom, rows, terms = self._encode(batch)
        return torch.cat([*terms, *self._interact(bottom, rows)], dim=1).sum(1)

    def grow(self, schema: Schema) -> None:
        """Add rows for the ids that `Workflow.partial_fit` added to `schema`. Known ids keep theirs."""
        features = grown_features(self.schema, schema)
        if self.embedding is not None:
            self.embedding.grow(self._table_shape(features))
        self.schema = features

    def activation_bytes(self) -> int:
        """About how much memory each row of a batch takes in a training step."""
        config, continuous = self.config, 0 if self.encoding is None else self.encoding.width
        hidden = sum(config.bottom_layers) + sum(config.top_layers)
        return 16 * (self.vector_count * config.width + hidden) + 24 * continuous + self._interaction_bytes()

    def saved_arguments(self) -> dict[str, Any]:
        """What `from_saved` needs besides the schema, as JSON."""
        return asdict(self.config)

    @classmethod
    def from_saved(cls, schema: Schema, arguments: Mapping[str, Any]) -> Self:
        return cls(schema, **arguments)

    def _encode(self, batch: Batch) -> tuple[Tensor | None, Tensor, list[Tensor]]:
        """The continuous features' vector, the table's rows, and the curves' term of the output, if any."""
        bottom, terms = None, []
        if self.encoding is not None:
            continuous = self.encoding(batch)
            bottom = self.bottom(continuous)
            if not self.config.plain:
                terms.append(self.curves(continuous))
        if self.embedding is None:
            return bottom, continuous.new_empty(batch.num_rows, 0, self.config.width), terms
        return bottom, self.dropout(self.embedding(batch)), terms

    def _interact(self, bottom: Tensor | None, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Two terms of the logit: the top's output, and the sum of the weights in the table's `rows`."""
        raise NotImplementedError

    def _interaction_bytes(self) -> int:
        return 8 * self.vector_count**2  # Every pair of vectors interacts, unless a subclass knows better.

    def _table_shape(self, features: Schema) -> TableShape:
        # An id's weight lies in the same row as its vector, so that one lookup serves both.
        return TableShape.of(
            features.tagged(Tags.CATEGORICAL), self.config.width, has_weights=not self.config.plain
        )


def _fix_for_unread(column: ColumnSchema) -> str:
    if column.is_list and (Tags.EMBEDDING in column.tags or pa.types.is_floating(column.value_dtype)):
        return "it takes no vectors, so give each element its own column and pass those through ops.Normalize"
    return fix_for_untagged(column)
