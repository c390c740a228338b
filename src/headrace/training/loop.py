"""The training loop: steps, and between them validations and checkpoints. Every rank runs all of it."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from headrace.distributed.collectives import broadcast
from headrace.distributed.ranks import all_gather_int, on_every_rank
from headrace.distributed.world import current_world
from headrace.errors import HeadraceError
from headrace.loader import Batch
from headrace.metrics import Metrics
from headrace.models.derived import count_writes
from headrace.models.scoring import in_mode, largest_weight, mark_diverged, needs_every_rank
from headrace.runtime.progress import progress
from headrace.tasks.family import Task
from headrace.tasks.hyperparameters import validation_steps
from headrace.training.batches import EvaluationBatches, TrainingBatches
from headrace.training.early_stopping import best_validation, copy_into
from headrace.training.fit_state import FitState
from headrace.training.logs import LogValidation
from headrace.training.randomness import seed_of

# Finite weights beyond this may overflow in a forward pass, so one is tried.
_SUSPICIOUS_WEIGHT = 1e3

_MAX_SHARE = 0.02
_SECONDS_BETWEEN_CHECKPOINTS = 60
_STEPS_BETWEEN_CLOCK_READS = 64
_STEPS_BETWEEN_DECAYS = 8


@dataclass
class Timings:
    """Where the time of a fit went: this rank's seconds, and the rows that all ranks trained on in them.

    `waiting` is the time that the loop was blocked on training rows, and `saving` that of checkpoints.
    The parts do not overlap.
    """

    rows: int = 0
    waiting: float = 0.0
    training: float = 0.0
    validating: float = 0.0
    saving: float = 0.0

    @property
    def seconds(self) -> float:
        return self.waiting + self.training + self.validating + self.saving

    @property
    def shares(self) -> dict[str, float]:
        parts = ("waiting", "training", "validating", "saving")
        return {part: getattr(self, part) / self.seconds if self.seconds else 0.0 for part in parts}

    @property
    def rows_per_second(self) -> float:
        """While training or waiting for its rows."""
        return self.rows / (self.waiting + self.training) if self.rows else 0.0


class CheckpointSchedule:
    """When to save a checkpoint: often, but so that saving takes a small share of the time.

    With `every`, a number of steps, the clock plays no part.
    """

    def __init__(self, every: int | None) -> None:
        self._every, self._saved_at, self._took = every, time.perf_counter(), 0.0

    def is_due(self, steps_done: int, *, at_validation: bool) -> bool:
        if self._every is not None:
            return steps_done % self._every == 0
        if not at_validation and steps_done % _STEPS_BETWEEN_CLOCK_READS:
            return False
        wait = max(self._took / _MAX_SHARE, 0 if at_validation else _SECONDS_BETWEEN_CHECKPOINTS)
        # The ranks' clocks differ, and all must give one answer.
        return bool(all_gather_int(int(time.perf_counter() - self._saved_at >= wait))[0])

    def note_saved(self, seconds: float) -> None:
        self._saved_at, self._took = time.perf_counter(), seconds


@dataclass
class Loop:
    """Runs a fit from `state` to its end, with early stopping. `save` writes a checkpoint of `state`."""

    task: Task
    state: FitState
    batches: TrainingBatches
    rows: int
    held_out: EvaluationBatches | None
    seed: int
    report: LogValidation
    save: Callable[[], None] | None
    checkpoint_schedule: CheckpointSchedule
    advice_on_divergence: Callable[[], str]
    timings: Timings = field(default_factory=Timings)

    def __post_init__(self) -> None:
        self._step = self.state.step.graphed()
        self._rank, self._saved_steps = current_world().rank, self.state.progress.steps
        self._last_batch: Batch | None = None

    def run(self) -> Metrics:
        """Leave the model with the weights to keep, and give their metrics."""
        state, timings, began = self.state, self.timings, time.perf_counter()
        while state.loader.epoch < state.hyperparameters.epochs and not self._is_out_of_patience():
            self._run_epoch(state.loader.epoch)
        if self._saved_steps != state.progress.steps:
            self._save()
        stats = state.loader.stats
        timings.rows, timings.waiting = sum(all_gather_int(stats.rows)), stats.waiting_seconds
        timings.training = time.perf_counter() - began - timings.seconds

        history, trained = state.progress.history, f"train_{self.task.loss_name}"
        if state.best_weights:
            copy_into(state.parallelism.weights(), state.best_weights)
            best = history[best_validation(history, self.task.criterion)]
            metrics = {name: value for name, value in best.items() if name not in ("epoch", trained)}
        else:
            state.step.average.replace_weights()
            metrics = {"rows": self.rows, self.task.loss_name: history[-1][trained]}
        self._check_weights()
        return metrics

    def _run_epoch(self, epoch: int) -> None:
        steps = self.batches.steps_per_epoch
        validations = validation_steps(steps, self.state.hyperparameters.most_checks_per_epoch)
        with progress(f"Epoch {epoch + 1}", self.rows) as advance:
            shown = 0
            for number, batches in self.batches.rest_of_epoch():
                self._take_step(batches, epoch + (number - 1) / steps)
                advance(self.rows * number // steps - shown)
                shown = self.rows * number // steps
                if at_validation := number in validations:
                    self._validate(epoch + number / steps)
                    if self._is_out_of_patience():
                        return
                if self.save and self.checkpoint_schedule.is_due(
                    self.state.progress.steps, at_validation=at_validation
                ):
                    self._save()

    def _take_step(self, batches: list[Batch], epochs_done: float) -> None:
        done = self.state.progress
        # A GPU's generator is seeded only once: each time would make cuDNN build its dropout state anew.
        torch.default_generator.manual_seed(seed_of(self.seed, self._rank, done.steps))
        self.state.step.set_rates(done.steps, epochs_done)
        self._step(*batches)
        self._last_batch = batches[0]
        done.steps += 1
        if self.state.hyperparameters.table_decay and done.steps % _STEPS_BETWEEN_DECAYS == 0:
            self._decay_tables()

    def _decay_tables(self) -> None:
        parallelism, epochs = self.state.parallelism, _STEPS_BETWEEN_DECAYS / self.batches.steps_per_epoch
        weights = parallelism.weights()
        for name in parallelism.table_state():
            weights[name].mul_(math.exp(-self.state.hyperparameters.table_decay * epochs))

    def _validate(self, epochs_done: float) -> None:
        state, done = self.state, self.state.progress
        entry = {"epoch": epochs_done, f"train_{self.task.loss_name}": self._collect_loss()}
        done.losses, done.targets = [], []
        began = time.perf_counter()
        if self.held_out is None:
            done.history.append(entry)
        else:
            with state.step.average.in_place_of_weights():
                with in_mode(state.parallelism.model, training=False), torch.no_grad():
                    entry |= self.held_out.measure()
                self._refuse_unless_finite(entry[self.task.criterion.name])
                done.history.append(entry)
                if self._validations_since_best() == 0:
                    state.keep_weights_as_best()
            count_writes(state.parallelism.model)  # Now, in case the fit is interrupted.
            self.timings.validating += time.perf_counter() - began
        self.report(done.steps, entry, state.step.learning_rate)

    def _save(self) -> None:
        if self.save is not None:
            self._collect_loss()
            began = time.perf_counter()
            self._check_weights()  # The checkpoint that this one replaces may be the last good one.
            self.save()
            seconds, self._saved_steps = time.perf_counter() - began, self.state.progress.steps
            self.timings.saving += seconds
            self.checkpoint_schedule.note_saved(seconds)

    def _collect_loss(self) -> float:
        """Wait for the steps so far, and give their mean loss since the last validation."""
        done = self.state.progress
        count_writes(self.state.parallelism.model)
        # Batch norm keeps statistics of each rank's own rows. Writes through `data` are not counted, or the
        # model would drop what it has derived from its buffers, which a CUDA graph may still read.
        broadcast(buffer.data for buffer in self.state.parallelism.model.buffers())
        done.add(*self.state.step.take_totals())
        loss = done.mean_loss(self.task.head_weights)
        self._refuse_unless_finite(loss)
        return loss

    def _check_weights(self) -> None:
        """A step's loss comes before its update, so no loss shows what the latest update did."""
        model, batch = self.state.parallelism.model, self._last_batch
        magnitude = max(on_every_rank(lambda: largest_weight(model)[1]))
        self._refuse_unless_finite(magnitude, "The weights stopped being finite numbers")
        if magnitude > _SUSPICIOUS_WEIGHT and batch is not None:
            loss = 0.0
            if batch.num_rows or needs_every_rank(model):
                with in_mode(model, training=False), torch.no_grad():
                    loss = float(self.task.losses(batch).sum())
            self._refuse_unless_finite(sum(on_every_rank(lambda: loss)))

    def _refuse_unless_finite(
        self, value: float, what: str = "The loss stopped being a finite number"
    ) -> None:
        if not math.isfinite(value):
            mark_diverged(self.state.parallelism.model)
            raise HeadraceError(
                f"{what} by step {self.state.progress.steps:,}. {self.advice_on_divergence()}"
            )

    def _validations_since_best(self) -> int:
        history = self.state.progress.history
        return len(history) - 1 - best_validation(history, self.task.criterion)

    def _is_out_of_patience(self) -> bool:
        return (
            self.held_out is not None
            and self._validations_since_best() >= self.state.hyperparameters.patience
        )
