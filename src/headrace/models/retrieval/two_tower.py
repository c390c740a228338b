"""TwoTower: a query tower that reads a user's history, and an item tower that reads an id and its features.

id, features -> item tower -> a unit vector and a bias --+--> cosine / temperature + bias
history -> the weighted sum of its items' unit vectors --+
                    plus a vector of the user's features
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

from headrace.dataset import Dataset
from headrace.errors import HeadraceError, whole_number
from headrace.loader import Batch, Ragged
from headrace.models.derived import Derived
from headrace.models.embedding_table import check_is_whole, tables_on
from headrace.models.features import warn_of_unread
from headrace.models.next_item.columns import check_grown, checked_schema, features_of
from headrace.models.next_item.encoders import FeatureEncoder
from headrace.models.next_item.items import ItemTable
from headrace.models.next_item.log_sums import log_sums_of_all
from headrace.models.retrieval.histories import Events, HistoryColumns
from headrace.models.retrieval.two_tower_items import ItemTower
from headrace.models.retrieval.two_tower_loss import Pairs, leave_one_out_loss, softmax_table
from headrace.models.sharded_index import ShardedIndex
from headrace.models.top_k import NO_ITEM, ItemIndex
from headrace.runtime.device import DeviceLike
from headrace.schema import Schema, Tags

_MAX_ITEMS_IN_FULL = 200_000
_INPUT_POWER = -0.15
_MIN_TEMPERATURE = 0.001
# In this share of a step's rows the query is the user's features alone, as it is for one without history.
_HISTORY_DROPOUT = 0.2
_READS = "it reads only the items, their weight and its context, and takes features of items from item_table"


def checked_temperature(given: object) -> float:
    if not (isinstance(given, int | float) and _MIN_TEMPERATURE <= given < math.inf):
        raise HeadraceError(f"temperature must be a number of at least {_MIN_TEMPERATURE}, not {given!r}.")
    return float(given)


@dataclass(frozen=True)
class TwoTowerConfig:
    """TwoTower's arguments, checked, and in the form in which they are saved."""

    item: str
    weight: str | None
    width: int
    temperature: float
    softmax: str
    samples: int
    max_length: int
    id_dropout: float

    def __post_init__(self) -> None:
        for name, minimum in (("width", 2), ("samples", 1), ("max_length", 2)):
            object.__setattr__(self, name, whole_number(name, getattr(self, name), minimum=minimum))
        object.__setattr__(self, "temperature", checked_temperature(self.temperature))
        if not (isinstance(self.id_dropout, int | float) and 0 <= self.id_dropout < 1):
            raise HeadraceError(f"id_dropout must be at least 0 and less than 1, not {self.id_dropout!r}.")
        if self.softmax not in ("full", "sampled"):
            raise HeadraceError(f"softmax={self.softmax!r} is unknown. Use 'auto', 'full' or 'sampled'.")


class TwoTower(nn.Module):
    """Recommends items from a user's history, by the dot product of a query vector and an item vector.

    A row is one user. It has no weights for a user, so it serves those whom training never saw.

    Args:
        schema: It has a list of item ids, from old to new if they have an order.
        item: That list. By default the one tagged "item_id", or the only categorical list.
        weight: A list with a weight for each event.
        width: The length of the vectors, whose last number is the bias.
        temperature: Cosines are divided by it.
        softmax: "full", "sampled", or "auto", which samples in catalogues of over 200,000 items.
        samples: The items that a sampled softmax draws in each step, beside those of the batch.
        max_length: A step learns from a random sample of about this many events of a longer history.
        recency: In a query, the nth latest event weighs n ** -recency. With 0, order does not matter.
        item_table: A row of encoded features for each item id. The model keeps a copy.
        id_dropout: With an item table, the share of items that a step sees by their features alone.
            Unless it is 0, training also adds noise to pretrained vectors.
        exclude_seen: Whether recommendations leave out what a history already has, unless told. If not,
            the model also learns which items are repeated.
        context: Encoded features of the user. Their vector is added to the history's sum, so it counts
            most where the history is short.
        table_device: Where the tables of ids are made. "meta" leaves that to `Trainer(shard_tables=True)`.

    >>> import pyarrow as pa
    >>> import headrace as hr
    >>> users = hr.Dataset(pa.table({"items": [["tent", "stove"], ["stove", "gas"]]}), device="cpu")
    >>> encoded = hr.Workflow(["items"] >> hr.ops.Categorify()).fit_transform(users)
    >>> model = TwoTower(encoded.schema, width=8)
    >>> with hr.Loader(encoded, batch_size=2) as loader:
    ...     queries = model.query_vectors(next(iter(loader)))
    >>> (queries @ model.item_vectors().T).shape
    torch.Size([2, 6])
    """

    def __init__(
        self,
        schema: Schema,
        *,
        item: str | None = None,
        weight: str | None = None,
        width: int = 256,
        temperature: float = 0.12,
        softmax: str = "auto",
        samples: int = 8192,
        max_length: int = 1024,
        recency: float = 0.0,
        item_table: Dataset | None = None,
        id_dropout: float = 0.3,
        exclude_seen: bool = False,
        context: Sequence[str] = (),
        table_device: DeviceLike = None,
    ) -> None:
        super().__init__()
        self.columns = columns = HistoryColumns.of(schema, item, weight)
        named = [context] if isinstance(context, str) else list(context)
        self.context = features_of(
            checked_schema(schema).select(named).excluding_by_name(columns.schema.names)
        )
        if others := [name for name in named if name not in self.context]:
            raise HeadraceError(
                f"context names {others[0]!r}, which is no feature of a user. Name columns that are tagged "
                "'categorical' or 'continuous', other than the items."
            )
        self._schema = Schema([*columns.schema, *self.context])
        unread = schema.excluding_by_name(self.schema.names).excluding_by_tag(Tags.USER)
        warn_of_unread(type(self).__name__, unread, lambda _: _READS, stacklevel=2)
        if softmax == "auto":
            softmax = "sampled" if columns.cardinality > _MAX_ITEMS_IN_FULL else "full"
        self.config = TwoTowerConfig(
            columns.item, weight, width, temperature, softmax, samples, max_length, id_dropout
        )
        if not (isinstance(recency, int | float) and 0 <= recency < math.inf):
            raise HeadraceError(f"recency must be a number of at least 0, not {recency!r}.")
        self.item, self.recency, self.exclude_seen = columns.item, float(recency), bool(exclude_seen)
        table = None if item_table is None else ItemTable.read(item_table, self.schema[self.item])
        with tables_on(table_device):
            self.items = self._tower(table)
            self.users = None
            if self.context:
                self.users = FeatureEncoder(self.context, self.config.width - 1, "sum", per_event=False)
        self._index = Derived[tuple[Tensor, ItemIndex | ShardedIndex]]()

    @property
    def schema(self) -> Schema:
        return self._schema

    def forward(self, batch: Batch) -> Tensor:
        """The same as `losses`, for wrappers such as DistributedDataParallel."""
        return self.losses(batch)

    def target_counts(self, batch: Batch) -> Tensor:
        """How many events `losses` is summed over, as [1]."""
        return self._events_per_row(batch).sum(0, keepdim=True)

    def losses(self, batch: Batch) -> Tensor:
        """The summed loss of predicting each event from the rest of its history, as [1].

        In evaluation mode nothing is drawn at random.
        """
        if torch.is_grad_enabled():
            self._index.clear()
        events, config = self.columns.events(batch), self.config
        if self.training and len(events.items) > config.max_length:
            lengths = self.columns.lists(batch).lengths[events.rows]
            events.weights.mul_(torch.rand_like(events.weights) * lengths < config.max_length)
        pairs, log_sums_of = self._pairs(events, batch.num_rows), None
        encode = partial(self.items.encode, id_dropout=config.id_dropout if self.training else 0.0)
        if self.training and config.softmax == "sampled":
            ids, places, log_weights = self.items.sample(pairs.items, batch.num_rows, config.samples)
        elif (shard := self.items.ids.shard) is None:
            ids, places, log_weights = None, pairs.items, self.items.log_weights(None)
        else:
            ids, places = pairs.items.unique(return_inverse=True)
            log_weights = self.items.log_weights(ids)
            log_sums_of = partial(
                log_sums_of_all,
                table_of=lambda block: softmax_table(*encode(block), self.items.log_weights(block)),
                count=shard.rows,
                rows=pairs.rows,
                ids=pairs.items,
            )
        keys, biases = encode(ids)
        context, input_weights = self._context_vectors(batch), self._input_weights(pairs.items)
        if self.training and context is not None:
            has_history = torch.rand(batch.num_rows, device=context.device) >= _HISTORY_DROPOUT
            input_weights = input_weights * has_history[pairs.rows]
        loss = leave_one_out_loss(
            pairs._replace(items=places),
            input_weights,
            self._events_per_row(batch),
            (keys, biases, log_weights),
            temperature=config.temperature,
            exclude_seen=self.exclude_seen,
            context=context,
            log_sums_of=log_sums_of,
        )
        return loss.unsqueeze(0)

    def item_vectors(self) -> Tensor:
        """A vector for each id, as [cardinality, width]. Those of reserved ids mean nothing.

        The model keeps them until its weights change, so do not write to them.
        """
        check_is_whole(self, "item_vectors")
        return self._searched()[0]

    @torch.no_grad()
    def query_vectors(self, batch: Batch) -> Tensor:
        """A vector for each row, as [rows, width]. With no known item and no context, it picks the bias."""
        vectors, index = self._searched()
        return self._queries(batch, index if isinstance(index, ShardedIndex) else vectors)

    @torch.no_grad()
    def top_k(
        self, batch: Batch, k: int, *, exclude_seen: bool | None = None, allowed: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The ids and scores of each row's best items, among the ids for which `allowed` is true.

        A row with too few ends in ids of -1.
        """
        (vectors, index), first, seen = self._searched(), self.columns.first_item, self.columns.lists(batch)
        excludes = self.exclude_seen if exclude_seen is None else exclude_seen
        k = whole_number("k", k, minimum=1)
        if isinstance(index, ShardedIndex):
            return index.top_k(
                self._queries(batch, index), k, allowed=allowed, excluded=seen if excludes else None
            )
        places, scores = index.top_k(
            self._queries(batch, vectors),
            k,
            allowed=None if allowed is None else allowed[first:],
            excluded=Ragged(seen.values - first, seen.offsets) if excludes else None,
        )
        return torch.where(places == NO_ITEM, places, places + first), scores

    def grow(self, schema: Schema, *, item_table: Dataset | None = None) -> None:
        """Add rows for the ids that `partial_fit` added, and keep what was learnt.

        `item_table` replaces the model's own. Optimisers made before this do not know the new tables.
        """
        check_grown(self.schema, checked_schema(schema), "the schema")
        grown = Schema(replace(column, cardinality=schema[column.name].cardinality) for column in self.schema)
        table = None
        if item_table is not None:
            table = ItemTable.read(item_table, grown[self.item]).arranged_like(self.items.table_schema)
        self.columns = HistoryColumns.of(grown, self.item, self.config.weight)
        self.items.grow(self.columns.cardinality, table)
        self._schema, self.context = grown, grown.select(self.context.names)
        if self.users is not None:
            self.users.grow(self.context)

    def saved_arguments(self) -> dict[str, Any]:
        return asdict(self.config) | {
            "recency": self.recency,
            "item_table": self.items.table_schema.to_json(),
            "exclude_seen": self.exclude_seen,
            "context": self.context.names,
        }

    @classmethod
    def from_saved(cls, schema: Schema, arguments: Mapping[str, Any]) -> Self:
        """A model that is ready for the saved state_dict."""
        given = dict(arguments)
        features = Schema.from_json(given.pop("item_table"))
        model = cls(schema, **given)
        if features:
            model.items = model._tower(ItemTable.blank(features, model.columns.cardinality))
        return model

    def _tower(self, table: ItemTable | None) -> ItemTower:
        return ItemTower(self.columns, self.config.width, table, is_sparse=self.config.softmax == "sampled")

    def _searched(self) -> tuple[Tensor, ItemIndex | ShardedIndex]:
        """The vectors of this rank's ids, and an index of the ids that are items."""
        shard = self.items.ids.shard

        def make() -> tuple[Tensor, ItemIndex | ShardedIndex]:
            # The search is quickest when the bias is no larger than the rest of a vector.
            vectors, first = self.items.vectors(bias_scale=self.config.temperature), self.columns.first_item
            return vectors, ItemIndex(vectors[first:]) if shard is None else ShardedIndex(
                vectors, shard, first
            )

        sources = chain(self.items.parameters(), self.items.buffers())
        return self._index.get(sources, make, together=shard is not None)

    def _queries(self, batch: Batch, vectors: Tensor | ShardedIndex) -> Tensor:
        events = self.columns.events(batch)
        if self.recency:
            places = torch.arange(events.items.shape[0], device=events.items.device)
            ages = self.columns.lists(batch).offsets[1:][events.rows] - places
            events.weights.mul_(ages.float() ** -self.recency)
        pairs = self._pairs(events, batch.num_rows)
        weights = self._input_weights(pairs.items)
        if isinstance(vectors, ShardedIndex):
            ids, places = pairs.items.unique(return_inverse=True)
            pairs, vectors = pairs._replace(items=places), vectors.vectors_of(ids)
        sums = pairs.sums(vectors, weights, batch.num_rows)
        context = self._context_vectors(batch)
        sums = sums[:, :-1] if context is None else sums[:, :-1] + context
        return pad(normalize(sums), (0, 1), value=1.0) / self.config.temperature

    def _context_vectors(self, batch: Batch) -> Tensor | None:
        return None if self.users is None else self.users(batch.__getitem__).float()

    def _events_per_row(self, batch: Batch) -> Tensor:
        return self.columns.lists(batch).lengths.clamp(max=self.config.max_length).float()

    def _input_weights(self, ids: Tensor) -> Tensor:
        """A popular item says less of a taste than a rare one, but is no less likely to be repeated."""
        return (self.items.popularity[ids] + 1).float() ** (_INPUT_POWER if self.exclude_seen else 0)

    def _pairs(self, events: Events, row_count: int) -> Pairs:
        """Each row's distinct items, in order of row."""
        counted = events.weights.nonzero().view(-1)
        keys, owners, counts = ((events.rows << 32) + events.items)[counted].unique(
            return_inverse=True, return_counts=True
        )
        totals = events.weights.new_zeros(keys.shape[0]).index_add_(0, owners, events.weights[counted])
        rows, items = keys >> 32, keys & 0xFFFFFFFF
        # Only the proportions within a row matter, and these keep any unit of weight in range.
        totals /= totals.new_zeros(row_count).scatter_reduce_(0, rows, totals, "amax")[rows]
        if self.exclude_seen:
            # A repeat is no target, so it says less than a new item does, and all of an item's events go.
            return Pairs(rows, items, totals.sqrt(), totals.sqrt())
        return Pairs(rows, items, totals, totals / counts)
