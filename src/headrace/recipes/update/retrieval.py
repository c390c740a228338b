"""The update of a two-tower model, which trains on, and of the baselines, which are solved again."""

import numpy as np

from headrace.errors import HeadraceError
from headrace.inference import Recommender
from headrace.inference.recommender import items_of
from headrace.models.retrieval.two_tower import TwoTower
from headrace.recipes.arguments import option
from headrace.recipes.retrieval.splits import trend_of
from headrace.recipes.time_split import as_instants
from headrace.recipes.update.histories import Grouping, recurring, replayed, with_room
from headrace.recipes.update.step import Update
from headrace.reporting.results import log_line
from headrace.runtime.device import CPU
from headrace.table.arrow import from_arrow
from headrace.tasks.two_tower import HistoryCounts
from headrace.training.trainer import Trainer

_EPOCHS, _RATE_SHARE = 2, 0.3


def updated_two_tower(old: Recommender, new: Update) -> Recommender:
    result, grouping = with_room(old, new), Grouping.of(old.workflow)
    model = result.model
    assert isinstance(model, TwoTower)
    _add_counts(result, model, new, grouping)
    # A query sums a whole history. Trained on only its latest events, the model does worse than before.
    past = replayed(new, grouping, model.config.max_length)
    log_line(f"Replaying {0 if past is None else len(past):,} earlier events beside them.")
    rows = result.workflow.transform(new.dataset(new.after(past)))
    metrics = new.fine_tune(model, rows, epochs=_EPOCHS, rate_share=_RATE_SHARE)
    if model.items.trend.any() and new.past is not None and grouping.times:
        events, ids = new.after(new.past), items_of(result, "update").ids
        times = as_instants(from_arrow(events[grouping.times[0]], CPU))
        model.items.trend.copy_(trend_of(ids.ids_of(events[ids.name]), times, model.columns.cardinality))
    result.metrics = metrics
    return result


def updated_baseline(old: Recommender, new: Update) -> Recommender:
    """It equals a fit on all the events with the model's own settings."""
    title = type(old.model).__name__
    if new.epochs is not None:
        raise HeadraceError(f"{title} is computed at once, without epochs. Leave out {option('epochs')}.")
    if new.past is None:
        raise HeadraceError(
            f"{title} is computed from all the events, and this one was saved without them. Train it again "
            "with `headrace train retrieval` or hr.train_retrieval, which keep them for updates."
        )
    result = with_room(old, new)
    rows = result.workflow.transform(new.dataset(new.after(new.past)))
    result.metrics = {"train_rows": Trainer(result.model, device=rows.device).fit(rows)["rows"]}
    return result


def _add_counts(result: Recommender, model: TwoTower, new: Update, grouping: Grouping) -> None:
    """An item's popularity is its number of users, so a user who had it before does not count again."""
    counts = HistoryCounts.of(result.workflow.transform(new.rows.dataset), model.columns)
    popularity, users = counts.popularity, counts.users
    if new.past is not None and grouping.keys:
        ids = items_of(result, "update").ids
        words, is_active = recurring(new.past, new.rows.dataset, grouping.keys)
        earlier = new.past.filter(is_active.numpy())
        pairs, is_repeated = recurring(earlier, new.rows.dataset, [*grouping.keys, ids.name])
        firsts = np.unique(pairs[is_repeated].numpy(), return_index=True)[1]
        items = ids.ids_of(earlier[ids.name].filter(is_repeated.numpy()).take(firsts)).long()
        popularity = (popularity - items.bincount(minlength=len(popularity))).clamp(min=0)
        users -= len(words[is_active].unique())
    model.items.add_counts(popularity, users)
