"""Training a CandidateRanker on lists of candidates, and falling back on one source if that does better.

The loss is a softmax over each user's candidates. It needs no Loader, since all examples are on the device.
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.errors import HeadraceError
from headrace.models.two_stage.ranker import CandidateRanker
from headrace.runtime.progress import progress
from headrace.tasks.two_stage.examples import Examples, stacked

_EPOCHS, _MIN_STEPS, _MAX_STEPS, _MAX_EPOCHS = 4, 400, 2500, 40
_BATCH_SIZE, _LEARNING_RATE, _WARM_UP, _WEIGHT_DECAY = 32, 6e-3, 0.1, 0.5
# Users who come back matter most, and a log may have many more who are new.
_WEIGHT_OF_NEW_USERS = 0.3
_LISTS_TO_STANDARDISE = 1000
_TIE_BREAK = 1e-3
_TRUSTS, _STANDARD_ERRORS = (0.5, 0.1, 0.0), 1.5
_NDCG_AT_20 = 6


@dataclass(frozen=True)
class RankerSettings:
    """A user's choices. `batch_size` counts lists of candidates."""

    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    seed: int = 0


def initialised(ranker: CandidateRanker, examples: Sequence[Examples], seed: int) -> CandidateRanker:
    """The ranker on the examples' device, standardising their features, with weights drawn from `seed`."""
    generator = torch.Generator().manual_seed(seed)
    for layer in (ranker.first, ranker.second):
        for weight in layer.parameters():
            bound = layer.in_features**-0.5
            weight.data.uniform_(-bound, bound, generator=generator)
    step = max(1, sum(len(each.ids) for each in examples) // _LISTS_TO_STANDARDISE)
    sample = torch.cat([each.features[::step][each.ids[::step] >= 0] for each in examples]).float()
    ranker = ranker.to(sample.device)
    if len(sample) > 1:
        deviation, ranker.mean = torch.std_mean(sample, 0)
        # A feature that hardly varied must not be blown up when it does.
        ranker.scale = torch.where(deviation > 1e-4, 1 / deviation.clamp(min=0.1), 0)
        ranker.bounds = (torch.stack(sample.aminmax(dim=0)) - ranker.mean) * ranker.scale
    return ranker


def train_ranker(ranker: CandidateRanker, examples: Sequence[Examples], settings: RankerSettings) -> None:
    """Go on from its present weights. A list without a hit or a history teaches nothing."""
    kept = [each.hits.flatten(1).any(1) & ~each.is_cold for each in examples]

    def of_kept(name: str, padding: int) -> Tensor:
        return stacked([getattr(each, name) for each in examples], padding, kept)

    features, hits, is_padding = of_kept("features", 0), of_kept("hits", 0), of_kept("ids", -1) < 0
    if not len(hits):
        return
    is_returning = torch.cat([each.is_returning[own] for each, own in zip(examples, kept, strict=True)])
    # Each user counts once in a metric, but one with many targets says more.
    weights = (
        torch.where(is_returning, 1, _WEIGHT_OF_NEW_USERS).unsqueeze(1) / hits.sum(1).clamp(min=1).sqrt()
    )
    size = settings.batch_size or _BATCH_SIZE * math.ceil(_EPOCHS * len(hits) / (_BATCH_SIZE * _MAX_STEPS))
    batches = math.ceil(len(hits) / size)
    epochs = settings.epochs or min(_MAX_EPOCHS, max(_EPOCHS, math.ceil(_MIN_STEPS / batches)))
    rate, steps = settings.learning_rate or _LEARNING_RATE, epochs * batches
    optimiser = torch.optim.AdamW(ranker.parameters(), rate, weight_decay=_WEIGHT_DECAY, fused=True)
    generator = torch.Generator().manual_seed(settings.seed)
    with torch.enable_grad(), progress("Training the ranker", epochs * len(hits)) as advance:
        for epoch in range(epochs):
            order = torch.randperm(len(hits), generator=generator).to(hits.device)
            for step, rows in enumerate(order.split(size), epoch * batches):
                share = min((step + 1) / (_WARM_UP * steps), (1 - step / steps) / (1 - _WARM_UP), 1)
                optimiser.param_groups[0]["lr"] = rate * share
                logits = ranker(features[rows].float()).masked_fill(is_padding[rows].unsqueeze(2), -1e4)
                loss = -((logits.log_softmax(1) * hits[rows]).sum(1) * weights[rows]).mean()
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
                advance(len(rows))
    optimiser.zero_grad()
    if not all(weight.isfinite().all() for weight in ranker.parameters()):
        raise HeadraceError(
            f"The ranker's training diverged. Give a learning_rate (--learning-rate) below {rate}."
        )


def blended(ranker: CandidateRanker, trust: float, source: int, popularity: int) -> CandidateRanker:
    """A copy whose logits are `trust` times its own, and for the rest those of the feature `source`.

    The feature `popularity` orders what that source does not.
    """
    blend = copy.deepcopy(ranker)
    for layer in (blend.direct, blend.last):
        layer.weight.data.mul_(trust)
    blend.direct.weight.data[:, source] += 1 - trust
    blend.direct.weight.data[:, popularity] += (1 - trust) * _TIE_BREAK
    return blend


@torch.no_grad()
def scores_of(ranker: CandidateRanker, examples: Examples) -> Tensor:
    return torch.cat([ranker(part.float())[..., 0] for part in examples.features.split(256)])


def ndcgs_of(ranker: CandidateRanker, examples: Examples) -> Tensor:
    """NDCG@20 of each user with a target, but of those who are returning alone if they are a fair share."""
    metrics = examples.user_metrics(scores_of(ranker, examples))
    has_target = metrics[:, 0] > 0
    returning = has_target & examples.is_returning
    return metrics[returning if 5 * returning.sum() > has_target.sum() else has_target, _NDCG_AT_20]


def is_clearly_better(new: Tensor, old: Tensor) -> bool:
    """Whether the mean of some users' metrics is higher by more than noise would make it."""
    gains = new - old
    return len(gains) < 2 or bool(gains.mean() > _STANDARD_ERRORS * gains.std() / len(gains) ** 0.5)


def chosen_trust(ranker: CandidateRanker, valid: Examples, source: int, popularity: int) -> float:
    """1, unless the ranker clearly does better on `valid` when it is blended with the source."""
    trust, best = 1.0, ndcgs_of(ranker, valid)
    for tried in _TRUSTS:
        if is_clearly_better(own := ndcgs_of(blended(ranker, tried, source, popularity), valid), best):
            trust, best = tried, own
    return trust
