"""The settings of a fit. What the user leaves open follows from the number of training rows."""

import math
from dataclasses import dataclass

from headrace.errors import HeadraceError, whole_number

_SMALLEST_BATCH, _LARGEST_BATCH = 16, 65536
_MOST_EPOCHS = 30
# More epochs are allowed until this many rows have been seen. Larger data is learnt in one.
_ROWS_WORTH_SEEING = 100_000_000
# With nothing to say when overfitting starts, stop about where it usually does.
_MOST_EPOCHS_UNCHECKED = 2
_LEARNING_RATE = 0.002
# A dense weight that the data does not support shrinks by e in this time, so small data is held tighter.
_DECAY_EPOCHS, _FEWEST_DECAY_STEPS = 5, 300
_MOST_CHECKS_PER_EPOCH = 4
_FEWEST_STEPS_PER_CHECK = 25


@dataclass(frozen=True)
class Plan:
    epochs: int
    batch_size: int
    learning_rate: float
    table_learning_rate: float
    weight_decay: float


@dataclass(frozen=True)
class Choices:
    """What the user chose of a Plan."""

    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    table_learning_rate: float | None = None

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size"):
            if (count := getattr(self, name)) is not None:
                whole_number(name, count, minimum=1)
        for name in ("learning_rate", "table_learning_rate"):
            rate = getattr(self, name)
            if rate is not None and not (isinstance(rate, int | float) and 0 < rate < math.inf):
                raise HeadraceError(f"{name} must be a number above 0, not {rate!r}.")

    def plan(self, rows: int, *, validated: bool, rows_that_fit: int) -> Plan:
        epochs = min(-(-_ROWS_WORTH_SEEING // rows), _MOST_EPOCHS if validated else _MOST_EPOCHS_UNCHECKED)
        # The square root shares growth between larger batches and more steps.
        batch_size = max(_SMALLEST_BATCH, 2 ** math.ceil(math.log2(rows) / 2))
        batch_size = int(self.batch_size or min(batch_size, _LARGEST_BATCH, rows_that_fit))
        learning_rate = self.learning_rate or _LEARNING_RATE
        decay_steps = max(_FEWEST_DECAY_STEPS, _DECAY_EPOCHS * rows / batch_size)
        return Plan(
            epochs=int(self.epochs or epochs),
            batch_size=batch_size,
            learning_rate=learning_rate,
            # Few rows need small steps to keep from memorising; many need large ones to learn in one pass.
            table_learning_rate=self.table_learning_rate or min(0.3, 0.01 * math.pow(rows, 0.25)),
            weight_decay=1 / (learning_rate * decay_steps),
        )


def steps_with_checks(steps: int) -> set[int]:
    """After which of an epoch's steps, counted from 1, to validate.

    The last is always one: a model with embeddings is often at its best just before it sees a row again.
    """
    checks = max(1, min(_MOST_CHECKS_PER_EPOCH, steps // _FEWEST_STEPS_PER_CHECK))
    return {steps * (check + 1) // checks for check in range(checks)}
