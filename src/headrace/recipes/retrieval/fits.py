"""Fitting and measuring a retrieval model: first without the held-out events, and then on all of the data.

The first fit gives the metrics, but for those of a test file: that measures the model which is kept.
"""

import math
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from headrace.metrics import Metrics
from headrace.models.retrieval.two_tower import TwoTower
from headrace.recipes.retrieval.splits import MIN_USERS_TO_CHOOSE, HeldOutItems, Histories, RetrievalSplits
from headrace.recipes.run import Folder, TrainingRun, log_timings
from headrace.reporting.results import log_line
from headrace.tasks.baselines import fit_baseline
from headrace.tasks.retrieval import WITHOUT_HISTORY
from headrace.tasks.two_tower import LEARNING_RATE, TABLE_LEARNING_RATE
from headrace.training.trainer import Trainer

_CRITERION = "ndcg@20"
_RECENCIES = (0.0, 0.5, 1.0, 2.0)
# The final fit starts from the first one's weights, and takes this share of its epochs.
_FINAL_SHARE = 1 / 3


class Fitted(NamedTuple):
    """A model, its metrics by "valid" and "test", and those of each validation in the first fit."""

    model: nn.Module
    metrics: dict[str, Any]
    history: list[Metrics]


def measured(model: nn.Module, held_out: HeldOutItems) -> Metrics:
    trainer = Trainer(model, device=held_out.rows.device)
    metrics = trainer.evaluate(held_out.rows)
    if held_out.new_users is not None:
        apart = trainer.evaluate(held_out.new_users)
        metrics |= {name: value for name, value in apart.items() if name.endswith(WITHOUT_HISTORY)}
    return metrics


def fit_two_tower(
    model: TwoTower,
    splits: RetrievalSplits,
    run: TrainingRun,
    *,
    epochs: int | None,
    batch_size: int | None,
    learning_rate: float | None,
    seed: int,
    log_dir: Folder | None,
) -> Fitted:
    """`epochs` and `log_dir` are for the first fit. `learning_rate` scales the sparse table's rate too."""
    settings: dict[str, Any] = {
        "batch_size": batch_size,
        "learning_rate": learning_rate,
        "table_learning_rate": learning_rate and learning_rate * TABLE_LEARNING_RATE / LEARNING_RATE,
        "seed": seed,
        "device": splits.train.rows.device,
    }

    def fit(name: str, histories: Histories, valid: HeldOutItems | None, **own: Any) -> Trainer:
        folder = run.checkpoint_dir and Path(run.checkpoint_dir, name)
        trainer = Trainer(model, checkpoint_dir=folder, **settings, **own)
        if histories.columns.time is not None:
            model.items.trend.copy_(histories.trend(model.columns.cardinality))
        model.items.forget_counts()
        trainer.fit(histories.rows, valid=valid and valid.rows, resume=run.resume)
        return trainer

    valid, test = (splits.held_out.get(part) for part in ("valid", "test"))
    first = fit("first", splits.train, valid, epochs=epochs, log_dir=log_dir)
    log_timings(first.timings)
    metrics, default_recency, has_trend = {}, model.recency, True
    if valid is not None:
        metrics["valid"] = measured(model, valid)
        if splits.train.columns.time and valid.is_later and metrics["valid"]["rows"] >= MIN_USERS_TO_CHOOSE:
            metrics["valid"], has_trend = _choose_use_of_time(model, valid, metrics["valid"])
    if test is not None and not splits.is_test_given:
        metrics["test"] = measured(model, test)
    run.note_done("Setting up and testing", first.timings)

    if splits.train is not splits.whole:
        more = math.ceil(_FINAL_SHARE * first.history[-1]["epoch"])
        log_line(f"Training on all the events, held-out ones too, for {more} more epochs.")
        # A checkpoint holds the model's arguments, so they must not depend on a close choice.
        recency, model.recency = model.recency, default_recency
        fit("final", splits.whole, None, epochs=more)
        model.recency = recency
        model.items.trend.mul_(has_trend)
        run.note_done("Training on all the events")
    if test is not None and splits.is_test_given:
        metrics["test"] = measured(model, test)
        run.note_done("Testing")
    return Fitted(model, metrics, first.history)


def fit_named_baseline(name: str, splits: RetrievalSplits, *, exclude_seen: bool, is_kept: bool) -> Fitted:
    """If it `is_kept`, it ends up fitted on all of the data, and else only as its metrics need."""
    columns, (valid, test) = splits.train.columns, (splits.held_out.get(part) for part in ("valid", "test"))
    model = fit_baseline(
        name,
        splits.train.rows,
        item=columns.item,
        weight=columns.weight,
        exclude_seen=exclude_seen,
        valid=valid and valid.rows,
    )
    metrics = {} if valid is None else {"valid": measured(model, valid)}
    if test is not None and not splits.is_test_given:
        metrics["test"] = measured(model, test)
    if splits.train is not splits.whole and (is_kept or splits.is_test_given):
        Trainer(model, device=splits.whole.rows.device).fit(splits.whole.rows)
    if test is not None and splits.is_test_given:
        metrics["test"] = measured(model, test)
    return Fitted(model, metrics, [])


def _choose_use_of_time(model: TwoTower, valid: HeldOutItems, best: Metrics) -> tuple[Metrics, bool]:
    """Give the model the recency that validates best, and keep its trend only if that helps."""
    tried = {model.recency: best}
    for model.recency in sorted(set(_RECENCIES) - tried.keys()):
        tried[model.recency] = measured(model, valid)
    model.recency, best = max(tried.items(), key=lambda each: each[1][_CRITERION])
    trend = model.items.trend.clone()
    model.items.trend.zero_()
    if (without := measured(model, valid))[_CRITERION] > best[_CRITERION]:
        return without, False
    model.items.trend.copy_(trend)
    return best, True
