"""A model of what a session does next.

sessions -> objective: tokens -> inputs -> body -> states -+-> scores of all items
                                   ^                       +-> a session's labels
           item ids, item table -> item vectors, which are also what the states are scored against
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Self

import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, pad

from headrace.dataset import Dataset
from headrace.errors import HeadraceError, whole_number
from headrace.kernels.cuda import is_traced
from headrace.loader import Batch, Ragged
from headrace.loader.replay import may_replay
from headrace.models.derived import Derived
from headrace.models.embedding_table import check_is_whole, tables_on
from headrace.models.features import warn_of_unread
from headrace.models.next_item.bodies import build_body, described_body
from headrace.models.next_item.columns import Roles, check_grown, checked_schema, first_item, fix_for_unread
from headrace.models.next_item.config import Head, LabelHead, NextItemConfig, checked_heads, heads_from_json
from headrace.models.next_item.encoders import FeatureEncoder, IdVectors, TokenEncoder
from headrace.models.next_item.few_sessions import states_and_queries
from headrace.models.next_item.heads import ItemKeys, ItemStatistics, LabelHeads, is_sampled
from headrace.models.next_item.items import ItemTable, ItemVectors
from headrace.models.next_item.objectives import TrainingTargets, objective_of
from headrace.models.next_item.packing import PackedSessions, Tokens
from headrace.models.next_item.repeats import RecentItems, RepeatBoost
from headrace.models.next_item.top_k import ItemSearch, Queries
from headrace.models.next_item.transformer import FEW_SESSIONS, PLAIN_MODULES, Transformer
from headrace.models.scoring import evaluation_mode, is_made_of, tensors_of
from headrace.models.skipped_items import Boosts
from headrace.runtime.device import DeviceLike
from headrace.schema import ColumnSchema, Schema

_EVENTS_IN_MEAN = 16
_PLAIN_PARTS = {*PLAIN_MODULES, TokenEncoder, FeatureEncoder, IdVectors}
# Adding sparse gradients waits for the device once they have more rows than their table has weights.
_MIN_SPARSE_WEIGHTS = 2**21


class NextItem(nn.Module):
    """Predicts the next item of a session. A row is one session, whose lists run from old to new.

    Args:
        schema: Lists tagged "categorical" or "continuous" describe events, and flat columns the session.
        item: The list of item ids. By default the one tagged "item_id", or the only categorical list.
        width: The embedding dimension, which is also that of the body's states.
        max_length: The most events that the body sees at once.
        body: "transformer", "gru", "gpt2", "bert", "xlnet", a Hugging Face configuration, or a module.
        layers: The depth of a body that is given by name.
        attention_heads: Of a body that is given by name.
        dropout: On the inputs. Within a body that is given by name, it is 0.4 times this.
        objective: "causal", "masked", "permutation" or "replaced" (replaced-token detection).
        mask_probability: The share of events that the objectives other than "causal" predict.
        heads: One NextItemHead, and any number of BinaryHead and RegressionHead.
        merge: How features are joined: "concat", followed by a linear layer, or "sum".
        item_table: A row of encoded features for each item id. The model keeps a copy.
        exclude_seen: Whether ranks and recommendations leave out what a session already has, unless told.
        table_device: Where the tables of ids are made. "meta" leaves that to `Trainer(shard_tables=True)`.

    >>> import pyarrow as pa
    >>> import headrace as hr
    >>> sessions = hr.Dataset(pa.table({"items": [["tent", "stove"], ["stove", "gas"]]}), device="cpu")
    >>> encoded = hr.Workflow(["items"] >> hr.ops.Categorify()).fit_transform(sessions)
    >>> with hr.Loader(encoded, batch_size=2) as loader:
    ...     ids, scores = NextItem(encoded.schema, width=8).top_k(next(iter(loader)), k=3)
    >>> ids.shape
    torch.Size([2, 3])
    """

    popularity: Tensor

    def __init__(
        self,
        schema: Schema,
        *,
        item: str | None = None,
        width: int = 256,
        max_length: int = 50,
        body: Any = "transformer",
        layers: int = 1,
        attention_heads: int = 2,
        dropout: float = 0.5,
        objective: str = "causal",
        mask_probability: float = 0.15,
        heads: Sequence[Head] | None = None,
        merge: str = "concat",
        item_table: Dataset | None = None,
        exclude_seen: bool = False,
        table_device: DeviceLike = None,
    ) -> None:
        super().__init__()
        heads = checked_heads(heads)
        self.labels = [head.column for head in heads if isinstance(head, LabelHead)]
        roles = Roles.of(schema, item, self.labels)
        self.schema, self.item, self.first_item = roles.schema, roles.item.name, first_item(roles.item)
        unread = schema.excluding_by_name([*self.schema.names, *self.labels])
        warn_of_unread(type(self).__name__, unread, fix_for_unread, stacklevel=2)
        self.config = config = NextItemConfig(
            self.item,
            width,
            max_length,
            described_body(body),
            layers,
            attention_heads,
            dropout,
            objective,
            mask_probability,
            heads,
            merge,
        )
        self.exclude_seen = bool(exclude_seen)
        self._objective = objective_of(config, self.first_item)
        cardinality = roles.item.cardinality or 0
        table = None if item_table is None else ItemTable.read(item_table, roles.item)
        with tables_on(table_device):
            self.items = ItemVectors(cardinality, config.width, merge, table)
            self.inputs = TokenEncoder(roles, config)
        if config.item_head.cold_start:
            self.items.zero_unknown_values()
        self.body = build_body(config, body)
        self.label_heads = LabelHeads(config) if self.labels else None
        self.detector = nn.Linear(config.width, 1) if objective == "replaced" else None
        self.register_buffer("popularity", torch.zeros(cardinality, dtype=torch.int64))
        window = min(config.item_head.repeats, self._objective.events_shown)
        self.repeat_boost = RepeatBoost(config.width, window) if window else None
        self._statistics: Derived[ItemStatistics] = Derived(compares_values=False)
        self._search: Derived[ItemSearch] = Derived()

        self.head_names = ("next_item", *self.labels)
        self.head_weights = tuple(float(head.weight) for head in heads)
        if self.detector is not None:
            self.head_names += ("replaced",)
            self.head_weights += self.head_weights[:1]
        self.is_capturable = config.body == "transformer"
        self._choose_gradients()

    def forward(self, batch: Batch) -> Tensor:
        """The same as `losses`, for wrappers such as DistributedDataParallel."""
        return self.losses(batch)

    def target_counts(self, batch: Batch) -> Tensor:
        """How many targets each of `losses` is summed over."""
        sessions = PackedSessions(batch, self.item)
        counts = [self._objective.count(sessions)]
        if self.label_heads is not None:
            counts += self.label_heads.counts(batch)
        if self.detector is not None:
            counts.append(sessions.offsets[-1])
        return torch.stack(counts).float()

    def losses(self, batch: Batch) -> Tensor:
        """The summed loss of each of `head_names`. In evaluation mode nothing is drawn at random."""
        if torch.is_grad_enabled():
            self._search.clear()
        sessions, catalogue = PackedSessions(batch, self.item), self._catalogue()
        targets = self._objective.for_training(sessions, at_random=self.training)
        states = targets.of_asked(self._states(sessions, targets.tokens, targets.hidden))
        losses = [catalogue.loss(states, sessions, targets.events)]
        if self.label_heads is not None:
            losses += self.label_heads.losses(self._summaries(sessions, drop_last=False), batch)
        if self.detector is not None:
            guesses = catalogue.guesses(states, at_random=self.training)
            losses.append(self._detection_loss(self.detector, sessions, targets, guesses))
        return torch.stack(losses)

    def target_ranks(
        self,
        batch: Batch,
        *,
        exclude_seen: bool | None = None,
        by_popularity: bool = False,
        limit: int | None = None,
    ) -> Tensor:
        """The rank of each row's last item given those before it, from 1, and after any that tie with it.

        A target that `top_k` could never give has rank 2**31 - 1. `by_popularity` ranks without the model.
        With `limit`, which is faster in a large catalogue, a rank beyond it may be given as 2**31 - 1 too.
        """
        limit = None if limit is None else whole_number("limit", limit, minimum=1)
        with self._predicting():
            sessions = PackedSessions(batch, self.item)
            targets = sessions.ids[sessions.offsets[1:] - 1] * (sessions.lengths > 0)
            search = self._item_search()
            return search.ranks(
                self._queries(sessions, search, True, exclude_seen, by_popularity), targets, limit
            )

    def top_k(
        self, batch: Batch, k: int, *, exclude_seen: bool | None = None, allowed: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The ids and scores of the best items to follow each row, both of [rows, min(k, items)].

        `allowed` has a bool for each id. If it or `exclude_seen` leaves a row too few items, the row ends in
        ids of -1 with scores of minus infinity.
        """
        k = whole_number("k", k, minimum=1)
        if allowed is not None:
            if getattr(allowed, "dtype", None) != torch.bool or allowed.shape != self.popularity.shape:
                raise HeadraceError(
                    f"allowed must be a tensor of {len(self.popularity):,} bools, one per id."
                )
            allowed = allowed.to(self.popularity.device)
        with self._predicting():
            search = self._item_search()
            queries = (
                self._few_queries(batch, search, exclude_seen)
                or self._replayed_queries(batch, search, exclude_seen)
                or self._queries(PackedSessions(batch, self.item), search, False, exclude_seen, False)
            )
            return search.top_k(queries, k, allowed)

    def query_vectors(self, batch: Batch) -> Tensor:
        """[rows, width + 2]. Its dot products with `item_vectors` are the scores, less any repeat boost.

        A row that has no known item gets the vector that picks out the items' popularity.
        """
        with self._predicting():
            sessions = PackedSessions(batch, self.item)
            queries = self._queries(sessions, self._item_search(), False, True, False)
            return queries.with_bias_columns()

    def item_vectors(self) -> Tensor:
        """[ids, width + 2]: each item's key, its bias, and the log of 1 + its training events."""
        check_is_whole(self, "item_vectors")
        with self._predicting():
            return self._item_search().item_vectors()

    def predict_labels(self, batch: Batch) -> dict[str, Tensor]:
        """By column, each session's probability from a BinaryHead or value from a RegressionHead."""
        if self.label_heads is None:
            return {}
        with self._predicting():
            return self.label_heads.predictions(
                self._summaries(PackedSessions(batch, self.item), drop_last=False)
            )

    def grow(self, schema: Schema, *, item_table: Dataset | None = None) -> None:
        """Add rows for the ids that `partial_fit` added, and keep what was learnt.

        `item_table` replaces the model's own. Optimisers made before this do not know the new tables.
        """
        check_grown(self.schema, checked_schema(schema), "the schema")
        grown = Schema(replace(column, cardinality=schema[column.name].cardinality) for column in self.schema)
        roles = Roles.of(grown, self.item, [])
        table = None
        if item_table is not None:
            table = ItemTable.read(item_table, roles.item).arranged_like(self.items.table_schema)
        cardinality = roles.item.cardinality or 0
        self.items.grow(cardinality, table)
        self.inputs.grow(roles)
        self.popularity = pad(self.popularity, (0, cardinality - len(self.popularity)))
        self.schema = grown
        self._choose_gradients()

    def saved_arguments(self) -> dict[str, Any]:
        if self.config.body is None:
            raise HeadraceError(
                "A NextItem whose body is a module of your own could not be rebuilt from a folder. "
                "Save the workflow with workflow.save, and the model's state_dict yourself."
            )
        return self.config.to_json() | {
            "item_table": self.items.table_schema.to_json(),
            "exclude_seen": self.exclude_seen,
        }

    @classmethod
    def from_saved(cls, schema: Schema, arguments: Mapping[str, Any]) -> Self:
        """A model that is ready for the saved state_dict."""
        given: dict[str, Any] = dict(arguments, heads=heads_from_json(arguments["heads"]))
        columns = Schema.from_json(given.pop("item_table"))
        labels = [
            ColumnSchema(head.column, pa.float32()) for head in given["heads"] if isinstance(head, LabelHead)
        ]
        model = cls(Schema([*schema, *labels]), **given)
        if columns:
            cardinality, config = len(model.popularity), model.config
            model.items = ItemVectors(
                cardinality, config.width, config.merge, ItemTable.blank(columns, cardinality)
            )
            model._choose_gradients()
        return model

    def _choose_gradients(self) -> None:
        head = self.config.item_head
        self.items.ids.sparse = head.sparse and is_sampled(head, len(self.popularity) - self.first_item)
        if self.items.ids.sparse and self.items.ids.weight.numel() < _MIN_SPARSE_WEIGHTS:
            self.is_capturable = False

    def _catalogue(self) -> ItemKeys:
        head, described = self.config.item_head, self.items.features is not None
        make = partial(ItemStatistics, head, self.popularity, self.first_item, described=described)
        statistics = (
            make() if torch.compiler.is_compiling() else self._statistics.get([self.popularity], make)
        )
        return ItemKeys(head, self.items, statistics, self.first_item, self.repeat_boost, self.training)

    def _item_search(self) -> ItemSearch:
        sources = [self.popularity, *tensors_of(self.items)]
        return self._search.get(
            sources,
            lambda: ItemSearch(self._catalogue(), self.popularity),
            together=self.items.ids.is_collective,
        )

    def _inputs(self, sessions: PackedSessions, tokens: Tokens, hidden: Tensor | None) -> Tensor:
        vectors = self._catalogue().vectors(sessions.ids.index_select(0, tokens.events))
        inputs: Tensor = self.inputs(vectors, sessions, tokens, hidden)
        return inputs

    def _states(self, sessions: PackedSessions, tokens: Tokens, hidden: Tensor | None) -> Tensor:
        states: Tensor = self.body(self._inputs(sessions, tokens, hidden), tokens)
        return states

    def _summaries(self, sessions: PackedSessions, *, drop_last: bool) -> Tensor:
        """The state from which each session's next item is predicted, or zeros if it has no tokens."""
        tokens, hidden = self._objective.for_prediction(sessions, drop_last=drop_last)
        last = (tokens.ends - 1).clamp_(min=0)
        if isinstance(self.body, Transformer) and not self.training:
            states: Tensor = self.body(self._inputs(sessions, tokens, hidden), tokens, last)
        else:
            states = self._states(sessions, tokens, hidden).index_select(0, last)
        return states * (pad(tokens.ends, (1, 0)).diff() > 0).unsqueeze(1)

    def _is_unknown(self, sessions: PackedSessions, is_known: Tensor, shown: Tensor, stops: Tensor) -> Tensor:
        """Whether the model knows no item that the body reads of each session's first `shown` events."""
        known = pad(is_known.index_select(0, sessions.ids).cumsum(0), (1, 0))
        starts = stops - shown.clamp(max=self._objective.events_shown)
        return known.index_select(0, stops) == known.index_select(0, starts)

    def _few_queries(self, batch: Batch, search: ItemSearch, exclude_seen: bool | None) -> Queries | None:
        """`_queries` for `top_k` from `few_sessions`, if that covers this model and batch."""
        config, lists = self.config, batch[self.item]
        if not (
            (config.body, config.objective, config.layers, len(self.schema))
            == ("transformer", "causal", 1, 1)
            and type(self) is NextItem
            and isinstance(lists, Ragged)
            and lists.values.is_cpu
            and 0 < batch.num_rows <= FEW_SESSIONS
            and self.items.ids.weight.dtype == torch.float32
            and self.items.ids.shard is None
            and not is_traced()
            and all(is_made_of(part, _PLAIN_PARTS) for part in (self.body, self.inputs, self.items.ids))
            and not (self.items._forward_hooks or self.items._forward_pre_hooks)
        ):
            return None
        assert isinstance(self.body, Transformer)
        states, queries, is_unknown = states_and_queries(
            self.body, self._catalogue(), lists, config.max_length
        )
        seen = lists if (self.exclude_seen if exclude_seen is None else exclude_seen) else None
        boosts = None
        if (self.repeat_boost is not None and seen is None) or config.item_head.session_mean:
            sessions = PackedSessions(batch, self.item)
            queries, boosts = self._adjusted(
                sessions, search, states, queries, sessions.lengths, seen is None
            )
        return Queries(queries, is_unknown, seen, boosts)

    def _replayed_queries(
        self, batch: Batch, search: ItemSearch, exclude_seen: bool | None
    ) -> Queries | None:
        """`_queries` for `top_k` from a CUDA graph, if there is one."""
        can_capture = type(self) is NextItem and isinstance(self.body, Transformer)
        # Only by reading its values could the cache of statistics tell that an inference tensor is unchanged.
        if (
            not (can_capture and may_replay(search.keys.device, batch.num_rows))
            or self.popularity.is_inference()
        ):
            return None
        lists, excludes = batch[self.item], self.exclude_seen if exclude_seen is None else exclude_seen

        def tensors(padded: Batch) -> tuple[Tensor, ...]:
            queries = self._queries(PackedSessions(padded, self.item), search, False, excludes, False)
            assert queries.vectors is not None
            return queries.vectors, queries.is_unknown, *(queries.boosts or ())

        if (found := search.replays.run_model(self, excludes, tensors, batch)) is None:
            return None
        if excludes and not isinstance(lists, Ragged):
            sessions = PackedSessions(batch, self.item)
            lists = Ragged(sessions.ids, sessions.offsets)
        seen = lists if excludes else None
        return Queries(found[0], found[1], seen, Boosts(*found[2:]) if found[2:] else None)

    def _queries(
        self,
        sessions: PackedSessions,
        search: ItemSearch,
        drop_last: bool,
        exclude_seen: bool | None,
        by_popularity: bool,
    ) -> Queries:
        shown = (sessions.lengths - 1).clamp_(min=0) if drop_last else sessions.lengths
        stops, seen = sessions.starts + shown, None
        if self.exclude_seen if exclude_seen is None else exclude_seen:
            # Padding takes the place of an event that is not shown.
            ids = sessions.ids.index_fill(0, stops[sessions.lengths > 0], 0) if drop_last else sessions.ids
            seen = Ragged(ids, sessions.offsets)
        if by_popularity:
            return Queries(None, torch.ones_like(shown, dtype=torch.bool), seen)
        states = self._summaries(sessions, drop_last=drop_last)
        catalogue = self._catalogue()
        queries, boosts = self._adjusted(
            sessions, search, states, catalogue.queries(states), shown, seen is None
        )
        return Queries(
            queries, self._is_unknown(sessions, catalogue.statistics.is_known, shown, stops), seen, boosts
        )

    def _adjusted(
        self,
        sessions: PackedSessions,
        search: ItemSearch,
        states: Tensor,
        queries: Tensor,
        shown: Tensor,
        may_repeat: bool,
    ) -> tuple[Tensor, Boosts | None]:
        """The queries drawn towards their sessions' items, and the boosts of those items."""
        stops, boosts = sessions.starts + shown, None
        if (boost := self.repeat_boost) is not None and may_repeat:
            recent = RecentItems.of(sessions.ids, sessions.starts, stops, boost.window, self.first_item)
            keys = search.keys_of(recent.ids)
            values = boost(states, recent, (keys @ queries.unsqueeze(2)).squeeze(2), boost.leanings_of(keys))
            boosts = Boosts(recent.ids, values)
        if share := self.config.item_head.session_mean:
            lags = torch.arange(
                1, min(_EVENTS_IN_MEAN, self._objective.events_shown) + 1, device=stops.device
            )
            latest = sessions.ids[(stops.unsqueeze(1) - lags).clamp_(min=0)] * (lags <= shown.unsqueeze(1))
            queries = search.drawn_towards(queries, latest, share)
        return queries, boosts

    def _detection_loss(
        self, detector: nn.Module, sessions: PackedSessions, targets: TrainingTargets, guesses: Tensor
    ) -> Tensor:
        """Put the model's own guesses in place of the hidden items, and have it tell which are wrong."""
        tokens = targets.tokens
        shown = sessions.ids.scatter(0, targets.events, guesses)[tokens.events]
        # No event shows its other features, since those of a replaced one would not match its item.
        bare = replace(tokens, events=torch.full_like(tokens.events, sessions.size))
        states = self.body(self.inputs(self._catalogue().vectors(shown), sessions, bare, None), tokens)
        is_replaced = (shown != sessions.ids[tokens.events]).float()
        logits = detector(states).squeeze(1).float()
        return binary_cross_entropy_with_logits(logits, is_replaced, tokens.is_live.float(), reduction="sum")

    @contextmanager
    def _predicting(self) -> Iterator[None]:
        kind = self.popularity.device.type
        in_full = torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()
        with evaluation_mode(self), torch.no_grad(), in_full:
            yield
