"""TwoStage as an entry of the registry."""

from typing import Any

from headrace.dataset import Dataset
from headrace.loader import Loader
from headrace.metrics import Metrics
from headrace.models.features import check_supplies
from headrace.models.scoring import unwrapped
from headrace.models.two_stage.model import TwoStage
from headrace.tasks.family import Family, Recommends
from headrace.tasks.retrieval import TARGETS, RetrievalMeasurer
from headrace.tasks.top_items import TopItems, top_items_options
from headrace.tasks.two_stage.fit import RANKER, fit_two_stage
from headrace.tasks.two_stage.log import EventLog, user_column
from headrace.tasks.two_stage.ranker_training import RankerSettings


class TwoStageTask(RetrievalMeasurer):
    """Fits a TwoStage without the training loop, and measures it as any retrieval model."""

    _model: TwoStage

    def select(self, dataset: Dataset, where: str) -> Dataset:
        """Rows to fit on keep their user, so that no sample of users depends on the order of the rows."""
        columns = self._model.timed
        check_supplies(dataset.schema, columns.schema, where)
        other = TARGETS if TARGETS in dataset.schema else user_column(dataset, columns)
        return dataset.select([*columns.schema.names, *([other] if other else [])])

    def fit(self, train: Dataset, valid: Dataset | None) -> Metrics:
        """Without `valid`, the metrics are those of the last period of `train`, from before it was learnt."""
        model = self._model
        log = EventLog(model.timed, train, model.seed)
        summary = fit_two_stage(model, log, RankerSettings(seed=model.seed), tests=False)
        if valid is None:
            return summary.metrics.get("valid", {}).get(RANKER, {"rows": 0})
        columns = [name for name in valid.schema.names if name in model.schema or name == TARGETS]
        with Loader(valid, self.evaluation_rows(valid), columns=columns) as loader:
            return self.measure(loader, valid.num_rows)


def _bare(model: Any) -> Any:
    return unwrapped(model)


TWO_STAGE = Family(
    name="two-stage",
    base_class=TwoStage,
    task=TwoStageTask,
    scorer=TopItems,
    score_options=top_items_options,
    recommends=Recommends(
        similar_items=lambda model, ids, k, allowed: model.similar_items(ids, k, allowed=allowed),
        item_features=lambda model: _bare(model).items,
    ),
    output_name="users' recommendations",
    saved_classes={"TwoStage": TwoStage},
    untrained_ids=lambda model: {_bare(model).item: ~_bare(model).counts.has_events},
    held_data=lambda model: {
        f"the item table's column {name!r}": values for name, values in _bare(model).items.columns().items()
    },
)
