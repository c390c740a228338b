"""The training loop for models that give one logit per row."""

import logging
import math
from collections.abc import Generator
from contextlib import ExitStack, closing, nullcontext

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from headrace.dataset import Dataset
from headrace.errors import HeadraceError, whole_number
from headrace.loader import Batch
from headrace.models.scoring import in_mode, logits_of
from headrace.runtime.device import DeviceLike, device_scope, resolve_device
from headrace.runtime.progress import progress
from headrace.runtime.world import current_world
from headrace.training.binary import BinaryTask
from headrace.training.examples import Examples
from headrace.training.optimizers import Optimizers, sparse_gradients
from headrace.training.plan import Choices, Plan, steps_with_checks
from headrace.training.randomness import seeded
from headrace.training.stopping import EarlyStopping
from headrace.training.task import Metrics

_log = logging.getLogger(__name__)


class Trainer:
    """Fits a model to the 0/1 column tagged "target". Settings left as None follow from the data's size.

    Args:
        model: A module that maps a Batch to one logit per row. It is moved to `device`.
        epochs: The most passes over the training data.
        batch_size: Rows per step.
        learning_rate: AdamW's, for all but the embedding tables.
        table_learning_rate: Row-wise Adagrad's, for the embedding tables.
        patience: Stop after this many validations in a row that do not lower the log loss.
        seed: For the order of rows and for dropout. The model's first weights are the caller's.
        device: By default this rank's GPU if there is one, else the CPU.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        epochs: int | None = None,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        table_learning_rate: float | None = None,
        patience: int = 5,
        seed: int = 0,
        device: DeviceLike = None,
    ) -> None:
        refuse_several_ranks()
        if not isinstance(model, nn.Module):
            raise HeadraceError(
                f"Trainer needs a torch.nn.Module, such as hr.models.DLRM(schema), not {model!r}."
            )
        self._choices = Choices(epochs, batch_size, learning_rate, table_learning_rate)
        self._patience = whole_number("patience", patience, minimum=1)
        self._seed = whole_number("seed", seed, minimum=0)
        if self._seed >= 2**63:
            raise HeadraceError(f"seed must be less than 2**63, not {seed}.")
        self._device = resolve_device(device)
        self._in_bfloat16 = _has_bfloat16(self._device)
        self.model = model.to(self._device)
        self.history: list[Metrics] = []
        """For each check of the last fit: `epoch`, `train_logloss`, and any validation metrics."""

    def fit(self, train: Dataset, *, valid: Dataset | None = None) -> Metrics:
        """Train, and leave the model with the weights that did best on `valid`.

        Returns their `rows`, `auc` and `logloss` on `valid`. Without `valid`, the last weights are kept,
        and the result has the `rows` of `train` and the `logloss` of the latest steps.
        """
        examples = Examples.of(train, self.model, self._device, "the training data")
        held_out = (
            None if valid is None else Examples.of(valid, self.model, self._device, "the validation data")
        )
        task = BinaryTask(self.model, self._device)
        plan = self._choices.over(task.plan(examples.dataset, self._choices, validated=valid is not None))
        stopping = EarlyStopping(self.model, self._patience)
        self.history = []
        with ExitStack() as stack:
            stack.enter_context(device_scope(self._device))
            stack.enter_context(seeded(self._seed, self._device))
            stack.enter_context(sparse_gradients(self.model))
            stack.enter_context(in_mode(self.model, training=True))
            for epoch, loss in stack.enter_context(closing(self._train(examples, plan))):
                metrics = {} if held_out is None else self._measure(held_out)
                self._record(epoch, loss, metrics)
                if metrics:
                    stopping.observe(metrics)
                if stopping.should_stop:
                    break
            stopping.restore_best()
        return stopping.best or {"rows": train.num_rows, "logloss": self.history[-1]["train_logloss"]}

    def evaluate(self, dataset: Dataset) -> Metrics:
        """`rows`, `auc` and `logloss`. `auc` is NaN unless both labels occur."""
        with device_scope(self._device):
            return self._measure(Examples.of(dataset, self.model, self._device, "the data"))

    def _train(self, examples: Examples, plan: Plan) -> Generator[tuple[float, float], None, None]:
        """Take steps, and pause at each check with the epochs done and the mean loss since the last."""
        optimizers = Optimizers(self.model, plan)
        self.model.zero_grad()
        # The loss stays on the device between checks, so that the host never waits within a step.
        loss_sum, rows = torch.zeros((), dtype=torch.float64, device=self._device), 0
        with examples.shuffled(plan.batch_size, self._seed) as loader:
            checks = steps_with_checks(len(loader), plan.most_checks_per_epoch)
            for epoch in range(plan.epochs):
                with progress(f"Epoch {epoch + 1}", examples.dataset.num_rows) as advance:
                    for step, batch in enumerate(loader, start=1):
                        loss_sum += self._step(batch, examples.label, optimizers)
                        rows += batch.num_rows
                        advance(batch.num_rows)
                        if step in checks:
                            yield epoch + step / len(loader), loss_sum.item() / rows
                            loss_sum, rows = torch.zeros_like(loss_sum), 0

    @torch.enable_grad()
    def _step(self, batch: Batch, label: str, optimizers: Optimizers) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16) if self._in_bfloat16 else nullcontext():
            logits = logits_of(self.model, batch)
        loss = binary_cross_entropy_with_logits(logits, batch[label].float(), reduction="sum")
        loss.backward()
        optimizers.step()
        return loss.detach()

    @torch.no_grad()
    def _measure(self, examples: Examples) -> Metrics:
        with in_mode(self.model, training=False), examples.in_order() as loader:
            return BinaryTask(self.model, self._device).measure(loader, examples.dataset.num_rows)

    def _record(self, epoch: float, loss: float, metrics: Metrics) -> None:
        if not math.isfinite(loss + metrics.get("logloss", 0.0)):
            raise HeadraceError(
                f"The loss stopped being a finite number by epoch {epoch:.2f}. Lower learning_rate, and "
                "check that the continuous columns are standardised."
            )
        self.history.append({"epoch": epoch, "train_logloss": loss, **metrics})
        validated = f", valid log loss {metrics['logloss']:.4f}, AUC {metrics['auc']:.4f}" if metrics else ""
        _log.info("Epoch %.2f: train log loss %.4f%s", epoch, loss, validated)


def _has_bfloat16(device: torch.device) -> bool:
    # torch.cuda.is_bf16_supported() also counts the slow emulation on older cards.
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def refuse_several_ranks() -> None:
    if (ranks := current_world().size) > 1:
        raise HeadraceError(
            f"Training runs in one process, but {ranks} ranks were started. "
            "Run it without torchrun, or with --nproc-per-node 1."
        )
