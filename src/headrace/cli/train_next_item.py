"""`headrace train next-item`."""

from __future__ import annotations

from collections.abc import Mapping
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from headrace.cli.display import say, say_table
from headrace.cli.options import (
    Data,
    Device,
    LogDir,
    MemoryLimit,
    Names,
    Out,
    Overwrite,
    Resume,
    Scheduler,
    Seed,
    listed,
)
from headrace.cli.train import place_of_training, say_timings
from headrace.errors import HeadraceError

if TYPE_CHECKING:
    from headrace.cli.inputs import Reading
    from headrace.schema import Schema
    from headrace.training.next_item.item_table import ItemTable
    from headrace.training.next_item.recipe import Built


class Body(StrEnum):
    TRANSFORMER = "transformer"
    GRU = "gru"
    GPT2 = "gpt2"
    BERT = "bert"
    XLNET = "xlnet"


class Objective(StrEnum):
    CAUSAL = "causal"
    MASKED = "masked"
    PERMUTATION = "permutation"
    REPLACED = "replaced"


_SHOWN = [f"{name}@{k}" for k in (10, 20) for name in ("hr", "ndcg", "mrr")]

_Count = Annotated[int | None, Option(min=1, metavar="N", help="By default it follows from the data.")]
_HeldOut = Annotated[
    str | None, Option(metavar="DATA", help="Other sessions, whose last item is to be predicted.")
]


def _columns(meaning: str) -> Any:
    return Option(metavar="A,B", help=meaning)


def train_next_item(
    data: Data,
    out: Out,
    session: Annotated[str, Option(metavar="COL", help="The session or user of each event.")],
    item: Annotated[str, Option(metavar="COL", help="The item of each event.")],
    time: Annotated[
        str | None, Option(metavar="COL", help="Orders a session, or several as A,B. By default, file order.")
    ] = None,
    exclude_seen: Annotated[
        bool, Option("--exclude-seen", help="Never recommend an item that the session already has.")
    ] = False,
    features: Annotated[str | None, _columns("Other columns that describe each event.")] = None,
    context: Annotated[str | None, _columns("Columns that describe a whole session.")] = None,
    items: Annotated[
        str | None, Option(metavar="DATA", help="A row of features for each item, with the --item column.")
    ] = None,
    multi_valued: Annotated[str | None, _columns("Columns of --items that hold text such as a|b.")] = None,
    categorical: Annotated[str | None, _columns("Features to treat as ids.")] = None,
    continuous: Annotated[str | None, _columns("Features to treat as quantities.")] = None,
    ignore: Annotated[str | None, _columns("Columns of --items to leave out.")] = None,
    valid: _HeldOut = None,
    test: _HeldOut = None,
    window: Annotated[
        str | None, Option(metavar="LENGTH", help="Such as 1d: train on each window and test on the next.")
    ] = None,
    model: Annotated[Body, Option(help="The body. The last three need transformers.")] = Body.TRANSFORMER,
    objective: Annotated[Objective | None, Option(help="By default the one that suits --model.")] = None,
    width: _Count = None,
    layers: _Count = None,
    max_length: _Count = None,
    epochs: _Count = None,
    batch_size: _Count = None,
    learning_rate: Annotated[float | None, Option(metavar="RATE", help="By default 0.002.")] = None,
    seed: Seed = 0,
    names: Names = None,
    device: Device = None,
    memory_limit: MemoryLimit = None,
    scheduler: Scheduler = None,
    log_dir: LogDir = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
) -> None:
    """Train a model of each session's next item, from one event per row."""
    if window is not None and (valid is not None or test is not None):
        raise HeadraceError("--window tests on the later windows of DATA. Leave out --valid and --test.")
    if items is None and (multi_valued or ignore):
        raise HeadraceError(
            "--multi-valued and --ignore name columns of an item table. Give it with --items."
        )

    from headrace.cli.inputs import Reading
    from headrace.cli.training_run import TrainingRun
    from headrace.execution.cluster.local import connected
    from headrace.inference import Recommender
    from headrace.runtime.memory import budget_for
    from headrace.schema import Schema
    from headrace.training.ctr.roles import Role
    from headrace.training.ctr.splits import Part
    from headrace.training.next_item.columns import EventColumns
    from headrace.training.next_item.recipe import build_model, train_model
    from headrace.training.next_item.splits import EventSplits, TimeSplits, split_by_events, split_by_time
    from headrace.training.trainer import Trainer

    with TrainingRun(out, overwrite=overwrite, resume=resume) as run, connected(scheduler) as client:
        reading = Reading(names, None, device, memory_limit, client)
        raw = reading.open(data)
        columns = EventColumns(session, item, listed(time), listed(features), listed(context))
        columns.check(raw.schema, data)
        used = raw.schema.select(columns.names)
        table = None if items is None else _item_table(reading, items, used, item, listed(multi_valued))
        named = {Role.CATEGORICAL: categorical, Role.CONTINUOUS: continuous, Role.IGNORE: ignore}
        roles = {role: listed(each) for role, each in named.items()}
        columns = columns.with_roles(roles, used, Schema() if table is None else table.features)

        splits: EventSplits | TimeSplits
        if window is None:
            held_out = {
                "valid": reading.open_held_out(valid, used),
                "test": reading.open_held_out(test, used),
            }
            splits = split_by_events(Part(raw, data), columns, **held_out)
        else:
            splits = split_by_time(Part(raw, data), columns, window)
        chosen = {
            "body": model.value,
            "objective": objective and objective.value,
            "exclude_seen": exclude_seen,
        }
        sizes = {"width": width, "layers": layers, "max_length": max_length}
        # A resumed run needs the same width, whatever memory is free by then.
        budget = run.remembered("budget", budget_for(raw.device, raw.memory_limit).device)
        built = build_model(splits, chosen | sizes, budget=budget, items=table, seed=seed)
        say_model(built, place_of_training(str(raw.device)))
        trainer = Trainer(
            built.model,
            epochs=epochs,
            batch_size=batch_size,
            learning_rate=learning_rate,
            seed=seed,
            device=raw.device,
            checkpoint_dir=run.checkpoint_dir,
            log_dir=log_dir,
        )
        metrics = train_model(splits, trainer, resume=run.resume)
        run.save(Recommender(splits.features.workflow, built.model), metrics)
    say_metrics(metrics)
    if window is None:
        say_timings(trainer.timings)
    say(f"Saved to {out}.")


def _item_table(reading: Reading, path: str, events: Schema, item: str, multi_valued: list[str]) -> ItemTable:
    """It is read here, with its own header, and its ids in the type of the events' ids."""
    from dataclasses import replace

    from headrace.training.next_item.item_table import ItemTable

    dataset = replace(reading, names=None, client=None).open(path, like=events.select([item]))
    return ItemTable.read(dataset, item, path, multi_valued=multi_valued)


def say_model(built: Built, device: str) -> None:
    if built.roles:
        rows = [[column.name, str(column.dtype), column.role, column.reason] for column in built.roles]
        say_table(["feature", "type", "role", "why"], rows)
    amount, config = built.amount, built.model.config
    say(f"Training on {amount.events:,} events in {amount.sessions:,} sessions, on {device}.")
    say(
        f"The model is a {config.objective} {config.body} of width {config.width} and depth {config.layers}, "
        f"for {amount.items:,} items."
    )


def say_metrics(metrics: Mapping[str, Any]) -> None:
    def parts(own: Mapping[str, Any]) -> dict[str, Any]:
        return {
            **own.get("windows", {}),
            **{name: own[name] for name in ("mean", "valid", "test") if name in own},
        }

    baseline, rows = parts(metrics["popularity"]), []
    for part, own in parts(metrics).items():
        rows.append([part, "model", f"{own['rows']:,}", *(f"{own[name]:.4f}" for name in _SHOWN)])
        rows.append(["", "popularity", "", *(f"{baseline[part][name]:.4f}" for name in _SHOWN)])
    say_table(["", "", "rows", *map(str.upper, _SHOWN)], rows, numbers_from=2)
