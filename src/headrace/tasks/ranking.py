"""The task of a model that gives one logit per row, for the 0/1 column tagged "target"."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from headrace.dataset import Dataset
from headrace.loader import Batch
from headrace.metrics import Metrics
from headrace.metrics.binary import binary_metrics
from headrace.models.features import check_supplies, declared_features
from headrace.models.scoring import logits_of, needs_every_rank, rows_that_fit, scoring_rows
from headrace.schema import Tags
from headrace.tasks.hyperparameters import Choices, Hyperparameters
from headrace.tasks.labels import count_positives, label_name
from headrace.tasks.task import Criterion

_SMALLEST_BATCH, _LARGEST_BATCH = 16, 65536
_MAX_EPOCHS = 30
# More epochs are allowed until this many rows have been seen. Larger data is learnt in one.
_ROWS_WORTH_SEEING = 100_000_000
# With nothing to say when overfitting starts, stop about where it usually does.
_MAX_EPOCHS_UNCHECKED = 2
_LEARNING_RATE = 0.002
# A dense weight that the data does not support shrinks by e in this time, so small data is held tighter.
_DECAY_EPOCHS, _MIN_DECAY_STEPS = 5, 300


class BinaryTask:
    # Log loss is steadier than AUC, and also rewards calibration.
    criterion = Criterion("logloss", higher_is_better=False)
    loss_name = "logloss"
    head_weights = (1.0,)

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model, self._device = model, device

    def select(self, dataset: Dataset, where: str) -> Dataset:
        label = label_name(dataset.schema, where)
        if (features := declared_features(self._model)) is not None:
            check_supplies(dataset.schema, features, where)
            dataset = dataset.select([*features.names, label])
        count_positives(dataset, label, where)
        return dataset

    def plan(self, train: Dataset, choices: Choices, *, validated: bool) -> Hyperparameters:
        most = rows_that_fit(len(train.schema), train.device, train.memory_limit)
        return default_plan(train.num_rows, choices, validated=validated, rows_that_fit=most)

    def prepare(self, train: Dataset) -> None:
        """There is nothing to count."""

    def target_counts(self, batch: Batch) -> Tensor:
        return torch.full((1,), batch.num_rows, dtype=torch.float32, device=self._device)

    def losses(self, batch: Batch) -> Tensor:
        logits = logits_of(self._model, batch)
        return binary_cross_entropy_with_logits(logits, _labels(batch).float(), reduction="sum").view(1)

    def evaluation_rows(self, dataset: Dataset) -> int:
        return scoring_rows(len(dataset.schema), dataset.device, dataset.memory_limit)

    def measure(self, batches: Iterable[Batch], rows: int) -> Metrics:
        def scored() -> Iterator[tuple[Tensor, Tensor]]:
            return ((self._logits(batch), _labels(batch)) for batch in batches)

        return binary_metrics(scored, rows, self._device)

    def _logits(self, batch: Batch) -> Tensor:
        if batch.num_rows or needs_every_rank(self._model):
            return logits_of(self._model, batch)
        return torch.empty(0, device=self._device)  # A user's module need not take an empty batch.


def default_plan(rows: int, choices: Choices, *, validated: bool, rows_that_fit: int) -> Hyperparameters:
    # The square root shares growth between larger batches and more steps.
    batch_size = max(_SMALLEST_BATCH, 2 ** math.ceil(math.log2(rows) / 2))
    batch_size = choices.batch_size or min(batch_size, _LARGEST_BATCH, rows_that_fit)
    learning_rate = choices.learning_rate or _LEARNING_RATE
    decay_steps = max(_MIN_DECAY_STEPS, _DECAY_EPOCHS * rows / batch_size)
    return Hyperparameters(
        epochs=min(-(-_ROWS_WORTH_SEEING // rows), _MAX_EPOCHS if validated else _MAX_EPOCHS_UNCHECKED),
        batch_size=batch_size,
        learning_rate=learning_rate,
        # Few rows need small steps to keep from memorising; many need large ones to learn in one pass.
        table_learning_rate=min(0.3, 0.01 * math.pow(rows, 0.25)),
        weight_decay=1 / (learning_rate * decay_steps),
    )


def _labels(batch: Batch) -> Tensor:
    labels: Tensor = batch[next(column.name for column in batch.schema if Tags.TARGET in column.tags)]
    return labels
