"""TwoStage: candidates from several sources, ranked by counts and recency as of the latest moment.

history -+-> retrieval model ---+
         +-> what follows it ---+
         +-> its own items -----+-> candidates -> features of the pair, the item and the user -> ranker
item counts -> popular items ---+
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn

from headrace.dataset import Dataset
from headrace.errors import HeadraceError, whole_number
from headrace.loader import Batch, Ragged
from headrace.models.derived import Derived
from headrace.models.next_item.columns import check_grown, checked_schema
from headrace.models.next_item.items import ItemTable
from headrace.models.retrieval.baseline import Baseline, positive_or_none
from headrace.models.retrieval.ease import EASE
from headrace.models.retrieval.histories import HistoryColumns
from headrace.models.retrieval.item_knn import ItemKNN
from headrace.models.top_k import NO_ITEM, top_k_of_scores
from headrace.models.two_stage.events import TimedColumns
from headrace.models.two_stage.item_counts import ItemCounts
from headrace.models.two_stage.item_features import ItemFeatures
from headrace.models.two_stage.ranker import CandidateRanker
from headrace.models.two_stage.sources import Sources
from headrace.schema import Schema

RETRIEVAL_MODELS: Mapping[str, type[Baseline]] = {"ease": EASE, "item-knn": ItemKNN}
FEATURES_VERSION = 1
"""A saved ranker suits only the features that it was trained on."""

_SIMILARITIES_AT_ONCE = 1 << 22


class TwoStage(nn.Module):
    """Recommends the items that a user will have next. A row is one user, and `Trainer.fit` computes it.

    It has no weights for a user, so it serves those whom training never saw.

    Args:
        schema: It has a list of item ids for each user, from old to new.
        time: A list with each event's time.
        item: The list of ids. By default the one tagged "item_id", or the only categorical list.
        labels: Lists with a 0 or 1 for each event. The items that will have the first are recommended.
        segments: Columns with an id for each user, such as their country's.
        item_table: A row of encoded features for each item id. The model keeps a copy.
        retrieval: "ease" or "item-knn". By default the first fit takes EASE if the catalogue is small.
        horizon: How far ahead to predict, in the unit of the times. By default the first fit chooses it.
        exclude_seen: Whether recommendations leave out what a history already has, unless told.
        seed: For the ranker's training, and for the samples of users.
    """

    def __init__(
        self,
        schema: Schema,
        *,
        time: str,
        item: str | None = None,
        labels: Sequence[str] = (),
        segments: Sequence[str] = (),
        item_table: Dataset | None = None,
        retrieval: str | None = None,
        horizon: float | None = None,
        exclude_seen: bool = False,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.timed = TimedColumns.of(schema, item, time, labels, segments)
        self.item, self.exclude_seen = self.columns.item, bool(exclude_seen)
        self.horizon, self.seed = positive_or_none("horizon", horizon), whole_number("seed", seed, minimum=0)
        if retrieval is not None and retrieval not in RETRIEVAL_MODELS:
            raise HeadraceError(f"retrieval={retrieval!r} is unknown. Use 'ease' or 'item-knn'.")
        self.retrieval_name = retrieval
        self.retrieval, self.followers = self.new_retrieval(), ItemKNN(self.columns.schema, item=self.item)
        self.counts = self.new_counts()
        blank = ItemTable(Schema(), [])
        self._use(blank if item_table is None else ItemTable.read(item_table, self.schema[self.item]))
        self._sources = Derived[Sources](compares_values=False)

    @property
    def schema(self) -> Schema:
        return self.timed.schema

    @property
    def columns(self) -> HistoryColumns:
        return self.timed.history

    @property
    def device(self) -> torch.device:
        return self.counts.moment.device

    @property
    def feature_names(self) -> list[str]:
        return Sources.names(self.counts, self.items)

    def new_retrieval(self) -> Baseline:
        """An unfitted retrieval model."""
        return RETRIEVAL_MODELS[self.retrieval_name or "item-knn"](self.columns.schema, item=self.item)

    def new_counts(self) -> ItemCounts:
        return ItemCounts(self.columns.cardinality, len(self.timed.labels), len(self.timed.segments))

    def new_ranker(self) -> CandidateRanker:
        return CandidateRanker(self.feature_names, max(1, len(self.timed.labels)))

    def sources(self) -> Sources:
        """Those of the latest moment."""

        def make() -> Sources:
            if not self.counts.has_events.any():
                raise HeadraceError("This TwoStage is not fitted. Call hr.Trainer(model).fit(rows).")
            return Sources(self.retrieval, self.followers, self.counts, self.items)

        held = chain([self.retrieval.popularity, self.counts.counts], self.items.buffers())
        return self._sources.get(held, make)

    @torch.no_grad()
    def top_k(
        self, batch: Batch, k: int, *, exclude_seen: bool | None = None, allowed: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The ids and scores of each row's best candidates, which come from the ids that `allowed` has.

        A row with too few ends in ids of -1.
        """
        k = min(whole_number("k", k, minimum=1), self.columns.cardinality)
        excludes, device = self.exclude_seen if exclude_seen is None else exclude_seen, self.device
        ids = torch.full((batch.num_rows, k), NO_ITEM, device=device)
        scores, start = torch.full(ids.shape, -math.inf, device=device), 0
        if not batch.num_rows:
            return ids, scores
        sources = self.sources()
        # One request is hundreds of small calls, and inference mode makes each cheaper.
        with torch.inference_mode(), torch.autocast(device.type, enabled=False):
            for events in sources.blocks(self.timed.events(batch), k, exclude_seen=excludes):
                found = sources.candidates(events, k, exclude_seen=excludes, allowed=allowed)
                rows, start = slice(start, start + len(events)), start + len(events)
                if found.ids.numel():
                    places, best = top_k_of_scores(self.ranker.scores(found), k)
                    ids[rows, : best.shape[1]] = found.ids.gather(1, places.clamp(min=0))
                    scores[rows, : best.shape[1]] = best
        return ids.masked_fill_(scores == -math.inf, NO_ITEM), scores

    @torch.no_grad()
    def similar_items(self, ids: Tensor, k: int, *, allowed: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The retrieval model's nearest items or, for an item that it has not seen, the item table's."""
        found, scores = self.retrieval.similar_items(ids, k, allowed=allowed)
        if not (prepared := self.sources().prepared_table):
            return found, scores
        mask = torch.arange(self.columns.cardinality, device=ids.device) >= self.columns.first_item
        mask = mask if allowed is None else mask & allowed
        cold = (self.retrieval.popularity[ids] == 0).nonzero().view(-1)
        for rows in cold.split(max(1, _SIMILARITIES_AT_ONCE // len(mask))) if len(cold) else ():
            themselves = Ragged(ids[rows], torch.arange(len(rows) + 1, device=ids.device))
            alike = self.items.similarities(prepared, ids[rows])
            found[rows], scores[rows] = top_k_of_scores(alike, k, allowed=mask, excluded=themselves)
        return found, scores

    def grow(self, schema: Schema, *, item_table: Dataset | None = None) -> None:
        """Add the ids that `partial_fit` added, as items without events. `item_table` replaces its own."""
        check_grown(self.schema, checked_schema(schema), "the schema")
        grown = Schema(replace(column, cardinality=schema[column.name].cardinality) for column in self.schema)
        table = None
        if item_table is not None:
            table = ItemTable.read(item_table, grown[self.item]).arranged_like(self.items.table_schema)
        timed = self.timed
        self.timed = TimedColumns.of(grown, self.item, timed.time, timed.labels, timed.segments)
        self.retrieval.grow(self.columns.schema)
        self.followers.grow(self.columns.schema)
        self.counts.grow(self.columns.cardinality)
        self.items.grow(self.columns.cardinality, table)

    def saved_arguments(self) -> dict[str, Any]:
        return {
            "features_version": FEATURES_VERSION,
            "time": self.timed.time,
            "item": self.item,
            "labels": list(self.timed.labels),
            "segments": list(self.timed.segments),
            "item_table": self.items.table_schema.to_json(),
            "retrieval": self.retrieval_name,
            "horizon": self.horizon,
            "exclude_seen": self.exclude_seen,
            "seed": self.seed,
        }

    @classmethod
    def from_saved(cls, schema: Schema, arguments: Mapping[str, Any]) -> Self:
        """A model that is ready for the saved state_dict."""
        given = dict(arguments)
        if (version := given.pop("features_version")) != FEATURES_VERSION:
            raise HeadraceError(
                f"The model's features are of version {version!r}, and this Headrace knows only "
                f"{FEATURES_VERSION}. Upgrade Headrace."
            )
        features = Schema.from_json(given.pop("item_table"))
        model = cls(schema, **given)
        model._use(ItemTable.blank(features, model.columns.cardinality))
        return model

    def _use(self, table: ItemTable) -> None:
        self.items = ItemFeatures(table)
        self.ranker = self.new_ranker()
