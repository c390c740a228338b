"""Early stopping: remember the weights that validated best, and say when to give up."""

import torch
from torch import Tensor, nn

from headrace.training.task import Metrics


class EarlyStopping:
    """Judges by log loss, which is steadier than AUC and also rewards calibration."""

    def __init__(self, model: nn.Module, patience: int) -> None:
        self.best: Metrics | None = None
        self._model = model
        self._patience = patience
        self._checks_since_best = 0
        self._weights: dict[str, Tensor] = {}

    @property
    def should_stop(self) -> bool:
        return self._checks_since_best >= self._patience

    def observe(self, metrics: Metrics) -> None:
        if self.best is not None and metrics["logloss"] >= self.best["logloss"]:
            self._checks_since_best += 1
            return
        self.best, self._checks_since_best = metrics, 0
        # One copy, on the host: a table may take most of a GPU.
        for name, tensor in self._model.state_dict().items():
            if name not in self._weights:
                self._weights[name] = torch.empty_like(tensor, device="cpu")
            self._weights[name].copy_(tensor)

    def restore_best(self) -> None:
        if self._weights:
            self._model.load_state_dict(self._weights)
