"""The state of a fit in progress, and how it is saved to a checkpoint and restored from one."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace

from torch import Tensor

from headrace.distributed.ranks import on_every_rank
from headrace.distributed.world import current_world
from headrace.io.commit.records import check_type
from headrace.io.fingerprint import Fingerprint, to_json
from headrace.loader import Loader
from headrace.metrics import Metrics
from headrace.tasks.hyperparameters import Choices, Hyperparameters
from headrace.training.checkpoint_blocks import SavedTensors, whole_shapes
from headrace.training.checkpoints import Checkpoint, Checkpoints
from headrace.training.early_stopping import copy_into, room_for
from headrace.training.identity import another_fit, check_shapes
from headrace.training.parallel.parallelism import Parallelism
from headrace.training.step import TrainStep

_SHARDED_WITH_THEIR_TABLE = ("weights", "best", "average", "tables", "adamw/mean", "adamw/square")


@dataclass
class Progress:
    """How far a fit has come. `losses` and `targets` are each head's totals since the last validation."""

    steps: int = 0
    history: list[Metrics] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    targets: list[float] = field(default_factory=list)

    def add(self, losses: Sequence[float], targets: Sequence[float]) -> None:
        self.losses, self.targets = _added(self.losses, losses), _added(self.targets, targets)

    def mean_loss(self, head_weights: Sequence[float]) -> float:
        heads = zip(head_weights, self.losses, self.targets, strict=True)
        return sum(weight * loss / max(1, count) for weight, loss, count in heads)


@dataclass
class FitState:
    """Everything that changes during a fit, and so all that a checkpoint holds."""

    hyperparameters: Hyperparameters
    parallelism: Parallelism
    step: TrainStep
    loader: Loader
    progress: Progress = field(default_factory=Progress)
    best_weights: dict[str, Tensor] = field(default_factory=dict)

    def keep_weights_as_best(self) -> None:
        weights = self.parallelism.weights()
        self.best_weights = self.best_weights or room_for(weights)
        copy_into(self.best_weights, weights)

    def save(self, checkpoints: Checkpoints, identity: Fingerprint) -> None:
        state = {
            "fingerprint": to_json(identity),
            "plan": asdict(self.hyperparameters),
            "loader": self.loader.state_dict(),
            "progress": asdict(self.progress),
        }
        checkpoints.save(state, self._tensors(), self._sharded_rows())

    def load(self, checkpoint: Checkpoint, *, validated: bool) -> None:
        """The model is changed only once all of the checkpoint is known to suit it."""
        world, sharded_rows = current_world(), self._sharded_rows()
        saved: SavedTensors

        def check() -> None:
            nonlocal saved
            with checkpoint.reading_state():
                self.progress = _saved_progress(checkpoint, validated)
                self.loader.load_state_dict(checkpoint.state["loader"])
            if validated and self.progress.history:
                self.best_weights = room_for(self.parallelism.weights())
            saved = checkpoint.tensors(self._groups())
            check_shapes(checkpoint, saved.shapes, whole_shapes(self._tensors(), sharded_rows))
            saved.verify(world)

        on_every_rank(check)
        on_every_rank(lambda: saved.copy_into(self._tensors(), sharded_rows, world))

    def _tensors(self) -> dict[str, Tensor]:
        groups = self._groups()
        return {f"{group}/{name}": each for group in groups for name, each in groups[group].items()}

    def _sharded_rows(self) -> dict[str, int]:
        tables = self.parallelism.sharded_rows().items()
        return {f"{prefix}/{name}": rows for name, rows in tables for prefix in _SHARDED_WITH_THEIR_TABLE}

    def _groups(self) -> dict[str, dict[str, Tensor]]:
        groups = {
            "weights": self.parallelism.weights(),
            "tables": self.parallelism.table_state(),
            "adamw": self.step.adamw.state(),
            "average": self.step.average.state,
        }
        return groups | ({"best": self.best_weights} if self.best_weights else {})


def resumed_hyperparameters(checkpoint: Checkpoint, choices: Choices) -> Hyperparameters:
    """What the user leaves open stays as it was, since the defaults depend on the free memory."""
    with checkpoint.reading_state():
        check_type(checkpoint.state["plan"], Hyperparameters, "plan")
        saved = Hyperparameters(**checkpoint.state["plan"])
        _check_ranges(saved)
    hyperparameters = choices.over(replace(saved, betas=(saved.betas[0], saved.betas[1])))
    if bool(hyperparameters.average_decay) != bool(saved.average_decay):
        raise another_fit(
            checkpoint, f"average_decay was {saved.average_decay}, and is now {hyperparameters.average_decay}"
        )
    return hyperparameters


def _check_ranges(hyperparameters: Hyperparameters) -> None:
    counts = (
        hyperparameters.epochs,
        hyperparameters.batch_size,
        hyperparameters.accumulation,
        hyperparameters.patience,
        hyperparameters.most_checks_per_epoch,
    )
    amounts = (
        hyperparameters.learning_rate,
        hyperparameters.table_learning_rate,
        hyperparameters.weight_decay,
        hyperparameters.warmup_steps,
        hyperparameters.clip_norm,
        hyperparameters.table_decay,
    )
    shares = (*hyperparameters.betas, hyperparameters.average_decay)
    if min(counts) < 1 or min(amounts) < 0 or not all(0 <= share < 1 for share in shares):
        raise ValueError("a number in its plan is out of range")


def _saved_progress(checkpoint: Checkpoint, validated: bool) -> Progress:
    saved, metric = checkpoint.state["progress"], checkpoint.state["fingerprint"]["stopping_metric"]
    check_type(saved, Progress, "progress")
    progress = Progress(**saved)
    if progress.steps < 0 or "steps" not in saved or len(progress.losses) != len(progress.targets):
        raise ValueError("its progress is not that of any fit")
    if validated and any(metric not in metrics for metrics in progress.history):
        raise ValueError(f"an entry of its history lacks {metric!r}")
    return progress


def _added(totals: Sequence[float], more: Sequence[float]) -> list[float]:
    return [old + new for old, new in zip(totals, more, strict=True)] if totals else list(more)
