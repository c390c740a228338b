"""What the update of any family of models is given, and what all of them do with it."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pyarrow as pa
from torch import nn

from headrace.dataset import Dataset
from headrace.errors import HeadraceError, unknown_column
from headrace.inference.catalogue import with_column
from headrace.metrics import Metrics
from headrace.models.scoring import unwrapped
from headrace.recipes.arguments import option
from headrace.recipes.past import on_disk
from headrace.recipes.reading import Data, Reader
from headrace.recipes.run import place_of_training
from headrace.recipes.splits import Split
from headrace.reporting.results import log_line
from headrace.runtime.device import CPU, device_scope
from headrace.schema import Schema
from headrace.table.dtypes import is_numeric
from headrace.training.randomness import seeded
from headrace.training.trainer import FineTuner


@dataclass(frozen=True)
class Update:
    """One update's inputs.

    Attributes:
        rows: The new raw rows, none of which the model has learnt from.
        past: The raw events that the model has kept, if any. The new ones are not among them.
        learnt: How many rows it has learnt from so far, if that is known, and else 0.
        items: The rows to add to its item table, as the caller gave them. `reader` opens them.
        epochs: None leaves them to the family.
        settings: Further arguments of the Trainer.
    """

    rows: Split
    past: pa.Table | None
    learnt: int
    items: Data
    reader: Reader
    epochs: int | None
    seed: int
    settings: Mapping[str, Any] = field(default_factory=dict)

    def dataset(self, table: pa.Table) -> Dataset:
        """Other rows, read where the new ones are."""
        return Dataset(table, device=self.rows.dataset.device, memory_limit=self.rows.dataset.memory_limit)

    def after(self, earlier: pa.Table | None) -> pa.Table:
        """Some of the past events, and then the new ones."""
        try:
            tables = (
                [self._stored]
                if earlier is None
                else [_alike(earlier, self._stored), _alike(self._stored, earlier)]
            )
            return pa.concat_tables(tables, promote_options="permissive")
        except pa.ArrowException as error:
            raise HeadraceError(
                f"The columns of {self.rows.origin} cannot be joined to those of the model's earlier events: "
                f"{error}. Give them the types that they had in training."
            ) from error

    def grown(self, model: nn.Module, schema: Schema) -> Any:
        """A copy of the model, with rows for the ids that `schema` has gained."""
        device = self.rows.dataset.device
        with device_scope(device), seeded(self.seed, CPU), seeded(self.seed, device):
            twin: Any = copy.deepcopy(unwrapped(model))
            twin.grow(schema)
            return twin if self.settings.get("shard_tables") else twin.to(device)

    def fine_tune(
        self, model: nn.Module, rows: Dataset, *, epochs: int, rate_share: float, **own: Any
    ) -> Metrics:
        """Train the model in place. `epochs` is the family's default, and `own` is for the Trainer."""
        epochs = self.epochs or epochs
        log_line(f"Training for {epochs} epoch{'s' * (epochs > 1)}, on {place_of_training(rows.device)}.")
        trainer = FineTuner(
            model,
            rate_share=rate_share,
            epochs=epochs,
            seed=self.seed,
            device=rows.device,
            **self.settings,
            **own,
        )
        metrics = trainer.fit(rows)
        model.eval()
        return {"epochs": epochs} | {f"train_{name}": each for name, each in metrics.items()}

    @cached_property
    def _stored(self) -> pa.Table:
        return on_disk(self.rows.dataset)


def _alike(rows: pa.Table, other: pa.Table) -> pa.Table:
    """Dates become timestamps, and booleans numbers, where `other` has those. Arrow joins all other types."""
    for name, dtype in zip(other.column_names, other.schema.types, strict=True):
        own = rows[name].type
        if (pa.types.is_date(own) and pa.types.is_timestamp(dtype)) or (
            pa.types.is_boolean(own) and is_numeric(dtype)
        ):
            rows = with_column(rows, name, rows[name].cast(dtype))
    return rows


def check_has_columns(rows: Split, names: Iterable[str]) -> None:
    for name in names:
        if name not in (schema := rows.dataset.schema):
            raise unknown_column(name, schema.names, f"{rows.origin}, and the model was trained with it")


def switch(name: str) -> str:
    """How the caller turns an option on: `--skip-old`, or `skip_old=True`."""
    return option(name).replace("=", "=True")
