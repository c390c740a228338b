"""Where the time of a fit went."""

from dataclasses import dataclass


@dataclass
class Timings:
    """This rank's seconds, which do not overlap, and the rows that all ranks trained on in them.

    `waiting` is the time that the loop was blocked on training rows, and `saving` that of checkpoints.
    """

    rows: int = 0
    waiting: float = 0.0
    training: float = 0.0
    validating: float = 0.0
    saving: float = 0.0

    @property
    def seconds(self) -> float:
        return self.waiting + self.training + self.validating + self.saving

    @property
    def shares(self) -> dict[str, float]:
        parts = ("waiting", "training", "validating", "saving")
        return {part: getattr(self, part) / self.seconds if self.seconds else 0.0 for part in parts}

    @property
    def rows_per_second(self) -> float:
        """While training or waiting for its rows."""
        return self.rows / (self.waiting + self.training) if self.rows else 0.0
