"""`train_ranking`: read the data, choose and fit the features, train, test, explain and save."""

from dataclasses import asdict
from itertools import chain
from pathlib import PurePath
from typing import Any

import pyarrow as pa

from headrace.dataset import Dataset
from headrace.distributed.world import current_world
from headrace.errors import HeadraceError, whole_number
from headrace.inference import Recommender
from headrace.metrics.ranking import ByGroup
from headrace.models.features import tagged_features
from headrace.recipes.arguments import Columns, column_name, column_names, option
from headrace.recipes.item_table import ItemTableOptions
from headrace.recipes.past import EXAMPLES, past_of_examples, sample_of
from headrace.recipes.ranking.columns import RankingKeys
from headrace.recipes.ranking.explanation import Samples, features_by_column, importance_line
from headrace.recipes.ranking.features import GROUP
from headrace.recipes.ranking.later_rows import DRAWN_ITEMS, drawn_items
from headrace.recipes.ranking.model import ModelOptions, trained_model
from headrace.recipes.ranking.negatives import MAX_NEGATIVES
from headrace.recipes.ranking.rows import UNNAMED_VECTOR, RankingRows, open_rows, with_negatives
from headrace.recipes.ranking.targets import metrics_table
from headrace.recipes.ranking.workflow_fit import EncodedRows, encode_rows
from headrace.recipes.reading import Data, reader_for
from headrace.recipes.roles import Role
from headrace.recipes.run import Folder, TrainingRun, log_timings, place_of_training, training_recipe
from headrace.recipes.time_split import Moment
from headrace.reporting.report import Report, feature_rates
from headrace.reporting.results import log_line, log_table
from headrace.runtime.device import DeviceLike
from headrace.runtime.memory import budget_for

# There are three samples, each in Arrow, as a batch and as one-hot ids.
_COPIES_OF_SAMPLE, _MIN_SAMPLED_ROWS = 16, 10_000


@training_recipe
def train_ranking(
    data: Data,
    *,
    label: Columns = None,
    regression: Columns = None,
    weight: str | None = None,
    group: str | None = None,
    user: str | None = None,
    item: str | None = None,
    time: str | None = None,
    items: Data = None,
    users: Data = None,
    multi_valued: Columns = None,
    text: Columns = None,
    text_model: Folder | None = None,
    negatives: int | None = None,
    time_features: bool = True,
    out: Folder | None = None,
    categorical: Columns = None,
    continuous: Columns = None,
    ignore: Columns = None,
    valid: Data = None,
    test: Data = None,
    split_at: Moment | None = None,
    preset: str | None = None,
    model: str = "dlrm",
    history_pooling: str = "attention",
    search: bool = True,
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
    several labels, a `regression` target or a `weight`, the model is an `hr.models.MMoE`. With a `time`, and
    a `user` or an `item`, each row also gets features of their past.

    >>> import pyarrow as pa
    >>> logs = pa.table({"shop": ["north", "south"] * 100, "click": [1, 0] * 100})
    >>> recommender = train_ranking(logs, label="click")
    >>> recommender.metrics["test"]["auc"]
    1.0
    >>> recommender.predict(pa.table({"shop": ["north"]}))["score"][0].as_py() > 0.5
    True

    Args:
        data: A file, folder, glob or URL, a list of those, a frame or a Dataset. So are `items` and
            `users`, and `valid` and `test`, each of which is by default a tenth of `data`, from its end.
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
    keys = RankingKeys.of(user=user, item=item, time=time, group=group)
    tables = [
        ItemTableOptions.of(items, multi_valued, text, text_model),
        ItemTableOptions(users, (), (), of_each="user"),
    ]
    _check_keys(keys, items=items, users=users, negatives=negatives)
    if negatives is not None and whole_number("negatives", negatives, minimum=1) > MAX_NEGATIVES:
        raise HeadraceError(f"{option('negatives')} is {negatives:,}. Give at most {MAX_NEGATIVES:,}.")
    if not named[Role.LABEL] and not named[Role.REGRESSION] and preset is None and negatives is None:
        raise HeadraceError(
            f"No label is named. Give the column to predict with {option('label')}, or "
            f"{option('negatives')} for a log of positives only."
        )
    seed = whole_number("seed", seed, minimum=0)
    options = ModelOptions(
        model, epochs, batch_size, learning_rate, seed, shard_tables, log_dir, history_pooling, search
    )

    with (
        TrainingRun(out, overwrite=overwrite, resume=resume) as run,
        reader_for(
            [data, valid, test, items, users],
            text_options,
            named=[*chain(*named.values()), *keys.names, *tables[0].names],
            preset=preset,
            device=device,
            memory_limit=memory_limit,
            scheduler=scheduler,
            as_version_1=(is_old := run.resumes_version_1()),
        ) as reader,
    ):
        inputs = {"data": data, "valid": valid, "test": test}
        rows = open_rows(
            reader, inputs, keys, named, tables, split_at=split_at, seed=seed, as_version_1=is_old
        )
        targets = rows.columns.targets
        run.resolve(label=targets.labels, regression=targets.regression, weight=targets.weight)
        run.resolve(**asdict(rows.columns.keys))
        if vectors := [name for name, why in rows.columns.reasons.items() if why == UNNAMED_VECTOR]:
            run.resolve(ignore=[*named[Role.IGNORE], *vectors])
        if negatives is not None:
            rows = with_negatives(rows, int(negatives), seed)
        run.note_done("Opening the files")
        # A resumed run needs the same vocabularies, whatever memory is free by then.
        budget = run.remembered("budget", _table_budget(rows.data.dataset, shard_tables=shard_tables))
        encoded = encode_rows(rows, budget, as_version_1=is_old, with_past=bool(time_features))
        run.note_done("Fitting the features")
        encoded.log()
        return _train_and_finish(run, rows, encoded, options, budget)


def _train_and_finish(
    run: TrainingRun, rows: RankingRows, encoded: EncodedRows, options: ModelOptions, budget: int
) -> Recommender:
    keys, targets = rows.columns.keys, rows.columns.targets
    read = [name for name in encoded.train.schema.names if keys.group is None or name != GROUP]
    train, valid = encoded.train.select(read), encoded.valid.select(read)
    logged = rows.logged.train.dataset
    run.training_rows = logged.select(
        [name for name in encoded.workflow.input_schema.names if name in logged.schema]
    )
    # The saved past has the events of given validation rows too, so an update must not add them again.
    seen = [rows.data, *([rows.logged.valid] if encoded.of_past and rows.is_valid_given else [])]
    run.parts |= past_of_examples(encoded.workflow, [each.dataset for each in seen], train, time=keys.time)
    if rows.sampler is not None:
        run.parts[DRAWN_ITEMS] = drawn_items(rows.sampler.with_items_of(rows.data.dataset), rows.of_item)
    kept = run.parts[EXAMPLES]
    assert isinstance(kept, pa.Table)
    count = max(_MIN_SAMPLED_ROWS, min(len(kept), budget * len(kept) // (_COPIES_OF_SAMPLE * kept.nbytes)))
    held_out = {"valid": valid, "test": encoded.test.select(read)}
    sampled = {"train": kept.slice(0, count)} | {
        name: sample_of(part, count) for name, part in held_out.items()
    }
    run.note_done("Keeping samples of the rows")
    roles = [*encoded.roles, *encoded.of_past]
    columns = features_by_column(
        encoded.workflow, tagged_features(train.schema), {each.name for each in roles}
    )
    samples = Samples(sampled, train.schema, targets, columns, train.device)
    linear = samples.linear_metrics()
    run.note_done("The linear baseline")

    summary = f"Training on {train.num_rows:,} rows, on {place_of_training(train.device)}."
    if rows.sampler is not None:
        summary += f" Negatives are sampled, {rows.sampler.count:,} for each positive, held-out ones too."
    log_line(summary)
    trainer, validated = trained_model(train, valid, targets, options, run)
    module, evaluation = trainer.model, None if keys.group is None else ByGroup(GROUP)
    metrics = {
        "valid": validated if evaluation is None else trainer.evaluate(encoded.valid, evaluation=evaluation),
        "test": trainer.evaluate(encoded.test, evaluation=evaluation),
    }
    run.note_done("Setting up, searching and testing", trainer.timings)
    importance = samples.importance(module, train.num_rows)
    run.note_done("The features' importance")
    log_table(table := metrics_table(metrics, linear, encoded.constant, targets), numbers_from=2)
    log_line(importance_line(importance, targets))
    log_timings(trainer.timings)

    def report() -> Report:
        title = f"{type(module).__name__} on {PurePath(rows.inputs[0].origin).name}"
        rates = feature_rates(module, encoded.test)
        return Report(
            title, summary, table, trainer.history, roles, rates, run.seconds, importance, samples.warnings
        )

    explained: dict[str, Any] = {"linear": linear, "importance": importance[targets.names[0]]}
    if len(targets.names) > 1:
        explained |= {f"importance_{name}": own for name, own in importance.items()}
    return run.finish(encoded.workflow, module, metrics | explained, report, encoded.catalogue)


def _check_keys(keys: RankingKeys, **given: object) -> None:
    for argument, key in (("items", "item"), ("users", "user"), ("negatives", "item")):
        if given[argument] is not None and key not in keys.by_argument:
            raise HeadraceError(
                f"{option(argument)} needs the {key} of each row. Name its column with {option(key)}."
            )


def _table_budget(train: Dataset, *, shard_tables: bool) -> int:
    """The bytes by which to size the vocabularies."""
    budget = budget_for(train.device, train.memory_limit).smallest
    return budget * current_world().size if shard_tables else budget
