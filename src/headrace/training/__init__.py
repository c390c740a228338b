"""The training loop, its optimisers and its metrics."""

from headrace.tasks.hyperparameters import Optimization
from headrace.training.trainer import Trainer

__all__ = ["Optimization", "Trainer"]
