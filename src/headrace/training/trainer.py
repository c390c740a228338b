"""The Trainer, which validates its arguments and puts the parts of a fit together."""

import logging
import math
import os
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from headrace.dataset import Dataset, lazy_table_of
from headrace.distributed.collectives import is_alone
from headrace.distributed.ranks import check_same_on_every_rank, on_every_rank
from headrace.distributed.world import current_world
from headrace.errors import HeadraceError, whole_number
from headrace.io.remote import Location, StorageOptions, located
from headrace.metrics import Metrics
from headrace.metrics.top_k import Evaluation
from headrace.models.embedding_table import shards_of
from headrace.models.scoring import check_finite_weights, in_mode
from headrace.runtime.device import DeviceLike, device_scope
from headrace.runtime.launch import join_ranks
from headrace.tasks.family import ClosedFormTask, Measurer, Task
from headrace.tasks.hyperparameters import Choices, Hyperparameters, Optimization
from headrace.tasks.registry import family_of
from headrace.training.agreement import model_facts
from headrace.training.batches import EvaluationBatches, TrainingBatches, fits_on_every_rank
from headrace.training.checkpoints import Checkpoint, Checkpoints
from headrace.training.distributed_step import DistributedStep
from headrace.training.divergence import advice_on_divergence, warn_of_huge_values
from headrace.training.fit_state import FitState, resumed_hyperparameters
from headrace.training.identity import check_identity, identity_of
from headrace.training.logs import reporting, summary_writer
from headrace.training.loop import CheckpointSchedule, Loop, Timings
from headrace.training.parallel.parallelism import Parallelism
from headrace.training.parallel.replicated import Replicated
from headrace.training.parallel.sharding import Sharded, shard
from headrace.training.randomness import seed_of, seeded
from headrace.training.step import TrainStep

_log = logging.getLogger(__name__)

_MAX_WARMUP_STEPS = 20


class Trainer:
    """Fits a model, in one process or under torchrun. Settings left as None follow from the data.

    Args:
        model: One of `hr.models`, or a module that maps a Batch to one logit per row, for the 0/1 column
            tagged "target". It is moved to `device`.
        epochs: The most passes over the training data.
        batch_size: The rows of one step, over all ranks and accumulated batches.
        learning_rate: AdamW's, for all but the sparse embedding tables.
        table_learning_rate: Row-wise Adagrad's, for those tables.
        patience: Stop after this many validations in a row that are no better than the best.
        optimization: The schedule, clipping, accumulation and averaging.
        evaluation: How a next-item model is measured.
        seed: For the order of rows and for dropout. The model's first weights are the caller's.
        device: By default this rank's GPU if there is one, else the CPU.
        checkpoint_dir: The folder or URL at which to keep the latest checkpoint. All ranks must see it.
        checkpoint_steps: Save after every so many steps. By default, as often as costs little time.
        storage_options: For fsspec, if `checkpoint_dir` is a URL.
        log_dir: Where to write logs for TensorBoard.
        shard_tables: Divide the rows of the model's embedding tables among the ranks.

    >>> import pyarrow as pa
    >>> import headrace as hr
    >>> clicks = hr.Dataset(pa.table({"shop": [1, 2] * 100, "click": [0, 1] * 100}))
    >>> columns = (["shop"] >> hr.ops.Categorify()) + (["click"] >> hr.ops.AddTags(["target"]))
    >>> rows = hr.Workflow(columns).fit_transform(clicks)
    >>> hr.Trainer(hr.models.DLRM(rows.schema), epochs=3).fit(rows, valid=rows)["auc"]
    1.0
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        epochs: int | None = None,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        table_learning_rate: float | None = None,
        patience: int | None = None,
        optimization: Optimization | None = None,
        evaluation: object = None,
        seed: int = 0,
        device: DeviceLike = None,
        checkpoint_dir: Location | None = None,
        checkpoint_steps: int | None = None,
        storage_options: StorageOptions = None,
        log_dir: str | os.PathLike[str] | None = None,
        shard_tables: bool = False,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise HeadraceError(
                f"Trainer needs a torch.nn.Module, such as hr.models.DLRM(schema), not {model!r}."
            )
        optimization = Optimization() if optimization is None else optimization
        self._choices = Choices(
            epochs, batch_size, learning_rate, table_learning_rate, patience, optimization
        )
        self._seed = whole_number("seed", seed, minimum=0)
        if self._seed >= 2**63:
            raise HeadraceError(f"seed must be less than 2**63, not {seed}.")
        if checkpoint_steps is not None:
            checkpoint_steps = whole_number("checkpoint_steps", checkpoint_steps, minimum=1)
            if checkpoint_dir is None:
                raise HeadraceError("checkpoint_steps needs a folder to save to. Give checkpoint_dir too.")
        self.checkpoint_dir = None if checkpoint_dir is None else located(checkpoint_dir, storage_options)
        self._checkpoint_steps, self._log_dir = checkpoint_steps, log_dir
        self._own_folders: set[str] = set()
        if log_dir is not None:
            summary_writer()

        self.device, self.evaluation = join_ranks(device), evaluation
        check_same_on_every_rank("Trainer settings", lambda: {"shard_tables": bool(shard_tables)})
        with device_scope(self.device):
            self._parallelism = _parallelism_for(model, self.device, shard_tables=bool(shard_tables))
        self.model = self._parallelism.model
        self._task(evaluation)  # It refuses an unfit `evaluation` now.
        self.history: list[Metrics] = []
        """For each validation of the last fit: `epoch`, the training loss, and any validation metrics."""
        self.timings = Timings()
        """Where the time of the last fit went."""

    def fit(self, train: Dataset, *, valid: Dataset | None = None, resume: bool = False) -> Metrics:
        """Train, leave the model with the weights that did best on `valid`, and return their metrics.

        Without `valid`, the last weights are kept, and the result has the `rows` of `train` and the loss of
        the latest steps. With `resume`, the fit goes on from the checkpoint in `checkpoint_dir`, if any.
        """
        with device_scope(self.device), ExitStack() as stack:
            self._check_ranks_agree(
                "fit",
                self.evaluation,
                valid="left out" if valid is None else "given",
                resume=bool(resume),
                seed=self._seed,
                checkpoint_dir="left out" if self.checkpoint_dir is None else "given",
                checkpoint_steps=self._checkpoint_steps,
                **self._choices.given(),
            )
            task = self._task(self.evaluation)
            checkpoints = None if self.checkpoint_dir is None else Checkpoints(self.checkpoint_dir)
            checkpoint = self._checkpoint_to_resume(checkpoints, resume)
            train = self._examples(task, train, "the training data")
            valid = None if valid is None else self._examples(task, valid, "the validation data")
            if isinstance(task, ClosedFormTask):
                if given := sorted(dict(self._choices.given().items() - Choices().given().items())):
                    raise HeadraceError(
                        f"{type(self.model).__name__} is computed at once, without training steps. "
                        f"Leave out {' and '.join(given)}."
                    )
                return task.fit(train, valid)
            warn_of_huge_values(self.model, train)
            loop = self._loop(task, train, valid, checkpoints, checkpoint, stack)
            self.history, self.timings = loop.state.progress.history, loop.timings
            return loop.run()

    def evaluate(self, dataset: Dataset, *, evaluation: object = None) -> Metrics:
        """The metrics over all rows, the same on every rank. `evaluation` replaces the Trainer's own."""
        with device_scope(self.device), in_mode(self.model, training=False), torch.no_grad():
            evaluation = self.evaluation if evaluation is None else evaluation
            self._check_ranks_agree("evaluate", evaluation)
            task = self._task(evaluation)
            dataset = self._examples(task, dataset, "the data")
            self._parallelism.broadcast_weights()
            on_every_rank(partial(check_finite_weights, self.model))
            with EvaluationBatches.opened(task, dataset, repeatedly=False) as held_out:
                metrics = held_out.measure()
            if math.isnan(metrics[task.criterion.name]):
                advice = advice_on_divergence(self.model, {"the data": dataset})
                raise HeadraceError(f"The model's {task.criterion.name} is not a number. {advice}")
            return metrics

    def _check_ranks_agree(self, call: str, evaluation: object, **settings: object) -> None:
        """Their memory budgets and first weights may differ. Each dataset is compared where it is read."""
        # An evaluation that is spelt out may equal the default.
        shown = repr(Evaluation() if evaluation is None else evaluation)
        check_same_on_every_rank(
            "Trainer settings", lambda: {"the call": call, "evaluation": shown, **settings}
        )
        check_same_on_every_rank("models", partial(model_facts, self.model))

    def _task(self, evaluation: object) -> Task | ClosedFormTask:
        return family_of(self.model).task(self.model, self.device, evaluation)

    def _loop(
        self,
        task: Task,
        train: Dataset,
        valid: Dataset | None,
        checkpoints: Checkpoints | None,
        checkpoint: Checkpoint | None,
        stack: ExitStack,
    ) -> Loop:
        identity = {} if checkpoints is None else identity_of(self.model, task, train, valid, self._seed)
        if checkpoint is None:
            hyperparameters = self._fresh_hyperparameters(task, train, validated=valid is not None)
            cache = hyperparameters.epochs > 1 and fits_on_every_rank(train)
        else:
            check_identity(checkpoint, identity, train, valid)
            hyperparameters = resumed_hyperparameters(checkpoint, self._choices)
            cache = bool(checkpoint.state["loader"].get("cache"))
        # The ranks may have drawn different first weights, or different rows when their models grew.
        self._parallelism.broadcast_weights()
        batches = TrainingBatches(train, hyperparameters, self._seed, cache=cache)
        stack.enter_context(batches.loader)
        held_out = (
            None
            if valid is None
            else stack.enter_context(EvaluationBatches.opened(task, valid, repeatedly=True))
        )
        stack.enter_context(in_mode(self.model, training=True))
        stack.enter_context(self._parallelism.fitting(hyperparameters))
        if not (self._parallelism.dense_parameters() or self._parallelism.table_state()):
            raise HeadraceError(
                f"{type(self.model).__name__} has no parameter to train. Unfreeze at least one."
            )

        step_class = TrainStep if is_alone() else DistributedStep
        step = step_class(task, self._parallelism, hyperparameters, self.device)
        state = FitState(hyperparameters, self._parallelism, step, batches.loader)
        if checkpoint is None:
            self._prepare(task, train)
        else:
            state.load(checkpoint, validated=valid is not None)
        steps, rank, save = state.progress.steps, current_world().rank, None
        if checkpoint is not None and rank == 0:
            _log.info("Resuming after step %s, from %s", f"{steps:,}", checkpoint.folder)
        if checkpoints is not None:
            if checkpoint is None:
                checkpoints.clear()
            self._own_folders.add(str(checkpoints.folder))
            save = partial(state.save, checkpoints, identity)
        stack.enter_context(seeded(seed_of(self._seed, rank, steps), self.device))
        report = stack.enter_context(reporting(task, self._log_dir, steps))
        schedule = CheckpointSchedule(self._checkpoint_steps)
        datasets = {"the training data": train} | ({} if valid is None else {"the validation data": valid})
        advise = partial(advice_on_divergence, self.model, datasets)
        return Loop(
            task, state, batches, train.num_rows, held_out, self._seed, report, save, schedule, advise
        )

    def _checkpoint_to_resume(self, checkpoints: Checkpoints | None, resume: bool) -> Checkpoint | None:
        if checkpoints is None:
            if resume:
                raise HeadraceError("resume=True needs a checkpoint. Give the Trainer its checkpoint_dir.")
            return None
        latest = checkpoints.latest()
        if latest is not None and not (resume or str(checkpoints.folder) in self._own_folders):
            raise HeadraceError(
                f"{checkpoints.folder} holds the checkpoint of an earlier fit. Go on from it with "
                "resume=True, choose another checkpoint_dir, or remove it."
            )
        return latest if resume else None

    def _prepare(self, task: Task, train: Dataset) -> None:
        task.prepare(train)

    def _fresh_hyperparameters(self, task: Task, train: Dataset, *, validated: bool) -> Hyperparameters:
        own = self._choices.over(task.default_hyperparameters(train, self._choices, validated=validated))
        # The defaults follow the free memory, which differs among the ranks.
        return min(on_every_rank(lambda: own), key=lambda hyperparameters: hyperparameters.batch_size)

    def _examples(self, task: Measurer, dataset: Dataset, where: str) -> Dataset:
        if not isinstance(dataset, Dataset):
            raise HeadraceError(
                f"Trainer needs a Dataset as {where}, not a {type(dataset).__name__}. "
                "Pass workflow.transform(hr.Dataset(source))."
            )
        lazy_table_of(dataset).check_same_on_every_rank()
        if dataset.num_rows == 0:
            raise HeadraceError(f"There are no rows in {where}. Give data with at least one.")
        return task.select(dataset.with_device(self.device), where)


class FineTuner(Trainer):
    """A Trainer that goes on from trained weights, on rows of which the model has already seen some.

    It counts nothing, and has no weight decay, which a short fit could not make up for. Its learning rates
    are `rate_share` of the usual ones, unless it is given that of the tables, and fall to 0.
    """

    def __init__(self, model: nn.Module, *, rate_share: float, **arguments: Any) -> None:
        super().__init__(model, **arguments)
        self._rate_share = rate_share

    def _prepare(self, task: Task, train: Dataset) -> None:
        """Replayed rows were counted when they were new."""

    def _fresh_hyperparameters(self, task: Task, train: Dataset, *, validated: bool) -> Hyperparameters:
        usual = super()._fresh_hyperparameters(task, train, validated=validated)
        steps = usual.epochs * math.ceil(train.num_rows / usual.batch_size)
        return replace(
            usual,
            learning_rate=self._rate_share * usual.learning_rate,
            table_learning_rate=self._choices.table_learning_rate
            or self._rate_share * usual.table_learning_rate,
            weight_decay=0.0,
            schedule="linear",
            # A new AdamW's first steps move every weight by the whole rate, whatever its gradient.
            warmup_steps=min(_MAX_WARMUP_STEPS, steps // 4),
            average_decay=0.0,
        )


def _parallelism_for(model: nn.Module, device: torch.device, *, shard_tables: bool) -> Parallelism:
    """Shard or replicate the model, and move it to `device`."""
    if shard_tables:
        shard(model, device)
    if shards_of(model):
        return Sharded(model, device)
    if any(weight.is_meta for weight in model.parameters()):
        raise HeadraceError(
            "The model has weights on the meta device, which hold no values. For a table made with "
            "table_device='meta', pass shard_tables=True."
        )
    return Replicated(model, device)
