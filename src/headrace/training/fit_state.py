"""All that a fit has come to, and its way into and out of a checkpoint."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from torch import Tensor

from headrace.distributed.ranks import on_every_rank
from headrace.loader import Loader
from headrace.metrics import Metrics
from headrace.tasks.hyperparameters import Choices, Hyperparameters
from headrace.training.checkpoints import Checkpoint, Checkpoints, damaged
from headrace.training.early_stopping import copy_into, room_for
from headrace.training.identity import another_fit, check_shapes
from headrace.training.parallel.parallelism import Parallelism
from headrace.training.step import TrainStep

# Where a layout may have cut the tensors among the ranks.
_CUT_GROUPS = ("weights", "tables", "best")


@dataclass
class Progress:
    """`losses` and `targets` are each head's totals since the last check."""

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
    plan: Hyperparameters
    layout: Parallelism
    step: TrainStep
    loader: Loader
    progress: Progress = field(default_factory=Progress)
    best_weights: dict[str, Tensor] = field(default_factory=dict)

    def keep_weights_as_best(self) -> None:
        weights = self.layout.weights()
        self.best_weights = self.best_weights or room_for(weights)
        copy_into(self.best_weights, weights)

    def save(self, checkpoints: Checkpoints, identity: dict[str, Any]) -> None:
        state = {
            "identity": identity,
            "plan": asdict(self.plan),
            "loader": self.loader.state_dict(),
            "progress": asdict(self.progress),
        }
        groups = self._groups()
        checkpoints.save(state, groups | {name: self.layout.whole(groups[name]) for name in _cut(groups)})

    def load(self, checkpoint: Checkpoint, *, validated: bool) -> None:
        """The model is changed only once all of the checkpoint is known to suit it."""
        saved: dict[str, dict[str, Tensor]] = {}

        def read() -> None:
            try:
                self.progress = Progress(**checkpoint.state["progress"])
            except TypeError as error:
                raise damaged(checkpoint.folder / "state.json", error) from error
            if validated and self.progress.history:
                self.best_weights = room_for(self.layout.weights())
            for name, live in self._groups().items():
                whole = checkpoint.tensors(name)
                saved[name] = self.layout.own_part(whole) if name in _CUT_GROUPS else whole
                check_shapes(checkpoint, saved[name], live)
            self.loader.load_state_dict(checkpoint.state["loader"])

        on_every_rank(read)
        for name, live in self._groups().items():
            copy_into(live, saved[name])

    def _groups(self) -> dict[str, dict[str, Tensor]]:
        groups = {
            "weights": self.layout.weights(),
            "tables": self.layout.table_state(),
            "adamw": self.step.adamw.state(),
            "average": self.step.average.state,
        }
        return groups | ({"best": self.best_weights} if self.best_weights else {})


def resumed_plan(checkpoint: Checkpoint, choices: Choices) -> Hyperparameters:
    """What the user leaves open stays as it was, since the defaults depend on the free memory."""
    try:
        saved = Hyperparameters(**checkpoint.state["plan"])
    except TypeError as error:
        raise damaged(checkpoint.folder / "state.json", error) from error
    plan = choices.over(replace(saved, betas=(saved.betas[0], saved.betas[1])))
    if bool(plan.average_decay) != bool(saved.average_decay):
        raise another_fit(
            checkpoint, f"average_decay was {saved.average_decay}, and is now {plan.average_decay}"
        )
    return plan


def _cut(groups: dict[str, dict[str, Tensor]]) -> list[str]:
    return [name for name in _CUT_GROUPS if name in groups]


def _added(totals: Sequence[float], more: Sequence[float]) -> list[float]:
    return [old + new for old, new in zip(totals, more, strict=True)] if totals else list(more)
