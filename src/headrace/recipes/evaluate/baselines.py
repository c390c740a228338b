"""The baselines that a Recommender of items is compared with."""

import logging

from headrace.distributed.world import is_later_rank
from headrace.errors import HeadraceError
from headrace.inference import Recommender
from headrace.inference.recommender import items_of
from headrace.models.retrieval.histories import HistoryColumns
from headrace.models.retrieval.popularity import Popularity
from headrace.recipes.evaluate.events import ModelEvents
from headrace.recipes.evaluate.top_k import item_popularity
from headrace.recipes.retrieval.events import UserEventColumns
from headrace.recipes.splits import Split
from headrace.tasks.baselines import BASELINES, fit_baseline, is_cheap
from headrace.tasks.two_tower import HistoryCounts

_log = logging.getLogger(__name__)


def fitted_to_history(
    recommender: Recommender, layout: ModelEvents, history: Split
) -> dict[str, Recommender]:
    """Those that are quick to fit, with their default settings. They treat seen items as the model does."""
    assert layout.user is not None
    weight = layout.weight if layout.weight in history.dataset.schema.names else None
    columns, found = UserEventColumns(layout.user, layout.item, weight=weight), {}
    events = columns.complete_events(history)
    workflow = columns.histories_workflow().fit(events)
    rows, exclude_seen = workflow.transform(events), items_of(recommender, "evaluate").model.exclude_seen
    counts = HistoryCounts.of(rows, HistoryColumns.of(rows.schema, layout.item, weight))
    size = counts.users, counts.events, int(counts.popularity.count_nonzero()), rows.device, rows.memory_limit
    for name in BASELINES:
        try:
            if not is_cheap(name, *size):
                raise HeadraceError("it would take long.")
            model = fit_baseline(name, rows, item=layout.item, weight=weight, exclude_seen=exclude_seen)
            found[name] = Recommender(workflow, model)
        except HeadraceError as error:
            if not is_later_rank():
                _log.info("The baseline %s is left out: %s", name, error)
    return found


def training_popularity(recommender: Recommender, layout: ModelEvents, data: Split) -> dict[str, Recommender]:
    """The baseline that ranks items by their training events, if those were counted."""
    counts, model = item_popularity(recommender, layout), items_of(recommender, "evaluate").model
    if not counts.any():
        return {}
    baseline = Popularity(
        recommender.workflow.output_schema.select([model.item]),
        item=model.item,
        exclude_seen=model.exclude_seen,
    )
    baseline.popularity[: len(counts)] = counts
    return {"popularity": Recommender(recommender.workflow, baseline.to(data.dataset.device))}
