"""The two ways to measure a NextItem: on each session's last events, or over windows of time."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from headrace.dataset import Dataset
from headrace.errors import HeadraceError, unknown_column
from headrace.metrics import Metrics
from headrace.metrics.top_k import Evaluation
from headrace.models import NextItem
from headrace.recipes.next_item.sessions import MIN_TO_HOLD_OUT, Sessions
from headrace.recipes.next_item.windows import Clock
from headrace.training.trainer import Trainer


class HeldOut(NamedTuple):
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
    """The sessions of two or more events that start in each window, oldest first, by the window's start.

    Args:
        sessions: A row for each session.
        time: Its start, or the list of its events' times.
        length: Such as "1d" or "6h" for dates and timestamps, and for numbers one in their own unit.
        item: As for NextItem.
    """
    whole = Sessions.of(sessions, item)
    if time not in sessions.schema:
        raise unknown_column(time, sessions.schema.names, "the sessions")
    clock = Clock.of(sessions.schema[time], str(length))
    return clock.divided(whole, clock.windows_of(whole))


def fit_over_windows(
    trainer: Trainer, windows: Sequence[Dataset] | Mapping[str, Dataset], *, resume: bool = False
) -> WindowResults:
    """Train on each window of sessions in turn, keeping the weights, and evaluate on the one after it.

    Each window keeps a checkpoint in a folder of its own, within the Trainer's `checkpoint_dir`.
    """
    if not isinstance(trainer, Trainer) or not isinstance(trainer.model, NextItem):
        raise HeadraceError("fit_over_windows needs the Trainer of a NextItem as its first argument.")
    in_order = list(windows.values()) if isinstance(windows, Mapping) else windows
    if not isinstance(in_order, Sequence) or len(in_order) < 2:
        raise HeadraceError("fit_over_windows needs two or more Datasets of sessions, oldest first.")
    results, folder = WindowResults([], []), trainer.checkpoint_dir
    try:
        for number, (past, future) in enumerate(pairwise(in_order), start=1):
            trainer.checkpoint_dir = folder and Path(folder, f"window-{number}")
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
