"""`headrace train ctr`."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Annotated

from typer import Option

from headrace.cli.display import say, say_table
from headrace.cli.options import (
    Data,
    Device,
    MemoryLimit,
    Names,
    Out,
    Overwrite,
    PresetOption,
    Seed,
    listed,
)
from headrace.errors import HeadraceError

if TYPE_CHECKING:
    from headrace.training.ctr.recipe import Features, Trained

_Count = Annotated[
    int | None, Option(min=1, metavar="N", help="By default it follows from the number of rows.")
]
_HeldOut = Annotated[str | None, Option(metavar="DATA", help="By default a tenth of DATA, from its end.")]


def train_ctr(
    data: Data,
    out: Out,
    label: Annotated[str | None, Option(metavar="COL", help="The column of 0 and 1 to predict.")] = None,
    categorical: Annotated[str | None, Option(metavar="A,B", help="Columns to treat as ids.")] = None,
    continuous: Annotated[str | None, Option(metavar="A,B", help="Columns to treat as quantities.")] = None,
    ignore: Annotated[str | None, Option(metavar="A,B", help="Columns to leave out.")] = None,
    valid: _HeldOut = None,
    test: _HeldOut = None,
    preset: PresetOption = None,
    names: Names = None,
    epochs: _Count = None,
    batch_size: _Count = None,
    seed: Seed = 0,
    device: Device = None,
    memory_limit: MemoryLimit = None,
    overwrite: Overwrite = False,
) -> None:
    """Train a click-through model. The roles of the columns that you do not name are inferred."""
    if label is None and preset is None:
        raise HeadraceError("No label is named. Give the column to predict with --label.")

    from headrace.cli.inputs import Reading, criteo_roles
    from headrace.inference import Recommender
    from headrace.inference.storage import check_destination
    from headrace.training.ctr.recipe import fit_features, train_model
    from headrace.training.ctr.roles import Role, given_roles
    from headrace.training.ctr.splits import Part, split_in_order

    check_destination(out, overwrite=overwrite)
    reading = Reading(names, preset, device, memory_limit)
    raw = reading.open(data)
    named = {
        Role.LABEL: [] if label is None else [label],
        Role.CATEGORICAL: listed(categorical),
        Role.CONTINUOUS: listed(continuous),
        Role.IGNORE: listed(ignore),
    }
    given = given_roles(raw.schema, named, data)
    if preset is not None:
        given = criteo_roles(raw.schema, given, data)
    used = raw.schema.select(name for name in raw.schema.names if given.get(name) != Role.IGNORE)
    splits = split_in_order(
        Part(raw, data), valid=reading.open_held_out(valid, used), test=reading.open_held_out(test, used)
    )

    features = fit_features(splits, given)
    say_features(features)
    say(f"Training on {splits.train.dataset.num_rows:,} rows, on {raw.device}.")
    trained = train_model(splits, features.workflow, epochs=epochs, batch_size=batch_size, seed=seed)
    Recommender(features.workflow, trained.model).save(out, overwrite=overwrite, metrics=trained.metrics)
    say_metrics(trained)
    say(f"Saved to {out}.")


def say_features(features: Features) -> None:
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


def say_metrics(trained: Trained) -> None:
    def shown(value: float) -> str:
        return "undefined" if math.isnan(value) else f"{value:.4f}"

    rows = [
        [part, f"{metrics['rows']:,}", shown(metrics["auc"]), shown(metrics["logloss"])]
        for part, metrics in trained.metrics.items()
    ]
    say_table(["", "rows", "AUC", "log loss"], rows, numbers_from=1)
