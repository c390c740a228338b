"""How states and items are compared, and the loss of the next-item head."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from headrace.models.next_item.config import NextItemHead
from headrace.models.next_item.items import ItemVectors
from headrace.models.next_item.softmax import draw_items, full_cross_entropy, sampled_cross_entropy

_MOST_ITEMS_IN_FULL = 200_000
_CANDIDATE_REPLACEMENTS = 512


@dataclass(frozen=True)
class Catalogue:
    """An item's score is the dot product of a state's query and the item's key."""

    head: NextItemHead
    items: ItemVectors
    popularity: Tensor
    first_item: int

    @property
    def is_sampled(self) -> bool:
        is_large = len(self.popularity) - self.first_item > _MOST_ITEMS_IN_FULL
        return self.head.softmax == "sampled" or (self.head.softmax == "auto" and is_large)

    def queries(self, states: Tensor) -> Tensor:
        return self._directions(states.float()) * self.head.scale

    def keys(self, ids: Tensor | None = None) -> Tensor:
        return self._directions(self.items.all() if ids is None else self.items(ids))

    def loss(self, states: Tensor, targets: Tensor, *, sampled: bool) -> Tensor:
        """The sum over the targets that are items."""
        queries, smoothing = self.queries(states), self.head.label_smoothing
        if sampled:
            return self._sampled_loss(queries, targets)
        keys = self.keys()
        loss = full_cross_entropy(queries, keys, targets, self.first_item)
        if smoothing:
            # The mean of all logits is the logit of the mean key.
            gaps = (queries * (keys.index_select(0, targets) - keys[self.first_item :].mean(0))).sum(1)
            loss = loss + smoothing * (gaps * (targets >= self.first_item)).sum()
        return loss

    @torch.no_grad()
    def guesses(self, states: Tensor, *, at_random: bool) -> Tensor:
        """An item for each state: drawn by its softmax over a sample, or else the best of the first items."""
        if not at_random:
            last = min(len(self.popularity), self.first_item + _CANDIDATE_REPLACEMENTS)
            ids = torch.arange(self.first_item, last, device=states.device)
            return ids[(self.queries(states) @ self.keys(ids).T).argmax(1)]
        ids, log_expected = draw_items(self.popularity, self.first_item, _CANDIDATE_REPLACEMENTS)
        logits = self.queries(states) @ self.keys(ids).T - log_expected
        return ids[(logits - torch.empty_like(logits).exponential_().log_()).argmax(1)]

    def _sampled_loss(self, queries: Tensor, targets: Tensor) -> Tensor:
        drawn, log_expected = draw_items(self.popularity, self.first_item, self.head.samples)
        target_keys, keys = self.keys(torch.cat([targets, drawn])).split([len(targets), len(drawn)])
        target_logits = (queries * target_keys).sum(1)
        losses = sampled_cross_entropy(
            target_logits, queries @ keys.T, drawn, log_expected, targets.unsqueeze(1)
        )
        if self.head.label_smoothing:
            mean_key = (keys * (-log_expected).softmax(0).unsqueeze(1)).sum(0)
            losses = losses + self.head.label_smoothing * (target_logits - (queries * mean_key).sum(1))
        return (losses * (targets >= self.first_item)).sum()

    def _directions(self, vectors: Tensor) -> Tensor:
        return normalize(vectors, dim=1) if self.head.cosine else vectors
