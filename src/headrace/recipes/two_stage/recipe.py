"""`train_two_stage`: read the events, fit the sources and the ranker, measure them, and save."""

import re
from collections.abc import Mapping
from datetime import timedelta
from itertools import chain
from pathlib import PurePath
from typing import Any

import pyarrow as pa

from headrace.errors import HeadraceError, whole_number
from headrace.inference import Recommender
from headrace.models.retrieval.baseline import positive_or_none
from headrace.models.two_stage.model import RETRIEVAL_MODELS, TwoStage
from headrace.models.two_stage.sources import SOURCES
from headrace.ops.temporal.durations import as_python, duration, in_units
from headrace.ops.text_times import ISO_TIME
from headrace.recipes.arguments import (
    Columns,
    as_spelled,
    check_choice,
    check_counts,
    column_name,
    column_names,
    option,
)
from headrace.recipes.checks import check_times, warn_if_files_are_shared
from headrace.recipes.evaluate.top_k import measure_top_k
from headrace.recipes.item_table import ItemTableOptions
from headrace.recipes.past import past_of_events
from headrace.recipes.reading import Data, Reader, reader_for
from headrace.recipes.retrieval.recipe import metrics_table
from headrace.recipes.roles import ColumnRole, Role, given_roles
from headrace.recipes.run import Folder, TrainingRun, place_of_training, training_recipe
from headrace.recipes.splits import Split
from headrace.recipes.time_split import Moment, split_at_time
from headrace.recipes.two_stage.columns import TwoStageColumns, UserSegments
from headrace.reporting.report import Report
from headrace.reporting.results import log_line, log_table
from headrace.runtime.device import CPU, DeviceLike, device_scope
from headrace.schema import ColumnSchema, Schema
from headrace.table.dtypes import is_text
from headrace.tasks.two_stage.fit import RANKER, FitSummary, fit_two_stage
from headrace.tasks.two_stage.log import EventLog
from headrace.tasks.two_stage.ranker_training import RankerSettings
from headrace.training.parallel.sharding import warn_of_no_tables
from headrace.training.randomness import seeded


@training_recipe
def train_two_stage(
    data: Data,
    *,
    user: str,
    item: str,
    time: str,
    label: Columns = None,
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
    retrieval: str | None = None,
    horizon: str | float | None = None,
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
    """Train a ranker over candidates from several sources, as `headrace train two-stage` does.

    The arguments are that command's flags. Under torchrun every rank must call it.

    >>> events = pa.table({"who": [1, 2] * 3, "what": ["tea", "milk"] * 3, "day": [0, 0, 1, 1, 2, 2]})
    >>> recommender = train_two_stage(events, user="who", item="what", time="day", epochs=1)
    >>> recommender.predict([{"who": 99, "what": "milk", "day": 2}], top_k=1)["items"].to_pylist()
    [['milk']]

    Args:
        data: A file, folder, glob or URL, a list of those, a frame or a Dataset. So are `items`, `users`,
            `valid` and `test`. The last two hold later events, which are only measured on.
        split_at: Train on the events before this `time`, and test on the others.
        out: The folder to save to. Without it nothing is written.
        text_options: How to read text files: `sep`, `dtypes` and the others that Dataset takes.
    """
    roles = {Role.CATEGORICAL: categorical, Role.CONTINUOUS: continuous, Role.IGNORE: ignore}
    named = {role: column_names(role, names) for role, names in roles.items()}
    of_items = ItemTableOptions.of(items, multi_valued, text, text_model)
    user, item, time = column_name("user", user), column_name("item", item), column_name("time", time)
    columns = TwoStageColumns(user, item, time, column_names("label", label))
    if items is None and users is None and (flags := [name for name, own in named.items() if own]):
        raise HeadraceError(
            f"{option(flags[0])} names columns of a table. Give {option('items')} or {option('users')}."
        )
    if log_dir is not None:
        raise HeadraceError(f"A two-stage fit has no curves to log. Leave out {option('log_dir')}.")
    if shard_tables:
        warn_of_no_tables(TwoStage)
    check_choice("retrieval", retrieval, [None, *RETRIEVAL_MODELS])
    check_counts(epochs=epochs, batch_size=batch_size)
    seed = whole_number("seed", seed, minimum=0)
    settings = RankerSettings(
        epochs, batch_size, positive_or_none(option("learning_rate"), learning_rate), seed
    )
    if isinstance(horizon, str) and re.fullmatch(r"\d+(\.\d*)?", horizon):
        horizon = float(horizon)
    span = None if horizon is None else duration(option("horizon"), horizon)

    with (
        TrainingRun(out, overwrite=overwrite, resume=resume) as run,
        reader_for(
            [data, valid, test, items, users],
            text_options,
            device=device,
            memory_limit=memory_limit,
            scheduler=scheduler,
            named=[*columns.names, *of_items.names, *chain(*named.values())],
        ) as reader,
    ):
        raw = reader.open_split("data", data)
        columns = columns.spelled_as_in(raw)
        past = raw = _with_numbers(reader, raw, data, columns)
        run.note_done("Opening the files")
        run.resolve(user=columns.user, item=columns.item, time=columns.time, label=list(columns.labels))
        read = raw.dataset.schema.select(columns.names)
        held_out = reader.open_held_out(raw, read, valid=valid, test=test)
        warn_if_files_are_shared(raw, held_out)
        if split_at is not None:
            columns.check_values(raw)  # A bad row has its number in the input only before the cut is made.
            past, held_out["test"], _ = split_at_time(raw, columns.time, split_at, valid=valid, test=test)
        run.training_rows = events = columns.complete_events(past)
        columns.check_labels(events, past.origin)
        targets = {part: columns.targets(rows) for part, rows in held_out.items()}

        item_rows = of_items.open(reader, read[columns.item])
        user_rows = ItemTableOptions(users, (), (), of_each="user").open(reader, read[columns.user])
        tables = [Schema() if each is None else each.features for each in (item_rows, user_rows)]
        features = Schema({each.name: each for each in chain(*tables)}.values())
        reader.check_dtypes([*raw.dataset.schema.names, *features.names], raw.origin)
        spelled = {role: as_spelled(names, features.names) for role, names in named.items()}
        given = given_roles(features, spelled, f"{option('items')} or {option('users')}")
        segments = None if user_rows is None else UserSegments.of(user_rows, given, events)
        workflow, place = columns.workflow(segments).fit(events), events.device
        item_table, item_roles, catalogue = None, list[ColumnRole](), None
        if item_rows is not None:
            workflow = item_rows.with_ids(workflow, columns.item)
            item_table, item_roles, catalogue = item_rows.encode(workflow, columns.item, given, place)
        feature_roles = [*item_roles, *(segments.roles if segments else ())]
        if rows := [[each.name, str(each.dtype), each.role, each.reason] for each in feature_roles]:
            log_table([["feature", "type", "role", "why"], *rows])
        histories = workflow.transform(events)
        if histories.num_rows == events.num_rows:
            raise HeadraceError(
                f"No user of {past.origin} has two events to train on, so there is nothing to learn. "
                f"Check that {option('user')} names the right column."
            )
        run.note_done("Grouping the events")

        size = f"{events.num_rows:,} events of {histories.num_rows:,} users"
        log_line(summary := f"Training the two-stage model on {size}, on {place_of_training(place)}.")
        with device_scope(place), seeded(seed, CPU):
            model = TwoStage(
                workflow.output_schema,
                time=columns.time,
                item=columns.item,
                labels=columns.labels,
                segments=segments.names if segments else (),
                item_table=item_table,
                retrieval=retrieval,
                horizon=None if span is None else in_units(option("horizon"), span, read[columns.time]),
                exclude_seen=exclude_seen,
                seed=seed,
            ).to(place)
            log = EventLog(model.timed, histories, seed)
            fit = fit_two_stage(model, log, settings, tests="test" not in targets)
        log_line(choices := _choices(model, fit, read[columns.time]))
        run.note_done("Training")

        metrics = _by_model(fit.metrics, without=targets)
        for part, later in targets.items():
            metrics[part] = measure_top_k(Recommender(workflow, model, catalogue=catalogue), events, later)
        run.note_done("Testing")
        log_table(shown := metrics_table(RANKER, metrics, SOURCES), numbers_from=2)
        run.parts |= past_of_events(workflow, events, time=columns.time)

        def report() -> Report:
            title = f"Recommendations for {PurePath(raw.origin).name}"
            return Report(title, f"{summary} {choices}", shown, [], feature_roles, {}, run.seconds)

        return run.finish(workflow, model, metrics, report, catalogue)


def _with_numbers(reader: Reader, raw: Split, data: Data, columns: TwoStageColumns) -> Split:
    """`raw`, opened again if its times are text or its labels are words."""
    raw = reader.with_boolean_labels(raw, data, columns.labels)
    if not is_text(raw.dataset.schema[columns.time].dtype):
        return raw
    check_times(raw, columns.time)
    first = str(
        columns.complete_events(raw).select([columns.time]).slice(0, 1).to_arrow()[columns.time][0].as_py()
    )
    if (written := re.fullmatch(ISO_TIME, first)) and written["dash"] != "-":
        raise HeadraceError(
            f"{option('time')} names {columns.time!r}, whose {first!r:.60} in {raw.origin} cannot be read "
            "as a time. Store it as numbers or timestamps, or write every value like 2024-05-09 13:00:00."
        )
    dtype = pa.timestamp("us", "UTC" if written and written["zone"] else None) if written else pa.float64()
    like = Schema([ColumnSchema(columns.time, dtype), *raw.dataset.schema.select(columns.labels)])
    return reader.open_split("data", data, like=like)


def _by_model(parts: Mapping[str, Mapping[str, Any]], without: Mapping[str, object]) -> dict[str, Any]:
    """As metrics.json has them: the model's by part, and each source's under its name."""
    metrics: dict[str, Any] = {}
    for part, own in parts.items():
        for name, figures in own.items() if part not in without else ():
            (metrics if name == RANKER else metrics.setdefault(name, {}))[part] = figures
    return metrics


def _choices(model: TwoStage, fit: FitSummary, time: ColumnSchema) -> str:
    horizon: object = as_python(float(model.counts.horizon), time.dtype)
    if isinstance(horizon, timedelta) and horizon.days:
        horizon = f"{horizon / timedelta(days=1):.1f} days"
    text = f"It retrieves by {model.retrieval.title}, and learnt from {fit.periods} periods of {horizon}."
    if fit.is_sampled:
        text += " The ranker and the retrieval model saw a sample of the users, which fits the memory budget."
    if fit.trust < 1:
        how = "is blended with" if fit.trust else "gives way to"
        text += f" After validation the ranker {how} the best single source, {fit.source}."
    return text
