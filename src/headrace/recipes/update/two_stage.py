"""Updating a two-stage model: its ranker learns from the new events, and then its sources take them in."""

from headrace.inference import Recommender
from headrace.models.two_stage.model import TwoStage
from headrace.recipes.splits import Split
from headrace.recipes.update.histories import Grouping, recurring, usable_events, with_room
from headrace.recipes.update.step import Update
from headrace.runtime.device import device_scope
from headrace.tasks.ranking import count_positives
from headrace.tasks.two_stage.fit import advance_two_stage
from headrace.tasks.two_stage.log import EventLog
from headrace.tasks.two_stage.ranker_training import RankerSettings


def labelled_events(old: Recommender, raw: Split) -> Split:
    """`usable_events`, once their labels are known to be 0 or 1, as training needed them."""
    events = usable_events(old, raw)
    for label in old.provenance.columns("label") if old.provenance else ():
        count_positives(raw.dataset, label, raw.origin)
    return events


def updated_two_stage(old: Recommender, new: Update) -> Recommender:
    """Its metrics are those that the old model had on the new events."""
    result = with_room(old, new)
    model, workflow = result.model, result.workflow
    assert isinstance(model, TwoStage)

    def past(of_all_users: bool) -> EventLog | None:
        events = new.past
        if events is not None and not of_all_users:
            events = events.filter(recurring(events, new.rows.dataset, Grouping.of(workflow).keys)[1].numpy())
        return EventLog(model.timed, workflow.transform(new.dataset(events)), model.seed) if events else None

    log = EventLog(model.timed, workflow.transform(new.rows.dataset), model.seed)
    with device_scope(model.device):
        before = advance_two_stage(model, log, past, RankerSettings(new.epochs, seed=new.seed))
    result.metrics = {"before": before}
    return result
