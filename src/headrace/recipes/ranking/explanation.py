"""What a ranking run says about its model: a baseline, features that give a target away, and importance.

All three are worked out on samples in memory, so that they cost little beside the fit. Under torchrun every
rank holds the same samples, and measures its own share of them.
"""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import pyarrow as pa
import torch
from torch import Tensor, nn

from headrace.distributed.world import current_world, is_later_rank
from headrace.loader import Batch
from headrace.loader.batching import Batcher
from headrace.metrics import Metrics
from headrace.metrics.ranking import ScoredRows, label_metrics, regression_metrics
from headrace.models.features import declared_features, tagged_features
from headrace.models.ranking.mmoe import Targets
from headrace.models.scoring import evaluation_mode
from headrace.recipes.arguments import option
from headrace.recipes.ranking.linear_baseline import (
    LinearModel,
    OneHot,
    Target,
    fitted_linear,
    means_by_id,
    one_hot_encoded,
)
from headrace.recipes.ranking.targets import is_one_label
from headrace.runtime.device import device_scope
from headrace.schema import Schema
from headrace.table import Table
from headrace.workflow import Workflow, fitted_graph_of
from headrace.workflow.plan import Value

_log = logging.getLogger(__name__)

# The AUC of a label, or the share of a regression target's variance, at which one feature is suspect.
_SUSPECT_AUC, _SUSPECT_R2 = 0.98, 0.95
_MIN_ROWS_TO_SUSPECT = 30
_MAX_SUSPECT_ROWS = 20_000
_MIN_PERMUTED_ROWS, _MAX_PERMUTED_ROWS = 1000, 50_000
_BATCH_ROWS = {"cpu": 2048, "cuda": 8192}
_NAMES_SHOWN = 5

Importance = dict[str, dict[str, float]]
"""By target and then by column, most important first: how much the validation loss rises without it."""


@dataclass(frozen=True)
class Samples:
    """Random encoded `rows` of the parts "train", "valid" and "test", in a random order.

    `columns` gives, for each column that a user knows by name, the features that are made of it.
    """

    rows: Mapping[str, pa.Table]
    schema: Schema
    targets: Targets
    columns: Mapping[str, list[str]]
    device: torch.device
    warnings: list[str] = field(default_factory=list)
    """Those that `linear_metrics` has given."""

    def linear_metrics(self) -> dict[str, Metrics]:
        """The baseline's, by held-out part. It warns of a feature that predicts a target almost alone."""
        with device_scope(self.device):
            batches = {part: self._batch(self._table(rows)) for part, rows in self.rows.items()}
            encoded = one_hot_encoded(self._features, batches)
            metrics: dict[str, Metrics] = {part: {"rows": len(self.rows[part])} for part in ("valid", "test")}
            for name in self.targets.names:
                target = {part: self._target(rows, name) for part, rows in self.rows.items()}
                if not target["train"].weights.any():
                    continue
                self._warn_of_giveaways(name, encoded, target)

                def measure(part: str, model: LinearModel, target: Mapping[str, Target] = target) -> Metrics:
                    return _measured(model.outputs(encoded[part], target[part].values), target[part])

                model = fitted_linear(
                    encoded["train"], target["train"], lambda each: _loss(measure("valid", each))
                )
                for part, own in metrics.items():
                    for metric, value in measure(part, model).items():
                        own.setdefault(metric, value)
                        own |= {} if is_one_label(self.targets) else {f"{metric}_{name}": value}
            return metrics

    def importance(self, model: nn.Module, training_rows: int) -> Importance:
        """Each column's features are shuffled together among some validation rows, and the rest stay."""
        read = declared_features(model) or self._features
        used = {name: own for name, own in self.columns.items() if any(each in read for each in own)}
        # All the forward passes together are then over half as many rows as one epoch.
        count = min(max(training_rows // (2 * len(used)), _MIN_PERMUTED_ROWS), _MAX_PERMUTED_ROWS)
        rows = self.rows["valid"].slice(0, count)
        with device_scope(self.device), evaluation_mode(model), torch.no_grad():
            table, targets = self._table(rows), [self._target(rows, name) for name in self.targets.names]
            # The rows are in a random order, so another row's value is a random one.
            others = torch.arange(table.num_rows, device=self.device).roll(1)

            def losses(shuffled: Collection[str]) -> list[float]:
                columns = table.columns | {name: table[name].take(others) for name in shuffled}
                outputs = self._outputs(model, Table(columns, table.num_rows, self.device))
                return [_loss(_measured(outputs[:, index], each)) for index, each in enumerate(targets)]

            intact = losses(())
            rises = {name: losses(features) for name, features in used.items()}
        return {
            target: dict(
                sorted(((name, own[i] - intact[i]) for name, own in rises.items()), key=lambda x: -x[1])
            )
            for i, target in enumerate(self.targets.names)
        }

    @cached_property
    def _features(self) -> Schema:
        return tagged_features(self.schema)

    def _table(self, rows: pa.Table) -> Table:
        return Table.from_arrow(rows.select(self._features.names), self.device)

    def _batch(self, table: Table) -> Batch:
        return Batcher(self._features).batch(table)

    def _outputs(self, model: nn.Module, table: Table) -> Tensor:
        batch, step = self._batch(table), _BATCH_ROWS[self.device.type]
        outputs = [model(batch.slice(start, start + step)) for start in range(0, batch.num_rows, step)]
        return torch.cat(outputs).float().view(batch.num_rows, -1)

    def _target(self, rows: pa.Table, name: str) -> Target:
        def floats(name: str) -> Tensor:
            return torch.tensor(rows[name].cast(pa.float64(), safe=False).to_numpy(), device=self.device)

        values, weight = floats(name), self.targets.weight
        weights = torch.ones_like(values) if weight is None else floats(weight)
        return Target(values.nan_to_num(), weights * ~values.isnan(), name in self.targets.labels)

    def _warn_of_giveaways(
        self, name: str, encoded: Mapping[str, Mapping[str, OneHot]], target: Mapping[str, Target]
    ) -> None:
        valid = target["valid"]
        if len(self.columns) < 2 or int((valid.weights > 0).sum()) < _MIN_ROWS_TO_SUSPECT:
            return
        few = Target(valid.values[:_MAX_SUSPECT_ROWS], valid.weights[:_MAX_SUSPECT_ROWS], valid.is_label)

        def alone(feature: str) -> float:
            means = means_by_id(encoded["train"][feature], target["train"])
            outputs = encoded["valid"][feature].times(means, len(valid.values))[:_MAX_SUSPECT_ROWS]
            if valid.is_label:
                return _measured(outputs, few)["auc"]
            spread = _measured(torch.full_like(outputs, few.mean), few)["rmse"]
            return 1 - (_measured(outputs, few)["rmse"] / spread) ** 2 if spread else 0

        for column, features in self.columns.items():
            score = max((alone(each) for each in features if each in encoded["train"]), default=0)
            if score >= (_SUSPECT_AUC if valid.is_label else _SUSPECT_R2):
                self.warnings.append(
                    f"{column!r} predicts {name!r} almost alone: its {'AUC' if valid.is_label else 'R²'} on "
                    f"the validation rows is {score:.3f}. If that is a leak, as when it is only known after "
                    f"the outcome, name it in {option('ignore')}."
                )
                if not is_later_rank():
                    _log.warning(self.warnings[-1])


def features_by_column(workflow: Workflow, features: Schema, names: Collection[str]) -> dict[str, list[str]]:
    """The features that are made of each of `names`, such as a number and its bins."""
    outputs = fitted_graph_of(workflow).plan_for(workflow.input_schema).outputs

    def nearest(value: Value) -> list[str]:
        return (
            [value.name]
            if value.name in names
            else [name for each in value.sources for name in nearest(each)]
        )

    found: dict[str, list[str]] = {}
    for feature in features.names:
        for name in dict.fromkeys(nearest(outputs[feature])):
            found.setdefault(name, []).append(feature)
    return found


def importance_line(importance: Importance, targets: Targets) -> str:
    first = targets.names[0]
    rises = [f"{name} +{rise:.4f}" for name, rise in importance[first].items() if rise >= 5e-5]
    loss = "log loss" if targets.labels else "RMSE"
    of = f" of {first!r}" if len(targets.names) > 1 else ""
    if not rises:
        return f"Shuffling any one feature leaves the validation {loss}{of} as it is."
    return (
        f"Shuffling one feature raises the validation {loss}{of} most for: {', '.join(rises[:_NAMES_SHOWN])}."
    )


def _measured(outputs: Tensor, target: Target) -> Metrics:
    share = current_world().share_of(len(outputs))
    own = ScoredRows(*(each[share.start : share.stop] for each in (outputs, target.values, target.weights)))
    if target.is_label:
        return label_metrics(lambda: [own], len(outputs), outputs.device)
    return regression_metrics(lambda: [own])


def _loss(metrics: Metrics) -> float:
    return metrics["logloss" if "logloss" in metrics else "rmse"]
