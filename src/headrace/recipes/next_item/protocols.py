"""The two ways to measure a NextItem: on each session's last events, or over windows of time."""

import logging
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from headrace.dataset import Dataset
from headrace.errors import HeadraceError, unknown_column
from headrace.io.remote import as_path
from headrace.metrics import Metrics
from headrace.metrics.top_k import Evaluation
from headrace.recipes.next_item.sessions import MIN_TO_HOLD_OUT, Sessions
from headrace.recipes.next_item.windows import Windows
from headrace.schema import ColumnSchema, Tags
from headrace.tasks.next_item import NEXT_ITEM
from headrace.tasks.registry import family_of
from headrace.training.trainer import Trainer

_log = logging.getLogger(__name__)


class HeldOut(NamedTuple):
    """The training, validation and test sessions of `leave_one_out`."""

    train: Dataset
    valid: Dataset
    test: Dataset


@dataclass(frozen=True)
class WindowResults:
    """The metrics on each window but the first, of the model and of the popularity baseline."""

    windows: list[Metrics]
    popularity: list[Metrics]

    @property
    def mean(self) -> Metrics:
        return mean_of(self.windows)

    @property
    def popularity_mean(self) -> Metrics:
        return mean_of(self.popularity)


def leave_one_out(sessions: Dataset, *, item: str | None = None) -> HeldOut:
    """Lazy views that hold out each session's last event for `test`, and the one before for `valid`.

    Sessions of under three events only train. `item` is as for NextItem.
    """
    whole = Sessions.of(sessions, item)
    valid, test = (whole.to_evaluate(shortest=MIN_TO_HOLD_OUT, dropping=each) for each in (1, 0))
    return HeldOut(whole.without_last(2).dataset, valid.dataset, test.dataset)


def time_windows(
    sessions: Dataset, time: str, length: str | float, *, item: str | None = None
) -> dict[str, Dataset]:
    """The sessions in each window of time, oldest first, by the window's start.

    A session that goes on into a later window is cut there, so no window holds an event of another.
    Sessions of one event are left out.

    Args:
        sessions: A row for each session.
        time: The list of its events' times. A session can be placed by a single time too, but not cut.
        length: Such as "1d" or "6h" for dates and timestamps, and for numbers one in their own unit.
        item: As for NextItem.
    """
    whole = Sessions.of(sessions, item)
    if time not in sessions.schema:
        raise unknown_column(time, sessions.schema.names, "the sessions")
    windows = Windows.of(_times_of_events(whole, time), str(length))
    cut = windows.cut(whole)
    described = [
        each.name
        for each in sessions.schema
        if each.name not in whole.lists and each.tags & {Tags.CONTINUOUS, Tags.TARGET} and each.name != time
    ]
    if cut is not whole and described:
        _log.warning(
            "Some sessions are cut at a window's end, but keep the whole session's %s. If later events went "
            "into that, leave it out of the model.",
            ", ".join(map(repr, described)),
        )
    return windows.by_window(cut, windows.numbers_in(cut))


def _times_of_events(sessions: Sessions, time: str) -> ColumnSchema:
    """The column `time`, or the list of times of which Groupby's names show it to be the first."""
    schema = sessions.dataset.schema
    stem, _, aggregation = time.rpartition("_")
    if aggregation in ("min", "first") and f"{stem}_list" in sessions.lists:
        return schema[f"{stem}_list"]
    if not schema[time].is_list and aggregation not in ("max", "last"):
        _log.warning(
            "%r has one time for each session, so a session that goes on past its window's end cannot be cut "
            "there, and would let later events into training. If any does, give its list of times.",
            time,
        )
    return schema[time]


def fit_over_windows(
    trainer: Trainer, windows: Sequence[Dataset] | Mapping[str, Dataset], *, resume: bool = False
) -> WindowResults:
    """Train on each window of sessions in turn, keeping the weights, and evaluate on the one after it.

    Each window keeps a checkpoint in a folder of its own, within the Trainer's `checkpoint_dir`.
    """
    if not isinstance(trainer, Trainer) or family_of(trainer.model) is not NEXT_ITEM:
        raise HeadraceError("fit_over_windows needs the Trainer of a NextItem as its first argument.")
    in_order = list(windows.values()) if isinstance(windows, Mapping) else windows
    if not isinstance(in_order, Sequence) or len(in_order) < 2:
        raise HeadraceError("fit_over_windows needs two or more Datasets of sessions, oldest first.")
    return fit_and_evaluate(trainer, pairwise(in_order), resume=resume)


def fit_and_evaluate(
    trainer: Trainer, pairs: Iterable[tuple[Dataset, Dataset]], *, resume: bool
) -> WindowResults:
    """For each pair in turn, train on its first sessions and evaluate on its second."""
    results, folder = WindowResults([], []), trainer.checkpoint_dir
    try:
        for number, (past, future) in enumerate(pairs, start=1):
            trainer.checkpoint_dir = folder and as_path(folder, None) / f"window-{number}"
            trainer.fit(past, resume=resume)
            results.windows.append(trainer.evaluate(future))
            results.popularity.append(popularity_baseline(trainer, future))
    finally:
        trainer.checkpoint_dir = folder
    return results


def popularity_baseline(trainer: Trainer, sessions: Dataset) -> Metrics:
    own = trainer.evaluation if isinstance(trainer.evaluation, Evaluation) else Evaluation()
    return trainer.evaluate(sessions, evaluation=replace(own, by_popularity=True))


def mean_of(windows: Sequence[Metrics]) -> Metrics:
    """Every window counts the same, and `rows` is their sum."""
    means = {name: statistics.fmean(each[name] for each in windows) for name in windows[0]}
    return means | {"rows": sum(each["rows"] for each in windows)}
