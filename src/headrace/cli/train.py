"""`headrace train ctr`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from enum import StrEnum
from pathlib import PurePath
from typing import TYPE_CHECKING, Annotated

from typer import Option

from headrace.cli.display import say, say_metrics, say_table
from headrace.cli.options import (
    Data,
    Device,
    LogDir,
    MemoryLimit,
    Out,
    Overwrite,
    PresetOption,
    Resume,
    Scheduler,
    Seed,
)
from headrace.cli.text_flags import TextFlags, with_text_flags
from headrace.distributed.world import current_world
from headrace.errors import HeadraceError

if TYPE_CHECKING:
    from headrace.recipes.ranking.recipe import RankingFeatures, Trained
    from headrace.training.timings import Timings


class Model(StrEnum):
    DLRM = "dlrm"
    DCN = "dcn"


_Count = Annotated[
    int | None, Option(min=1, metavar="N", help="By default it follows from the number of rows.")
]
_HeldOut = Annotated[str | None, Option(metavar="DATA", help="By default a tenth of DATA, from its end.")]


@with_text_flags
def train_ctr(
    data: Data,
    out: Out,
    text: TextFlags,
    label: Annotated[str | None, Option(metavar="COL", help="The column of 0 and 1 to predict.")] = None,
    categorical: Annotated[str | None, Option(metavar="A,B", help="Columns to treat as ids.")] = None,
    continuous: Annotated[str | None, Option(metavar="A,B", help="Columns to treat as quantities.")] = None,
    ignore: Annotated[str | None, Option(metavar="A,B", help="Columns to leave out.")] = None,
    valid: _HeldOut = None,
    test: _HeldOut = None,
    preset: PresetOption = None,
    model: Annotated[Model, Option(help="DLRM, or DCN-v2.")] = Model.DLRM,
    epochs: _Count = None,
    batch_size: _Count = None,
    learning_rate: Annotated[float | None, Option(metavar="RATE", help="For all but the tables.")] = None,
    seed: Seed = 0,
    device: Device = None,
    memory_limit: MemoryLimit = None,
    scheduler: Scheduler = None,
    shard_tables: Annotated[
        bool,
        Option("--shard-tables", help="Divide the tables among torchrun's ranks, with TorchRec."),
    ] = False,
    log_dir: LogDir = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
) -> None:
    """Train a click-through model. The roles of the columns that you do not name are inferred."""
    if label is None and preset is None:
        raise HeadraceError("No label is named. Give the column to predict with --label.")

    from headrace.cli.inputs import Reading, as_spelled, columns_in, criteo_roles
    from headrace.cli.training_run import TrainingRun
    from headrace.execution.dask.cluster import connected
    from headrace.recipes.ranking.recipe import fit_features, table_budget, train_model
    from headrace.recipes.roles import Role, given_roles
    from headrace.recipes.splits import Split, split_in_order
    from headrace.reporting.features import feature_rates
    from headrace.reporting.report import Report

    with TrainingRun(out, overwrite=overwrite, resume=resume) as run, connected(scheduler) as client:
        reading = Reading(text, preset, device, memory_limit, client)
        raw = reading.open(data)
        run.note_done("Opening the files")
        names = raw.schema.names
        named = {
            Role.LABEL: [] if label is None else [as_spelled(label, names)],
            Role.CATEGORICAL: columns_in(categorical, names),
            Role.CONTINUOUS: columns_in(continuous, names),
            Role.IGNORE: columns_in(ignore, names),
        }
        given = given_roles(raw.schema, named, data)
        if preset is not None:
            given = criteo_roles(raw.schema, given, data)
        raw = reading.with_label(raw, data, next(name for name in given if given[name] == Role.LABEL))
        used = raw.schema.select(name for name in raw.schema.names if given.get(name) != Role.IGNORE)
        splits = split_in_order(
            Split(raw, data), valid=reading.open_held_out(valid, used), test=reading.open_held_out(test, used)
        )

        # A resumed run needs the same vocabularies, whatever memory is free by then.
        budget = run.remembered("budget", table_budget(raw, shard_tables=shard_tables))
        features = fit_features(splits, given, budget=budget)
        run.note_done("Fitting the features")
        say_features(features)
        summary = (
            f"Training on {splits.train.dataset.num_rows:,} rows, on {place_of_training(str(raw.device))}."
        )
        say(summary)
        trained = train_model(
            splits,
            features.workflow,
            kind=model.value,
            epochs=epochs,
            batch_size=batch_size,
            learning_rate=learning_rate,
            seed=seed,
            shard_tables=shard_tables,
            log_dir=log_dir,
            checkpoint_dir=run.checkpoint_dir,
            resume=resume,
        )
        run.note_done("Setting up and testing", trained.timings)
        say_metrics(table := metrics_table(trained, features))
        say_timings(trained.timings)
        rates = feature_rates(trained.model, features.workflow.transform(splits.test.dataset))
        title = f"{model.upper()} on {PurePath(data).name}"
        report = Report(title, summary, table, trained.history, features.roles, rates, run.seconds)
        run.save(features.workflow, trained.model, trained.metrics, report)


def place_of_training(device: str) -> str:
    ranks = current_world().size
    return device if ranks == 1 else f"{ranks} ranks, of which the first is on {device}"


def say_timings(timings: Timings) -> None:
    if timings.rows:
        shares = timings.shares
        say(
            f"The fit took {timings.seconds:,.1f} s: {shares['training']:.0%} training, "
            f"{shares['waiting']:.0%} waiting for data, {shares['validating']:.0%} validating "
            f"and {shares['saving']:.0%} saving."
        )


def say_features(features: RankingFeatures) -> None:
    ids = {column.name: column.cardinality for column in features.workflow.output_schema}
    rows = [
        [
            column.name,
            str(column.dtype),
            column.role,
            column.reason,
            f"{count:,}" if (count := ids.get(column.name)) else "",
        ]
        for column in features.roles
    ]
    say_table(["column", "type", "role", "why", "ids"], rows, numbers_from=4)


def metrics_table(trained: Trained, features: RankingFeatures) -> list[list[str]]:
    def shown(metrics: Mapping[str, float]) -> list[str]:
        return [
            "undefined" if math.isnan(metrics[name]) else f"{metrics[name]:.4f}"
            for name in ("auc", "logloss")
        ]

    table = [["", "", "rows", "AUC", "log loss"]]
    for part, own in trained.metrics.items():
        table.append([part, "model", f"{own['rows']:,}", *shown(own)])
        table.append(["", "constant", "", *shown(features.baseline[part])])
    return table
