"""From raw events to training, validation and test sessions."""

import logging
from dataclasses import dataclass, replace

from torch import Tensor

from headrace import ops
from headrace.dataset import Dataset
from headrace.errors import HeadraceError
from headrace.recipes.arguments import option
from headrace.recipes.checks import check_times
from headrace.recipes.item_table import RawItemTable
from headrace.recipes.joined_table import JoinedTable
from headrace.recipes.next_item.columns import EventColumns
from headrace.recipes.next_item.features import SessionFeatures, add_catalogue, fit_features, raw_sessions
from headrace.recipes.next_item.sessions import MIN_TO_HOLD_OUT, lists_in
from headrace.recipes.next_item.windows import Windows
from headrace.recipes.splits import Split
from headrace.recipes.time_split import TimeCut
from headrace.table import Table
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

    @property
    def training(self) -> list[Dataset]:
        return [self.train]


def split_by_events(
    data: Split,
    columns: EventColumns,
    *,
    valid: Split | None = None,
    test: Split | None = None,
    items: RawItemTable | None = None,
    users: JoinedTable | None = None,
    resumes_version_1: bool = False,
) -> EventSplits:
    """Each part that is not given takes the last event of every session of `data` that can spare it."""
    events = complete_events(data, columns)
    given = [None if part is None else complete_events(part, columns) for part in (valid, test)]
    held_out = given.count(None)
    training = raw_sessions(events, columns).without_last(held_out)
    inputs = [part for part in (data, valid, test) if part is not None]
    features = fit_features(training, columns, inputs, users, resumes_version_1=resumes_version_1)
    add_catalogue(features.workflow, events, columns.item)
    if not resumes_version_1:
        features = _with_ids_of(items, features)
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


def split_at_cut(
    data: Split,
    past: Split,
    cut: TimeCut,
    columns: EventColumns,
    *,
    items: RawItemTable | None,
    users: JoinedTable | None = None,
) -> EventSplits:
    """Only `past`, the events before the cut, is fitted on. The last event of each of its sessions validates.

    A session that ends after the cut is tested on its last event, given all of its earlier ones.
    """
    events, time = complete_events(past, columns), columns.time[0]
    training = raw_sessions(events, columns).without_last(1)
    features = fit_features(training, columns, [data], users, resumes_version_1=False)
    add_catalogue(features.workflow, events, columns.item)
    features = _with_ids_of(items, features)
    sessions = features.sessions_of(events)

    def ends_later(table: Table) -> Tensor:
        times = lists_in(table, time)
        return cut.side(times.elements.take(times.offsets[1:] - 1), is_after=True)

    whole = features.sessions_of(data.dataset.select(columns.names)).to_evaluate(shortest=2)
    valid = sessions.to_evaluate(shortest=MIN_TO_HOLD_OUT).dataset
    test = whole.filtered(f"that end from {cut.ticks} on", time, ends_later).dataset
    for part, which in ((valid, f"has {MIN_TO_HOLD_OUT} events before"), (test, "of two events ends after")):
        if part.num_rows == 0:
            raise HeadraceError(
                f"No session of {data.origin} {which} {option('split_at')}, so there is nothing to evaluate "
                f"on. Give another time, or check that {option('session')} names the right column."
            )
    return EventSplits(features, sessions.without_last(1).dataset, valid, test)


@dataclass(frozen=True)
class TimeSplits:
    """The sessions of each window, oldest first, by the text of its start."""

    features: SessionFeatures
    windows: dict[str, Dataset]

    @property
    def training(self) -> list[Dataset]:
        return list(self.windows.values())[:-1]

    @property
    def test(self) -> Dataset:
        return list(self.windows.values())[-1]


def split_by_time(
    data: Split,
    columns: EventColumns,
    length: str,
    *,
    items: RawItemTable | None = None,
    users: JoinedTable | None = None,
    resumes_version_1: bool = False,
) -> TimeSplits:
    """Nothing is fitted on the last window, not even which items there are, beyond those of `items`."""
    if not columns.time:
        raise HeadraceError(
            f"{option('window')} needs the time of each event. Name its column with {option('time')}."
        )
    events = complete_events(data, columns)
    windows = Windows.of(data.dataset.schema[columns.time[0]], length)
    raw = windows.cut(raw_sessions(events, columns))
    numbers = windows.numbers_in(raw)
    if len(numbers) < _MIN_WINDOWS:
        raise HeadraceError(
            f"With {option('window')} {length}, the sessions of {data.origin} start in {len(numbers)} "
            f"windows, but training, validating and testing take {_MIN_WINDOWS}. Give a shorter one, "
            "or a longer one if few sessions have two events within it."
        )
    training = windows.within(range(numbers[0], numbers[-1]), raw)
    features = fit_features(training, columns, [data], users, resumes_version_1=resumes_version_1)
    if resumes_version_1:
        add_catalogue(features.workflow, events, columns.item)
    else:
        features = _with_ids_of(items, features)
    return TimeSplits(features, windows.by_window(windows.cut(features.sessions_of(events)), numbers))


def _with_ids_of(items: RawItemTable | None, features: SessionFeatures) -> SessionFeatures:
    if items is None:
        return features
    return replace(features, workflow=items.with_ids(features.workflow, features.columns.item))


def complete_events(part: Split, columns: EventColumns) -> Dataset:
    """The columns in use, of the events that have a session, an item and a time."""
    columns.check(part.dataset.schema, part.origin)
    raw = part.dataset.select(columns.names)
    for name in columns.time:
        check_times(part, name)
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
