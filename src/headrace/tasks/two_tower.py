"""The family of TwoTower: its counts of items, its default size and hyperparameters, and its top-k output."""

import math
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.dataset import Dataset, lazy_table_of
from headrace.distributed.ranks import on_every_rank
from headrace.distributed.world import current_world
from headrace.errors import HeadraceError
from headrace.loader import Batch
from headrace.loader.batching import Batcher
from headrace.models.retrieval.exported import QueryTower
from headrace.models.retrieval.histories import HistoryColumns
from headrace.models.retrieval.two_tower import TwoTower
from headrace.models.scoring import unwrapped
from headrace.runtime.memory import budget_for
from headrace.table import Table
from headrace.tasks.family import Family, Recommends
from headrace.tasks.hyperparameters import Choices, Hyperparameters
from headrace.tasks.retrieval import RetrievalMeasurer
from headrace.tasks.top_items import TopItems, top_items_options

LEARNING_RATE, TABLE_LEARNING_RATE = 0.01, 0.25

_WIDTH = {"cpu": 256, "cuda": 512}
_MIN_WIDTH = 16
# A dense table has a gradient, AdamW's moments and copies. A sparse one has its best copy and the index.
_BYTES_PER_WEIGHT = {"full": 12 * 4, "sampled": 4 * 4}
_MAX_ITEMS_IN_FULL = {"cpu": 8192, "cuda": 131_072}
_MIN_TEMPERATURE, _MAX_TEMPERATURE, _TEMPERATURE_OF_ONE_ITEM = 0.08, 0.15, 2.4
_MIN_REPEATED_SHARE = 0.1

_STEPS_PER_EPOCH = 30
_MIN_BATCH, _MAX_BATCH = 8, {"cpu": 256, "cuda": 1024}
_MAX_STEP_EVENTS = {"cpu": 16_384, "cuda": 65_536}
_BYTES_PER_STEP_NUMBER = 128
_MIN_EPOCHS, _MAX_EPOCHS, _MAX_EPOCHS_UNVALIDATED = 2, 50, 15
_EVENTS_WORTH_SEEING = {"cpu": 20_000_000, "cuda": 500_000_000}
_EVENTS_BETWEEN_VALIDATIONS = 20_000_000
# Validation is noisy for a sparse table, which is not averaged, and for a small dataset's short epochs.
_PATIENCE, _PATIENT_STEPS = {"full": 3, "sampled": 6}, 150


@dataclass(frozen=True)
class HistoryCounts:
    """The amount of training data. `popularity` has, for each id, the users whose history has it."""

    users: int
    events: int
    popularity: Tensor

    @classmethod
    def of(cls, rows: Dataset, columns: HistoryColumns) -> "HistoryCounts":
        batcher = Batcher(rows.schema.select(columns.schema.names))

        def count(table: Table, first_row: int) -> tuple[int, list[NDArray[np.int64]]]:
            events = columns.events(batcher.batch(table))
            keys = ((events.rows << 32) + events.items)[events.weights > 0]
            counted = (keys.unique() & 0xFFFFFFFF).unique(return_counts=True)
            return len(keys), [each.cpu().numpy() for each in counted]

        def own_share() -> tuple[int, NDArray[np.int64]]:
            share = current_world().share_of(rows.num_rows)
            events, totals = 0, np.zeros(columns.cardinality, np.int64)
            own = rows.select(columns.schema.names).slice(share.start, share.stop)
            with lazy_table_of(own).scan() as scan:
                for some_events, (ids, users) in scan.map("Counting items", count):
                    events += some_events
                    totals[ids] += users
            return events, totals

        events, totals = zip(*on_every_rank(own_share), strict=True)
        return cls(rows.num_rows, sum(events), torch.from_numpy(np.sum(totals, axis=0)))


class TwoTowerTask(RetrievalMeasurer):
    """Trains a TwoTower to predict each event from the rest of its history."""

    loss_name, head_weights = "loss", (1.0,)
    _model: TwoTower
    _counted: tuple[Dataset, HistoryCounts] | None = None

    def default_hyperparameters(
        self, train: Dataset, choices: Choices, *, validated: bool
    ) -> Hyperparameters:
        counts, config, kind = self._counts(train), self._model.config, self._device.type
        if counts.events == 0:
            raise HeadraceError(
                f"No list of {config.item!r} in the training data has an event to learn from."
            )
        budget = budget_for(self._device, train.memory_limit).device
        step_events = min(_MAX_STEP_EVENTS[kind], budget // (_BYTES_PER_STEP_NUMBER * config.width))
        most = min(_MAX_BATCH[kind], step_events / min(config.max_length, counts.events / counts.users))
        rows = max(1, min(most, max(_MIN_BATCH, counts.users / _STEPS_PER_EPOCH)))
        batch_size = choices.batch_size or 2 ** round(math.log2(rows))
        steps = math.ceil(counts.users / batch_size)
        affordable = max(_MIN_EPOCHS, _EVENTS_WORTH_SEEING[kind] // counts.events)
        return Hyperparameters(
            epochs=min(affordable, _MAX_EPOCHS if validated else _MAX_EPOCHS_UNVALIDATED),
            batch_size=batch_size,
            learning_rate=LEARNING_RATE,
            table_learning_rate=TABLE_LEARNING_RATE,
            weight_decay=0.0,
            betas=(0.9, 0.98),
            average_decay=1 - 1 / min(steps, 1000),
            patience=max(_PATIENCE[config.softmax], _PATIENT_STEPS // steps),
            most_checks_per_epoch=min(4, 1 + counts.events // _EVENTS_BETWEEN_VALIDATIONS),
        )

    def prepare(self, train: Dataset) -> None:
        """Counts add up over fits, since the model still knows the items that only earlier data had."""
        counts = self._counts(train)
        self._model.items.add_counts(counts.popularity, counts.users)

    def target_counts(self, batch: Batch) -> Tensor:
        return self._model.target_counts(batch)

    def losses(self, batch: Batch) -> Tensor:
        return self._model.losses(batch)

    def _counts(self, train: Dataset) -> HistoryCounts:
        if self._counted is None or self._counted[0] is not train:
            self._counted = train, HistoryCounts.of(train, self._columns)
        return self._counted[1]


def default_arguments(
    counts: HistoryCounts, device: torch.device, budget: int, *, exclude_seen: bool
) -> dict[str, Any]:
    """For TwoTower, within `budget` bytes of the device."""
    items, width = len(counts.popularity), _WIDTH[device.type]
    fits_in_full = items * width * _BYTES_PER_WEIGHT["full"] <= budget
    softmax = "full" if items <= _MAX_ITEMS_IN_FULL[device.type] and fits_in_full else "sampled"
    while width > _MIN_WIDTH and items * width * _BYTES_PER_WEIGHT[softmax] > budget:
        width //= 2
    temperature = _default_temperature(counts, exclude_seen=exclude_seen)
    return {"width": width, "softmax": softmax, "temperature": temperature, "exclude_seen": exclude_seen}


def _default_temperature(counts: HistoryCounts, *, exclude_seen: bool) -> float:
    """The more items a softmax must tell apart, the sharper it must be. A long tail hardly adds to them."""
    pairs = int(counts.popularity.sum())
    # It takes a sharp one to pick a user's own few items out of a sum of many.
    if not exclude_seen and pairs <= (1 - _MIN_REPEATED_SHARE) * counts.events:
        return _MIN_TEMPERATURE
    perplexity = math.exp(torch.special.entr(counts.popularity.double() / max(1, pairs)).sum())
    temperature = _TEMPERATURE_OF_ONE_ITEM / math.cbrt(perplexity)
    return round(min(_MAX_TEMPERATURE, max(_MIN_TEMPERATURE, temperature)), 3)


def _bare(model: TwoTower) -> TwoTower:
    return cast(TwoTower, unwrapped(model))


TWO_TOWER = Family(
    name="two-tower",
    base_class=TwoTower,
    task=TwoTowerTask,
    scorer=TopItems,
    score_options=top_items_options,
    recommends=Recommends(
        bias_columns=1, item_features=lambda model: _bare(model).items, query_module=QueryTower
    ),
    export_formats=("onnx", "pt2", "vectors"),
    output_name="users' recommendations",
    saved_classes={"TwoTower": TwoTower},
    untrained_ids=lambda model: {_bare(model).item: _bare(model).items.popularity == 0},
    held_data=lambda model: {
        f"the item table's {name!r}": each for name, each in _bare(model).items.columns().items()
    },
    takes_missing_values=True,
    can_shard=True,
)
