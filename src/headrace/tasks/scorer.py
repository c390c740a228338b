"""What prediction needs to know of a family of models."""

from collections.abc import Sequence
from typing import Protocol

import pyarrow as pa
import torch
from torch import Tensor, nn

from headrace.loader import Batch
from headrace.models.scoring import logits_of, rows_that_fit, scoring_rows
from headrace.schema import ColumnSchema, Schema
from headrace.table import Column, Numbers

_SCORE = "score"
# The calls of a batch compete for the GIL with those that prepare the next chunks.
_MAX_ROWS_ON_GPU = 1 << 18


class Scorer(Protocol):
    schema: Schema
    """The columns that it makes."""

    def batch_rows(self, device: torch.device, memory_limit: int | None) -> int: ...

    def score(self, batch: Batch) -> tuple[Tensor, ...]:
        """Tensors with a row for each row. It should not wait for the device, and may get no rows."""

    def columns(self, scores: Sequence[Tensor]) -> dict[str, Column]:
        """The columns of `schema`, from those tensors for many batches end to end."""


class Probabilities:
    """For a model that gives one logit per row."""

    def __init__(self, model: nn.Module, features: Schema) -> None:
        self._model, self._feature_count = model, len(features)
        self.schema = Schema([ColumnSchema(_SCORE, pa.float32())])

    def batch_rows(self, device: torch.device, memory_limit: int | None) -> int:
        if device.type == "cuda":
            return min(_MAX_ROWS_ON_GPU, rows_that_fit(self._feature_count, device, memory_limit))
        return scoring_rows(self._feature_count, device, memory_limit)

    def score(self, batch: Batch) -> tuple[Tensor, ...]:
        return (logits_of(self._model, batch).sigmoid(),)

    def columns(self, scores: Sequence[Tensor]) -> dict[str, Column]:
        return {_SCORE: Numbers(pa.float32(), scores[0])}
