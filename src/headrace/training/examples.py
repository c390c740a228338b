"""A dataset that has been checked against a model, and its loaders."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import nn

from headrace.dataset import Dataset
from headrace.errors import HeadraceError
from headrace.loader import Loader
from headrace.models.features import check_supplies, declared_features
from headrace.models.scoring import rows_that_fit, scoring_rows
from headrace.training.labels import count_positives, label_name


@dataclass(frozen=True)
class Examples:
    """`dataset` has only the model's features and the label, and is on the model's device."""

    dataset: Dataset
    label: str

    @classmethod
    def of(cls, dataset: Dataset, model: nn.Module, device: torch.device, where: str) -> Self:
        if not isinstance(dataset, Dataset):
            raise HeadraceError(
                f"Trainer needs a Dataset as {where}, not a {type(dataset).__name__}. "
                "Pass workflow.transform(hr.Dataset(source))."
            )
        label = label_name(dataset.schema, where)
        if (features := declared_features(model)) is not None:
            check_supplies(dataset.schema, features, where)
            dataset = dataset.select([*features.names, label])
        count_positives(dataset, label, where)
        return cls(dataset.with_device(device), label)

    @property
    def rows_that_fit(self) -> int:
        return rows_that_fit(len(self.dataset.schema), self.dataset.device, self.dataset.memory_limit)

    def shuffled(self, batch_size: int, seed: int) -> Loader:
        return Loader(self.dataset, batch_size, shuffle=True, seed=seed)

    def in_order(self) -> Loader:
        dataset = self.dataset
        return Loader(dataset, scoring_rows(len(dataset.schema), dataset.device, dataset.memory_limit))
