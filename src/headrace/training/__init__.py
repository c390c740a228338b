"""The training loop, its optimisers and its metrics."""

from headrace.training.plan import Optimization
from headrace.training.trainer import Trainer

__all__ = ["Optimization", "Trainer"]
