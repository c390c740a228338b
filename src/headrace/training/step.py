"""One step of training, from batches to new weights.

The objective is the weighted sum of the heads' mean losses, each over the targets of all ranks and batches.
The backward pass gets it times the first head's count, which is the scale that the tables want. AdamW
divides that out again.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils import get_total_norm

from headrace.distributed.collectives import all_reduce
from headrace.loader import Batch
from headrace.models.layers import has_hooks
from headrace.models.scoring import needs_every_rank
from headrace.tasks.family import Task
from headrace.tasks.hyperparameters import Hyperparameters
from headrace.tasks.registry import family_of
from headrace.training.graphs import GraphedStep, has_graphs
from headrace.training.optimisers import AdamW, WeightAverage, ema_update_rate
from headrace.training.parallel.parallelism import Parallelism


class TrainStep:
    """One optimiser step in a single process: the forward and backward passes, and the update.

    Make it inside `parallelism.fitting`. A call never waits for the device, and all that lasts from one call
    to the next is in tensors that exist from the start and stay where they are.
    """

    def __init__(
        self, task: Task, parallelism: Parallelism, hyperparameters: Hyperparameters, device: torch.device
    ) -> None:
        self._task, self._parallelism, self._hyperparameters = task, parallelism, hyperparameters
        self.device = device
        self._dense = parallelism.dense_parameters()
        self._in_bfloat16 = _has_bfloat16(device)
        self._runs_empty_batches = needs_every_rank(parallelism.model)
        is_plain = has_graphs(device) and hyperparameters.accumulation == 1
        self._is_capturable = is_plain and _is_capturable(parallelism.model)

        self._head_weights = torch.tensor(task.head_weights, dtype=torch.float32, device=device)
        self._losses = torch.zeros_like(self._head_weights, dtype=torch.float64)
        self._counts = torch.zeros_like(self._losses)
        self._learning_rate, self._ema_rate = (self._head_weights.new_zeros(()) for _ in range(2))
        self._factor_set: float | None = None
        self._ema_rate_set: float | None = None
        self.adamw = AdamW(self._dense, hyperparameters, self._learning_rate)
        self.average = WeightAverage(self._dense if hyperparameters.average_decay else {}, self._ema_rate)
        parallelism.model.zero_grad()

    @property
    def learning_rate(self) -> float:
        return (self._factor_set or 0.0) * self._hyperparameters.learning_rate

    def set_rates(self, step: int, epochs_done: float) -> None:
        """Call it before each step, counted from 0."""
        hyperparameters = self._hyperparameters
        if (factor := hyperparameters.rate_factor(step, epochs_done)) != self._factor_set:
            self._factor_set = factor
            self._learning_rate.fill_(factor * hyperparameters.learning_rate)
            self._parallelism.set_table_rate(factor * hyperparameters.table_learning_rate)
        decay = hyperparameters.average_decay
        if decay and (rate := ema_update_rate(decay, step)) != self._ema_rate_set:
            self._ema_rate_set = rate
            self._ema_rate.fill_(rate)

    def __call__(self, *batches: Batch) -> None:
        """There are several batches only if gradients are accumulated."""
        divisor, shares = self._divisor_and_shares(counts := self._target_counts(batches))
        self._counts += counts
        self._update_dense(self._dense_gradients(batches, shares), divisor)
        self._parallelism.step_tables(self._parallelism.take_table_gradients())

    def graphed(self) -> Callable[..., None]:
        """A function that does the same, with CUDA graphs where the model and the device allow them."""
        return GraphedStep(self, self.device) if self._is_capturable else self

    def take_totals(self) -> tuple[list[float], list[float]]:
        """Each head's summed loss and targets on all ranks since the last call. It waits for the device."""
        losses, counts = torch.stack([all_reduce(self._losses), self._counts]).tolist()
        self._losses.zero_()
        self._counts.zero_()
        return losses, counts

    def _target_counts(self, batches: Sequence[Batch]) -> Tensor:
        first, *others = map(self._task.target_counts, batches)
        return sum(others, first)

    def _divisor_and_shares(self, counts: Tensor) -> tuple[Tensor, Tensor]:
        """What AdamW divides the gradients by, and each head's factor in the backward pass."""
        counts = counts.clamp(min=1)
        return counts[0], self._head_weights * (counts[0] / counts)

    def _dense_gradients(self, batches: Sequence[Batch], shares: Tensor) -> dict[str, Tensor]:
        """The forward and backward passes. A parameter that they do not use has no gradient."""
        for batch in batches:
            if batch.num_rows or self._runs_empty_batches:
                self._add_gradients(batch, shares)
        gradients = {}
        for name, weight in self._dense.items():
            if (gradient := weight.grad) is not None:
                gradients[name] = gradient.to_dense() if gradient.is_sparse else gradient
                weight.grad = None
        return gradients

    @torch.enable_grad()
    def _add_gradients(self, batch: Batch, shares: Tensor) -> None:
        # The cache of cast weights would outlive a CUDA graph's capture.
        with torch.autocast(self.device.type, torch.bfloat16, self._in_bfloat16, cache_enabled=False):
            losses = self._task.losses(batch)
        losses.backward(shares)
        self._losses += losses.detach()

    def _update_dense(self, gradients: Mapping[str, Tensor], divisor: Tensor) -> None:
        if (clip_norm := self._hyperparameters.clip_norm) and gradients:
            divisor = divisor.maximum(self._norm_of(gradients) / clip_norm)
        self.adamw.step(gradients, divisor)
        self.average.update()

    def _norm_of(self, gradients: Mapping[str, Tensor]) -> Tensor:
        return get_total_norm(gradients.values()).float()


def _is_capturable(model: nn.Module) -> bool:
    """A replay runs no Python, so it would skip a user's hooks."""
    return family_of(model).can_capture(model) and not has_hooks(model) and not needs_every_rank(model)


def _has_bfloat16(device: torch.device) -> bool:
    # torch.cuda.is_bf16_supported() also counts the slow emulation on older cards.
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
