"""Raw rows in, probabilities out."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from headrace.dataset import Dataset
from headrace.errors import HeadraceError
from headrace.formats.frames import frame_like, frame_to_arrow, is_frame
from headrace.inference.scores import scored
from headrace.inference.storage import load_recommender, save_recommender
from headrace.models.features import check_supplies, declared_features
from headrace.models.scoring import in_mode
from headrace.runtime.device import CPU, DeviceLike, resolve_device
from headrace.schema import Schema, Tags
from headrace.workflow import Workflow


class Recommender:
    """A fitted workflow and the model trained on its output. Rows are scored where the model is."""

    def __init__(self, workflow: Workflow, model: nn.Module) -> None:
        if not isinstance(workflow, Workflow) or not isinstance(model, nn.Module):
            raise HeadraceError(
                "Recommender takes a fitted Workflow and then a torch.nn.Module, "
                f"not {type(workflow).__name__} and {type(model).__name__}."
            )
        self.workflow, self.model = workflow, model
        self._features()

    def predict(self, frame: Any) -> Any:
        """For an Arrow, pandas or Polars frame of raw rows, the same kind of frame with a `score` column."""
        if not is_frame(frame):
            raise HeadraceError(
                f"predict needs an Arrow, pandas or Polars frame, not {type(frame).__name__}. "
                "For a Dataset or files, use predict_to_parquet."
            )
        raw = Dataset(frame_to_arrow(frame, self.workflow.input_schema.names), device=self._device())
        with in_mode(self.model, training=False):
            return frame_like(frame, scored(raw, self.workflow, self.model, self._features(), []).to_arrow())

    def predict_to_parquet(
        self,
        dataset: Dataset,
        path: str | os.PathLike[str],
        *,
        keep: Sequence[str] = (),
        overwrite: bool = False,
    ) -> Dataset:
        """Write the raw `keep` columns and `score` for every row, in order, and return what was written."""
        if not isinstance(dataset, Dataset):
            raise HeadraceError(
                f"predict_to_parquet needs a Dataset, not {type(dataset).__name__}. Pass hr.Dataset(source)."
            )
        if dataset.cluster:
            raise HeadraceError(
                "Rows are scored where the model is, and not on a client's workers. "
                "Make the Dataset without `client`."
            )
        raw = dataset.with_device(self._device())
        with in_mode(self.model, training=False):
            scores = scored(raw, self.workflow, self.model, self._features(), keep)
            return scores.to_parquet(path, overwrite=overwrite)

    def save(
        self,
        folder: str | os.PathLike[str],
        *,
        overwrite: bool = False,
        metrics: Mapping[str, Any] | None = None,
    ) -> None:
        """Write a folder, which appears only when whole. `metrics` go beside the model as metrics.json."""
        self._features()
        save_recommender(folder, self.workflow, self.model, metrics, overwrite=overwrite)

    @classmethod
    def load(
        cls, folder: str | os.PathLike[str], *, device: DeviceLike = None, allow_imports: bool = False
    ) -> Recommender:
        """`device` is by default this rank's GPU if there is one, else the CPU.

        `allow_imports` lets it import the functions and ops that the workflow names. That runs their code.
        """
        place = resolve_device(device)
        workflow, model = load_recommender(folder, allow_imports)
        return cls(workflow, model.to(place).eval())

    def _features(self) -> Schema:
        """The workflow's outputs that the model reads. Checked at each use: a workflow can be refitted."""
        outputs = self.workflow.output_schema
        if (features := declared_features(self.model)) is None:
            return Schema(column for column in outputs if Tags.TARGET not in column.tags)
        check_supplies(outputs, features, "the workflow's output")
        return features

    def _device(self) -> torch.device:
        return next((parameter.device for parameter in self.model.parameters()), CPU)
