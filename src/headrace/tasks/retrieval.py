"""How retrieval models are measured: on rows that hold a user's history and, in `TARGETS`, later items."""

from collections.abc import Iterable
from typing import Any

import torch

from headrace.dataset import Dataset
from headrace.distributed.collectives import all_reduce
from headrace.errors import HeadraceError
from headrace.loader import Batch
from headrace.metrics import Metrics
from headrace.metrics.retrieval import mean_metrics, no_totals, user_metrics
from headrace.metrics.top_k import Evaluation
from headrace.models.embeddings import as_ragged
from headrace.models.features import check_supplies, declared_features
from headrace.models.retrieval.histories import HistoryColumns
from headrace.models.scoring import needs_every_rank, unwrapped
from headrace.tasks.family import Criterion

TARGETS = "target_items"
"""The list of item ids that a model should recommend, in rows to measure it on."""

WITHOUT_HISTORY = "_without_history"
"""The suffix of the metrics of users who have targets but no history."""

_EVALUATION_ROWS = {"cpu": 1024, "cuda": 8192}


class RetrievalMeasurer:
    """The half of a Task that measures, for any model with `columns` and `top_k(batch, k, exclude_seen=)`."""

    def __init__(self, model: Any, device: torch.device, evaluation: object) -> None:
        evaluation = Evaluation() if evaluation is None else evaluation
        if not isinstance(evaluation, Evaluation):
            raise HeadraceError(f"evaluation must be an hr.Evaluation, not {evaluation!r}.")
        if evaluation.by_popularity:
            raise HeadraceError("by_popularity is for next-item models. Measure a Popularity model instead.")
        bare: Any = unwrapped(model)
        self._model = bare
        self._columns: HistoryColumns = bare.columns
        self._device, self._evaluation = device, evaluation
        k = min(evaluation.ks, key=lambda k: abs(k - 20))
        self.criterion = Criterion(f"ndcg@{k}", higher_is_better=True)

    def select(self, dataset: Dataset, where: str) -> Dataset:
        features = declared_features(self._model) or self._columns.schema
        check_supplies(dataset.schema, features, where)
        targets = [TARGETS] if TARGETS in dataset.schema else []
        return dataset.select([*features.names, *targets])

    def evaluation_rows(self, dataset: Dataset) -> int:
        return _EVALUATION_ROWS[self._device.type]

    def measure(self, batches: Iterable[Batch], rows: int) -> Metrics:
        ks, columns = self._evaluation.ks, self._columns
        totals = no_totals(ks, self._device).repeat(2, 1)
        for batch in batches:
            if TARGETS not in batch or not batch.schema[TARGETS].is_list:
                raise HeadraceError(
                    f"To measure a retrieval model, the rows need a column {TARGETS!r} beside the history: "
                    f"a list of each user's held-out items, with the ids of {columns.item!r}."
                )
            if batch.num_rows or needs_every_rank(self._model):
                ids, _ = self._model.top_k(batch, max(ks), exclude_seen=self._evaluation.exclude_seen)
                own = user_metrics(ids, as_ragged(batch[TARGETS]), columns.first_item, ks)
                is_new = columns.lists(batch).lengths == 0
                totals += torch.stack([~is_new, is_new]).double() @ own
        known, new = (mean_metrics(each, ks) for each in all_reduce(totals))
        return known | {name + WITHOUT_HISTORY: value for name, value in new.items() if new["rows"]}
