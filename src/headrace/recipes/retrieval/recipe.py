"""`train_retrieval`: read the events, hold some out, train, measure beside the baselines, and save."""

from collections.abc import Iterable, Mapping
from functools import partial
from itertools import chain
from pathlib import PurePath
from typing import Any

import torch

from headrace.dataset import Dataset
from headrace.errors import HeadraceError, whole_number
from headrace.inference import Recommender
from headrace.models.retrieval.histories import HistoryColumns
from headrace.models.retrieval.two_tower import TwoTower, checked_temperature
from headrace.recipes.arguments import (
    Columns,
    as_spelled,
    check_choice,
    check_counts,
    column_name,
    column_names,
    option,
)
from headrace.recipes.checks import warn_if_files_are_shared
from headrace.recipes.item_table import ItemTableOptions
from headrace.recipes.past import past_of_events
from headrace.recipes.reading import Data, reader_for
from headrace.recipes.retrieval.events import UserEventColumns
from headrace.recipes.retrieval.fits import TwoTowerFits, fit_named_baseline
from headrace.recipes.retrieval.splits import RetrievalSplits
from headrace.recipes.roles import ColumnRole, Role, given_roles
from headrace.recipes.run import Folder, TrainingRun, place_of_training, training_recipe
from headrace.recipes.time_split import Moment, split_at_time
from headrace.recipes.user_table import UserContext, open_users
from headrace.reporting.report import Report, feature_rates
from headrace.reporting.results import log_line, log_table
from headrace.runtime.device import CPU, DeviceLike
from headrace.runtime.launch import join_ranks
from headrace.runtime.memory import budget_for
from headrace.runtime.progress import progress
from headrace.schema import Schema, Tags
from headrace.tasks.baselines import BASELINES, is_cheap
from headrace.tasks.retrieval import WITHOUT_HISTORY
from headrace.tasks.two_tower import HistoryCounts, default_arguments
from headrace.training.parallel.sharding import shard, warn_of_no_tables
from headrace.training.randomness import seeded

_TWO_TOWER = "two-tower"
_SHOWN = [f"{name}@{k}" for k in (10, 20) for name in ("recall", "ndcg")]
_RECENCY = 0.5
# Up to here, a fit takes well under a minute.
_MAX_EVENTS_TO_FIT_AGAIN = {"cpu": 300_000, "cuda": 5_000_000}


@training_recipe
def train_retrieval(
    data: Data,
    *,
    user: str,
    item: str,
    time: str | None = None,
    weight: str | None = None,
    out: Folder | None = None,
    exclude_seen: bool = False,
    items: Data = None,
    users: Data = None,
    multi_valued: Columns = None,
    text: Columns = None,
    text_model: Folder | None = None,
    categorical: Columns = None,
    continuous: Columns = None,
    ignore: Columns = None,
    valid: Data = None,
    test: Data = None,
    split_at: Moment | None = None,
    model: str = "two-tower",
    width: int | None = None,
    temperature: float | None = None,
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
    """Train a model of the best items for each user on one event per row, as `headrace train retrieval` does.

    The arguments are that command's flags. The result's `metrics` are those on the validation and test
    events, beside the baselines'. Under torchrun every rank must call it.

    >>> import pyarrow as pa
    >>> kits = [["tent", "stove", "torch"], ["pen", "ink", "paper"]]
    >>> events = pa.Table.from_pylist([{"who": n, "what": what} for n in range(60) for what in kits[n % 2]])
    >>> recommender = train_retrieval(events, user="who", item="what", exclude_seen=True, epochs=5)
    >>> recommender.predict(pa.table({"who": [99, 99], "what": ["pen", "ink"]}), top_k=1)["items"].to_pylist()
    [['paper']]

    Args:
        data: A file, folder, glob or URL, a list of those, a frame or a Dataset. So are `items`, `users`,
            `valid` and `test`. The last two hold further events of the same users, and by default are
            part of `data`.
        split_at: Train on the events before this `time`, and test on the others.
        out: The folder to save to. Without it nothing is written.
        text_options: How to read text files: `sep`, `dtypes` and the others that Dataset takes.
    """
    roles = {Role.CATEGORICAL: categorical, Role.CONTINUOUS: continuous, Role.IGNORE: ignore}
    named = {role: column_names(role, names) for role, names in roles.items()}
    of_table = ItemTableOptions.of(items, multi_valued, text, text_model)
    columns = UserEventColumns(
        column_name("user", user),
        column_name("item", item),
        None if time is None else column_name("time", time),
        None if weight is None else column_name("weight", weight),
    )
    if items is None and users is None and (flags := [name for name, own in named.items() if own]):
        raise HeadraceError(
            f"{option(flags[0])} names columns of an item table or a user table. Give one with "
            f"{option('items')} or {option('users')}."
        )
    check_choice("model", model, [_TWO_TOWER, *BASELINES])
    check_counts(width=width, epochs=epochs, batch_size=batch_size)
    if temperature is not None:
        checked_temperature(temperature)
    sizes = {"width": width, "temperature": temperature, "epochs": epochs, "batch_size": batch_size}
    for name, value in (
        sizes
        | {"learning_rate": learning_rate, "log_dir": log_dir, "text": of_table.text or None, "users": users}
    ).items():
        if value is not None and model != _TWO_TOWER:
            raise HeadraceError(f"{option(name)} is for the two-tower model, and not {model}. Leave it out.")
    seed = whole_number("seed", seed, minimum=0)

    with (
        TrainingRun(out, overwrite=overwrite, resume=resume) as run,
        reader_for(
            [data, valid, test, items, users],
            text_options,
            device=device,
            memory_limit=memory_limit,
            scheduler=scheduler,
            named=[*columns.names, *of_table.names, *chain(*named.values())],
        ) as reader,
    ):
        raw = reader.open_split("data", data)
        run.note_done("Opening the files")
        columns = columns.spelled_as_in(raw.dataset.schema)
        run.resolve(**vars(columns))
        past, later = raw, {}
        if split_at is not None:
            past, later["test"], _ = split_at_time(raw, columns.time, split_at, valid=valid, test=test)
        run.training_rows = events = columns.complete_events(past)
        place, keys = events.device, events.schema.select([columns.user, columns.item])
        table = of_table.open(reader, keys[columns.item])
        features = Schema() if table is None else table.features
        of_users = open_users(
            reader, users, keys[columns.user], [*columns.names, *features.names, "items", "scores"]
        )
        features = Schema([*features, *(() if of_users is None else of_users.features)])
        reader.check_dtypes([*raw.dataset.schema.names, *features.names], raw.origin)
        spelled = {role: as_spelled(names, features.names) for role, names in named.items()}
        given = given_roles(features, spelled, f"{option('items')} or {option('users')}")
        held_out = reader.open_held_out(raw, keys, valid=valid, test=test)
        warn_if_files_are_shared(raw, held_out)
        held_out |= later

        context = None if of_users is None else UserContext.of(of_users, given, events)
        workflow = columns.histories_workflow(context).fit(events)
        item_table, item_roles, catalogue = None, list[ColumnRole](), None
        if table is not None:
            workflow = table.with_ids(workflow, columns.item)
            if model == _TWO_TOWER:
                item_table, item_roles, catalogue = table.encode(workflow, columns.item, given, place)
            else:
                catalogue = table.catalogue_for_filters()
        item_roles += [] if context is None else context.roles
        splits = RetrievalSplits.of(
            workflow, events, columns, held_out, seed=seed, exclude_seen=exclude_seen, users=context
        )
        read = HistoryColumns.of(workflow.output_schema, columns.item, columns.weight)
        counts = HistoryCounts.of(splits.train.rows, read)
        if counts.events == counts.users and model != "popularity":
            raise HeadraceError(
                f"No user of {past.origin} has two events to train on, so there is nothing to learn. "
                f"Check that {option('user')} names the right column."
            )
        run.note_done("Grouping and dividing the events")
        if rows := [[each.name, str(each.dtype), each.role, each.reason] for each in item_roles]:
            log_table([["feature", "type", "role", "why"], *rows])
        log_line(
            summary := f"Training the {model} model on {counts.events:,} events of {counts.users:,} users "
            f"and {read.cardinality - read.first_item:,} items, on {place_of_training(place)}. "
            f"{splits.description}"
        )
        if model == _TWO_TOWER:
            # A resumed run needs the same width, whatever memory is free by then.
            budget = run.remembered("budget", budget_for(place, events.memory_limit).device)
            budget *= run.shards(shard_tables=shard_tables)
            arguments = default_arguments(counts, place, budget, exclude_seen=exclude_seen)
            arguments |= {"width": width or arguments["width"], "recency": _RECENCY if columns.time else 0}
            first = arguments.pop("temperature")
            log_line(f"It has the width {arguments['width']} and a {arguments['softmax']} softmax.")
            given_users, shard_on = (
                workflow.output_schema.tagged(Tags.CONTEXT),
                place if shard_tables else None,
            )
            build = partial(_two_tower, read, given_users, item_table, arguments, seed, shard_on)
            fitted = TwoTowerFits(build, splits, run, seed, epochs, batch_size, learning_rate, log_dir).fit(
                temperature or first,
                tries_others=temperature is None and counts.events <= _MAX_EVENTS_TO_FIT_AGAIN[place.type],
            )
        else:
            if shard_tables:
                warn_of_no_tables(BASELINES[model])
            fitted = fit_named_baseline(model, splits, exclude_seen=exclude_seen, is_kept=True)
            run.note_done("Training and testing")
        metrics = fitted.metrics | _cheap_baselines(model, splits, counts, exclude_seen=exclude_seen)
        run.note_done("The baselines")
        log_table(shown := metrics_table(model, metrics, BASELINES), numbers_from=2)

        def report() -> Report:
            tested = splits.held_out.get("test")
            rates = {} if tested is None else feature_rates(fitted.model, tested.as_histories(columns))
            own = ColumnRole(columns.item, keys[columns.item].dtype, Role.CATEGORICAL, "the item")
            title = f"Recommendations for {PurePath(raw.origin).name}"
            return Report(title, summary, shown, fitted.history, [own, *item_roles], rates, run.seconds)

        run.parts |= past_of_events(workflow, events, time=columns.time, whole=model != _TWO_TOWER)
        return run.finish(workflow, fitted.model, metrics, report, catalogue)


def _two_tower(
    read: HistoryColumns,
    context: Schema,
    item_table: Dataset | None,
    arguments: Mapping[str, Any],
    seed: int,
    shard_on: torch.device | None,
    temperature: float,
) -> TwoTower:
    """With `shard_on`, its tables are divided among the ranks, and are never whole."""
    with seeded(seed, CPU):
        columns = {
            "item": read.item,
            "weight": read.weight,
            "item_table": item_table,
            "context": context.names,
            "table_device": shard_on and "meta",
        }
        model = TwoTower(
            Schema([*read.schema, *context]), temperature=temperature, **{**columns, **arguments}
        )
        if shard_on is not None:
            shard(model, join_ranks(shard_on))
        return model


def _cheap_baselines(
    chosen: str, splits: RetrievalSplits, counts: HistoryCounts, *, exclude_seen: bool
) -> dict[str, Any]:
    """By name, the metrics of the other baselines that take little time and memory."""
    rows, found = splits.train.rows, {}
    size = counts.users, counts.events, int(counts.popularity.count_nonzero()), rows.device, rows.memory_limit
    for name in BASELINES:
        if name == chosen or not splits.held_out:
            continue
        if not is_cheap(name, *size):
            log_line(
                f"The baseline {name} is left out, as it would take long. To try it, use {option('model')}."
            )
            continue
        try:
            with progress(f"The baseline {name}", rows.num_rows):
                fitted = fit_named_baseline(name, splits, exclude_seen=exclude_seen, is_kept=False)
            found[name] = fitted.metrics
        except HeadraceError as error:  # The model is trained by now, and must not be lost for a comparison.
            log_line(f"The baseline {name} is left out: {error}")
    return found


def metrics_table(model: str, metrics: Mapping[str, Any], others: Iterable[str]) -> list[list[str]]:
    models = {model: metrics} | {name: metrics[name] for name in others if name in metrics}
    rows = [["", "", "users", *(each.upper().replace("RECALL", "Recall") for each in _SHOWN)]]
    for part in ("valid", "test"):
        for suffix, label in (("", part), (WITHOUT_HISTORY, f"{part}, without history")):
            if users := metrics.get(part, {}).get(f"rows{suffix}"):
                for name, own in ((name, own) for name, own in models.items() if part in own):
                    figures = [f"{own[part][each + suffix]:.4f}" for each in _SHOWN]
                    rows.append(
                        [label, name, f"{users:,}", *figures] if name == model else ["", name, "", *figures]
                    )
    return rows
