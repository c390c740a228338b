"""The task of a NextItem: its losses, exact ranking metrics, and defaults."""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.dataset import Dataset, lazy_table_of
from headrace.distributed.collectives import all_reduce
from headrace.distributed.ranks import on_every_rank
from headrace.distributed.world import current_world
from headrace.errors import HeadraceError, unknown_column
from headrace.loader import Batch
from headrace.metrics import Metrics
from headrace.metrics.top_k import Evaluation, metrics_of, rank_counts
from headrace.models import NextItem
from headrace.models.features import check_supplies
from headrace.ops.conversion import numbers_of
from headrace.runtime.memory import budget_for
from headrace.runtime.threads import parallel_chunks
from headrace.table import Lists, Table
from headrace.tasks.hyperparameters import Choices, Hyperparameters
from headrace.tasks.next_item_defaults import Amount, default_plan
from headrace.tasks.task import Criterion

# The model bounds its own scores, so these only keep the body's work in the cache, or the launches few.
_MAX_ROWS = {"cpu": 512, "cuda": 8192}
_BYTES_PER_STATE = 64


class NextItemTask:
    loss_name = "loss"

    def __init__(self, model: NextItem, device: torch.device, evaluation: object) -> None:
        evaluation = Evaluation() if evaluation is None else evaluation
        if not isinstance(evaluation, Evaluation):
            raise HeadraceError(f"evaluation must be an hr.Evaluation, not {evaluation!r}.")
        self._model, self._device, self._evaluation = model, device, evaluation
        self._counted: tuple[Dataset, Tensor] | None = None
        self.head_weights = model.head_weights
        k = min(evaluation.ks, key=lambda k: abs(k - 10))
        self.criterion = Criterion(f"ndcg@{k}", higher_is_better=True)

    def select(self, dataset: Dataset, where: str) -> Dataset:
        model = self._model
        if model.item in dataset.schema and (dataset.schema[model.item].cardinality or 0) > len(
            model.popularity
        ):
            raise HeadraceError(
                f"{model.item!r} has more ids in {where} than the model has. If partial_fit added them, call "
                "model.grow(workflow.output_schema). Else use the workflow that the model was built from."
            )
        check_supplies(dataset.schema, model.schema, where)
        for label in model.labels:
            if label not in dataset.schema:
                raise unknown_column(label, dataset.schema.names, f"{where}, and a head predicts it")
        return dataset.select([*model.schema.names, *model.labels])

    def plan(self, train: Dataset, choices: Choices, *, validated: bool) -> Hyperparameters:
        counts = self._counts(train)
        amount = Amount(train.num_rows, int(counts.sum()), len(counts))
        if amount.events == 0:
            raise HeadraceError(f"Every list of {self._model.item!r} in the training data is empty.")
        budget = budget_for(self._device, train.memory_limit).device
        return default_plan(amount, choices, self._device, budget, validated=validated)

    def prepare(self, train: Dataset) -> None:
        """Counts add up over fits, since the model still knows the items that only earlier data had."""
        first = self._model.first_item
        self._model.popularity[first:] += self._counts(train)[first:].to(self._device)

    def target_counts(self, batch: Batch) -> Tensor:
        return self._model.target_counts(batch)

    def losses(self, batch: Batch) -> Tensor:
        return self._model.losses(batch)

    def evaluation_rows(self, dataset: Dataset) -> int:
        return evaluation_rows(self._model, self._device, dataset.memory_limit)

    def measure(self, batches: Iterable[Batch], rows: int) -> Metrics:
        ks, exclude_seen = self._evaluation.ks, self._evaluation.exclude_seen
        by_popularity = self._evaluation.by_popularity
        counts = torch.zeros(max(ks) + 1, dtype=torch.int64, device=self._device)
        for batch in batches:
            ranks = self._model.target_ranks(batch, exclude_seen=exclude_seen, by_popularity=by_popularity)
            counts += rank_counts(ranks, ks)
        return metrics_of(all_reduce(counts), ks)

    def _counts(self, train: Dataset) -> Tensor:
        if self._counted is None or self._counted[0] is not train:
            self._counted = train, _events_by_id(train, self._model.item, len(self._model.popularity))
        return self._counted[1]


def evaluation_rows(model: NextItem, device: torch.device, memory_limit: int | None) -> int:
    """A power of two of sessions, which at full length take a quarter of the budget in all threads."""
    session_bytes = _BYTES_PER_STATE * model.config.width * model.config.max_length
    rows = budget_for(device, memory_limit).device // (4 * parallel_chunks(device) * session_bytes)
    return min(_MAX_ROWS[device.type], 1 << (max(rows, 16).bit_length() - 1))


def _events_by_id(sessions: Dataset, item: str, cardinality: int) -> Tensor:
    """On the CPU. Each rank counts its share of the rows."""

    def count(table: Table, first_row: int) -> list[NDArray[np.int64]]:
        lists = table[item]
        assert isinstance(lists, Lists)
        ids = numbers_of(lists.elements).values
        return [each.long().cpu().numpy() for each in ids.unique(return_counts=True)]

    def own_share() -> NDArray[np.int64]:
        share, totals = current_world().share_of(sessions.num_rows), np.zeros(cardinality, np.int64)
        with lazy_table_of(sessions.select([item]).slice(share.start, share.stop)).scan() as scan:
            for ids, counts in scan.map("Counting items", count):
                totals[ids] += counts
        totals[0] = 0  # Padding.
        return totals

    return torch.from_numpy(np.sum(on_every_rank(own_share), axis=0))
