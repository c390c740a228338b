"""`train_next_item`: read the events, make and split sessions, train, test beside popularity and save."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import PurePath
from typing import Any

from headrace import ops
from headrace.dataset import Dataset
from headrace.errors import HeadraceError, whole_number
from headrace.inference import Recommender
from headrace.inference.catalogue import Catalogue
from headrace.metrics import Metrics
from headrace.models import NextItem
from headrace.models.item_ids import ItemIds
from headrace.recipes.arguments import (
    Columns,
    check_choice,
    check_counts,
    column_name,
    column_names,
    option,
)
from headrace.recipes.checks import warn_if_files_are_shared
from headrace.recipes.item_table import ItemTableOptions, RawItemTable
from headrace.recipes.next_item.columns import EventColumns
from headrace.recipes.next_item.protocols import fit_and_evaluate, mean_of, popularity_baseline
from headrace.recipes.next_item.sessions import Sessions
from headrace.recipes.next_item.splits import (
    EventSplits,
    TimeSplits,
    split_at_cut,
    split_by_events,
    split_by_time,
)
from headrace.recipes.past import past_of_events
from headrace.recipes.reading import Data, reader_for
from headrace.recipes.roles import ColumnRole, Role, ignored_by_version_1
from headrace.recipes.run import Folder, TrainingRun, log_timings, place_of_training, training_recipe
from headrace.recipes.time_split import Moment, split_at_time
from headrace.recipes.user_table import open_users
from headrace.reporting.report import Report, feature_rates
from headrace.reporting.results import log_line, log_table
from headrace.runtime.device import CPU, DeviceLike
from headrace.runtime.memory import budget_for
from headrace.schema import Schema
from headrace.tasks.next_item import Amount, default_arguments, max_step_events, version_1_arguments
from headrace.training.randomness import seeded
from headrace.training.trainer import Trainer
from headrace.workflow import Workflow

# Each body, and the objective that it was made for.
_BODIES = {
    "transformer": "causal",
    "gru": "causal",
    "gpt2": "causal",
    "bert": "masked",
    "xlnet": "permutation",
}
_OBJECTIVES = ("causal", "masked", "permutation", "replaced")
_MIN_PIECE_EVENTS = 512
_SESSION_MEANS = (0.25, 0.5)
_SHOWN = [f"{name}@{k}" for k in (10, 20) for name in ("hr", "ndcg", "mrr")]


@training_recipe
def train_next_item(
    data: Data,
    *,
    session: str,
    item: str,
    time: Columns = None,
    out: Folder | None = None,
    exclude_seen: bool = False,
    features: Columns = None,
    context: Columns = None,
    items: Data = None,
    users: Data = None,
    user: str | None = None,
    multi_valued: Columns = None,
    text: Columns = None,
    text_model: Folder | None = None,
    categorical: Columns = None,
    continuous: Columns = None,
    ignore: Columns = None,
    valid: Data = None,
    test: Data = None,
    split_at: Moment | None = None,
    window: str | float | None = None,
    model: str = "transformer",
    objective: str | None = None,
    width: int | None = None,
    layers: int | None = None,
    max_length: int | None = None,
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
    """Train a model of each session's next item on one event per row, as `headrace train next-item` does.

    The arguments are that command's flags. The result's `metrics` are those on the validation and test
    events, beside a popularity baseline's. Under torchrun every rank must call it.

    >>> import pyarrow as pa
    >>> steps = [(visit, step) for visit in range(60) for step in range(6)]
    >>> events = pa.Table.from_pylist([{"visit": v, "page": (v + t) % 10, "time": t} for v, t in steps])
    >>> recommender = train_next_item(events, session="visit", item="page", time="time", epochs=8)
    >>> visit = pa.table({"visit": [0, 0], "page": [3, 4], "time": [0, 1]})
    >>> recommender.predict(visit, top_k=1)["items"].to_pylist()
    [[5]]

    Args:
        data: A file, folder, glob or URL, a list of those, a frame or a Dataset. So are `items`, `users`,
            `valid` and `test`. By default the last two are the last events of each session of `data`.
        user: The column by which `users` is joined. By default, `session`.
        split_at: Train on the events before this `time`, and test on the sessions that end from then on.
        out: The folder to save to. Without it nothing is written.
        text_options: How to read text files: `sep`, `dtypes` and the others that Dataset takes.
    """
    roles = {Role.CATEGORICAL: categorical, Role.CONTINUOUS: continuous, Role.IGNORE: ignore}
    named = {role: column_names(role, names) for role, names in roles.items()}
    of_table = ItemTableOptions.of(items, multi_valued, text, text_model)
    columns = EventColumns(
        column_name("session", session),
        column_name("item", item),
        column_names("time", time),
        column_names("features", features),
        column_names("context", context),
        user=None if user is None else column_name("user", user),
    )
    if user is not None and users is None:
        raise HeadraceError(
            f"{option('user')} is the key of a table of users. Give it with {option('users')}."
        )
    if window is not None and (valid is not None or test is not None):
        raise HeadraceError(
            f"{option('window')} tests on the later windows of the data. "
            f"Leave out {option('valid')} and {option('test')}."
        )
    if items is None and users is None and named[Role.IGNORE]:
        raise HeadraceError(
            f"{option('ignore')} names columns of an item table or a user table. Give one with "
            f"{option('items')} or {option('users')}."
        )
    check_choice("model", model, list(_BODIES))
    check_choice("objective", objective, (None, *_OBJECTIVES))
    sizes = {"width": width, "layers": layers, "max_length": max_length}
    check_counts(epochs=epochs, batch_size=batch_size, **sizes)
    seed = whole_number("seed", seed, minimum=0)

    with (
        TrainingRun(out, overwrite=overwrite, resume=resume) as run,
        reader_for(
            [data, valid, test, items, users],
            text_options,
            named=list(chain(columns.names, of_table.names, *named.values())),
            device=device,
            memory_limit=memory_limit,
            scheduler=scheduler,
            as_version_1=run.resumes_version_1(),
        ) as reader,
    ):
        raw = reader.open_split("data", data)
        run.note_done("Opening the files")
        columns = columns.spelled_as_in(raw.dataset.schema)
        columns.check(raw.dataset.schema, raw.origin)
        run.resolve(**{name: each for name, each in vars(columns).items() if name != "roles"})
        used, place = raw.dataset.schema.select(columns.names), raw.dataset.device
        table = of_table.open(reader, used[columns.item])
        of_items = Schema() if table is None else table.features
        taken = [*columns.names, *of_items.names, "items", "scores"]
        of_users = open_users(reader, users, used[columns.user or columns.session], taken)
        of_items = Schema([*of_items, *(() if of_users is None else of_users.features)])
        columns = columns.with_roles(named, used, of_items)
        if (is_old := run.resumes_version_1()) and table is not None:
            unread = dict.fromkeys(ignored_by_version_1(table.stored), Role.IGNORE)
            columns = replace(columns, roles={**unread, **columns.roles})
        reader.check_dtypes([*raw.dataset.schema.names, *of_items.names], raw.origin)
        held_out = reader.open_held_out(raw, used, valid=valid, test=test)
        warn_if_files_are_shared(raw, held_out)
        splits: EventSplits | TimeSplits
        past = raw
        if split_at is not None:
            first = next(iter(columns.time), None)
            past, _, cut = split_at_time(raw, first, split_at, valid=valid, test=test, window=window)
            splits = split_at_cut(raw, past, cut, columns, items=table, users=of_users)
        elif window is None:
            splits = split_by_events(
                raw, columns, **held_out, items=table, users=of_users, resumes_version_1=is_old
            )
        else:
            splits = split_by_time(
                raw, columns, str(window), items=table, users=of_users, resumes_version_1=is_old
            )
        run.training_rows = past.dataset.select(columns.names)
        # A resumed run needs the same width, whatever memory is free by then.
        budget = run.remembered("budget", budget_for(place, raw.dataset.memory_limit).device)
        chosen: dict[str, Any] = {
            "body": model,
            "objective": objective or _BODIES[model],
            "exclude_seen": exclude_seen,
        }
        # A table that is to be sharded may be too large to make whole first.
        chosen |= sizes | {"table_device": "meta" if shard_tables else None}
        for_tables = budget * run.shards(shard_tables=shard_tables)
        built = _build_model(
            splits, chosen, budget=for_tables, items=table, seed=seed, resumes_version_1=is_old
        )
        run.note_done("Making sessions and fitting the features")
        if rows := [[each.name, str(each.dtype), each.role, each.reason] for each in built.roles]:
            log_table([["feature", "type", "role", "why"], *rows])
        log_line(summary := _summary_of(built, place_of_training(place)))

        with seeded(seed, CPU):  # It draws the tables that it shards.
            trainer = Trainer(
                built.model,
                epochs=epochs,
                batch_size=batch_size,
                learning_rate=learning_rate,
                seed=seed,
                device=place,
                checkpoint_dir=run.checkpoint_dir,
                log_dir=log_dir,
                shard_tables=shard_tables,
            )
        to_train = splits.training if is_old else _in_pieces(splits, built, budget)
        metrics = _train_and_test(splits, to_train, trainer, resume=resume, resumes_version_1=is_old)
        log_table(shown := _metrics_table(metrics), numbers_from=2)
        if window is None:
            run.note_done("Setting up and testing", trainer.timings)
            log_timings(trainer.timings)
        else:
            run.note_done("Training and testing")

        def report() -> Report:
            rates = feature_rates(built.model, splits.test)
            own = ColumnRole(columns.item, used[columns.item].dtype, Role.CATEGORICAL, "the item")
            title = f"Next items in {PurePath(raw.origin).name}"
            return Report(title, summary, shown, trainer.history, [own, *built.roles], rates, run.seconds)

        complete = Workflow(columns.names >> ops.Filter(columns.are_present())).transform(past.dataset)
        run.parts |= past_of_events(splits.features.workflow, complete, time=next(iter(columns.time), None))
        return run.finish(splits.features.workflow, built.model, metrics, report, built.catalogue)


@dataclass(frozen=True)
class _Built:
    """An untrained model, and the roles of the columns beside the item."""

    model: NextItem
    roles: list[ColumnRole]
    amount: Amount
    catalogue: Catalogue | None


def _build_model(
    splits: EventSplits | TimeSplits,
    chosen: Mapping[str, Any],
    *,
    budget: int,
    items: RawItemTable | None,
    seed: int,
    resumes_version_1: bool,
) -> _Built:
    """`chosen` has arguments of NextItem, to lay over those that suit the data. None leaves one as it is."""
    features = splits.features
    parts = splits.training
    schema, item = features.workflow.output_schema, features.columns.item
    amount = Amount(
        sum(part.num_rows for part in parts), features.events, len(ItemIds(features.workflow, item))
    )
    if resumes_version_1:
        arguments = version_1_arguments(amount, parts[0].device, budget)
    else:
        arguments = default_arguments(amount, parts[0].device, budget, exclude_seen=chosen["exclude_seen"])
    arguments |= {name: value for name, value in chosen.items() if value is not None}
    if amount.events == amount.sessions:
        raise HeadraceError(
            "Once the held-out events are taken, no training session has two events, so there is nothing "
            f"to learn. Give longer sessions, or hold out other files with {option('valid')} and "
            f"{option('test')}."
        )
    table, roles, catalogue = None, features.roles, None
    if items is not None:
        table, item_roles, catalogue = items.encode(
            features.workflow, item, features.columns.roles, parts[0].device
        )
        roles = [*roles, *item_roles]
    with seeded(seed, CPU):
        model = NextItem(schema.select(features.inputs), item=item, item_table=table, **arguments)
    return _Built(model, roles, amount, catalogue)


def _in_pieces(splits: EventSplits | TimeSplits, built: _Built, budget: int) -> list[Dataset]:
    """The training sessions, with any that is too long for one step within `budget` cut into short ones."""
    piece = max(_MIN_PIECE_EVENTS, 2 * built.model.config.max_length)
    longest = max(2 * piece, max_step_events(budget))
    if built.amount.events <= longest:
        return splits.training
    lists = splits.features.columns.lists
    return [Sessions(each, lists).in_pieces(longest=longest, piece=piece).dataset for each in splits.training]


def _train_and_test(
    splits: EventSplits | TimeSplits,
    training: list[Dataset],
    trainer: Trainer,
    *,
    resume: bool,
    resumes_version_1: bool,
) -> dict[str, Any]:
    """What metrics.json holds. Of windows, the last is "test", and "valid" is the mean of those before it."""
    if isinstance(splits, EventSplits):
        valid = trainer.fit(training[0], valid=splits.valid, resume=resume)
        if not resumes_version_1:
            valid = _choose_session_mean(trainer, splits.valid, valid)
        parts = {"valid": splits.valid, "test": splits.test}
        popularity = {name: popularity_baseline(trainer, part) for name, part in parts.items()}
        return {"valid": valid, "test": trainer.evaluate(splits.test), "popularity": popularity}

    def summary(windows: list[dict[str, float]]) -> dict[str, Any]:
        each = dict(zip(list(splits.windows)[1:], windows, strict=True))
        return {
            "valid": mean_of(windows[:-1]),
            "test": windows[-1],
            "mean": mean_of(windows),
            "windows": each,
        }

    results = fit_and_evaluate(
        trainer, zip(training, list(splits.windows.values())[1:], strict=True), resume=resume
    )
    return summary(results.windows) | {"popularity": summary(results.popularity)}


def _choose_session_mean(trainer: Trainer, sessions: Dataset, best: Metrics) -> Metrics:
    """Raise the head's `session_mean` while that does better on `sessions`, and give the metrics then.

    It cannot be learnt with the weights, which do best without it on the sessions that they have memorised.
    """
    model = trainer.model
    assert isinstance(model, NextItem)
    for share in _SESSION_MEANS:
        config = model.config
        model.config = replace(
            config, heads=(replace(config.item_head, session_mean=share), *config.label_heads)
        )
        metrics = trainer.evaluate(sessions)
        if metrics["ndcg@10"] <= best["ndcg@10"]:
            model.config = config
            break
        best = metrics
    return best


def _summary_of(built: _Built, device: str) -> str:
    amount, config = built.amount, built.model.config
    return (
        f"Training on {amount.events:,} events in {amount.sessions:,} sessions, on {device}. "
        f"The model is a {config.objective} {config.body} of width {config.width} and depth {config.layers}, "
        f"for {amount.items:,} items."
    )


def _metrics_table(metrics: Mapping[str, Any]) -> list[list[str]]:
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
