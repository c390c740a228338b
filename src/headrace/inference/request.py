"""What a caller asks of a recommender, apart from the rows and the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import nn

from headrace.errors import HeadraceError, whole_number
from headrace.inference.inputs import InputPipeline
from headrace.inference.predictor import Predictor
from headrace.models import NextItem
from headrace.models.scoring import needs_every_rank
from headrace.schema import Schema
from headrace.tasks.scorer import Probabilities, Scorer
from headrace.tasks.top_items import TopItems
from headrace.workflow import Workflow, fitted_graph_of

_DEFAULT_TOP_K = 10


@dataclass(frozen=True)
class PredictOptions:
    keep: tuple[str, ...]
    top_k: int = 0
    exclude_seen: bool = False

    @classmethod
    def for_model(
        cls, model: nn.Module, keep: Sequence[str], top_k: int | None, exclude_seen: bool | None
    ) -> Self:
        """With the model's defaults filled in, so that equal requests are equal."""
        kept = (keep,) if isinstance(keep, str) else tuple(keep)
        if isinstance(model, NextItem):
            count = _DEFAULT_TOP_K if top_k is None else whole_number("top_k", top_k, minimum=1)
            return cls(kept, count, model.exclude_seen if exclude_seen is None else bool(exclude_seen))
        if top_k is not None or exclude_seen:
            raise HeadraceError(
                "top_k (--top-k) and exclude_seen (--exclude-seen) are for next-item models, and "
                f"{type(model).__name__} gives one score for each row. Leave them out."
            )
        return cls(kept)


@dataclass(frozen=True)
class Request:
    """Predictions for rows with the columns `raw`, from a model that reads the workflow's `features`."""

    workflow: Workflow
    raw: Schema
    features: Schema
    options: PredictOptions

    @cached_property
    def inputs(self) -> InputPipeline:
        return InputPipeline(
            fitted_graph_of(self.workflow).plan_for(self.raw),
            self.raw,
            self.features.names,
            self.options.keep,
        )

    def predictor(self, model: nn.Module, device: torch.device, memory_limit: int | None) -> Predictor:
        scorer = self._scorer(model)
        return Predictor(
            self.inputs, scorer, device, scorer.batch_rows(device, memory_limit), needs_every_rank(model)
        )

    def _scorer(self, model: nn.Module) -> Scorer:
        if isinstance(model, NextItem):
            return TopItems(
                self.workflow, model, top_k=self.options.top_k, exclude_seen=self.options.exclude_seen
            )
        return Probabilities(model, self.features)
