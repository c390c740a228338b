"""The settings of a fit: what the user chose, laid over what the task finds right for the data."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal, get_args

from headrace.errors import HeadraceError, whole_number

Schedule = Literal["constant", "cosine", "linear"]

_MIN_STEPS_PER_VALIDATION = 25


@dataclass(frozen=True)
class Optimization:
    """How a Trainer turns gradients into weights. What is left as None follows from the model and the data.

    Args:
        schedule: How the learning rates fall to 0 over `epochs`: "constant", "cosine" or "linear".
        warmup_steps: The steps over which they first rise from 0.
        weight_decay: AdamW's.
        clip_norm: The largest norm of the gradient that AdamW is given. 0 turns clipping off.
        accumulation: The batches whose gradients make one step.
        average_decay: Keep a moving average of the weights, which forgets 1 - `average_decay` in each
            step. It is what is validated and kept. 0 turns it off.
        table_decay: Weight decay for the embedding tables: an epoch shrinks every row by exp(-`table_decay`).
            It takes a pass over the tables every few steps, so it suits small ones. 0 turns it off.

    >>> Optimization(schedule="cosine", clip_norm=1.0).accumulation
    1
    """

    schedule: Schedule | None = None
    warmup_steps: int | None = None
    weight_decay: float | None = None
    clip_norm: float | None = None
    accumulation: int = 1
    average_decay: float | None = None
    table_decay: float | None = None

    def __post_init__(self) -> None:
        if self.schedule not in (None, *get_args(Schedule)):
            raise HeadraceError(
                f"schedule={self.schedule!r} is unknown. Use 'constant', 'cosine' or 'linear'."
            )
        if self.warmup_steps is not None:
            object.__setattr__(
                self, "warmup_steps", whole_number("warmup_steps", self.warmup_steps, minimum=0)
            )
        object.__setattr__(self, "accumulation", whole_number("accumulation", self.accumulation, minimum=1))
        limits = dict.fromkeys(("weight_decay", "clip_norm", "table_decay"), math.inf) | {"average_decay": 1}
        for name, limit in limits.items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | float) and 0 <= value < limit):
                below = " and less than 1" if limit == 1 else ""
                raise HeadraceError(f"{name} must be a number of at least 0{below}, not {value!r}.")


@dataclass(frozen=True)
class Hyperparameters:
    """The settings of one fit. Checkpoints store them by these field names.

    `batch_size` is the rows of one step, over all ranks and accumulated batches. `decays_vectors` says
    whether biases and the gains of norms decay too. `patience` counts validations, of which an epoch has
    at most `most_checks_per_epoch`.
    """

    epochs: int
    batch_size: int
    learning_rate: float
    table_learning_rate: float
    weight_decay: float
    decays_vectors: bool = True
    betas: tuple[float, float] = (0.9, 0.999)
    schedule: Schedule = "constant"
    warmup_steps: int = 0
    clip_norm: float = 0.0
    accumulation: int = 1
    average_decay: float = 0.0
    patience: int = 5
    most_checks_per_epoch: int = 4
    table_decay: float = 0.0

    def rate_factor(self, step: int, epochs_done: float) -> float:
        """What multiplies the learning rates in a step, counted from 0.

        The fall follows the epochs, so it keeps its course when a fit goes on with another number of ranks.
        """
        done = min(1.0, epochs_done / self.epochs)
        fall = {"constant": 1.0, "cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done}
        return min(1.0, (step + 1) / max(1, self.warmup_steps)) * fall[self.schedule]


@dataclass(frozen=True)
class Choices:
    """The hyperparameters that the user gave. Those left as None take the task's defaults."""

    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    table_learning_rate: float | None = None
    patience: int | None = None
    optimization: Optimization = field(default_factory=Optimization)

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size", "patience"):
            if (count := getattr(self, name)) is not None:
                object.__setattr__(self, name, whole_number(name, count, minimum=1))
        for name in ("learning_rate", "table_learning_rate"):
            rate = getattr(self, name)
            if rate is not None and not (isinstance(rate, int | float) and 0 < rate < math.inf):
                raise HeadraceError(f"{name} must be a number above 0, not {rate!r}.")
        if not isinstance(self.optimization, Optimization):
            raise HeadraceError(f"optimization must be an hr.Optimization, not {self.optimization!r}.")

    def given(self) -> dict[str, object]:
        chosen = vars(self) | vars(self.optimization)
        return {name: value for name, value in chosen.items() if value is not None and name != "optimization"}

    def over(self, defaults: Hyperparameters) -> Hyperparameters:
        return replace(defaults, **self.given())  # type: ignore[arg-type]


def validation_steps(steps: int, limit: int) -> set[int]:
    """After which of an epoch's steps, counted from 1, to validate.

    The last is always one: a model with embeddings is often at its best just before it sees a row again.
    """
    validations = max(1, min(limit, steps // _MIN_STEPS_PER_VALIDATION))
    return {steps * (index + 1) // validations for index in range(validations)}
