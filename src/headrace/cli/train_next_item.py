"""`headrace train next-item`."""

from __future__ import annotations

from collections.abc import Mapping
from enum import StrEnum
from pathlib import PurePath
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from headrace.cli.display import say, say_metrics, say_table
from headrace.cli.options import (
    Data,
    Device,
    LogDir,
    MemoryLimit,
    Out,
    Overwrite,
    Resume,
    Scheduler,
    Seed,
)
from headrace.cli.text_flags import TextFlags, with_text_flags
from headrace.cli.train import place_of_training, say_timings
from headrace.errors import HeadraceError

if TYPE_CHECKING:
    from headrace.cli.inputs import Reading
    from headrace.recipes.next_item.item_table import RawItemTable
    from headrace.recipes.next_item.recipe import Built
    from headrace.schema import ColumnSchema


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


@with_text_flags
def train_next_item(
    data: Data,
    out: Out,
    text: TextFlags,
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

    from headrace.cli.inputs import Reading, as_spelled, columns_in
    from headrace.cli.training_run import TrainingRun
    from headrace.execution.dask.cluster import connected
    from headrace.recipes.next_item.columns import EventColumns
    from headrace.recipes.next_item.recipe import build_model, train_model
    from headrace.recipes.next_item.splits import EventSplits, TimeSplits, split_by_events, split_by_time
    from headrace.recipes.roles import ColumnRole, Role
    from headrace.recipes.splits import Split
    from headrace.reporting.features import feature_rates
    from headrace.reporting.report import Report
    from headrace.runtime.memory import budget_for
    from headrace.schema import Schema
    from headrace.training.trainer import Trainer

    with TrainingRun(out, overwrite=overwrite, resume=resume) as run, connected(scheduler) as client:
        reading = Reading(text, None, device, memory_limit, client)
        raw = reading.open(data)
        run.note_done("Opening the files")
        names = raw.schema.names
        times, of_events, of_sessions = (columns_in(each, names) for each in (time, features, context))
        columns = EventColumns(
            as_spelled(session, names), as_spelled(item, names), times, of_events, of_sessions
        )
        columns.check(raw.schema, data)
        used = raw.schema.select(columns.names)
        table = None if items is None else _item_table(reading, items, used[columns.item], multi_valued)
        of_items = Schema() if table is None else table.features
        named = {Role.CATEGORICAL: categorical, Role.CONTINUOUS: continuous, Role.IGNORE: ignore}
        roles = {role: columns_in(each, [*names, *of_items.names]) for role, each in named.items()}
        columns = columns.with_roles(roles, used, of_items)

        splits: EventSplits | TimeSplits
        if window is None:
            held_out = {
                "valid": reading.open_held_out(valid, used),
                "test": reading.open_held_out(test, used),
            }
            splits = split_by_events(Split(raw, data), columns, **held_out)
        else:
            splits = split_by_time(Split(raw, data), columns, window)
        chosen = {
            "body": model.value,
            "objective": objective and objective.value,
            "exclude_seen": exclude_seen,
        }
        sizes = {"width": width, "layers": layers, "max_length": max_length}
        # A resumed run needs the same width, whatever memory is free by then.
        budget = run.remembered("budget", budget_for(raw.device, raw.memory_limit).device)
        built = build_model(splits, chosen | sizes, budget=budget, items=table, seed=seed)
        run.note_done("Making sessions and fitting the features")
        if built.roles:
            rows = [[column.name, str(column.dtype), column.role, column.reason] for column in built.roles]
            say_table(["feature", "type", "role", "why"], rows)
        say(summary := summary_of(built, place_of_training(str(raw.device))))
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
        fit = trainer.timings if window is None else None
        run.note_done("Setting up and testing" if window is None else "Training and testing", fit)
        say_metrics(shown := metrics_table(metrics))
        if fit is not None:
            say_timings(fit)
        tested = splits.test if isinstance(splits, EventSplits) else list(splits.windows.values())[-1]
        rates = feature_rates(built.model, tested)
        all_roles = [
            ColumnRole(columns.item, used[columns.item].dtype, Role.CATEGORICAL, "the item"),
            *built.roles,
        ]
        title = f"Next items in {PurePath(data).name}"
        report = Report(title, summary, shown, trainer.history, all_roles, rates, run.seconds)
        run.save(splits.features.workflow, built.model, metrics, report)


def _item_table(reading: Reading, path: str, item: ColumnSchema, multi_valued: str | None) -> RawItemTable:
    """It is read here, with its own header, and its ids in the type of the events' ids."""
    from dataclasses import replace

    from headrace.cli.inputs import as_spelled, columns_in
    from headrace.recipes.next_item.item_table import RawItemTable
    from headrace.schema import Schema

    own = replace(reading, text=reading.text | dict.fromkeys(("names", "sep", "skip_lines")), client=None)
    names = own.open(path).schema.names
    key = as_spelled(item.name, names)
    dataset = own.open(path, like=Schema([replace(item, name=key)]))
    table = RawItemTable.read(dataset, key, path, multi_valued=columns_in(multi_valued, names))
    return replace(table, rows=table.rows.rename_columns({key: item.name}), item=item.name)


def summary_of(built: Built, device: str) -> str:
    amount, config = built.amount, built.model.config
    return (
        f"Training on {amount.events:,} events in {amount.sessions:,} sessions, on {device}. "
        f"The model is a {config.objective} {config.body} of width {config.width} and depth {config.layers}, "
        f"for {amount.items:,} items."
    )


def metrics_table(metrics: Mapping[str, Any]) -> list[list[str]]:
    def parts(own: Mapping[str, Any]) -> dict[str, Any]:
        return {
            **own.get("windows", {}),
            **{name: own[name] for name in ("mean", "valid", "test") if name in own},
        }

    baseline, rows = parts(metrics["popularity"]), []
    for part, own in parts(metrics).items():
        rows.append([part, "model", f"{own['rows']:,}", *(f"{own[name]:.4f}" for name in _SHOWN)])
        rows.append(["", "popularity", "", *(f"{baseline[part][name]:.4f}" for name in _SHOWN)])
    return [["", "", "rows", *map(str.upper, _SHOWN)], *rows]
