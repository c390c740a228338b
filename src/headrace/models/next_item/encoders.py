"""Encoders that turn the features of an event, a session or an item into vectors, and merge them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, pad

from headrace.distributed.row_shards import RowShard
from headrace.errors import HeadraceError
from headrace.loader import Batch, Ragged
from headrace.models.embedding_table import grow_shard, new_rows
from headrace.models.layers import PiecewiseLinear, WidenedLinear
from headrace.models.next_item.columns import Roles, first_item, vector_length
from headrace.models.next_item.config import NextItemConfig
from headrace.models.next_item.packing import PackedSessions, Tokens
from headrace.schema import ColumnSchema, Schema, Tags

INITIAL_STD = 0.02
# The output of PiecewiseLinear, for one column, that marks a missing value.
_IS_MISSING = 1


class IdVectors(nn.Module):
    """The vector of each id, or the mean for each list of ids, padding aside.

    If `sparse` is set, gradients are sparse, as those of nn.Embedding can be.
    """

    sparse = False
    shard: RowShard | None = None
    _zeros = 0

    def __init__(self, ids: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(new_rows(self, ids, width))

    @property
    def holder(self) -> nn.Module:
        return self

    @property
    def is_collective(self) -> bool:
        return self.shard is not None

    def initialise(self, rows: Tensor, first: int) -> Tensor:
        rows.normal_(std=INITIAL_STD)
        rows[: max(0, self._zeros - first)] = 0
        return rows

    @torch.no_grad()
    def start_at_zero(self, ids: int) -> None:
        """Set the first rows of a new table to zero, now or whenever they are drawn."""
        self._zeros = ids
        if not self.weight.is_meta:
            self.weight[:ids] = 0

    def forward(self, ids: Tensor | Ragged) -> Tensor:
        if isinstance(ids, Ragged):
            return self._mean_of_ragged(ids)
        if ids.dim() == 1:
            return (
                self._read(ids.long()) if self.shard is None else self.shard.look_up(self._read, ids.long())
            )
        counted = (ids != 0).unsqueeze(2)
        vectors: Tensor = self(ids.flatten()).unflatten(0, ids.shape)
        return (vectors * counted).sum(1) / counted.sum(1).clamp(min=1)

    def grow(self, ids: int) -> None:
        old = self.weight
        if self.shard is not None:
            if ids > self.shard.rows:
                grow_shard(self, ids, [(range(self.shard.rows), 0)])
        elif ids > len(old):
            added = old.new_empty(ids - len(old), old.shape[1]).normal_(std=INITIAL_STD)
            self.weight = nn.Parameter(torch.cat([old.detach(), added]), old.requires_grad)

    def _read(self, rows: Tensor) -> Tensor:
        # The gradient of index_select takes two kernels, where that of nn.Embedding sorts the ids.
        return embedding(rows, self.weight, sparse=True) if self.sparse else self.weight.index_select(0, rows)

    def _mean_of_ragged(self, ids: Ragged) -> Tensor:
        index = torch.arange(len(ids.values), device=ids.values.device)
        rows = torch.searchsorted(ids.offsets[1:], index, right=True)
        counted = (ids.values != 0).unsqueeze(1).to(self.weight.dtype)
        terms = torch.cat([self(ids.values) * counted, counted], dim=1)
        sums = terms.new_zeros(len(ids) + 1, terms.shape[1]).index_add(0, rows, terms)[:-1]
        return sums[:, :-1] / sums[:, -1:].clamp(min=1)


class _ContinuousVectors(nn.Module):
    def __init__(self, column: ColumnSchema, width: int) -> None:
        super().__init__()
        self.name = column.name
        self.curve = PiecewiseLinear(Schema([column]))
        self.projection = _small_linear(self.curve.width, width)

    def forward(self, numbers: Tensor) -> Tensor:
        vectors: Tensor = self.projection(self.curve(Batch({self.name: numbers})))
        return vectors


class _PretrainedVectors(nn.Module):
    def __init__(self, name: str, length: int, width: int) -> None:
        super().__init__()
        self.name, self.projection = name, _small_linear(length, width)

    def forward(self, vectors: Tensor | Ragged) -> Tensor:
        length = self.projection.in_features
        if isinstance(vectors, Ragged) or vectors.shape[1:] != (length,):
            raise HeadraceError(
                f"Column {self.name!r} must hold vectors of {length} numbers, as in the schema."
            )
        projected: Tensor = self.projection(vectors.float().nan_to_num())
        return projected


class FeatureEncoder(nn.Module):
    """Merges the vectors of some columns, and `others` further vectors, into one of `width`."""

    def __init__(self, columns: Schema, width: int, merge: str, *, per_event: bool, others: int = 0) -> None:
        super().__init__()
        self.names = columns.names
        self.encoders = nn.ModuleList(_encoder(column, width, per_event) for column in columns)
        parts = len(columns) + others
        self.projection: nn.Linear | None = None
        if merge == "concat" and parts > 1:
            self.projection = nn.Linear(parts * width, width, bias=False)
            # It starts as the sum, which keeps an item's input close to the vector that it is scored by.
            self.projection.weight = nn.Parameter(torch.eye(width).repeat(1, parts))

    def forward(self, read: Callable[[str], Tensor | Ragged], others: Sequence[Tensor] = ()) -> Tensor:
        parts = [
            *others,
            *(encoder(read(name)) for name, encoder in zip(self.names, self.encoders, strict=True)),
        ]
        if self.projection is None:
            return sum(parts[1:], parts[0])
        merged: Tensor = self.projection(torch.cat(parts, dim=1))
        return merged

    @torch.no_grad()
    def zero_unknown_values(self, columns: Schema) -> None:
        """Start null and unseen values at no effect, which they keep if training never meets one."""
        for column, encoder in zip(columns, self.encoders, strict=True):
            if isinstance(encoder, IdVectors):
                encoder.start_at_zero(first_item(column))
            elif isinstance(encoder, _ContinuousVectors):
                encoder.projection.weight[:, _IS_MISSING] = 0

    def grow(self, columns: Schema) -> None:
        for name, encoder in zip(self.names, self.encoders, strict=True):
            if isinstance(encoder, IdVectors):
                encoder.grow(columns[name].cardinality or 0)


def _small_linear(inputs: int, outputs: int) -> nn.Linear:
    """A layer that turns numbers of about 1 into a vector as short as a new id's."""
    layer = WidenedLinear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=INITIAL_STD / inputs**0.5)
    return layer


def _encoder(column: ColumnSchema, width: int, per_event: bool) -> nn.Module:
    if Tags.CATEGORICAL in column.tags:
        return IdVectors(column.cardinality or 0, width)
    length = vector_length(column, per_event=per_event)
    return (
        _ContinuousVectors(column, width)
        if length is None
        else _PretrainedVectors(column.name, length, width)
    )


class TokenEncoder(nn.Module):
    """Merges an item's vector with its event's features, and adds the session's context."""

    def __init__(self, roles: Roles, config: NextItemConfig) -> None:
        super().__init__()
        width, merge = config.width, config.merge
        self.events = FeatureEncoder(roles.events, width, merge, per_event=True, others=1)
        self.context = FeatureEncoder(roles.context, width, merge, per_event=False) if roles.context else None
        if config.objective != "causal":
            self.mask = nn.Parameter(torch.empty(width).normal_(std=INITIAL_STD))

    def forward(
        self, items: Tensor, sessions: PackedSessions, tokens: Tokens, hidden: Tensor | None
    ) -> Tensor:
        """A `hidden` token shows nothing of its event: any of its features could give the item away."""
        vectors: Tensor = self.events(lambda name: sessions.values(name, tokens.events), [items])
        if hidden is not None:
            vectors = torch.where(hidden.unsqueeze(1), self.mask, vectors)
        if self.context is not None:
            context = pad(self.context(sessions.batch.__getitem__), (0, 0, 0, 1))
            vectors = vectors + context.index_select(0, tokens.rows)
        return vectors

    def grow(self, roles: Roles) -> None:
        self.events.grow(roles.events)
        if self.context is not None:
            self.context.grow(roles.context)
