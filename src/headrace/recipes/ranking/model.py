"""Which ranking model a run trains, with which defaults, and the small search that chooses among them."""

import math
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from operator import attrgetter
from typing import Any, NamedTuple, get_args

from headrace.dataset import Dataset
from headrace.distributed.ranks import on_every_rank
from headrace.distributed.world import current_world
from headrace.errors import HeadraceError
from headrace.io.remote import Location, as_path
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
from headrace.schema import Tags
from headrace.tasks.hyperparameters import Optimization
from headrace.tasks.ranking import check_fits_budget
from headrace.training.randomness import seeded
from headrace.training.trainer import Trainer

_MODELS: dict[str, type[DLRM | DCN]] = {"dlrm": DLRM, "dcn": DCN}

# With more ids in a row, some have an effect of their own, and the top layers find the products by those.
_MAX_IDS_FOR_PRODUCTS = 12
_WIDE_WIDTH, _WIDE_EPOCHS, _WIDE_TABLE_DECAY = 64, 12, 0.5
# A model that is at its best before this has nothing to gain from a longer fit.
_MIN_EPOCHS_FOR_WIDE = 2
# An effect that only pairs of ids have shows after a plateau near chance, which may outlast the patience.
_AUC_NEAR_CHANCE, _MAX_ROWS_TO_GO_ON = 0.6, 20_000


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
    """What the search varies. A wide model is held back by decay of its table, and runs all its epochs."""

    with_rates: bool = True
    is_wide: bool = False
    stops_early: bool = True

    @property
    def description(self) -> str:
        model = "wide embeddings that decay" if self.is_wide else "the usual embeddings"
        return f"{model}, {'with' if self.with_rates else 'without'} target rates"

    def of(self, rows: Dataset) -> Dataset:
        return rows if self.with_rates else rows.select(rows.schema.excluding_by_tag(RATE).names)


class _Trial(NamedTuple):
    settings: _Settings
    trainer: Trainer
    metrics: Metrics

    @property
    def loss(self) -> float:
        return _loss_in(self.metrics)

    @property
    def is_near_chance(self) -> bool:
        return self.metrics.get("auc", 1) < _AUC_NEAR_CHANCE

    @property
    def best_epoch(self) -> float:
        return min(self.trainer.history, key=_loss_in)["epoch"]


def trained_model(
    train: Dataset, valid: Dataset, targets: Targets, options: ModelOptions, run: TrainingRun
) -> tuple[Trainer, Metrics]:
    """The Trainer of a model that is fitted to a workflow's output, and its metrics on `valid`.

    Rows that have target rates are few and hold many ids, and no one model suits all such data. So two
    changes are tried in turn, and each is kept if it lowers the validation loss.
    """
    model_class, fixed = _model_for(options.model, targets)
    has_few_ids = len(train.schema.tagged(Tags.CATEGORICAL)) <= _MAX_IDS_FOR_PRODUCTS
    usual = {
        "dropout": _dropout(train.num_rows),
        "factorization_machine": has_few_ids and not run.resumes_version_1(),
    }

    def arguments(settings: _Settings) -> dict[str, Any]:
        own = {"width": _WIDE_WIDTH} if settings.is_wide else usual
        return fixed | own | {"history": options.history_pooling}

    def check_fits(settings: _Settings) -> None:
        _check_fits_budget(
            model_class, arguments(settings), settings.of(train), options.batch_size, options.shard_tables
        )

    def fitted(settings: _Settings, number: int) -> _Trial:
        rows, course = settings.of(train), _course(options.epochs, settings)
        with seeded(options.seed, CPU):
            # A table that is to be sharded may be too large to make whole first.
            table_device = "meta" if options.shard_tables else None
            trainer = Trainer(
                model_class(rows.schema, **arguments(settings), table_device=table_device),
                **course,
                batch_size=options.batch_size,
                learning_rate=options.learning_rate,
                seed=options.seed,
                device=train.device,
                checkpoint_dir=_folder_of_trial(run.checkpoint_dir, number),
                log_dir=_folder_of_trial(options.log_dir, number),
                shard_tables=options.shard_tables,
            )
        return _Trial(settings, trainer, trainer.fit(rows, valid=settings.of(valid), resume=run.resume))

    def tried(settings: _Settings, number: int) -> _Trial:
        log_line(f"Trial {number}: {settings.description}.")
        trial = fitted(settings, number)
        log_line(f"Trial {number} has a validation loss of {trial.loss:.5f}.")
        return trial

    check_fits(first := _Settings())
    if not (options.search and train.schema.tagged(RATE)):
        best = fitted(first, 1)
        may_go_on = options.search and usual["factorization_machine"] and train.num_rows < _MAX_ROWS_TO_GO_ON
        if may_go_on and best.is_near_chance and best.trainer.history[-1]["epoch"] != options.epochs:
            log_line(
                "The model is near chance, so it is trained again without early stopping. To keep the first, "
                "pass search=False (--no-search)."
            )
            best = min(best, fitted(_Settings(stops_early=False), 2), key=attrgetter("loss"))
        return best.trainer, best.metrics
    log_line(
        "Searching up to 3 settings on the validation rows. To train only the first, pass search=False "
        "(--no-search)."
    )
    best = min(tried(first, 1), tried(_Settings(with_rates=False), 2), key=attrgetter("loss"))
    if best.best_epoch >= _MIN_EPOCHS_FOR_WIDE or best.is_near_chance:
        try:
            check_fits(wide := replace(best.settings, is_wide=True))
        except HeadraceError:
            log_line("Wide embeddings are not tried, as they would not fit the memory budget.")
        else:
            best = min(best, tried(wide, 3), key=attrgetter("loss"))
    log_line(f"The search chose {best.settings.description}.")
    return best.trainer, best.metrics


def _course(epochs: int | None, settings: _Settings) -> dict[str, Any]:
    """The Trainer's arguments on how long to fit. A falling rate pays off late, so it is not cut short."""
    if not settings.is_wide:
        return {"epochs": epochs, "patience": None if settings.stops_early else sys.maxsize}
    falling = Optimization(schedule="linear", table_decay=_WIDE_TABLE_DECAY)
    return {"epochs": epochs or _WIDE_EPOCHS, "patience": sys.maxsize, "optimization": falling}


def _loss_in(metrics: Metrics) -> float:
    return metrics["loss" if "loss" in metrics else "logloss"]


def _folder_of_trial(folder: Location | None, number: int) -> Any:
    """Each keeps its own checkpoint, so a resumed search does not repeat the trials that it finished."""
    return folder if folder is None or number == 1 else as_path(folder, None) / f"trial-{number}"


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
