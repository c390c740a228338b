"""The update of a next-item model."""

from headrace.inference import Recommender
from headrace.models import NextItem
from headrace.recipes.next_item.sessions import Sessions
from headrace.recipes.update.histories import Grouping, replayed, with_room
from headrace.recipes.update.step import Update
from headrace.reporting.results import log_line
from headrace.runtime.device import device_scope
from headrace.runtime.memory import budget_for
from headrace.tasks.next_item import NextItemTask, max_step_events

_EPOCHS, _RATE_SHARE = 3, 0.5
_PAST_PER_NEW_EVENT = 4


def updated_next_item(old: Recommender, new: Update) -> Recommender:
    result, events = with_room(old, new), new.rows.dataset
    model = result.model
    assert isinstance(model, NextItem)
    with device_scope(events.device):
        NextItemTask(model, events.device, None).prepare(result.workflow.transform(events))
    length = model.config.max_length
    past = replayed(new, Grouping.of(old.workflow), length, per_new_event=_PAST_PER_NEW_EVENT)
    log_line(f"Replaying {0 if past is None else len(past):,} earlier events beside them.")
    both = new.after(past)
    rows = result.workflow.transform(new.dataset(both))
    longest = max(4 * length, max_step_events(budget_for(events.device, events.memory_limit).device))
    if len(both) > longest and model.schema[model.item].fixed_length is None:
        rows = Sessions.of(rows, model.item).in_pieces(longest=longest, piece=longest // 2).dataset
    result.metrics = new.fine_tune(model, rows, epochs=_EPOCHS, rate_share=_RATE_SHARE)
    return result
