"""What the one training loop needs to know about a family of models."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from headrace.dataset import Dataset
from headrace.loader import Batch
from headrace.metrics import Metrics
from headrace.tasks.hyperparameters import Choices, Hyperparameters


@dataclass(frozen=True)
class Criterion:
    """The metric that decides early stopping."""

    name: str
    higher_is_better: bool

    def prefers(self, new: Metrics, old: Metrics) -> bool:
        return new[self.name] > old[self.name] if self.higher_is_better else new[self.name] < old[self.name]


class Task(Protocol):
    """A model with its loss, metrics and defaults. Every rank calls each method, in the same order."""

    @property
    def criterion(self) -> Criterion: ...

    @property
    def loss_name(self) -> str:
        """What the history calls the training loss, after `train_`."""

    @property
    def head_weights(self) -> Sequence[float]: ...

    def select(self, dataset: Dataset, where: str) -> Dataset:
        """The columns to load from a dataset that has rows, or a refusal that names it as `where`."""

    def plan(self, train: Dataset, choices: Choices, *, validated: bool) -> Hyperparameters:
        """The settings for these rows. The loop then lays the `choices` over them."""

    def prepare(self, train: Dataset) -> None:
        """Give the model what it counts rather than learns. A resumed fit does not call it again."""

    def target_counts(self, batch: Batch) -> Tensor:
        """The targets of each head, as [heads], without a forward pass and without waiting for the device."""

    def losses(self, batch: Batch) -> Tensor:
        """Each head's loss summed over its targets, as [heads]. The batch may have no rows."""

    def evaluation_rows(self, dataset: Dataset) -> int:
        """The rows in a batch for `measure`."""

    def measure(self, batches: Iterable[Batch], rows: int) -> Metrics:
        """The metrics of all ranks' batches, which hold `rows` rows together.

        `batches` are this rank's, and may be gone through more than once. Some may have no rows. The model
        is in evaluation mode, and gradients are off.
        """
