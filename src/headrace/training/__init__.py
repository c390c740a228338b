"""The Trainer, with its loop, optimisers, checkpoints and parallelism."""

from headrace.tasks.hyperparameters import Optimization
from headrace.training.trainer import Trainer

__all__ = ["Optimization", "Trainer"]
