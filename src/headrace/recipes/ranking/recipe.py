"""`train_ranking`: read the data, choose and fit the features, train, test and save."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import PurePath
from typing import Any

from headrace.dataset import Dataset
from headrace.distributed.world import current_world
from headrace.errors import HeadraceError, unknown_column, whole_number
from headrace.inference import Recommender
from headrace.metrics.ranking import ByGroup
from headrace.models.ranking.mmoe import Targets
from headrace.recipes.arguments import (
    Columns,
    column_name,
    column_names,
    option,
)
from headrace.recipes.checks import (
    check_magnitudes,
    warn_if_files_are_shared,
    warn_if_not_in_order_of_time,
    warn_of_surprising_roles,
)
from headrace.recipes.features import SAMPLE_ROWS
from headrace.recipes.ranking.columns import group_column, open_labelled
from headrace.recipes.ranking.features import GROUP, default_workflow
from headrace.recipes.ranking.model import ModelOptions, trained_model
from headrace.recipes.ranking.targets import Baseline, checked_baseline, metrics_table
from headrace.recipes.reading import Data, reader_for
from headrace.recipes.roles import (
    ColumnRole,
    Role,
    assign_roles,
    check_has_features,
    ignored_by_version_1,
)
from headrace.recipes.run import Folder, TrainingRun, log_timings, place_of_training, same_on_every_rank
from headrace.recipes.splits import Splits, split_in_order
from headrace.reporting.report import Report, feature_rates
from headrace.reporting.results import log_line, log_table
from headrace.runtime.device import DeviceLike
from headrace.runtime.memory import budget_for
from headrace.schema import Schema
from headrace.workflow import Workflow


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
    seed = whole_number("seed", seed, minimum=0)
    options = ModelOptions(model, epochs, batch_size, learning_rate, seed, shard_tables, log_dir)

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
        raw, given, targets = open_labelled(reader, data, named)
        group = group and group_column(group, raw, given)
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
        summary = f"Training on {train_rows.num_rows:,} rows, on {place_of_training(train_rows.device)}."
        log_line(summary)
        read = [name for name in train_rows.schema.names if group is None or name != GROUP]
        trainer, validated = trained_model(
            train_rows.select(read), valid_rows.select(read), targets, options, run
        )
        module, metrics = trainer.model, {"valid": validated}
        evaluation = None if group is None else ByGroup(GROUP)
        if evaluation is not None:
            metrics["valid"] = trainer.evaluate(valid_rows, evaluation=evaluation)
        metrics["test"] = trainer.evaluate(test_rows, evaluation=evaluation)
        run.note_done("Setting up and testing", trainer.timings)
        log_table(table := metrics_table(metrics, features.baseline, targets), numbers_from=2)
        log_timings(trainer.timings)

        def report() -> Report:
            title = f"{type(module).__name__} on {PurePath(raw.origin).name}"
            rates = feature_rates(module, test_rows)
            return Report(title, summary, table, trainer.history, features.roles, rates, run.seconds)

        return run.finish(features.workflow, module, metrics, report)


@dataclass(frozen=True)
class _RankingFeatures:
    """What was decided about the raw columns, and the workflow fitted on the training rows."""

    roles: list[ColumnRole]
    workflow: Workflow
    baseline: Baseline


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
