"""Fitting a TwoStage from scratch, and advancing a fitted one by later events.

Both walk forward in time. At each moment the sources are computed from the events so far, and only then
are the events of the next period looked at, as the ranker's targets.
"""

import copy
import logging
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.distributed.collectives import broadcast
from headrace.errors import HeadraceError
from headrace.metrics import Metrics
from headrace.models.retrieval.baseline import Interactions
from headrace.models.retrieval.ease import EASE
from headrace.models.retrieval.item_knn import ItemKNN
from headrace.models.two_stage.events import UserEvents
from headrace.models.two_stage.followers import fit_followers
from headrace.models.two_stage.model import TwoStage
from headrace.models.two_stage.pairs import Pairs, strengths
from headrace.models.two_stage.ranker import CandidateRanker
from headrace.models.two_stage.sources import SOURCES
from headrace.runtime.launch import join_ranks
from headrace.runtime.memory import format_size
from headrace.runtime.progress import progress
from headrace.tasks.retrieval import WITHOUT_HISTORY
from headrace.tasks.two_stage.examples import (
    Examples,
    draws,
    earlier_moments,
    queries_of,
    with_short_histories,
)
from headrace.tasks.two_stage.log import EventLog, merged
from headrace.tasks.two_stage.ranker_training import (
    RankerSettings,
    blended,
    chosen_trust,
    initialised,
    ndcgs_of,
    scores_of,
    train_ranker,
)

_log = logging.getLogger(__name__)

RANKER = "two-stage"

_MAX_ITEMS_FOR_EASE = 4000
# The retrieval model's work grows with the square of a history's length.
_LATEST_EVENTS = {"ease": 1000, "item-knn": 200}
_MAX_USERS_IN_PERIOD = {"cpu": 4000, "cuda": 20_000}
# Some 200 candidates in float16, held twice.
_BYTES_PER_FEATURE = 800
_MIN_USERS_IN_PERIOD, _MIN_USERS_TO_ADVANCE = 100, 200
_ADVANCING = RankerSettings(epochs=2, learning_rate=5e-4)
_MAX_UNFITTED_SHARE = 0.02
_HELD_OUT_SHARE = 0.25


class FitSummary(NamedTuple):
    """What a fit measured and chose.

    Attributes:
        metrics: By "valid" and "test", and then by `RANKER` or a source's name, those of a held-out period.
        source: The source that did best alone.
        trust: The ranker's share of the scores, beside that source.
    """

    metrics: dict[str, dict[str, Metrics]]
    periods: int
    source: str
    trust: float
    is_sampled: bool


def fit_two_stage(model: TwoStage, log: EventLog, settings: RankerSettings, *, tests: bool) -> FitSummary:
    """Replace all that the model knew. The last period validates or, if it `tests`, the one before."""
    events, is_whole = log.sample()
    moments, horizon = earlier_moments(events, model.horizon)
    if model.retrieval_name is None:
        items = len(events.items.unique())
        is_small = items <= _MAX_ITEMS_FOR_EASE and EASE.bytes_for(items) <= log.budget // 2
        model.retrieval_name = "ease" if is_small else "item-knn"
    model.counts = model.new_counts().to(model.device)
    model.counts.horizon.fill_(horizon)
    parts = (lambda: [events]) if is_whole else log.batches
    periods = walk_forward(model, events, parts, moments, log.budget)
    model.ranker, summary = _fitted_ranker(model, periods, settings, tests=tests)
    _take_first_ranks_weights(model)
    return summary._replace(is_sampled=not is_whole)


def walk_forward(
    model: TwoStage,
    events: UserEvents,
    parts: Callable[[], Iterable[UserEvents]],
    moments: Sequence[float],
    budget: int,
) -> list[Examples]:
    """The examples of the period after each moment. It leaves the model's sources as of the last event.

    Items are counted over all of `parts`, of whose users `events` may be a sample.
    """
    latest = max(float(each.times.max()) for each in parts() if len(each.times))
    most, periods = _users_in_period(model, budget // len(moments)), list[Examples]()
    with progress("Finding candidates", len(events.times)) as advance:
        for start, moment, end in zip(
            [-math.inf, *moments], [*moments, latest], [*moments[1:], latest, None], strict=True
        ):
            model.counts.advance(
                moment, ((each, (each.times > start) & (each.times <= moment)) for each in parts())
            )
            _fit_retrieval(model, events.where(events.times <= moment), budget)
            if end is not None:
                seed = 64 * model.seed + 4 * len(periods)
                queries = with_short_histories(queries_of(events, moment, end, most, seed), seed)
                periods.append(Examples.of(model, queries, seed))
            advance(len(events.times) // (len(moments) + 1))
    return periods


def advance_two_stage(
    model: TwoStage, new: EventLog, past: Callable[[bool], EventLog | None], settings: RankerSettings
) -> Metrics:
    """Learn from later events, and give the metrics that the model had on them before it did.

    `past(False)` has the earlier events of at least the new events' users. `past(True)` has those of all
    users, and is read only when the retrieval model is fitted again. The model must have grown already.
    """
    earlier = past(False)
    histories = UserEvents.joined(list(earlier.batches())) if earlier else None
    parts = [
        merged(each.take(each.keys[:0]) if histories is None else histories, each) for each in new.batches()
    ]
    events = UserEvents.joined([part for part, _ in parts])
    moment, latest = float(model.counts.moment), float(events.times.max())
    metrics: Metrics = {"rows": 0}
    if latest > moment:
        queries = queries_of(events, moment, math.inf, _users_in_period(model, new.budget), settings.seed)
        examples = Examples.of(model, queries, settings.seed)
        metrics = examples.metrics(scores_of(model.ranker, examples), WITHOUT_HISTORY)
        is_held = draws(queries.histories.keys, settings.seed + 3) < _HELD_OUT_SHARE
        model.ranker = _advanced_ranker(model.ranker, examples, is_held, settings)
    counts = model.counts
    counts.advance(max(moment, latest), parts)
    counts.unfitted = counts.unfitted + sum(int(is_new.sum()) for _, is_new in parts)
    if counts.unfitted >= _MAX_UNFITTED_SHARE * counts.counts[:, 0].sum():
        if (whole := past(True)) is not None:
            others, _ = whole.sample()
            others = others.take((~torch.isin(others.keys, events.keys)).nonzero().view(-1))
            events = UserEvents.joined([others, events])
        _fit_retrieval(model, events, new.budget)
        counts.unfitted = torch.zeros_like(counts.unfitted)
    _take_first_ranks_weights(model)
    return metrics


def _take_first_ranks_weights(model: TwoStage) -> None:
    """A GPU adds in no fixed order, and the ranks must have the same bits."""
    join_ranks(model.device)
    broadcast(model.state_dict().values())


def _users_in_period(model: TwoStage, budget: int) -> int:
    fitting = budget // (2 * _BYTES_PER_FEATURE * len(model.feature_names))
    return max(_MIN_USERS_IN_PERIOD, min(_MAX_USERS_IN_PERIOD[model.device.type], fitting))


def _fit_retrieval(model: TwoStage, events: UserEvents, budget: int) -> None:
    """Replace the followers, and the retrieval model, whose hyperparameters follow by rule."""
    retrieval = model.new_retrieval().to(model.device)
    latest = events.where(events.later_events() < _LATEST_EVENTS[str(model.retrieval_name)])
    pairs = Pairs.of(latest)
    matrix = pairs.matrix(pairs.sums(strengths(latest).unsqueeze(1)).view(-1))
    order = model.counts.by_popularity(model.columns.first_item)
    ranks = order.argsort()
    if is_knn := isinstance(retrieval, ItemKNN):  # Of equally near neighbours, it keeps the lower ids.
        matrix = matrix._replace(ids=ranks[matrix.ids].int())
    data = Interactions.of(lambda: [matrix], retrieval.popularity, budget)
    settings = retrieval.default_settings(data)
    if (needed := retrieval.needed_bytes(data.entries, data.items, settings)) > budget:
        other = "" if is_knn else ", or use retrieval='item-knn' (--retrieval)"
        raise HeadraceError(
            f"{retrieval.title} needs {format_size(needed)} for {data.items:,} items, but the memory budget "
            f"on {model.device} is {format_size(budget)}. Raise memory_limit (--memory-limit){other}."
        )
    for name, tensor in retrieval.solve(data, settings).items():
        own = order[tensor].int() if name == "neighbour_ids" else tensor
        setattr(retrieval, name, own[ranks] if is_knn else own)
    model.retrieval = retrieval
    fit_followers(model.followers, latest, ranks)


def _fitted_ranker(
    model: TwoStage, periods: Sequence[Examples], settings: RankerSettings, *, tests: bool
) -> tuple[CandidateRanker, FitSummary]:
    """A trial on the earlier periods gives the metrics and the choices. The result learns from them all."""
    names = ["valid", "test"][: min(1 + tests, len(periods) - 1)]
    train, held_out = periods[: len(periods) - len(names)], periods[len(periods) - len(names) :]
    with torch.random.fork_rng(devices=[]):
        blank = initialised(model.new_ranker(), periods[: len(train) + 1], settings.seed)
    features = {name: model.feature_names.index(feature) for name, feature in SOURCES.items()}
    popularity = features["recent-popularity"]
    if model.exclude_seen:
        del features["own-past"]
    alone = {name: blended(blank, 0, feature, popularity) for name, feature in features.items()}
    source = max(
        alone,
        key=lambda name: sum(ndcgs_of(alone[name], each).sum() for each in [*train[-3:], *held_out[:1]]),
    )

    def trained(examples: Sequence[Examples]) -> CandidateRanker:
        train_ranker(ranker := copy.deepcopy(blank), examples, settings)
        return ranker

    trust, metrics = 0.0, {}
    if held_out:
        trial = trained(train)
        trust = chosen_trust(trial, held_out[0], features[source], popularity)
        rankers = {RANKER: blended(trial, trust, features[source], popularity)} | alone
        for part, own in zip(names, held_out, strict=True):
            metrics[part] = {
                name: own.metrics(scores_of(ranker, own), WITHOUT_HISTORY) for name, ranker in rankers.items()
            }
    final = blended(trained(periods) if trust else blank, trust, features[source], popularity)
    return final, FitSummary(metrics, len(periods), source, trust, is_sampled=False)


def _advanced_ranker(
    ranker: CandidateRanker, examples: Examples, is_held: Tensor, settings: RankerSettings
) -> CandidateRanker:
    """A copy that is trained on, unless that makes it worse for the users who are held out."""
    if settings.epochs is None and len(is_held) < _MIN_USERS_TO_ADVANCE:
        return ranker
    trained = copy.deepcopy(ranker)
    own = replace(_ADVANCING, epochs=settings.epochs or _ADVANCING.epochs, seed=settings.seed)
    if settings.epochs is not None:
        train_ranker(trained, [examples], own)
        return trained
    train_ranker(trained, [examples.take(~is_held)], own)
    held_out = examples.take(is_held)
    if ndcgs_of(trained, held_out).sum() >= ndcgs_of(ranker, held_out).sum():
        return trained
    _log.info("The ranker keeps its weights, as training on the new events did not improve it.")
    return ranker
