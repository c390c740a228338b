"""The training loop: steps, and between them checks and checkpoints. Every rank runs all of it."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from headrace.distributed.collectives import broadcast
from headrace.distributed.ranks import all_gather_int
from headrace.distributed.world import current_world
from headrace.errors import HeadraceError
from headrace.loader import Batch
from headrace.metrics import Metrics
from headrace.models.scoring import in_mode
from headrace.runtime.progress import progress
from headrace.tasks.family import Task
from headrace.tasks.hyperparameters import steps_with_checks
from headrace.training.batches import EvaluationBatches, TrainingBatches
from headrace.training.early_stopping import best_check, copy_into
from headrace.training.fit_state import FitState
from headrace.training.graphs import GraphedStep
from headrace.training.logs import Report
from headrace.training.randomness import seed_of
from headrace.training.saving_times import SavingTimes
from headrace.training.timings import Timings


@dataclass
class Loop:
    """`save` writes a checkpoint of `state`."""

    task: Task
    state: FitState
    batches: TrainingBatches
    rows: int
    held_out: EvaluationBatches | None
    seed: int
    report: Report
    save: Callable[[], None] | None
    saving_times: SavingTimes
    timings: Timings = field(default_factory=Timings)

    def __post_init__(self) -> None:
        step = self.state.step
        self._step: Callable[..., None] = GraphedStep(step, step.device) if step.is_capturable else step
        self._rank, self._saved_steps = current_world().rank, self.state.progress.steps

    def run(self) -> Metrics:
        """Leave the model with the weights to keep, and give their metrics."""
        state, timings, began = self.state, self.timings, time.perf_counter()
        while state.loader.epoch < state.plan.epochs and not self._is_out_of_patience():
            self._run_epoch(state.loader.epoch)
        if self._saved_steps != state.progress.steps:
            self._save()
        stats = state.loader.stats
        timings.rows, timings.waiting = sum(all_gather_int(stats.rows)), stats.waiting_seconds
        timings.training = time.perf_counter() - began - timings.seconds

        history, trained = state.progress.history, f"train_{self.task.loss_name}"
        if not state.best_weights:
            state.step.average.replace_weights()
            return {"rows": self.rows, self.task.loss_name: history[-1][trained]}
        copy_into(state.layout.weights(), state.best_weights)
        best = history[best_check(history, self.task.criterion)]
        return {name: value for name, value in best.items() if name not in ("epoch", trained)}

    def _run_epoch(self, epoch: int) -> None:
        steps = self.batches.steps_per_epoch
        checks = steps_with_checks(steps, self.state.plan.most_checks_per_epoch)
        with progress(f"Epoch {epoch + 1}", self.rows) as advance:
            shown = 0
            for number, batches in self.batches.rest_of_epoch():
                self._take_step(batches, epoch + (number - 1) / steps)
                advance(self.rows * number // steps - shown)
                shown = self.rows * number // steps
                if at_check := number in checks:
                    self._check(epoch + number / steps)
                    if self._is_out_of_patience():
                        return
                if self.save and self.saving_times.is_due(self.state.progress.steps, at_check=at_check):
                    self._save()

    def _take_step(self, batches: list[Batch], epochs_done: float) -> None:
        done = self.state.progress
        # A GPU's generator is seeded only once: each time would make cuDNN build its dropout state anew.
        torch.default_generator.manual_seed(seed_of(self.seed, self._rank, done.steps))
        self.state.step.set_rates(done.steps, epochs_done)
        self._step(*batches)
        done.steps += 1

    def _check(self, epochs_done: float) -> None:
        state, done = self.state, self.state.progress
        check = {"epoch": epochs_done, f"train_{self.task.loss_name}": self._settle()}
        done.losses, done.targets = [], []
        began = time.perf_counter()
        if self.held_out is None:
            done.history.append(check)
        else:
            with state.step.average.in_place_of_weights():
                with in_mode(state.layout.model, training=False), torch.no_grad():
                    check |= self.held_out.measure()
                self._refuse_unless_finite(check[self.task.criterion.name])
                done.history.append(check)
                if self._checks_since_best() == 0:
                    state.keep_weights_as_best()
            self.timings.validating += time.perf_counter() - began
        self.report(done.steps, check, state.step.learning_rate)

    def _save(self) -> None:
        if self.save is not None:
            self._settle()
            began = time.perf_counter()
            self.save()
            seconds, self._saved_steps = time.perf_counter() - began, self.state.progress.steps
            self.timings.saving += seconds
            self.saving_times.note_saved(seconds)

    def _settle(self) -> float:
        """Wait for the steps so far, and give their mean loss since the last check."""
        done = self.state.progress
        # Batch norm keeps statistics of each rank's own rows.
        broadcast(self.state.layout.model.buffers())
        done.add(*self.state.step.take_totals())
        loss = done.mean_loss(self.task.head_weights)
        self._refuse_unless_finite(loss)
        return loss

    def _refuse_unless_finite(self, value: float) -> None:
        if not math.isfinite(value):
            raise HeadraceError(
                f"The loss stopped being a finite number by step {self.state.progress.steps:,}. Lower "
                "learning_rate, and check that the continuous columns are standardised."
            )

    def _checks_since_best(self) -> int:
        history = self.state.progress.history
        return len(history) - 1 - best_check(history, self.task.criterion)

    def _is_out_of_patience(self) -> bool:
        return self.held_out is not None and self._checks_since_best() >= self.state.plan.patience
