"""The loaders of a fit. Rows that fit on the device are read once, which makes small epochs cheap."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

from headrace.dataset import Dataset, lazy_table_of
from headrace.distributed.collectives import group_size
from headrace.distributed.ranks import all_gather_int
from headrace.loader import Batch, Loader
from headrace.metrics import Metrics
from headrace.runtime.memory import budget_for
from headrace.runtime.progress import progress
from headrace.tasks.family import Measurer
from headrace.tasks.hyperparameters import Hyperparameters

# Of the memory budget, for the training rows and again for the validation rows.
_SHARE_TO_KEEP = 0.2


def fits_on_every_rank(dataset: Dataset) -> bool:
    """It asks about all the rows, because a fit may go on with fewer ranks."""
    source = lazy_table_of(dataset).source
    nbytes = sum(source.decoded_bytes(source.spans(range(source.num_rows)), dataset.schema.names))
    budget = budget_for(dataset.device, dataset.memory_limit).device
    return all(all_gather_int(int(nbytes <= _SHARE_TO_KEEP * budget and source.num_rows < 2**31)))


class TrainingBatches:
    """This rank's batches, grouped by step."""

    def __init__(self, dataset: Dataset, hyperparameters: Hyperparameters, seed: int, *, cache: bool) -> None:
        self._per_step = hyperparameters.accumulation
        rows = -(-hyperparameters.batch_size // (group_size() * hyperparameters.accumulation))
        self.loader = Loader(dataset, rows, shuffle=True, seed=seed, cache=cache)
        self.steps_per_epoch = self._steps_of(len(self.loader))

    def rest_of_epoch(self) -> Iterator[tuple[int, list[Batch]]]:
        """With each step, its number in the epoch, from 1. The last is always `steps_per_epoch`."""
        first = self.steps_per_epoch - self._steps_of(self.loader.steps_left) + 1
        batches = iter(self.loader)
        for number in range(first, self.steps_per_epoch + 1):
            yield number, list(islice(batches, self._per_step))
        next(batches, None)

    def _steps_of(self, batches: int) -> int:
        return -(-batches // self._per_step)


class EvaluationBatches:
    """Rows to measure a model on, of which each rank takes a share."""

    def __init__(self, task: Measurer, dataset: Dataset, loader: Loader, *, keep: bool) -> None:
        self._task, self._rows, self._loader, self._keep = task, dataset.num_rows, loader, keep
        self._kept: list[Batch] = []

    @classmethod
    @contextmanager
    def opened(cls, task: Measurer, dataset: Dataset, *, repeatedly: bool) -> Iterator["EvaluationBatches"]:
        # A sharded model needs equally many batches on all ranks, whose budgets may differ.
        with Loader(dataset, min(all_gather_int(task.evaluation_rows(dataset)))) as loader:
            yield cls(task, dataset, loader, keep=repeatedly and fits_on_every_rank(dataset))

    def measure(self) -> Metrics:
        if self._keep and not self._kept:
            self._kept = list(self._loader)
        return self._task.measure(self, self._rows)

    def __iter__(self) -> Iterator[Batch]:
        ranks = group_size()
        with progress("Evaluating", self._rows) as advance:
            for batch in self._kept or self._loader:
                yield batch
                advance(batch.num_rows * ranks)
