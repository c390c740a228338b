"""Logging each validation, as text and for TensorBoard. Only rank 0 does."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from headrace.distributed.ranks import on_every_rank
from headrace.distributed.world import current_world
from headrace.errors import HeadraceError, install_hint
from headrace.metrics import Metrics
from headrace.tasks.family import Task

_log = logging.getLogger(__name__)

_DISPLAY_NAMES = {"logloss": "log loss", "auc": "AUC"}

LogValidation = Callable[[int, Metrics, float], None]
"""Called with the steps done, the validation's entry in the history, and the learning rate."""


def summary_writer() -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise HeadraceError(
            f"log_dir needs TensorBoard, which cannot be imported ({error}). {install_hint('tensorboard')}"
        ) from error
    return SummaryWriter


@contextmanager
def reporting(task: Task, log_dir: str | os.PathLike[str] | None, steps_done: int) -> Iterator[LogValidation]:
    is_first, trained, writers = current_world().rank == 0, f"train_{task.loss_name}", []

    def open_writer() -> None:
        if is_first and log_dir is not None:
            try:
                # What a killed fit logged after its last checkpoint is about to happen again.
                purge_step = steps_done + 1 if steps_done else None
                writer = summary_writer()(str(Path(log_dir).expanduser()), purge_step=purge_step)
                writers.append(stack.enter_context(writer))
            except OSError as error:
                raise HeadraceError(f"Could not write to log_dir {log_dir}: {error.strerror}.") from error

    def report(steps: int, entry: Metrics, learning_rate: float) -> None:
        if is_first:
            _log.info("%s", _line(task, entry))
        for writer in writers:
            writer.add_scalar(f"train/{task.loss_name}", entry[trained], steps)
            writer.add_scalar("train/learning_rate", learning_rate, steps)
            for name in entry.keys() - {"epoch", "rows", trained}:
                writer.add_scalar(f"valid/{name}", entry[name], steps)
            writer.flush()

    with ExitStack() as stack:
        on_every_rank(open_writer)
        yield report


def _line(task: Task, entry: Metrics) -> str:
    def shown(name: str, value: float) -> str:
        return f"{_DISPLAY_NAMES.get(name, name)} {value:.4f}"

    line = f"Epoch {entry['epoch']:.2f}: train {shown(task.loss_name, entry[f'train_{task.loss_name}'])}"
    validated = [shown(name, entry[name]) for name in (task.criterion.name, "auc") if name in entry]
    return f"{line}, valid {', '.join(validated)}" if validated else line
