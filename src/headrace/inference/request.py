"""What a caller asks of a recommender, apart from the rows and the device."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor, nn

from headrace.inference.inputs import InputPipeline
from headrace.inference.predictor import Predictor
from headrace.loader.recording import Recordings
from headrace.loader.replay import Replays
from headrace.models.scoring import needs_every_rank
from headrace.schema import Schema
from headrace.tasks.family import ScoreOptions
from headrace.tasks.registry import family_of
from headrace.workflow import Workflow, fitted_graph_of


@dataclass(frozen=True)
class PredictOptions:
    """The options of one call to `predict` or `predict_to_parquet`."""

    keep: tuple[str, ...]
    top_k: int = 0
    exclude_seen: bool = False
    filters_digest: str | None = None
    """Of the items that pass a job's filters, if it has any."""

    @classmethod
    def for_model(
        cls, model: nn.Module, keep: Sequence[str], top_k: int | None, exclude_seen: bool | None
    ) -> Self:
        """With the model's defaults filled in, so that equal requests are equal."""
        kept = (keep,) if isinstance(keep, str) else tuple(keep)
        return cls(kept, *family_of(model).score_options(model, top_k, exclude_seen))


@dataclass(frozen=True)
class Request:
    """Predictions for rows with the columns `raw`, from a model that reads the workflow's `features`."""

    workflow: Workflow
    raw: Schema
    features: Schema
    options: PredictOptions
    allowed: Tensor | None = None
    """The mask of the item ids that may be recommended, on the CPU."""

    def among(self, allowed: Tensor | None) -> Self:
        """With a job's filters, which count in its fingerprint by the items that they let pass."""
        if allowed is None:
            return self
        digest = hashlib.sha256(allowed.numpy().tobytes()).hexdigest()
        return replace(self, options=replace(self.options, filters_digest=digest), allowed=allowed)

    @cached_property
    def inputs(self) -> InputPipeline:
        return InputPipeline(
            fitted_graph_of(self.workflow),
            self.raw,
            self.features.names,
            self.options.keep,
        )

    def predictor(self, model: nn.Module, device: torch.device, memory_limit: int | None) -> Predictor:
        options = ScoreOptions(self.options.top_k, self.options.exclude_seen)
        family = family_of(model)
        scorer = family.scorer(self.workflow, model, self.features, options)
        # A model that recommends keeps graphs of its own, and a subclass may do what no graph can.
        is_own = type(model) in family.saved_classes.values()
        graphs = (
            (model, Replays(), Recordings())
            if is_own and family.can_capture(model) and not family.recommends
            else None
        )
        batch_rows, is_collective = scorer.batch_rows(device, memory_limit), needs_every_rank(model)
        return Predictor(self.inputs, scorer, device, batch_rows, is_collective, graphs).among(self.allowed)
