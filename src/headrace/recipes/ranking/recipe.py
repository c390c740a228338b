"""The whole job: check the data, choose features, fit them, train and test."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from headrace.dataset import Dataset
from headrace.distributed.ranks import all_gather_int
from headrace.distributed.world import current_world
from headrace.errors import HeadraceError, unknown_column
from headrace.metrics import Metrics
from headrace.models import DCN, DLRM
from headrace.recipes.ranking.features import default_workflow
from headrace.recipes.roles import ColumnRole, Role, assign_roles
from headrace.recipes.splits import Splits
from headrace.runtime.device import CPU
from headrace.runtime.memory import budget_for
from headrace.tasks.labels import count_positives
from headrace.training.randomness import seeded
from headrace.training.timings import Timings
from headrace.training.trainer import Trainer
from headrace.workflow import Workflow

_SAMPLE_ROWS = 50_000
_MODELS: dict[str, type[DLRM | DCN]] = {"dlrm": DLRM, "dcn": DCN}


@dataclass(frozen=True)
class RankingFeatures:
    """What was decided about the raw columns, and the workflow fitted on the training rows."""

    roles: list[ColumnRole]
    workflow: Workflow
    baseline: dict[str, Metrics]
    """The metrics of giving every row the training rows' share of positives."""


@dataclass(frozen=True)
class Trained:
    model: DLRM | DCN
    metrics: dict[str, Metrics]
    timings: Timings
    history: list[Metrics]


def fit_features(splits: Splits, given: Mapping[str, Role], *, budget: int | None = None) -> RankingFeatures:
    """Check everything that could fail later, then fit the default workflow on the training rows."""
    train = splits.train.dataset
    (label,) = (name for name, role in given.items() if role == Role.LABEL)
    sample = train.select([name for name in train.schema.names if given.get(name) != Role.IGNORE]).head(
        _SAMPLE_ROWS
    )
    roles = assign_roles(train.schema, given, sample)

    for part in (splits.valid, splits.test):
        for column in roles:
            if column.role != Role.IGNORE and column.name not in part.dataset.schema:
                raise unknown_column(column.name, part.dataset.schema.names, part.origin)
    positives, *held_out = [
        count_positives(part.dataset, label, part.origin, part.first_row) for part in splits
    ]
    if positives in (0, train.num_rows):
        raise HeadraceError(
            f"The label {label!r} is {int(positives > 0)} in all {train.num_rows:,} training rows, so "
            "there is nothing to learn. If the data is sorted by label, shuffle it."
        )

    budget = budget or min(all_gather_int(table_budget(train, shard_tables=False)))
    workflow = default_workflow(roles, sample, rows=train.num_rows, budget=budget).fit(train)
    baseline = {
        name: _of_constant(positives / train.num_rows, own, getattr(splits, name).dataset.num_rows)
        for name, own in zip(("valid", "test"), held_out, strict=True)
    }
    return RankingFeatures(roles, workflow, baseline)


def train_model(
    splits: Splits,
    workflow: Workflow,
    *,
    kind: str = "dlrm",
    seed: int = 0,
    shard_tables: bool = False,
    resume: bool = False,
    **settings: Any,
) -> Trained:
    """`settings` are for the Trainer."""
    train, valid, test = (workflow.transform(part.dataset) for part in splits)
    with seeded(seed, CPU):
        # A table that is to be sharded may be too large to make whole first.
        model = _MODELS[kind](
            train.schema, dropout=_dropout(train.num_rows), table_device="meta" if shard_tables else None
        )
        trainer = Trainer(model, seed=seed, device=train.device, shard_tables=shard_tables, **settings)
    metrics = {"valid": trainer.fit(train, valid=valid, resume=resume), "test": trainer.evaluate(test)}
    return Trained(model, metrics, trainer.timings, trainer.history)


def table_budget(train: Dataset, *, shard_tables: bool) -> int:
    """The bytes by which to size the vocabularies."""
    budget = budget_for(train.device, train.memory_limit).smallest
    return budget * current_world().size if shard_tables else budget


def _of_constant(chance: float, positives: int, rows: int) -> Metrics:
    loss = -(positives * math.log(chance) + (rows - positives) * math.log1p(-chance)) / rows
    return {"rows": rows, "auc": 0.5 if 0 < positives < rows else math.nan, "logloss": loss}


def _dropout(rows: int) -> float:
    """It helps while the model could memorise its data: 0.3 up to ten thousand rows, none from a million."""
    return round(min(0.3, max(0.0, 0.15 * (6 - math.log10(rows)))), 2)
