"""What the ranking models share: all but the way in which the columns' vectors interact.

    categorical -> one embedding per column --+-> interaction -> top layers -+-> logit
    histories   -> attention to the candidate-+                              |
    vectors     -> a linear map --------------+                              |
    continuous  -> bottom layers -------------+                              |
    all         -> one weight per id, one curve per continuous feature ------+

The last line is a logistic regression. It learns from few rows, and the rest adds the interactions that more
rows can show. A plain model, as published, lacks it.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, field
from typing import Any, Self, get_args

import pyarrow as pa
import torch
from torch import Tensor, nn

from headrace.errors import HeadraceError, whole_number
from headrace.loader import Batch
from headrace.models.embedding_table import tables_on
from headrace.models.embeddings import FusedEmbedding, Pooling, TableShape
from headrace.models.features import fix_for_untagged, grown_features, tagged_features, warn_of_unread
from headrace.models.layers import PiecewiseLinear, Unchanged, WidenedLinear, layer_sizes, perceptron
from headrace.models.ranking.dense_embeddings import ContinuousEmbeddings, VectorEmbeddings
from headrace.models.ranking.history import Histories, HistoryPooling, candidates_of
from headrace.runtime.device import DeviceLike
from headrace.schema import ColumnSchema, Schema, Tags

TABLE = "embedding.table.weight"
"""The name of the embedding table in a ranking model's `state_dict`."""

# The first release had none of these, and its stored digests cover a model's arguments.
_SAVED_ONLY_IF_CHANGED = {"history": "attention", "embed_continuous": False, "factorization_machine": False}
# A history's length is not in the schema, so memory is planned for this many items.
_USUAL_HISTORY = 64
_PRODUCT_SCALE = 2.0


@dataclass(frozen=True)
class RankingConfig:
    """The arguments that all the models take, as they are saved."""

    width: int
    bottom_layers: Sequence[int]
    top_layers: Sequence[int]
    dropout: float
    pooling: Pooling
    plain: bool
    _: KW_ONLY
    history: HistoryPooling = field(default="attention", repr=False)
    embed_continuous: bool = field(default=False, repr=False)
    factorization_machine: bool = field(default=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.dropout, int | float) or not 0 <= self.dropout < 1:
            raise HeadraceError(f"dropout must be at least 0 and less than 1, not {self.dropout!r}.")
        if self.pooling not in get_args(Pooling):
            raise HeadraceError(f"pooling={self.pooling!r} is unknown. Use 'mean' or 'sum'.")
        if self.history not in get_args(HistoryPooling):
            raise HeadraceError(f"history={self.history!r} is unknown. Use 'attention' or 'mean'.")
        for name in ("plain", "embed_continuous", "factorization_machine"):
            if not isinstance(value := getattr(self, name), bool):
                raise HeadraceError(f"{name} must be True or False, not {value!r}.")
        if self.plain and self.embed_continuous:
            raise HeadraceError("A plain model has no embed_continuous. Leave out one of the two.")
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
        categorical, numbers = self.schema.tagged(Tags.CATEGORICAL), self.schema.tagged(Tags.CONTINUOUS)
        continuous = Schema(column for column in numbers if not column.is_list)
        vectors = numbers.excluding_by_name(continuous.names)
        self.row_count = len(categorical) + len(vectors) + config.embed_continuous * len(continuous)
        self.vector_count = self.row_count + bool(continuous)
        shape = self._table_shape(self.schema)
        sizes = config.width, shape.row_length

        self.embedding: FusedEmbedding | None = None
        if categorical:
            with tables_on(table_device):
                self.embedding = FusedEmbedding(shape, config.pooling)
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
        candidates = candidates_of(self.schema)
        self.histories = Histories(candidates, config.history, *sizes) if candidates else None
        self.vectors = VectorEmbeddings(vectors, *sizes) if vectors else None
        self.continuous: ContinuousEmbeddings | None = None
        if self.encoding is not None and config.embed_continuous:
            self.continuous = ContinuousEmbeddings(len(continuous), self.encoding.width, *sizes)
        self.products: FactorizationMachine | None = None
        if config.factorization_machine and self.row_count > 1:
            self.products = FactorizationMachine(self.row_count, config.width, outputs)

    def forward(self, batch: Batch) -> Tensor:
        bottom, rows, terms = self._encode(batch)
        return torch.cat([*terms, *self._interact(bottom, rows)], dim=1).sum(1)

    def grow(self, schema: Schema) -> None:
        """Add rows for the ids that `Workflow.partial_fit` added to `schema`. Known ids keep theirs."""
        features = grown_features(self.schema, schema)
        if candidates_of(features) != candidates_of(self.schema):
            raise HeadraceError(
                "The schema marks other histories than the model has. Pass the output_schema of the model's "
                "own workflow, after partial_fit."
            )
        if self.embedding is not None:
            self.embedding.grow(self._table_shape(features))
        self.schema = features

    def activation_bytes(self) -> int:
        """About how much memory each row of a batch takes in a training step."""
        config, continuous = self.config, 0 if self.encoding is None else self.encoding.width
        hidden = sum(config.bottom_layers) + sum(config.top_layers)
        if self.histories is not None:
            hidden += len(self.histories.candidates) * _USUAL_HISTORY * 4 * config.width
        if self.vectors is not None:
            hidden += sum(self.vectors.lengths.values())
        return 16 * (self.vector_count * config.width + hidden) + 24 * continuous + self._interaction_bytes()

    def saved_arguments(self) -> dict[str, Any]:
        """What `from_saved` needs besides the schema, as JSON."""
        arguments = asdict(self.config)
        for name, default in _SAVED_ONLY_IF_CHANGED.items():
            if arguments[name] == default:
                del arguments[name]
        return arguments

    @classmethod
    def from_saved(cls, schema: Schema, arguments: Mapping[str, Any]) -> Self:
        return cls(schema, **arguments)

    def _encode(self, batch: Batch) -> tuple[Tensor | None, Tensor, list[Tensor]]:
        """The continuous features' vector, the features' rows, and the output's direct terms."""
        bottom, rows, terms = None, [], []
        if self.histories is not None:
            rows.append(self.histories(batch, self.embedding))
        elif self.embedding is not None:
            rows.append(self.embedding(batch))
        if self.vectors is not None:
            rows.append(self.vectors(batch))
        if self.encoding is not None:
            continuous = self.encoding(batch)
            bottom = self.bottom(continuous)
            if not self.config.plain:
                terms.append(self.curves(continuous))
            if self.continuous is not None:
                rows.append(self.continuous(continuous))
        if not rows:
            return bottom, continuous.new_empty(batch.num_rows, 0, self.config.width), terms
        kept = self.dropout(torch.cat(rows, dim=1) if len(rows) > 1 else rows[0])
        return bottom, kept, terms if self.products is None else [*terms, self.products(kept)]

    def _interact(self, bottom: Tensor | None, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Two terms of the logit: the top's output, and the sum of the weights in the table's `rows`."""
        raise NotImplementedError

    def _interaction_bytes(self) -> int:
        return 8 * self.vector_count**2  # Every pair of vectors interacts, unless a subclass knows better.

    def _table_shape(self, features: Schema) -> TableShape:
        # An id's weight lies in the same row as its vector, so that one lookup serves both.
        return TableShape.of(table_columns(features), self.config.width, has_weights=not self.config.plain)


class FactorizationMachine(nn.Module):
    """Maps [examples, rows, row length] to a term of each output: the sum of all pairs' dot products.

    New vectors are short, so their products are too small for the top layers to notice, and an effect that
    only a pair has may never be found. This term gives the vectors a gradient from the first step, as in
    DeepFM (Guo et al., 2017).
    """

    def __init__(self, rows: int, width: int, outputs: int) -> None:
        super().__init__()
        # The term then starts equally small for any number of rows.
        self.scale = _PRODUCT_SCALE / math.sqrt(rows * (rows - 1) / 2)
        # Each output weights the dimensions by 1 plus these, so weight decay does not turn the term off.
        self.weight = nn.Parameter(torch.zeros(width, outputs))

    def forward(self, rows: Tensor) -> Tensor:
        vectors = rows[:, :, : len(self.weight)].to(self.weight.dtype)
        products = (vectors.sum(1).square() - vectors.square().sum(1)) * (self.scale / 2)
        return (products.unsqueeze(2) * (1 + self.weight)).sum(1)


def table_columns(features: Schema) -> Schema:
    """The columns that have rows of their own in the table: all the categorical ones but the histories."""
    return features.tagged(Tags.CATEGORICAL).excluding_by_name(list(candidates_of(features)))


def _fix_for_unread(column: ColumnSchema) -> str:
    if column.is_list and (Tags.EMBEDDING in column.tags or pa.types.is_floating(column.value_dtype)):
        return "to use vectors, pass them through ops.AsVector and ops.Normalize"
    return fix_for_untagged(column)
