"""Fitting and measuring a retrieval model: first without the held-out events, and then on all of the data.

The first fit gives the metrics, but for those of a test file: that measures the model which is kept.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from headrace.metrics import Metrics
from headrace.models.retrieval.two_tower import TwoTower
from headrace.recipes.retrieval.splits import MIN_USERS_TO_CHOOSE, HeldOutItems, Histories, RetrievalSplits
from headrace.recipes.run import Folder, TrainingRun, log_timings
from headrace.reporting.results import log_line
from headrace.tasks.baselines import BASELINES, check_size, fit_baseline
from headrace.tasks.retrieval import WITHOUT_HISTORY
from headrace.tasks.two_tower import LEARNING_RATE, TABLE_LEARNING_RATE
from headrace.training.trainer import Trainer

_CRITERION = "ndcg@20"
_RECENCIES = (0.0, 0.5, 1.0, 2.0)
# Validation divides or multiplies the temperature by this, for as long as that gains more than noise would.
_FACTOR, _MAX_MOVES, _MIN_GAIN = 1.35, 2, 1.01
# The final fit starts from the first one's weights, and takes this share of its epochs.
_FINAL_SHARE = 1 / 3


class Fitted(NamedTuple):
    """A model, its metrics by "valid" and "test", and those of each validation in the first fit."""

    model: nn.Module
    metrics: dict[str, Any]
    history: list[Metrics]


class _Trial(NamedTuple):
    """A model after its first fit, with the Trainer of that fit and the metrics that it gave."""

    model: TwoTower
    trainer: Trainer
    metrics: Metrics


@dataclass(frozen=True)
class TwoTowerFits:
    """The fits that make one TwoTower. Each has its own checkpoints, so a run resumes in any of them.

    `build` makes an untrained model with a temperature. `epochs` and `log_dir` are not for the final fit.
    """

    build: Callable[[float], TwoTower]
    splits: RetrievalSplits
    run: TrainingRun
    seed: int
    epochs: int | None
    batch_size: int | None
    learning_rate: float | None
    log_dir: Folder | None

    def fit(self, temperature: float, *, tries_others: bool) -> Fitted:
        splits, run = self.splits, self.run
        valid, test = (splits.held_out.get(part) for part in ("valid", "test"))
        trial = self._trial(temperature, self.log_dir)
        can_choose = valid is not None and trial.metrics["rows"] >= MIN_USERS_TO_CHOOSE
        if tries_others and can_choose:
            trial = self._with_best_temperature(trial)
        model, first, _ = trial
        log_timings(first.timings)
        metrics, first_recency, has_trend = {}, model.recency, True
        if valid is not None:
            metrics["valid"] = measured(model, valid)
            if splits.train.columns.time and valid.is_later and can_choose:
                metrics["valid"], has_trend = _choose_use_of_time(model, valid, metrics["valid"])
        if test is not None and not splits.is_test_given:
            metrics["test"] = measured(model, test)
        run.note_done("Setting up, trying other settings and testing", first.timings)

        if splits.train is not splits.whole:
            more = math.ceil(_FINAL_SHARE * first.history[-1]["epoch"])
            log_line(
                f"Training on all the events, held-out ones too, for {more} more epoch{'s' * (more > 1)}."
            )
            # A checkpoint holds the model's arguments, so they must not depend on a close choice.
            recency, model.recency = model.recency, first_recency
            self._fit(model, "final", splits.whole, None, epochs=more)
            model.recency = recency
            model.items.trend.mul_(has_trend)
            run.note_done("Training on all the events")
        if test is not None and splits.is_test_given:
            metrics["test"] = measured(model, test)
            run.note_done("Testing")
        return Fitted(model, metrics, first.history)

    def _trial(self, temperature: float, log_dir: Folder | None) -> _Trial:
        model, name, valid = self.build(temperature), f"at-{temperature}", self.splits.held_out.get("valid")
        return self._fit(model, name, self.splits.train, valid, epochs=self.epochs, log_dir=log_dir)

    def _with_best_temperature(self, first: _Trial) -> _Trial:
        best = first
        for factor in (1 / _FACTOR, _FACTOR):
            for _ in range(_MAX_MOVES):
                temperature = round(best.model.config.temperature * factor, 3)
                log_line(f"Trying the temperature {temperature}.")
                tried = self._trial(temperature, self.log_dir and Path(self.log_dir, f"at-{temperature}"))
                if tried.metrics[_CRITERION] <= _MIN_GAIN * best.metrics[_CRITERION]:
                    break
                best = tried
            if best is not first:
                break
        log_line(f"Keeping the temperature {best.model.config.temperature}.")
        return best

    def _fit(
        self, model: TwoTower, name: str, histories: Histories, valid: HeldOutItems | None, **own: Any
    ) -> _Trial:
        rate = self.learning_rate
        trainer = Trainer(
            model,
            batch_size=self.batch_size,
            learning_rate=rate,
            table_learning_rate=rate and rate * TABLE_LEARNING_RATE / LEARNING_RATE,
            seed=self.seed,
            device=histories.rows.device,
            checkpoint_dir=self.run.checkpoint_dir and self.run.checkpoint_dir / name,
            **own,
        )
        if histories.columns.time is not None:
            model.items.trend.copy_(histories.trend(model.columns.cardinality))
        model.items.forget_counts()
        metrics = trainer.fit(histories.rows, valid=valid and valid.rows, resume=self.run.resume)
        return _Trial(model, trainer, metrics)


def fit_named_baseline(name: str, splits: RetrievalSplits, *, exclude_seen: bool, is_kept: bool) -> Fitted:
    """If it `is_kept`, it ends up fitted on all of the data, and else only as its metrics need."""
    columns, (valid, test) = splits.train.columns, (splits.held_out.get(part) for part in ("valid", "test"))
    read: dict[str, Any] = {"item": columns.item, "weight": columns.weight, "exclude_seen": exclude_seen}
    whole = splits.whole.rows
    if fits_again := splits.train is not splits.whole and (is_kept or splits.is_test_given):
        schema = whole.schema.select([name for name in (columns.item, columns.weight) if name])
        check_size(BASELINES[name](schema, **read), whole)
    model = fit_baseline(name, splits.train.rows, valid=valid and valid.rows, **read)
    if is_kept and model.settings:
        log_line(
            f"Its settings are {', '.join(f'{each} {value}' for each, value in model.settings.items())}."
        )
    metrics = {} if valid is None else {"valid": measured(model, valid)}
    if test is not None and not splits.is_test_given:
        metrics["test"] = measured(model, test)
    if fits_again:
        Trainer(model, device=whole.device).fit(whole)
    if test is not None and splits.is_test_given:
        metrics["test"] = measured(model, test)
    return Fitted(model, metrics, [])


def measured(model: nn.Module, held_out: HeldOutItems) -> Metrics:
    trainer = Trainer(model, device=held_out.rows.device)
    metrics = trainer.evaluate(held_out.rows)
    if held_out.new_users is not None:
        apart = trainer.evaluate(held_out.new_users)
        metrics |= {name: value for name, value in apart.items() if name.endswith(WITHOUT_HISTORY)}
    return metrics


def _choose_use_of_time(model: TwoTower, valid: HeldOutItems, best: Metrics) -> tuple[Metrics, bool]:
    """Give the model the recency that validates best, and keep its trend only if that helps."""
    tried = {model.recency: best}
    for recency in sorted(set(_RECENCIES) - tried.keys()):
        model.recency = recency
        tried[recency] = measured(model, valid)
    model.recency, best = max(tried.items(), key=lambda each: each[1][_CRITERION])
    trend = model.items.trend.clone()
    model.items.trend.zero_()
    if (without := measured(model, valid))[_CRITERION] > best[_CRITERION]:
        return without, False
    model.items.trend.copy_(trend)
    return best, True
