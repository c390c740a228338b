"""The output heads: scores and a loss for the next item, and predictions of a session's labels."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, mse_loss, rms_norm

from headrace.loader import Batch
from headrace.models.layers import working_dtype
from headrace.models.next_item.config import BinaryHead, NextItemConfig, NextItemHead
from headrace.models.next_item.items import ItemVectors
from headrace.models.next_item.log_sums import log_sums, over_blocks, with_last
from headrace.models.next_item.packing import PackedSessions
from headrace.models.next_item.repeats import RecentItems, RepeatBoost, recent_products
from headrace.models.next_item.softmax import LEFT_OUT, Rivals, Sampler, Targets, cross_entropy

MAX_ITEMS_IN_FULL = 200_000
_CANDIDATE_REPLACEMENTS = 512
TINY = 1e-12
# With `cold_start`, the probability that a step shows an item by its features alone.
_ID_DROPOUT = 0.1


class ItemStatistics:
    """What follows from the items' counts of training events. Each tensor has an entry for each id.

    Attributes:
        is_warm: Whether it is an item with training events. All items are if the counts are not filled in.
        is_known: Whether its key means anything: it is warm, or an item table describes it.
        is_negative: Whether a softmax has it.
        priors: What is added to its score. Without training events, that of an average item.
    """

    def __init__(self, head: NextItemHead, popularity: Tensor, first_item: int, *, described: bool) -> None:
        self._popularity, self._first_item = popularity, first_item
        is_item = torch.arange(len(popularity), device=popularity.device) >= first_item
        self.is_warm = is_item & ((popularity > 0) | ~popularity[first_item:].any())
        self.is_known = is_item if described else self.is_warm
        self.is_negative = self.is_warm if head.cold_start else is_item
        logs = popularity.float().log1p()
        mean = (logs * self.is_warm).sum() / self.is_warm.sum().clamp(min=1)
        self.priors = head.popularity_prior * (logs - mean) * self.is_warm

    @cached_property
    def sampler(self) -> Sampler:
        return Sampler(self._popularity, self._first_item, self.is_negative)


def is_sampled(head: NextItemHead, items: int) -> bool:
    return head.softmax == "sampled" or (head.softmax == "auto" and items > MAX_ITEMS_IN_FULL)


@dataclass(frozen=True)
class ItemKeys:
    """The next-item head. An item's score is the dot product of a state's query and the item's key.

    To that come the item's prior, and a boost if the session has just had the item.
    """

    head: NextItemHead
    items: ItemVectors
    statistics: ItemStatistics
    first_item: int
    boost: RepeatBoost | None
    training: bool

    def queries(self, states: Tensor) -> Tensor:
        return self._directions(states.float()) * self.scale_for(states.shape[1])

    def scale_for(self, width: int) -> float:
        return self.head.scale / width if self.head.cosine else self.head.scale

    def vectors(self, ids: Tensor | None = None) -> Tensor:
        """What the body reads for these items, or for all."""
        with_id = None
        if self.head.cold_start and self.items.features is not None:
            with_id = self.statistics.is_warm if ids is None else self.statistics.is_warm[ids]
            if self.training:
                with_id = with_id & (torch.rand_like(with_id, dtype=torch.float32) >= _ID_DROPOUT)
        return self.items.all(with_id) if ids is None else self.items(ids, with_id)

    def keys(self, ids: Tensor | None = None) -> Tensor:
        return self._directions(self.vectors(ids))

    def loss(self, states: Tensor, sessions: PackedSessions, events: Tensor) -> Tensor:
        """The sum over those of `events` that have an item, each of which one state predicts."""
        head, statistics = self.head, self.statistics
        queries, targets = self.queries(states), sessions.ids[events]
        # The rows whose keys are needed besides the softmax's: the targets, or with a boost all events.
        own = targets if self.boost is None else sessions.ids
        columns_of: Callable[[Tensor], Tensor] = torch.clone
        if self.training and is_sampled(head, len(statistics.priors) - self.first_item):
            sample = statistics.sampler.draw(head.samples)
            own_keys, keys = self.keys(torch.cat([own, sample.ids])).split([len(own), len(sample.ids)])
            priors, log_weights = statistics.priors[sample.ids], sample.log_weights
            columns_of = sample.columns_of
        else:
            priors, log_weights = statistics.priors, ~statistics.is_negative * LEFT_OUT
            if self.items.ids.shard is None:
                keys = self.keys()
                own_keys = keys.index_select(0, own) if self.boost is not None or head.cold_start else None
            else:
                keys, own_keys = None, self.keys(own)

        own_logits = rivals = None
        if self.boost is not None and own_keys is not None:
            own_logits, rivals = self._boosted(self.boost, states, queries, own_keys, sessions, events)
            rivals = Rivals(columns_of(rivals.columns), rivals.logits)
        elif own_keys is not None:
            own_logits = (queries * own_keys).sum(1) + statistics.priors[targets]
        counted, log_weights = targets >= self.first_item, log_weights + priors
        wanted = Targets(columns_of(targets), counted, head.label_smoothing)
        if keys is None:
            assert own_logits is not None
            loss = self._sharded_cross_entropy(queries, log_weights, wanted, own_logits, rivals)
        else:
            loss = cross_entropy(queries, keys, log_weights, wanted, own_logits, rivals)
        if head.popularity_prior:  # The smoothed share of a target has a prior too.
            loss = loss - head.label_smoothing * counted.sum() * (log_weights.softmax(0) * priors).sum()
        return loss

    @torch.no_grad()
    def guesses(self, states: Tensor, *, at_random: bool) -> Tensor:
        """An item for each state: drawn by its softmax over a sample, or else the best of the first items."""
        if not at_random:
            last = min(len(self.statistics.priors), self.first_item + _CANDIDATE_REPLACEMENTS)
            ids = torch.arange(self.first_item, last, device=states.device)
            return ids[(self.queries(states) @ self.keys(ids).T).argmax(1)]
        sample = self.statistics.sampler.draw(_CANDIDATE_REPLACEMENTS)
        biases = sample.log_weights + self.statistics.priors[sample.ids]
        logits = self.queries(states) @ self.keys(sample.ids).T + biases
        return sample.ids[(logits - torch.empty_like(logits).exponential_().log_()).argmax(1)]

    def _sharded_cross_entropy(
        self,
        queries: Tensor,
        log_weights: Tensor,
        targets: Targets,
        own_logits: Tensor,
        rivals: Rivals | None,
    ) -> Tensor:
        """`cross_entropy` with the keys of all items, which come from their ranks a block at a time."""
        shares, replaced, logits = (
            log_weights.softmax(0),
            targets.columns.unsqueeze(1),
            own_logits.unsqueeze(1),
        )
        if rivals is not None:
            replaced, logits = torch.cat([replaced, rivals.columns], 1), torch.cat([logits, rivals.logits], 1)

        def of_block(ids: Tensor, queries: Tensor) -> Tensor:
            keys = self.keys(ids)
            rows, places = ((replaced >= ids[0]) & (replaced <= ids[-1])).nonzero().T
            sums = log_sums(
                with_last(queries, queries.new_ones(len(queries))),
                with_last(keys, log_weights[ids]),
                rows,
                replaced[rows, places] - ids[0],
            )
            return torch.stack([sums, (queries * (shares[ids].unsqueeze(1) * keys).sum(0)).sum(1)])

        sums, mean_logits = over_blocks(of_block, queries, len(log_weights)).unbind(1)
        wanted = (1 - targets.smoothing) * own_logits + targets.smoothing * mean_logits.sum(0)
        return ((torch.cat([sums.T, logits], 1).logsumexp(1) - wanted) * targets.counted).sum()

    def _boosted(
        self,
        boost: RepeatBoost,
        states: Tensor,
        queries: Tensor,
        event_keys: Tensor,
        sessions: PackedSessions,
        events: Tensor,
    ) -> tuple[Tensor, Rivals]:
        """The logit of the item of each of `events`, and by id those of the other items just before it."""
        starts = sessions.offsets[torch.searchsorted(sessions.offsets[1:], events.contiguous(), right=True)]
        recent = RecentItems.of(sessions.ids, starts, events, boost.window, self.first_item)
        dtype, targets, priors = working_dtype(queries), sessions.ids[events], self.statistics.priors
        keys = event_keys.to(dtype)
        own, products = recent_products(queries.to(dtype), events, keys, boost.window).split(
            [1, boost.window], 1
        )
        leanings = boost.leanings_of(keys).gather(0, recent.events.flatten()).view_as(products)
        boosts, is_target = boost(states, recent, products, leanings), recent.ids == targets.unsqueeze(1)
        logits = (products + priors[recent.ids] + boosts).masked_fill(is_target | (recent.ids == 0), LEFT_OUT)
        return own.squeeze(1) + priors[targets] + (boosts * is_target).sum(1), Rivals(recent.ids, logits)

    def _directions(self, vectors: Tensor) -> Tensor:
        """For cosines, of squared length `width`. That takes one kernel, where `normalize` takes many."""
        return rms_norm(vectors, [vectors.shape[1]], eps=TINY) if self.head.cosine else vectors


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
