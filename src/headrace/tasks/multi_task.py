"""The family of MMoE: binary labels and regression targets, with nulls and row weights, in one model.

The loss is the sum of the targets' mean losses: the log loss of a label, and half the squared error of a
regression target in units of its standard deviation.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from headrace import ops
from headrace.dataset import Dataset, lazy_table_of
from headrace.distributed.ranks import on_every_rank
from headrace.distributed.world import current_world
from headrace.errors import HeadraceError, unknown_column
from headrace.loader import Batch
from headrace.metrics import Metrics
from headrace.metrics.ranking import ScoredRows, group_metrics, label_metrics, regression_metrics
from headrace.models.features import MAX_MAGNITUDE, check_supplies
from headrace.models.ranking.mmoe import MMoE, Targets
from headrace.models.scoring import unwrapped
from headrace.ops.expressions import col
from headrace.schema import ColumnSchema, Schema
from headrace.table import Column, Numbers, Table
from headrace.table.dtypes import is_decimal, is_numeric
from headrace.table.numbers import quantities_of
from headrace.tasks.family import Criterion
from headrace.tasks.ranking import RANKING, Probabilities, RankingTask
from headrace.workflow import Workflow

# More outputs than this are not kept between the passes of the metrics, but computed again.
_MAX_KEPT_OUTPUTS = 2**23


class TargetSummary(NamedTuple):
    """The rows that count for a column, their total weight, and the weighted statistics of their values."""

    rows: int = 0
    weight: float = 0.0
    mean: float = 0.0
    variance: float = 0.0
    lowest: float = math.inf
    highest: float = -math.inf


class MultiTask(RankingTask):
    """Trains an MMoE. A metric has its plain name for the first target that has it, and `_<target>` too."""

    criterion = Criterion("loss", higher_is_better=False)
    loss_name = "loss"

    def __init__(self, model: nn.Module, device: torch.device, evaluation: object = None) -> None:
        super().__init__(model, device, evaluation)
        self._inner = cast(MMoE, unwrapped(model))
        self._targets = self._inner.targets
        self.head_weights = (1.0,) * len(self._targets.names)

    def select(self, dataset: Dataset, where: str) -> Dataset:
        check_supplies(dataset.schema, self._inner.schema, where)
        summarise_targets(dataset, self._targets, where)
        # The loader takes nulls only in floats.
        floats = {name: col(name).cast("float64") for name in self._targets.columns}
        graph = (list(floats) >> ops.Derive(floats)) + [*self._inner.schema.names, *self._group_columns]
        selected: Dataset = Workflow(graph).transform(dataset)
        return selected

    @torch.no_grad()
    def prepare(self, train: Dataset) -> None:
        model, targets = self._inner, self._targets
        summaries = summarise_targets(train, targets, "the training data")
        model.mean_weight.fill_(1.0 if targets.weight is None else summaries[targets.weight].mean)
        if model.is_scaled:  # Its layers have learnt in the earlier units.
            return
        check_learnable(summaries, targets)
        for index, name in enumerate(targets.names):
            own = summaries[name]
            if name in targets.labels:
                model.offsets[index] = torch.tensor(own.mean).logit(1e-6)
            else:
                model.offsets[index], model.scales[index] = own.mean, math.sqrt(own.variance)
        model.is_scaled.fill_(1)

    def target_counts(self, batch: Batch) -> Tensor:
        return (~batch.stack(self._targets.names).isnan()).sum(0, dtype=torch.float32)

    def losses(self, batch: Batch) -> Tensor:
        outputs, values = self._model(batch).float(), batch.stack(self._targets.names).float()
        labels, weights = len(self._targets.labels), (~values.isnan()).float()
        values = values.nan_to_num()
        if self._targets.weight is not None:
            weights = weights * (batch[self._targets.weight].float() / self._inner.mean_weight).unsqueeze(1)
        of_labels = binary_cross_entropy_with_logits(
            outputs[:, :labels], values[:, :labels], reduction="none"
        )
        errors = (outputs[:, labels:] - values[:, labels:]) / self._inner.scales[labels:]
        errors = errors * (weights[:, labels:] > 0)  # An overflow would turn a weight of 0 into NaN.
        return (torch.cat([of_labels, errors.square() / 2], dim=1) * weights).sum(0)

    def measure(self, batches: Iterable[Batch], rows: int) -> Metrics:
        targets = self._targets
        is_kept = rows * len(targets.names) <= _MAX_KEPT_OUTPUTS
        kept = list(map(self._scored, batches)) if is_kept else None

        def scored(index: int) -> Iterator[ScoredRows]:
            for each in kept or map(self._scored, batches):
                yield each._replace(outputs=each.outputs[:, index], targets=each.targets[:, index])

        metrics: Metrics = {"rows": rows, "loss": 0.0}
        for index, (name, scale) in enumerate(zip(targets.names, self._inner.scales.tolist(), strict=True)):
            own_rows = partial(scored, index)
            if name in targets.labels:
                own = label_metrics(own_rows, rows, self._device)
                own |= group_metrics(own_rows) if self._group_columns else {}
                loss = own["logloss"]
            else:
                own = regression_metrics(own_rows)
                loss = (own["rmse"] / scale) ** 2 / 2
            # NaN means a model that has diverged, unless the target has no rows here.
            if not math.isnan(loss) or _has_rows(own_rows()):
                metrics["loss"] += loss
            for metric, value in own.items():
                metrics.setdefault(metric, value)
                metrics[f"{metric}_{name}"] = value
        return metrics

    def _scored(self, batch: Batch) -> ScoredRows:
        """Copies, because a view would keep the loader's whole window alive."""
        values, weight = batch.stack(self._targets.names).clone(), self._targets.weight
        weights = values.new_ones(batch.num_rows) if weight is None else batch[weight].clone()
        groups = (batch[name].clone() for name in self._group_columns)
        return ScoredRows(self._model(batch).float(), values, weights, *groups)


class TargetScores(Probabilities):
    """A Scorer that gives the first target's probability or value as `score`, and of several, each one's."""

    def __init__(self, model: nn.Module, features: Schema) -> None:
        super().__init__(model, features)
        targets = cast(MMoE, unwrapped(model)).targets
        self._labels, self._outputs = len(targets.labels), {"score": 0}
        if len(targets.names) > 1:
            self._outputs |= {f"score_{name}": index for index, name in enumerate(targets.names)}
        self.schema = Schema(ColumnSchema(name, pa.float32()) for name in self._outputs)

    def score(self, batch: Batch) -> tuple[Tensor, ...]:
        outputs = self._model(batch).float()
        return (torch.cat([outputs[:, : self._labels].sigmoid(), outputs[:, self._labels :]], dim=1),)

    def columns(self, scores: Sequence[Tensor]) -> dict[str, Column]:
        return {
            name: Numbers(pa.float32(), scores[0][:, index].contiguous())
            for name, index in self._outputs.items()
        }


def summarise_targets(
    dataset: Dataset, targets: Targets, where: str, first_row: int = 0
) -> dict[str, TargetSummary]:
    """Read all the targets and weights, so that a bad one stops the work before it starts."""
    for name in targets.columns:
        if name not in dataset.schema:
            raise unknown_column(name, dataset.schema.names, where)
        dtype = dataset.schema[name].dtype
        if not (is_numeric(dtype) or is_decimal(dtype) or pa.types.is_null(dtype)):
            read_as = "bool" if name in targets.labels else "float64"
            raise HeadraceError(
                f"{_rule_for(name, targets)}, but in {where} its type is {dtype}. Name another column, or "
                f"read it with dtypes={{{name!r}: {read_as!r}}} (--dtypes {name}={read_as})."
            )

    def checked(table: Table, name: str, start: int) -> Tensor:
        numbers = quantities_of(table[name], name)
        values, present = numbers.as_float64(), numbers.present()
        values = values if present is None else values.masked_fill(~present, math.nan)
        if name == targets.weight:
            is_fine = (values >= 0) & (values <= MAX_MAGNITUDE)
        elif name in targets.labels:
            is_fine = values.isnan() | (values == 0) | (values == 1)
        else:
            is_fine = values.isnan() | (values.abs() <= MAX_MAGNITUDE)
        if not is_fine.all():
            row = int(is_fine.byte().argmin())
            found = "empty" if values[row].isnan() else f"{float(values[row]):g}"
            raise HeadraceError(
                f"{_rule_for(name, targets)}, but in row {first_row + start + row + 1:,} of {where} it is "
                f"{found}. Name another column, or mend or drop such rows."
            )
        return values

    def summarise(table: Table, start: int) -> dict[str, TargetSummary]:
        columns = {name: checked(table, name, start) for name in targets.columns}
        ones = torch.ones_like(columns[targets.names[0]])
        weights = ones if targets.weight is None else columns[targets.weight]
        return {
            name: _summary(each, weights if name in targets.names else ones) for name, each in columns.items()
        }

    def of_own_share() -> list[dict[str, TargetSummary]]:
        table = lazy_table_of(dataset.select(list(targets.columns)))
        with table.start_pass(current_world().share_of(dataset.num_rows)) as scan:
            return list(scan.map("Checking targets", summarise))

    chunks = [chunk for share in on_every_rank(of_own_share) for chunk in share]
    summaries = {name: _merged([chunk[name] for chunk in chunks]) for name in targets.columns}
    if not any(summaries[name].rows for name in targets.names):
        weighted = "" if targets.weight is None else f" and a weight {targets.weight!r} above 0"
        raise HeadraceError(
            f"No row of {where} has a value of {' or '.join(map(repr, targets.names))}{weighted}. "
            "Give rows that do."
        )
    return summaries


def check_learnable(training: dict[str, TargetSummary], targets: Targets) -> None:
    """Refuse a target that has fewer than two values in the training rows."""
    for name in targets.names:
        if (own := training[name]).lowest < own.highest:
            continue
        found = (
            f"{own.lowest:g} in all {own.rows:,} training rows that count"
            if own.rows
            else "empty in training"
        )
        raise HeadraceError(
            f"The {'label' if name in targets.labels else 'regression target'} {name!r} is {found}, so there "
            "is nothing to learn. Leave it out or, if the data is sorted by it, shuffle the rows."
        )


def _rule_for(name: str, targets: Targets) -> str:
    if name in targets.labels:
        return f"The label {name!r} must be 0 or 1 (or false or true)"
    if name == targets.weight:
        return f"The weight {name!r} must be a number from 0 to {MAX_MAGNITUDE:g}"
    return f"The regression target {name!r} must be a number within {MAX_MAGNITUDE:g} of 0"


def _summary(values: Tensor, weights: Tensor) -> TargetSummary:
    counts = ~values.isnan() & (weights > 0)
    values, weights = values[counts], weights[counts]
    if not len(values):
        return TargetSummary()
    total = weights.sum()
    mean = (values * weights).sum() / total
    variance = ((values - mean).square() * weights).sum() / total
    return TargetSummary(len(values), *torch.stack([total, mean, variance, *values.aminmax()]).tolist())


def _merged(parts: Sequence[TargetSummary]) -> TargetSummary:
    if not (total := sum(each.weight for each in parts)):
        return TargetSummary()
    mean = sum(each.weight * each.mean for each in parts) / total
    variance = sum(each.weight * (each.variance + (each.mean - mean) ** 2) for each in parts) / total
    extremes = min(each.lowest for each in parts), max(each.highest for each in parts)
    return TargetSummary(sum(each.rows for each in parts), total, mean, variance, *extremes)


def _has_rows(batches: Iterable[ScoredRows]) -> bool:
    own = sum(int((~each.targets.isnan() & (each.weights > 0)).sum()) for each in batches)
    return any(on_every_rank(lambda: own))


MULTI_TASK = replace(
    RANKING,
    name="multi-task",
    base_class=MMoE,
    task=MultiTask,
    scorer=lambda workflow, model, features, options: TargetScores(model, features),
    saved_classes={"MMoE": MMoE},
    can_capture=lambda model: type(model) is MMoE and model.is_capturable,
)
