"""From raw events to training, validation and test sessions."""

import logging
from dataclasses import dataclass
from functools import partial

from headrace import ops
from headrace.dataset import Dataset
from headrace.errors import HeadraceError
from headrace.recipes.arguments import option
from headrace.recipes.next_item.columns import EventColumns
from headrace.recipes.next_item.features import SessionFeatures, fit_features, raw_sessions
from headrace.recipes.next_item.sessions import MIN_TO_HOLD_OUT
from headrace.recipes.next_item.windows import Clock
from headrace.recipes.splits import Split
from headrace.workflow import Workflow

_log = logging.getLogger(__name__)

_MIN_WINDOWS = 3


@dataclass(frozen=True)
class EventSplits:
    """The sessions of a leave-one-out split. In `valid` and `test`, the last item is the one to predict."""

    features: SessionFeatures
    train: Dataset
    valid: Dataset
    test: Dataset


def split_by_events(
    data: Split, columns: EventColumns, *, valid: Split | None = None, test: Split | None = None
) -> EventSplits:
    """Each part that is not given takes the last event of every session of `data` that can spare it."""
    events = complete_events(data, columns)
    given = [None if part is None else complete_events(part, columns) for part in (valid, test)]
    held_out = given.count(None)
    features = fit_features(events, columns, lambda sessions: sessions.without_last(held_out))
    sessions = features.sessions_of(events)

    def to_evaluate(part: Split | None, own_events: Dataset | None, dropping: int) -> Dataset:
        shortest = MIN_TO_HOLD_OUT if part is None else 2
        whole = sessions if own_events is None else features.sessions_of(own_events)
        dataset = whole.to_evaluate(shortest=shortest, dropping=dropping).dataset
        if dataset.num_rows == 0:
            advice = "" if part is None else " The file must hold each session's history, too."
            raise HeadraceError(
                f"No session of {(part or data).origin} has {shortest} events, so there is nothing to "
                f"evaluate on. Check that {option('session')} names the right column.{advice}"
            )
        return dataset

    return EventSplits(
        features,
        sessions.without_last(held_out).dataset,
        to_evaluate(valid, given[0], dropping=int(held_out == 2)),
        to_evaluate(test, given[1], dropping=0),
    )


@dataclass(frozen=True)
class TimeSplits:
    """The sessions of each window, oldest first, by the text of its start."""

    features: SessionFeatures
    windows: dict[str, Dataset]

    @property
    def test(self) -> Dataset:
        return list(self.windows.values())[-1]


def split_by_time(data: Split, columns: EventColumns, length: str) -> TimeSplits:
    """The features are fitted on all windows but the last, which is never trained on."""
    if not columns.time:
        raise HeadraceError(
            f"{option('window')} needs the time of each event. Name its column with {option('time')}."
        )
    columns.check(data.dataset.schema, data.origin)
    clock = Clock.of(data.dataset.schema[columns.time[0]], length)
    events = complete_events(data, columns)
    numbers = clock.windows_of(
        raw_sessions(events, EventColumns(columns.session, columns.item, columns.time))
    )
    if len(numbers) < _MIN_WINDOWS:
        raise HeadraceError(
            f"With {option('window')} {length}, the sessions of {data.origin} start in {len(numbers)} "
            f"windows, but training, validating and testing take {_MIN_WINDOWS}. Give a shorter one."
        )
    features = fit_features(events, columns, partial(clock.within, range(numbers[0], numbers[-1])))
    return TimeSplits(features, clock.divided(features.sessions_of(events), numbers))


def complete_events(part: Split, columns: EventColumns) -> Dataset:
    """The columns in use, of the events that have a session, an item and a time."""
    columns.check(part.dataset.schema, part.origin)
    raw = part.dataset.select(columns.names)
    if columns.time:
        columns.check_times(raw.select(columns.time).head(1000), part.origin)
    complete: Dataset = Workflow(columns.names >> ops.Filter(columns.are_present())).transform(raw)
    required = " or ".join(map(repr, columns.required))
    if complete.num_rows == 0:
        cause = f"every row lacks {required}" if raw.num_rows else "it has no rows"
        raise HeadraceError(f"{part.origin} has no events: {cause}. Check the file, and the columns' names.")
    if complete.num_rows == raw.num_rows:
        return raw
    missing = raw.num_rows - complete.num_rows
    _log.warning("%s events of %s lack %s, and are left out.", f"{missing:,}", part.origin, required)
    return complete
