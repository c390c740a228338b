"""The training loop, its optimisers and its metrics."""

from headrace.training.trainer import Trainer

__all__ = ["Trainer"]
