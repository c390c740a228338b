"""What a model knows about its items apart from any user: their ids, vectors and nearest neighbours."""

from collections.abc import Callable
from functools import cached_property
from itertools import chain
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from headrace.dataset.filters import Filters
from headrace.errors import HeadraceError, whole_number
from headrace.inference.catalogue import Catalogue
from headrace.inference.item_filters import ItemFilter
from headrace.loader import Ragged
from headrace.models.derived import Derived
from headrace.models.embedding_table import check_is_whole
from headrace.models.item_ids import ItemIds, arrays_of_ids
from headrace.models.scoring import unwrapped
from headrace.models.top_k import NO_ITEM, ItemIndex
from headrace.table import Table
from headrace.tasks.registry import family_of
from headrace.tasks.top_items import VECTOR, item_lists, item_lists_schema
from headrace.workflow import Workflow

_ITEMS_AT_ONCE = 4096


class ModelItems:
    """The items of a model that recommends them. Threads may share it, within `evaluation_mode`."""

    def __init__(self, workflow: Workflow, model: nn.Module, catalogue: Catalogue | None) -> None:
        module: Any = unwrapped(model)
        self.model = module
        self._family = family_of(model)
        assert self._family.recommends is not None
        self.recommends, self.catalogue = self._family.recommends, catalogue
        self.ids = ItemIds(workflow, self.model.item)
        self.filter = ItemFilter(self.ids, self.model.schema[self.model.item].cardinality, catalogue)
        self._directions = Derived[ItemIndex]()

    def check_has_vectors(self, method: str) -> None:
        if self.recommends.bias_columns is None:
            raise HeadraceError(
                f"{type(self.model).__name__} does not score by vectors, so it has no {method}. Use predict "
                "or similar_items, or train a two-tower or next-item model."
            )

    def vectors(self) -> pa.Table:
        """Each item and its vector."""
        self.check_has_vectors("item_vectors")
        with torch.no_grad():
            vectors = self.model.item_vectors()[self.ids.first_id : self.ids.first_id + len(self.ids)]
            # A copy, since Arrow would share the memory of the model's own.
            values = vectors.to("cpu", torch.float32, copy=True).numpy().reshape(-1)
        lists = pa.FixedSizeListArray.from_arrays(values, vectors.shape[1])
        return pa.table({self._key_beside(VECTOR): self.ids.items(), VECTOR: lists})

    def similar(
        self, items: Any, top_k: int, allow: Any, block: Any, where: Filters | None, device: torch.device
    ) -> pa.Table:
        """Each of `items`, with its nearest `items` and their `scores`."""
        check_is_whole(self.model, "similar_items")
        k, search = whole_number("top_k", top_k, minimum=1), self._search
        items = items if hasattr(items, "__len__") or not hasattr(items, "__iter__") else list(items)
        fitted, given = self.ids.as_fitted("items", items), arrays_of_ids("items", items)
        is_known = self._is_known(device)
        allowed = self.filter.mask(allow, block, where).to(device) & is_known
        own = self.ids.ids_of(fitted).long().to(device)
        ids = torch.full((len(own), min(k, len(allowed))), NO_ITEM, device=device)
        scores = torch.zeros(ids.shape, device=device)
        with torch.no_grad():
            for rows in is_known[own].nonzero().view(-1).split(_ITEMS_AT_ONCE):
                if len(rows):
                    found, values = search(self.model, own[rows], k, allowed)
                    ids[rows, : found.shape[1]], scores[rows, : found.shape[1]] = found, values
        lists = Table(item_lists(self.ids, ids, scores), len(own), device).to_arrow(
            item_lists_schema(self.ids)
        )
        asked = fitted if len(given) > 1 or given[0].type == pa.null() else given[0]
        return lists.add_column(0, self._key_beside(*lists.column_names), asked)

    @cached_property
    def _search(self) -> Callable[[Any, Tensor, int, Tensor], tuple[Tensor, Tensor]]:
        if self.recommends.similar_items is None and self.recommends.bias_columns is None:
            raise HeadraceError(
                f"{type(self.model).__name__} knows nothing of which items are alike, so it has no "
                "similar_items. Train another model."
            )
        return self.recommends.similar_items or self._by_cosine

    def _by_cosine(self, model: Any, ids: Tensor, k: int, allowed: Tensor) -> tuple[Tensor, Tensor]:
        def directions() -> ItemIndex:
            vectors = model.item_vectors()
            return ItemIndex(normalize(vectors[:, : vectors.shape[1] - (self.recommends.bias_columns or 0)]))

        index = self._directions.get(chain(model.parameters(), model.buffers()), directions)
        themselves = Ragged(ids, torch.arange(len(ids) + 1, device=ids.device))
        return index.top_k(index.vectors[ids], k, allowed=allowed, excluded=themselves)

    def _is_known(self, device: torch.device) -> Tensor:
        """Whether each id is an item that the model knows anything of, by its events or by its features."""
        is_known = self.filter.mask().to(device)
        untrained = self._family.untrained_ids(self.model).get(self.model.item)
        # A model that was trained without the Trainer has counted no events at all.
        if untrained is None or self.recommends.features_of(self.model) is not None or untrained.all():
            return is_known
        return is_known & ~untrained

    def _key_beside(self, *names: str) -> str:
        return "item" if self.ids.name in names else self.ids.name
