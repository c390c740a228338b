"""`train_ranking`: read the data, choose and fit the features, train, test and save."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import PurePath
from typing import Any

import pyarrow as pa

from headrace.dataset import Dataset
from headrace.distributed.ranks import on_every_rank
from headrace.distributed.world import current_world
from headrace.errors import HeadraceError, unknown_column, whole_number
from headrace.inference import Recommender
from headrace.metrics.ranking import ByGroup
from headrace.models import DCN, DLRM, MMoE
from headrace.models.ranking.base import RankingModel
from headrace.models.ranking.mmoe import Targets
from headrace.recipes.arguments import (
    Columns,
    as_spelled,
    check_choice,
    check_counts,
    column_name,
    column_names,
    option,
)
from headrace.recipes.checks import (
    check_magnitudes,
    warn_if_files_are_shared,
    warn_if_not_in_order_of_time,
    warn_of_surprising_roles,
    warn_of_unused,
)
from headrace.recipes.features import SAMPLE_ROWS
from headrace.recipes.ranking.features import GROUP, TARGET_ROLES, default_workflow
from headrace.recipes.ranking.targets import Baseline, checked_baseline, is_one_label, metrics_table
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
from headrace.tasks.ranking import check_fits_budget
from headrace.training.randomness import seeded
from headrace.training.trainer import Trainer
from headrace.workflow import Workflow

_MODELS: dict[str, type[DLRM | DCN]] = {"dlrm": DLRM, "dcn": DCN}


@same_on_every_rank
def train_ranking(
    data: Data,
    *,
    label: Columns = None,
    regression: Columns = None,
    weight: str | None = None,
    group: str | None = None,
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
    `metrics` are those on the validation and test rows. Under torchrun every rank must call it. With
    several labels, a `regression` target or a `weight`, the model is an `hr.models.MMoE`.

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
        Role.REGRESSION: regression,
        Role.WEIGHT: None if weight is None else column_name("weight", weight),
        Role.CATEGORICAL: categorical,
        Role.CONTINUOUS: continuous,
        Role.IGNORE: ignore,
    }
    named = {role: column_names(role, names) for role, names in roles.items()}
    group = None if group is None else column_name("group", group)
    if not named[Role.LABEL] and not named[Role.REGRESSION] and preset is None:
        raise HeadraceError(f"No label is named. Give the column to predict with {option('label')}.")
    check_choice("model", model, list(_MODELS))
    check_counts(epochs=epochs, batch_size=batch_size)
    seed = whole_number("seed", seed, minimum=0)

    with (
        TrainingRun(out, overwrite=overwrite, resume=resume) as run,
        reader_for(
            [data, valid, test],
            text_options,
            named=[*chain(*named.values()), *filter(None, [group])],
            preset=preset,
            device=device,
            memory_limit=memory_limit,
            scheduler=scheduler,
            as_version_1=run.resumes_version_1(),
        ) as reader,
    ):
        raw, given, targets = _open_labelled(reader, data, named)
        group = group and _group_column(group, raw, given)
        if is_old := run.resumes_version_1():
            given = dict.fromkeys(ignored_by_version_1(raw.dataset.schema), Role.IGNORE) | given
        run.note_done("Opening the files")
        used = Schema(
            each for each in raw.dataset.schema if given.get(each.name) != Role.IGNORE or each.name == group
        )
        held_out = reader.open_held_out(raw, used, valid=valid, test=test)
        warn_if_files_are_shared(raw, held_out)
        splits = split_in_order(raw, **held_out)
        # A resumed run needs the same vocabularies, whatever memory is free by then.
        budget = run.remembered("budget", _table_budget(raw.dataset, shard_tables=shard_tables))
        features = _fit_features(raw.dataset, splits, given, targets, group, budget, with_bins=not is_old)
        run.note_done("Fitting the features")
        _log_features(features)

        train_rows, valid_rows, test_rows = (features.workflow.transform(part.dataset) for part in splits)
        model_class, arguments = _model_for(model, targets)
        columns = Schema(each for each in train_rows.schema if group is None or each.name != GROUP)
        _check_fits_budget(model_class, arguments, train_rows.select(columns.names), batch_size, shard_tables)
        summary = f"Training on {train_rows.num_rows:,} rows, on {place_of_training(train_rows.device)}."
        log_line(summary)
        with seeded(seed, CPU):
            # A table that is to be sharded may be too large to make whole first.
            module = model_class(
                columns,
                **arguments,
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
        metrics = {"valid": trainer.fit(train_rows, valid=valid_rows, resume=resume)}
        evaluation = None if group is None else ByGroup(GROUP)
        if evaluation is not None:
            metrics["valid"] = trainer.evaluate(valid_rows, evaluation=evaluation)
        metrics["test"] = trainer.evaluate(test_rows, evaluation=evaluation)
        run.note_done("Setting up and testing", trainer.timings)
        log_table(table := metrics_table(metrics, features.baseline, targets), numbers_from=2)
        log_timings(trainer.timings)

        def report() -> Report:
            title = f"{model_class.__name__} on {PurePath(raw.origin).name}"
            rates = feature_rates(module, test_rows)
            return Report(title, summary, table, trainer.history, features.roles, rates, run.seconds)

        return run.finish(features.workflow, module, metrics, report)


@dataclass(frozen=True)
class _RankingFeatures:
    """What was decided about the raw columns, and the workflow fitted on the training rows."""

    roles: list[ColumnRole]
    workflow: Workflow
    baseline: Baseline


def _open_labelled(
    reader: Reader, data: Data, named: Mapping[Role, list[str]]
) -> tuple[Split, dict[str, Role], Targets]:
    """The rows, the roles that the caller or the preset gives to their columns, and the targets in order."""
    raw = reader.open_split("data", data)
    schema = raw.dataset.schema
    reader.check_dtypes(schema.names, raw.origin)
    named = dict(named)
    for role in (Role.LABEL, Role.REGRESSION):
        named[role] = [each for name in named[role] for each in _targets_in(name, schema)]
    named = {role: as_spelled(names, schema.names) for role, names in named.items()}
    given = given_roles(schema, named, raw.origin)
    if reader.preset is not None:
        chosen, given = given, criteo_roles(schema, given, raw.origin)
        extras = [name for name, role in given.items() if role == Role.IGNORE and name not in chosen]
        warn_of_unused([f"{name!r} (not part of the preset)" for name in extras])
    # The order of the flags decides which target is the first.
    in_order = dict.fromkeys([*named[Role.LABEL], *named[Role.REGRESSION], *given])
    labels, regression, weights = (
        tuple(name for name in in_order if given[name] == role) for role in TARGET_ROLES
    )
    targets = Targets(labels, regression, next(iter(weights), None))
    return reader.with_boolean_labels(raw, data, labels), given, targets


def _group_column(group: str, raw: Split, given: Mapping[str, Role]) -> str:
    """It may be a feature or ignored too, but it is no target."""
    schema = raw.dataset.schema
    (name,) = as_spelled([group], schema.names)
    if name not in schema:
        raise unknown_column(name, schema.names, f"{raw.origin}, but {option('group')} names it")
    if given.get(name) in TARGET_ROLES:
        raise HeadraceError(
            f"{name!r} is given to both {option(given[name])} and {option('group')}. Keep one."
        )
    if pa.types.is_nested(schema[name].dtype):
        raise HeadraceError(
            f"{option('group')} names {name!r}, but its type is {schema[name].dtype}. Name a column with one "
            "id in each row."
        )
    return name


def _model_for(model: str, targets: Targets) -> tuple[Any, dict[str, Any]]:
    """A model's class, and its arguments that follow from the targets."""
    if is_one_label(targets):
        return _MODELS[model], {}
    return MMoE, asdict(targets) | {"interaction": "dot" if model == "dlrm" else "cross"}


def _targets_in(name: str, schema: Schema) -> list[str]:
    """A comma separates several targets, unless it is part of a column's name."""
    parts = [part.strip() for part in name.split(",") if part.strip()]
    return parts if parts and as_spelled([name], schema.names)[0] not in schema else [name]


def _fit_features(
    raw: Dataset,
    splits: Splits,
    given: Mapping[str, Role],
    targets: Targets,
    group: str | None,
    budget: int,
    *,
    with_bins: bool,
) -> _RankingFeatures:
    """Check everything that could fail later, then fit the default workflow on the training rows."""
    train = splits.train.dataset
    sample = train.select([name for name in train.schema.names if given.get(name) != Role.IGNORE]).head(
        SAMPLE_ROWS
    )
    roles = assign_roles(train.schema, given, sample)
    check_has_features(roles)

    for part in (splits.valid, splits.test):
        for column in roles:
            if (
                column.role != Role.IGNORE or column.name == group
            ) and column.name not in part.dataset.schema:
                raise unknown_column(column.name, part.dataset.schema.names, part.origin)
    baseline = checked_baseline(splits, targets)

    for part in splits:
        check_magnitudes(part, roles, lambda name: f"name the column in {option('ignore')}")
    warn_of_surprising_roles(roles, given, raw, sample)
    warn_if_not_in_order_of_time(splits)

    workflow = default_workflow(
        roles, sample, rows=train.num_rows, budget=budget, group=group, with_bins=with_bins
    ).fit(train)
    return _RankingFeatures(roles, workflow, baseline)


def _table_budget(train: Dataset, *, shard_tables: bool) -> int:
    """The bytes by which to size the vocabularies."""
    budget = budget_for(train.device, train.memory_limit).smallest
    return budget * current_world().size if shard_tables else budget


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


def _log_features(features: _RankingFeatures) -> None:
    ids = {
        column.name: f"{column.cardinality:,}"
        for column in features.workflow.output_schema
        if column.cardinality and column.name != GROUP
    }
    rows = [
        [each.name, str(each.dtype), each.role, each.reason, ids.get(each.name, "")]
        for each in features.roles
    ]
    raw = {each.name for each in features.roles}
    rows += [
        [name, "", "categorical", "bins of recurring values", ids[name]] for name in ids if name not in raw
    ]
    log_table([["column", "type", "role", "why", "ids"], *rows], numbers_from=4)
