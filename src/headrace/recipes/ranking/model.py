"""Which ranking model a run trains, with which defaults, and the small search that chooses among them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, get_args

from headrace.dataset import Dataset
from headrace.distributed.ranks import on_every_rank
from headrace.distributed.world import current_world
from headrace.errors import HeadraceError
from headrace.metrics import Metrics
from headrace.models import DCN, DLRM, MMoE
from headrace.models.ranking.base import RankingModel
from headrace.models.ranking.history import HistoryPooling
from headrace.models.ranking.mmoe import Targets
from headrace.recipes.arguments import check_choice, check_counts
from headrace.recipes.ranking.target_rates import RATE
from headrace.recipes.ranking.targets import is_one_label
from headrace.recipes.run import Folder, TrainingRun
from headrace.reporting.results import log_line
from headrace.runtime.device import CPU
from headrace.runtime.memory import budget_for
from headrace.schema import Schema
from headrace.tasks.ranking import check_fits_budget
from headrace.training.randomness import seeded
from headrace.training.trainer import Trainer

_MODELS: dict[str, type[DLRM | DCN]] = {"dlrm": DLRM, "dcn": DCN}
_CHANGES: Sequence[Mapping[str, Any]] = ({"with_rates": False}, {"width": 64})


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


@dataclass(frozen=True)
class _Settings:
    """What the search varies."""

    with_rates: bool = True
    width: int = 16

    @property
    def description(self) -> str:
        return f"embedding dimension {self.width}, {'with' if self.with_rates else 'without'} target rates"

    def columns(self, schema: Schema) -> list[str]:
        return (schema if self.with_rates else schema.excluding_by_tag(RATE)).names


class _Trial(NamedTuple):
    settings: _Settings
    trainer: Trainer
    metrics: Metrics

    @property
    def loss(self) -> float:
        return self.metrics["loss" if "loss" in self.metrics else "logloss"]


def trained_model(
    train: Dataset, valid: Dataset, targets: Targets, options: ModelOptions, run: TrainingRun
) -> tuple[Trainer, Metrics]:
    """The Trainer of a model that is fitted to a workflow's output, and its metrics on `valid`.

    Rows that have target rates are few and hold many ids, and no one model suits all such data. So each of
    a few changes is tried in turn, and kept if it lowers the validation loss.
    """
    model_class, fixed = _model_for(options.model, targets)
    fixed |= {"history": options.history_pooling, "dropout": _dropout(train.num_rows)}

    def check_fits(settings: _Settings) -> None:
        arguments, rows = fixed | {"width": settings.width}, train.select(settings.columns(train.schema))
        _check_fits_budget(model_class, arguments, rows, options.batch_size, options.shard_tables)

    def fitted(settings: _Settings, number: int) -> _Trial:
        columns = settings.columns(train.schema)
        with seeded(options.seed, CPU):
            # A table that is to be sharded may be too large to make whole first.
            module = model_class(
                train.schema.select(columns),
                **fixed,
                width=settings.width,
                table_device="meta" if options.shard_tables else None,
            )
            trainer = Trainer(
                module,
                epochs=options.epochs,
                batch_size=options.batch_size,
                learning_rate=options.learning_rate,
                seed=options.seed,
                device=train.device,
                checkpoint_dir=_folder_of_trial(run.checkpoint_dir, number),
                log_dir=_folder_of_trial(options.log_dir, number),
                shard_tables=options.shard_tables,
            )
        metrics = trainer.fit(train.select(columns), valid=valid.select(columns), resume=run.resume)
        return _Trial(settings, trainer, metrics)

    check_fits(first := _Settings())
    if not (options.search and train.schema.tagged(RATE)):
        return fitted(first, 1)[1:]

    def tried(settings: _Settings, number: int) -> _Trial:
        log_line(f"Trial {number}: {settings.description}.")
        trial = fitted(settings, number)
        log_line(f"Trial {number} has a validation loss of {trial.loss:.5f}.")
        return trial

    log_line(
        f"Searching {1 + len(_CHANGES)} settings on the validation rows. To train only the first, pass "
        "search=False (--no-search)."
    )
    best = tried(first, 1)
    for number, change in enumerate(_CHANGES, 2):
        try:
            check_fits(settings := replace(best.settings, **change))
        except HeadraceError:
            log_line(f"Trial {number} is left out, as it would not fit the memory budget.")
        else:
            best = min(best, tried(settings, number), key=lambda trial: trial.loss)
    log_line(f"The search chose {best.settings.description}.")
    return best.trainer, best.metrics


def _folder_of_trial(folder: Folder | None, number: int) -> Folder | None:
    """Each keeps its own checkpoint, so a resumed search does not repeat the trials that it finished."""
    return folder if folder is None or number == 1 else Path(folder, f"trial-{number}")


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
