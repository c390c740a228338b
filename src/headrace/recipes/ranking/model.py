"""Which ranking model a run trains, with which defaults, and the fit itself."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, get_args

from headrace.dataset import Dataset
from headrace.distributed.ranks import on_every_rank
from headrace.distributed.world import current_world
from headrace.metrics import Metrics
from headrace.models import DCN, DLRM, MMoE
from headrace.models.ranking.base import RankingModel
from headrace.models.ranking.history import HistoryPooling
from headrace.models.ranking.mmoe import Targets
from headrace.recipes.arguments import (
    check_choice,
    check_counts,
)
from headrace.recipes.ranking.targets import is_one_label
from headrace.recipes.run import Folder, TrainingRun
from headrace.runtime.device import CPU
from headrace.runtime.memory import budget_for
from headrace.tasks.ranking import check_fits_budget
from headrace.training.randomness import seeded
from headrace.training.trainer import Trainer

_MODELS: dict[str, type[DLRM | DCN]] = {"dlrm": DLRM, "dcn": DCN}


@dataclass(frozen=True)
class ModelOptions:
    """A run's arguments about its model and the fit. What is None follows from the data."""

    model: str
    epochs: int | None
    batch_size: int | None
    learning_rate: float | None
    seed: int
    shard_tables: bool
    log_dir: Folder | None
    history_pooling: str = "attention"
    search: bool = True

    def __post_init__(self) -> None:
        check_choice("model", self.model, list(_MODELS))
        check_choice("history_pooling", self.history_pooling, list(get_args(HistoryPooling)))
        check_counts(epochs=self.epochs, batch_size=self.batch_size)


def trained_model(
    train: Dataset, valid: Dataset, targets: Targets, options: ModelOptions, run: TrainingRun
) -> tuple[Trainer, Metrics]:
    """The Trainer of a model that is fitted to a workflow's output, and its metrics on `valid`."""
    model_class, arguments = _model_for(options.model, targets)
    _check_fits_budget(model_class, arguments, train, options.batch_size, options.shard_tables)
    with seeded(options.seed, CPU):
        # A table that is to be sharded may be too large to make whole first.
        module = model_class(
            train.schema,
            **arguments,
            history=options.history_pooling,
            dropout=_dropout(train.num_rows),
            table_device="meta" if options.shard_tables else None,
        )
        trainer = Trainer(
            module,
            epochs=options.epochs,
            batch_size=options.batch_size,
            learning_rate=options.learning_rate,
            seed=options.seed,
            device=train.device,
            checkpoint_dir=run.checkpoint_dir,
            log_dir=options.log_dir,
            shard_tables=options.shard_tables,
        )
    return trainer, trainer.fit(train, valid=valid, resume=run.resume)


def _model_for(model: str, targets: Targets) -> tuple[Any, dict[str, Any]]:
    """A model's class, and its arguments that follow from the targets."""
    if is_one_label(targets):
        return _MODELS[model], {}
    return MMoE, asdict(targets) | {"interaction": "dot" if model == "dlrm" else "cross"}


def _check_fits_budget(
    model_class: type[RankingModel],
    arguments: Mapping[str, Any],
    train: Dataset,
    batch_size: int | None,
    shard_tables: bool,
) -> None:
    budget = budget_for(train.device, train.memory_limit).device
    own_rows = batch_size and -(-batch_size // current_world().size)
    on_every_rank(
        lambda: check_fits_budget(
            model_class,
            train.schema,
            budget,
            batch_size=own_rows,
            counts_table=not shard_tables,
            arguments=arguments,
        )
    )


def _dropout(rows: int) -> float:
    """It helps while the model could memorise its data: 0.3 up to ten thousand rows, none from a million."""
    return round(min(0.3, max(0.0, 0.15 * (6 - math.log10(rows)))), 2)
