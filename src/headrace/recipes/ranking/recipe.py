"""`train_ranking`: read the data, choose and fit the features, train, test and save."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import PurePath
from typing import Any

from headrace.dataset import Dataset
from headrace.distributed.ranks import on_every_rank
from headrace.distributed.world import current_world
from headrace.errors import HeadraceError, unknown_column, whole_number
from headrace.inference import Recommender
from headrace.metrics import Metrics
from headrace.models import DCN, DLRM
from headrace.recipes.arguments import Columns, as_spelled, check_choice, check_counts, column_names, option
from headrace.recipes.checks import (
    check_magnitudes,
    warn_if_files_are_shared,
    warn_if_not_in_order_of_time,
    warn_of_surprising_roles,
    warn_of_unused,
)
from headrace.recipes.features import SAMPLE_ROWS
from headrace.recipes.ranking.features import default_workflow
from headrace.recipes.reading import Data, Reader, criteo_roles, reader_for
from headrace.recipes.roles import (
    ColumnRole,
    Role,
    assign_roles,
    check_has_features,
    given_roles,
    ignored_by_version_1,
)
from headrace.recipes.run import Folder, TrainingRun, log_timings, place_of_training, same_on_every_rank
from headrace.recipes.splits import Split, Splits, split_in_order
from headrace.reporting.report import Report, feature_rates
from headrace.reporting.results import log_line, log_table
from headrace.runtime.device import CPU, DeviceLike
from headrace.runtime.memory import budget_for
from headrace.schema import Schema
from headrace.tasks.ranking import check_fits_budget, count_positives
from headrace.training.randomness import seeded
from headrace.training.trainer import Trainer
from headrace.workflow import Workflow

_MODELS: dict[str, type[DLRM | DCN]] = {"dlrm": DLRM, "dcn": DCN}


@same_on_every_rank
def train_ranking(
    data: Data,
    *,
    label: Columns = None,
    out: Folder | None = None,
    categorical: Columns = None,
    continuous: Columns = None,
    ignore: Columns = None,
    valid: Data = None,
    test: Data = None,
    preset: str | None = None,
    model: str = "dlrm",
    epochs: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    seed: int = 0,
    device: DeviceLike = None,
    memory_limit: int | str | None = None,
    scheduler: str | None = None,
    shard_tables: bool = False,
    log_dir: Folder | None = None,
    resume: bool = False,
    overwrite: bool = False,
    **text_options: Any,
) -> Recommender:
    """Train a model of the probability that a row's `label` is 1, as `headrace train ranking` does.

    The arguments are that command's flags. Columns whose role is not named have it inferred. The result's
    `metrics` are those on the validation and test rows. Under torchrun every rank must call it.

    >>> import pyarrow as pa
    >>> logs = pa.table({"shop": ["north", "south"] * 100, "click": [1, 0] * 100})
    >>> recommender = train_ranking(logs, label="click")
    >>> recommender.metrics["test"]["auc"]
    1.0
    >>> recommender.predict(pa.table({"shop": ["north"]}))["score"][0].as_py() > 0.5
    True

    Args:
        data: A file, folder, glob or URL, a list of those, a frame or a Dataset. So are `valid` and `test`,
            each of which is by default a tenth of `data`, from its end.
        out: The folder to save to. Without it nothing is written.
        text_options: How to read text files: `sep`, `dtypes` and the others that Dataset takes.
    """
    roles = {
        Role.LABEL: label,
        Role.CATEGORICAL: categorical,
        Role.CONTINUOUS: continuous,
        Role.IGNORE: ignore,
    }
    named = {role: column_names(role, names) for role, names in roles.items()}
    if not named[Role.LABEL] and preset is None:
        raise HeadraceError(f"No label is named. Give the column to predict with {option('label')}.")
    check_choice("model", model, list(_MODELS))
    check_counts(epochs=epochs, batch_size=batch_size)
    seed = whole_number("seed", seed, minimum=0)

    with (
        TrainingRun(out, overwrite=overwrite, resume=resume) as run,
        reader_for(
            [data, valid, test],
            text_options,
            named=list(chain(*named.values())),
            preset=preset,
            device=device,
            memory_limit=memory_limit,
            scheduler=scheduler,
            as_version_1=run.resumes_version_1(),
        ) as reader,
    ):
        raw, given = _open_labelled(reader, data, named)
        if run.resumes_version_1():
            given = dict.fromkeys(ignored_by_version_1(raw.dataset.schema), Role.IGNORE) | given
        run.note_done("Opening the files")
        used = Schema(column for column in raw.dataset.schema if given.get(column.name) != Role.IGNORE)
        held_out = reader.open_held_out(raw, used, valid=valid, test=test)
        warn_if_files_are_shared(raw, held_out)
        splits = split_in_order(raw, **held_out)
        # A resumed run needs the same vocabularies, whatever memory is free by then.
        budget = run.remembered("budget", _table_budget(raw.dataset, shard_tables=shard_tables))
        features = _fit_features(raw.dataset, splits, given, budget)
        run.note_done("Fitting the features")
        _log_features(features)

        train_rows, valid_rows, test_rows = (features.workflow.transform(part.dataset) for part in splits)
        _check_fits_budget(_MODELS[model], train_rows, batch_size, shard_tables=shard_tables)
        summary = f"Training on {train_rows.num_rows:,} rows, on {place_of_training(train_rows.device)}."
        log_line(summary)
        with seeded(seed, CPU):
            # A table that is to be sharded may be too large to make whole first.
            module = _MODELS[model](
                train_rows.schema,
                dropout=_dropout(train_rows.num_rows),
                table_device="meta" if shard_tables else None,
            )
            trainer = Trainer(
                module,
                epochs=epochs,
                batch_size=batch_size,
                learning_rate=learning_rate,
                seed=seed,
                device=train_rows.device,
                checkpoint_dir=run.checkpoint_dir,
                log_dir=log_dir,
                shard_tables=shard_tables,
            )
        metrics = {
            "valid": trainer.fit(train_rows, valid=valid_rows, resume=resume),
            "test": trainer.evaluate(test_rows),
        }
        run.note_done("Setting up and testing", trainer.timings)
        log_table(table := _metrics_table(metrics, features.baseline), numbers_from=2)
        log_timings(trainer.timings)

        def report() -> Report:
            title = f"{model.upper()} on {PurePath(raw.origin).name}"
            rates = feature_rates(module, test_rows)
            return Report(title, summary, table, trainer.history, features.roles, rates, run.seconds)

        return run.finish(features.workflow, module, metrics, report)


@dataclass(frozen=True)
class _RankingFeatures:
    """What was decided about the raw columns, and the workflow fitted on the training rows."""

    roles: list[ColumnRole]
    workflow: Workflow
    baseline: dict[str, Metrics]
    """The metrics of giving every row the training rows' share of positives."""


def _open_labelled(
    reader: Reader, data: Data, named: Mapping[Role, list[str]]
) -> tuple[Split, dict[str, Role]]:
    """The rows, and the roles that the caller or the preset gives to their columns."""
    raw = reader.open_split("data", data)
    schema = raw.dataset.schema
    reader.check_dtypes(schema.names, raw.origin)
    named = {**named, Role.LABEL: [each for name in named[Role.LABEL] for each in _labels_in(name, schema)]}
    given = given_roles(
        schema, {role: as_spelled(names, schema.names) for role, names in named.items()}, raw.origin
    )
    if reader.preset is not None:
        chosen, given = given, criteo_roles(schema, given, raw.origin)
        extras = [name for name, role in given.items() if role == Role.IGNORE and name not in chosen]
        warn_of_unused([f"{name!r} (not part of the preset)" for name in extras])
    labels = [name for name, role in given.items() if role == Role.LABEL]
    if len(labels) > 1:
        raise HeadraceError(
            f"{option('label')} names {', '.join(map(repr, labels))}, but several labels are not "
            f"supported yet. Keep one, and name the others in {option('ignore')}: as features they would "
            "give it away."
        )
    return reader.with_boolean_label(raw, data, labels[0]), given


def _labels_in(name: str, schema: Schema) -> list[str]:
    """A comma separates several labels, unless it is part of a column's name."""
    parts = [part.strip() for part in name.split(",") if part.strip()]
    return parts if parts and as_spelled([name], schema.names)[0] not in schema else [name]


def _fit_features(raw: Dataset, splits: Splits, given: Mapping[str, Role], budget: int) -> _RankingFeatures:
    """Check everything that could fail later, then fit the default workflow on the training rows."""
    train = splits.train.dataset
    (label,) = (name for name, role in given.items() if role == Role.LABEL)
    sample = train.select([name for name in train.schema.names if given.get(name) != Role.IGNORE]).head(
        SAMPLE_ROWS
    )
    roles = assign_roles(train.schema, given, sample)
    check_has_features(roles)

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

    for part in splits:
        check_magnitudes(part, roles, lambda name: f"name the column in {option('ignore')}")
    warn_of_surprising_roles(roles, given, raw, sample)
    warn_if_not_in_order_of_time(splits)

    workflow = default_workflow(roles, sample, rows=train.num_rows, budget=budget).fit(train)
    baseline = {
        name: _of_constant(positives / train.num_rows, own, getattr(splits, name).dataset.num_rows)
        for name, own in zip(("valid", "test"), held_out, strict=True)
    }
    return _RankingFeatures(roles, workflow, baseline)


def _table_budget(train: Dataset, *, shard_tables: bool) -> int:
    """The bytes by which to size the vocabularies."""
    budget = budget_for(train.device, train.memory_limit).smallest
    return budget * current_world().size if shard_tables else budget


def _check_fits_budget(
    model_class: type[DLRM | DCN], train: Dataset, batch_size: int | None, *, shard_tables: bool
) -> None:
    budget = budget_for(train.device, train.memory_limit).device
    own_rows = batch_size and -(-batch_size // current_world().size)
    on_every_rank(
        lambda: check_fits_budget(
            model_class, train.schema, budget, batch_size=own_rows, counts_table=not shard_tables
        )
    )


def _of_constant(probability: float, positives: int, rows: int) -> Metrics:
    loss = -(positives * math.log(probability) + (rows - positives) * math.log1p(-probability)) / rows
    return {"rows": rows, "auc": 0.5 if 0 < positives < rows else math.nan, "logloss": loss}


def _dropout(rows: int) -> float:
    """It helps while the model could memorise its data: 0.3 up to ten thousand rows, none from a million."""
    return round(min(0.3, max(0.0, 0.15 * (6 - math.log10(rows)))), 2)


def _log_features(features: _RankingFeatures) -> None:
    ids = {
        column.name: f"{column.cardinality:,}"
        for column in features.workflow.output_schema
        if column.cardinality
    }
    rows = [
        [each.name, str(each.dtype), each.role, each.reason, ids.get(each.name, "")]
        for each in features.roles
    ]
    log_table([["column", "type", "role", "why", "ids"], *rows], numbers_from=4)


def _metrics_table(metrics: Mapping[str, Metrics], baseline: Mapping[str, Metrics]) -> list[list[str]]:
    def shown(own: Metrics) -> list[str]:
        return ["undefined" if math.isnan(own[name]) else f"{own[name]:.4f}" for name in ("auc", "logloss")]

    table = [["", "", "rows", "AUC", "log loss"]]
    for part, own in metrics.items():
        table.append([part, "model", f"{own['rows']:,}", *shown(own)])
        table.append(["", "constant", "", *shown(baseline[part])])
    return table
