"""`train_retrieval`: read the events, hold some out, train, measure beside the baselines, and save."""

from collections.abc import Mapping
from itertools import chain
from pathlib import PurePath
from typing import Any

from headrace.dataset import Dataset
from headrace.errors import HeadraceError, whole_number
from headrace.inference import Recommender
from headrace.models.catalogue import Catalogue
from headrace.models.retrieval.histories import HistoryColumns
from headrace.models.retrieval.two_tower import TwoTower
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
from headrace.recipes.next_item.features import add_catalogue
from headrace.recipes.next_item.item_table import RawItemTable
from headrace.recipes.reading import Data, reader_for
from headrace.recipes.retrieval.events import UserEventColumns
from headrace.recipes.retrieval.fits import fit_two_tower
from headrace.recipes.retrieval.splits import RetrievalSplits
from headrace.recipes.roles import ColumnRole, Role, given_roles
from headrace.recipes.run import Folder, TrainingRun, place_of_training, same_on_every_rank
from headrace.reporting.report import Report, feature_rates
from headrace.reporting.results import log_line, log_table
from headrace.runtime.device import CPU, DeviceLike
from headrace.runtime.memory import budget_for
from headrace.schema import Schema
from headrace.tasks.retrieval import WITHOUT_HISTORY
from headrace.tasks.two_tower import HistoryCounts, default_arguments
from headrace.training.randomness import seeded

MODELS = ("two-tower",)
_SHOWN = [f"{name}@{k}" for k in (10, 20) for name in ("recall", "ndcg")]
_RECENCY = 0.5


@same_on_every_rank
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
    multi_valued: Columns = None,
    categorical: Columns = None,
    continuous: Columns = None,
    ignore: Columns = None,
    valid: Data = None,
    test: Data = None,
    model: str = "two-tower",
    width: int | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    seed: int = 0,
    device: DeviceLike = None,
    memory_limit: int | str | None = None,
    scheduler: str | None = None,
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
        data: A file, folder, glob or URL, a list of those, a frame or a Dataset. So are `items`, `valid`
            and `test`. The last two hold further events of the same users, and by default are part of `data`.
        out: The folder to save to. Without it nothing is written.
        text_options: How to read text files: `sep`, `dtypes` and the others that Dataset takes.
    """
    roles = {Role.CATEGORICAL: categorical, Role.CONTINUOUS: continuous, Role.IGNORE: ignore}
    named = {role: column_names(role, names) for role, names in roles.items()}
    to_split = column_names("multi_valued", multi_valued)
    columns = UserEventColumns(
        column_name("user", user),
        column_name("item", item),
        None if time is None else column_name("time", time),
        None if weight is None else column_name("weight", weight),
    )
    if items is None and (
        flags := [name for name, own in (named | {"multi_valued": to_split}).items() if own]
    ):
        raise HeadraceError(
            f"{option(flags[0])} names columns of an item table. Give it with {option('items')}."
        )
    check_choice("model", model, MODELS)
    check_counts(width=width, epochs=epochs, batch_size=batch_size)
    seed = whole_number("seed", seed, minimum=0)

    with (
        TrainingRun(out, overwrite=overwrite, resume=resume) as run,
        reader_for(
            [data, valid, test, items],
            text_options,
            device=device,
            memory_limit=memory_limit,
            scheduler=scheduler,
            named=[*columns.names, *to_split, *chain(*named.values())],
        ) as reader,
    ):
        raw = reader.open_split("data", data)
        run.note_done("Opening the files")
        columns = columns.spelled_as_in(raw.dataset.schema)
        events = columns.complete_events(raw)
        place, keys = events.device, events.schema.select([columns.user, columns.item])
        table = None if items is None else RawItemTable.open(reader, items, keys[columns.item], to_split)
        features = Schema() if table is None else table.features
        reader.check_dtypes([*raw.dataset.schema.names, *features.names], raw.origin)
        spelled = {role: as_spelled(names, features.names) for role, names in named.items()}
        given = given_roles(features, spelled, option("items"))
        held_out = reader.open_held_out(raw, keys, valid=valid, test=test)
        warn_if_files_are_shared(raw, held_out)

        workflow = columns.histories_workflow().fit(events)
        item_table, item_roles = None, list[ColumnRole]()
        if table is not None:
            add_catalogue(workflow, Dataset(table.rows.select([columns.item]), device=place), columns.item)
            item_table, item_roles = table.encoded(Catalogue(workflow, columns.item), given)
        splits = RetrievalSplits.of(workflow, events, columns, held_out, seed=seed, exclude_seen=exclude_seen)
        schema = workflow.output_schema.select(columns.lists).excluding_by_name(columns.time or [])
        counts = HistoryCounts.of(splits.train.rows, HistoryColumns.of(schema, columns.item, columns.weight))
        if counts.events == counts.users:
            raise HeadraceError(
                f"No user of {raw.origin} has two events to train on, so there is nothing to learn. "
                f"Check that {option('user')} names the right column."
            )
        # A resumed run needs the same width, whatever memory is free by then.
        budget = run.remembered("budget", budget_for(place, raw.dataset.memory_limit).device)
        arguments = default_arguments(counts, place, budget, exclude_seen=exclude_seen)
        arguments |= {"width": width or arguments["width"], "recency": _RECENCY if columns.time else 0}
        with seeded(seed, CPU):
            module = TwoTower(
                schema, item=columns.item, weight=columns.weight, item_table=item_table, **arguments
            )
        run.note_done("Grouping and dividing the events")
        if item_roles:
            rows = [[each.name, str(each.dtype), each.role, each.reason] for each in item_roles]
            log_table([["feature", "type", "role", "why"], *rows])
        log_line(
            summary := f"Training on {counts.events:,} events of {counts.users:,} users, on "
            f"{place_of_training(place)}. The model has two towers of width {module.config.width} and a "
            f"{module.config.softmax} softmax, for {len(Catalogue(workflow, columns.item)):,} items. "
            f"{splits.description}"
        )

        settings = {"batch_size": batch_size, "learning_rate": learning_rate, "seed": seed, "device": place}
        if module.config.softmax == "sampled":
            settings["table_learning_rate"] = learning_rate and 3 * learning_rate
        fitted = fit_two_tower(module, splits, run, settings, epochs=epochs, log_dir=log_dir)
        metrics = fitted.metrics
        log_table(shown := _metrics_table(model, metrics), numbers_from=2)

        def report() -> Report:
            rates = feature_rates(module, splits.whole.rows)
            own = ColumnRole(columns.item, keys[columns.item].dtype, Role.CATEGORICAL, "the item")
            title = f"Recommendations for {PurePath(raw.origin).name}"
            return Report(title, summary, shown, fitted.history, [own, *item_roles], rates, run.seconds)

        return run.finish(workflow, module, metrics, report)


def _metrics_table(model: str, metrics: Mapping[str, Any]) -> list[list[str]]:
    models = {model: metrics} | {name: metrics[name] for name in MODELS if name in metrics}
    rows = [["", "", "users", *map(str.upper, _SHOWN)]]
    for part in ("valid", "test"):
        for suffix, label in (("", part), (WITHOUT_HISTORY, f"{part}, without history")):
            if users := metrics.get(part, {}).get(f"rows{suffix}"):
                for name, own in models.items():
                    figures = [f"{own[part][each + suffix]:.4f}" for each in _SHOWN]
                    rows.append(
                        [label, name, f"{users:,}", *figures] if name == model else ["", name, "", *figures]
                    )
    return rows
