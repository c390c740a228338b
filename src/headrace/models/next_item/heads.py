"""The output heads: scores and a loss for the next item, and predictions of a session's labels."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, mse_loss, rms_norm

from headrace.loader import Batch
from headrace.models.next_item.config import BinaryHead, NextItemConfig, NextItemHead
from headrace.models.next_item.items import ItemVectors
from headrace.models.next_item.softmax import LEFT_OUT, Sample, Targets, cross_entropy

_MAX_ITEMS_IN_FULL = 200_000
_CANDIDATE_REPLACEMENTS = 512
_TINY = 1e-12


@dataclass(frozen=True)
class ItemKeys:
    """The next-item head. An item's score is the dot product of a state's query and the item's key."""

    head: NextItemHead
    items: ItemVectors
    popularity: Tensor
    first_item: int

    @property
    def is_sampled(self) -> bool:
        is_large = len(self.popularity) - self.first_item > _MAX_ITEMS_IN_FULL
        return self.head.softmax == "sampled" or (self.head.softmax == "auto" and is_large)

    def is_trained(self) -> Tensor:
        """For each id. Every item is if the counts are not filled in, or if an item table describes them."""
        trained = (self.popularity > 0) | ~self.popularity[self.first_item :].any()
        trained[: self.first_item] = False
        if self.items.features is not None:
            trained[self.first_item :] = True
        return trained

    def queries(self, states: Tensor) -> Tensor:
        scale = self.head.scale / states.shape[1] if self.head.cosine else self.head.scale
        return self._directions(states.float()) * scale

    def keys(self, ids: Tensor | None = None) -> Tensor:
        return self._directions(self.items.all() if ids is None else self.items(ids))

    def loss(self, states: Tensor, targets: Tensor, *, sampled: bool) -> Tensor:
        """The sum over the targets that are items."""
        queries, counted, smoothing = (
            self.queries(states),
            targets >= self.first_item,
            self.head.label_smoothing,
        )
        if not sampled:
            log_weights = queries.new_zeros(len(self.popularity))
            log_weights[: self.first_item].fill_(LEFT_OUT)
            return cross_entropy(queries, self.keys(), log_weights, Targets(targets, counted, smoothing))
        sample = Sample.draw(self.popularity, self.first_item, self.head.samples)
        own_keys, keys = self.keys(torch.cat([targets, sample.ids])).split([len(targets), len(sample.ids)])
        in_sample = Targets(sample.columns_of(targets), counted, smoothing)
        return cross_entropy(queries, keys, sample.log_weights, in_sample, (queries * own_keys).sum(1))

    @torch.no_grad()
    def guesses(self, states: Tensor, *, at_random: bool) -> Tensor:
        """An item for each state: drawn by its softmax over a sample, or else the best of the first items."""
        if not at_random:
            last = min(len(self.popularity), self.first_item + _CANDIDATE_REPLACEMENTS)
            ids = torch.arange(self.first_item, last, device=states.device)
            return ids[(self.queries(states) @ self.keys(ids).T).argmax(1)]
        sample = Sample.draw(self.popularity, self.first_item, _CANDIDATE_REPLACEMENTS)
        logits = self.queries(states) @ self.keys(sample.ids).T + sample.log_weights
        return sample.ids[(logits - torch.empty_like(logits).exponential_().log_()).argmax(1)]

    def _directions(self, vectors: Tensor) -> Tensor:
        """For cosines, of squared length `width`. That takes one kernel, where `normalize` takes many."""
        return rms_norm(vectors, [vectors.shape[1]], eps=_TINY) if self.head.cosine else vectors


class LabelHeads(nn.Module):
    """One linear layer that predicts every BinaryHead's and RegressionHead's label from a session's state."""

    def __init__(self, config: NextItemConfig) -> None:
        super().__init__()
        self.heads = config.label_heads
        self.output = nn.Linear(config.width, len(self.heads))

    def counts(self, batch: Batch) -> list[Tensor]:
        return [(~batch[head.column].isnan()).sum() for head in self.heads]

    def losses(self, summaries: Tensor, batch: Batch) -> list[Tensor]:
        losses = []
        for head, outputs in zip(self.heads, self.output(summaries).float().T, strict=True):
            labels = batch[head.column].float()
            loss = binary_cross_entropy_with_logits if isinstance(head, BinaryHead) else mse_loss
            losses.append((loss(outputs, labels.nan_to_num(), reduction="none") * ~labels.isnan()).sum())
        return losses

    def predictions(self, summaries: Tensor) -> dict[str, Tensor]:
        return {
            head.column: outputs.sigmoid() if isinstance(head, BinaryHead) else outputs.contiguous()
            for head, outputs in zip(self.heads, self.output(summaries).T, strict=True)
        }
