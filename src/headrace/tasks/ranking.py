"""The families whose models give one logit per row, for the 0/1 column tagged "target".

`RANKING` is DLRM and DCN. `CUSTOM` is a user's own module from a Batch to logits, which trains and predicts
in the same way but cannot be saved, sharded or replayed as a CUDA graph.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from headrace.dataset import Dataset, lazy_table_of
from headrace.distributed.ranks import on_every_rank
from headrace.distributed.world import current_world
from headrace.errors import HeadraceError
from headrace.loader import Batch
from headrace.metrics import Metrics
from headrace.metrics.binary import binary_metrics
from headrace.metrics.ranking import ByGroup, ScoredRows, group_metrics, label_metrics
from headrace.models import DCN, DLRM
from headrace.models.features import check_supplies, declared_features
from headrace.models.ranking.base import TABLE, RankingModel
from headrace.models.scoring import logits_of, needs_every_rank, unwrapped
from headrace.ops.conversion import both
from headrace.runtime.memory import budget_for, format_size
from headrace.runtime.threads import parallel_chunks
from headrace.schema import ColumnSchema, Schema, Tags
from headrace.table import Column, Numbers, Table
from headrace.table.dtypes import is_decimal, is_numeric
from headrace.table.numbers import quantities_of
from headrace.tasks.family import Criterion, Family, ScoreOptions
from headrace.tasks.hyperparameters import Choices, Hyperparameters
from headrace.workflow import Workflow

_MIN_BATCH_SIZE, _MAX_BATCH_SIZE = 16, 65536
_MAX_EPOCHS = 30
# More epochs are allowed until this many rows have been seen. Larger data is learnt in one.
_ROWS_WORTH_SEEING = 100_000_000
# With nothing to say when overfitting starts, stop about where it usually does.
_MAX_EPOCHS_UNVALIDATED = 2
_LEARNING_RATE = 0.002
# A dense weight that the data does not support shrinks by e in this time, so small data is held tighter.
_DECAY_EPOCHS, _MIN_DECAY_STEPS = 5, 300

_SCORE = "score"
# The calls of a batch compete for the GIL with those that prepare the next chunks.
_MAX_ROWS_ON_GPU = 1 << 18
# A CPU is fastest on what fits its cache, and a GPU on few launches.
_SCORING_ROWS = {"cpu": 2048, "cuda": 65536}

# A dense weight, its gradient, AdamW's two moments, the best copy, and the temporaries of a step.
_COPIES_OF_DENSE, _COPIES_OF_TABLE = 7, 2
# Less than this is small beside PyTorch itself, so it is never a reason to refuse.
_NEGLIGIBLE_BYTES = 256 << 20


class RankingTask:
    """What the tasks of all ranking models share: their evaluation, batch sizes and hyperparameters."""

    def __init__(self, model: nn.Module, device: torch.device, evaluation: object = None) -> None:
        if evaluation is not None and not isinstance(evaluation, ByGroup):
            raise HeadraceError(
                f"evaluation is for next-item models, but {type(model).__name__} is measured by AUC. "
                "Leave it out."
            )
        self._model, self._device = model, device
        self._group_columns = [] if evaluation is None else [evaluation.column]

    def default_hyperparameters(
        self, train: Dataset, choices: Choices, *, validated: bool
    ) -> Hyperparameters:
        limit = _rows_that_fit(_row_bytes(self._model, train.schema), train.device, train.memory_limit)
        return default_hyperparameters(train.num_rows, choices, validated=validated, rows_that_fit=limit)

    def evaluation_rows(self, dataset: Dataset) -> int:
        return _scoring_rows(_row_bytes(self._model, dataset.schema), dataset.device, dataset.memory_limit)


class BinaryTask(RankingTask):
    """Trains by binary cross-entropy, and measures by log loss and AUC."""

    # Log loss is steadier than AUC, and also rewards calibration.
    criterion = Criterion("logloss", higher_is_better=False)
    loss_name = "logloss"
    head_weights = (1.0,)

    def select(self, dataset: Dataset, where: str) -> Dataset:
        label = label_name(dataset.schema, where)
        if (features := declared_features(self._model)) is not None:
            check_supplies(dataset.schema, features, where)
            dataset = dataset.select([*features.names, label, *self._group_columns])
        count_positives(dataset, label, where)
        return dataset

    def prepare(self, train: Dataset) -> None:
        """There is nothing to count."""

    def target_counts(self, batch: Batch) -> Tensor:
        return torch.full((1,), batch.num_rows, dtype=torch.float32, device=self._device)

    def losses(self, batch: Batch) -> Tensor:
        logits = logits_of(self._model, batch)
        return binary_cross_entropy_with_logits(logits, _labels(batch).float(), reduction="sum").view(1)

    def measure(self, batches: Iterable[Batch], rows: int) -> Metrics:
        def scored() -> Iterator[tuple[Tensor, Tensor]]:
            return ((self._logits(batch), _labels(batch)) for batch in batches)

        if not self._group_columns:
            return binary_metrics(scored, rows, self._device)
        kept = list(map(self._with_groups, batches))
        return {"rows": rows} | label_metrics(lambda: kept, rows, self._device) | group_metrics(lambda: kept)

    def _with_groups(self, batch: Batch) -> ScoredRows:
        labels, groups = _labels(batch).to(torch.float64, copy=True), batch[self._group_columns[0]].clone()
        return ScoredRows(self._logits(batch), labels, torch.ones_like(labels), groups)

    def _logits(self, batch: Batch) -> Tensor:
        if batch.num_rows or needs_every_rank(self._model):
            return logits_of(self._model, batch)
        return torch.empty(0, device=self._device)  # A user's module need not take an empty batch.


class Probabilities:
    """A Scorer that gives each row the probability that its label is 1, as `score`."""

    def __init__(self, model: nn.Module, features: Schema) -> None:
        self._model, self._row_bytes = model, _row_bytes(model, features)
        self.schema = Schema([ColumnSchema(_SCORE, pa.float32())])

    def batch_rows(self, device: torch.device, memory_limit: int | None) -> int:
        if device.type == "cuda":
            return min(_MAX_ROWS_ON_GPU, _rows_that_fit(self._row_bytes, device, memory_limit))
        return _scoring_rows(self._row_bytes, device, memory_limit)

    def score(self, batch: Batch) -> tuple[Tensor, ...]:
        return (logits_of(self._model, batch).sigmoid(),)

    def columns(self, scores: Sequence[Tensor]) -> dict[str, Column]:
        return {_SCORE: Numbers(pa.float32(), scores[0])}


def default_hyperparameters(
    rows: int, choices: Choices, *, validated: bool, rows_that_fit: int
) -> Hyperparameters:
    # The square root shares growth between larger batches and more steps.
    batch_size = max(_MIN_BATCH_SIZE, 2 ** math.ceil(math.log2(rows) / 2))
    batch_size = choices.batch_size or min(batch_size, _MAX_BATCH_SIZE, rows_that_fit)
    learning_rate = choices.learning_rate or _LEARNING_RATE
    decay_steps = max(_MIN_DECAY_STEPS, _DECAY_EPOCHS * rows / batch_size)
    return Hyperparameters(
        epochs=min(-(-_ROWS_WORTH_SEEING // rows), _MAX_EPOCHS if validated else _MAX_EPOCHS_UNVALIDATED),
        batch_size=batch_size,
        learning_rate=learning_rate,
        # Few rows need small steps to keep from memorising; many need large ones to learn in one pass.
        table_learning_rate=min(0.3, 0.01 * math.pow(rows, 0.25)),
        weight_decay=1 / (learning_rate * decay_steps),
    )


def check_fits_budget(
    model_class: type[RankingModel],
    features: Schema,
    budget: int,
    *,
    batch_size: int | None,
    counts_table: bool,
    arguments: Mapping[str, Any] | None = None,
) -> None:
    """Refuse a model that could not be trained in `budget` bytes, before it is built.

    DLRM's first top layer has a weight for each pair of categorical features, so it grows as their square.
    `batch_size` is this rank's, if the user chose one.
    """
    own = arguments or {}
    unpaired_class, unpaired = (
        (model_class, {**own, "interaction": "cross"}) if "interaction" in own else (DCN, own)
    )

    def needs(model_class: type[RankingModel], arguments: Mapping[str, Any], rows: int) -> int:
        with torch.device("meta"):
            model = model_class.from_saved(features, arguments)
        weights = {name: each.nbytes for name, each in model.named_parameters()}
        table = _COPIES_OF_TABLE * weights.pop(TABLE, 0) * counts_table
        return _COPIES_OF_DENSE * sum(weights.values()) + table + rows * model.activation_bytes()

    allowed, rows = max(budget, _NEGLIGIBLE_BYTES), batch_size or _MIN_BATCH_SIZE
    if (needed := needs(model_class, own, rows)) <= allowed:
        return
    ways = ["raise memory_limit (--memory-limit)", "leave some columns out (--ignore)"]
    if needs(model_class, own, _MIN_BATCH_SIZE) <= allowed:
        ways.insert(0, "leave out batch_size (--batch-size)")
    elif needs(unpaired_class, unpaired, rows) <= allowed:
        ways.insert(0, "use model='dcn' (--model dcn), which does not pair the columns")
    raise HeadraceError(
        f"Training a {model_class.__name__} on {len(features.excluding_by_tag(Tags.TARGET)):,} features in "
        f"batches of {rows:,} rows needs about {format_size(needed)}, and the memory budget is "
        f"{format_size(budget)}. Either {', or '.join(ways)}."
    )


def _row_bytes(model: nn.Module, columns: Schema) -> int:
    """The activations of one row. Of a user's own module, assume that every pair of columns interacts."""
    model = unwrapped(model)
    return (
        model.activation_bytes()
        if isinstance(model, RankingModel)
        else 8 * len(columns) * (len(columns) + 32)
    )


def _rows_that_fit(row_bytes: int, device: torch.device, memory_limit: int | None) -> int:
    """A power of two of rows whose activations take at most about a quarter of the budget."""
    rows = budget_for(device, memory_limit).device // (4 * row_bytes)
    return 1 << (max(rows, _MIN_BATCH_SIZE).bit_length() - 1)


def _scoring_rows(row_bytes: int, device: torch.device, memory_limit: int | None) -> int:
    """The rows to score at once in each of the threads that work on a dataset."""
    share = _rows_that_fit(row_bytes, device, memory_limit) // parallel_chunks(device)
    min_rows = min(_MIN_BATCH_SIZE, max(1, _NEGLIGIBLE_BYTES // (parallel_chunks(device) * row_bytes)))
    return max(min_rows, min(_SCORING_ROWS[device.type], share))


def _labels(batch: Batch) -> Tensor:
    labels: Tensor = batch[next(column.name for column in batch.schema if Tags.TARGET in column.tags)]
    return labels


def label_name(schema: Schema, where: str) -> str:
    names = schema.tagged(Tags.TARGET).names
    if len(names) != 1:
        found = ", ".join(map(repr, names)) or "none"
        raise HeadraceError(
            f"Exactly one column of {where} must be tagged 'target', but it has {found}. "
            "Tag the label in the workflow with ops.AddTags(['target']), and pass the transformed Dataset. "
            "For several, use hr.models.MMoE."
        )
    return names[0]


def count_positives(dataset: Dataset, label: str, where: str, first_row: int = 0) -> int:
    """Read the whole label, so that a bad one stops the work before it starts and not hours into it."""
    labels = dataset.select([label])
    dtype = labels.schema[label].dtype
    if dataset.num_rows == 0:
        raise HeadraceError(f"There are no rows in {where}. Give data with at least one.")

    def refusal(found: object, row: int) -> HeadraceError:
        shown = "is empty" if found is None else f"is {found!r} ({dtype})"
        return HeadraceError(
            f"The label {label!r} must be 0 or 1 (or false or true), but in row {row + 1:,} of {where} it "
            f"{shown}. Name a binary column as the label, or mend or drop such rows. To predict a number, "
            "use regression (--regression)."
        )

    def count(table: Table, start: int) -> int:
        numbers = quantities_of(table[label], label)
        is_one = numbers.values == 1
        is_fine = both(is_one | (numbers.values == 0), numbers.valid)
        assert is_fine is not None
        if not is_fine.all():
            row = int(is_fine.byte().argmin())
            (found,) = table.slice(row, row + 1).to_arrow(labels.schema)[label].to_pylist()
            raise refusal(found, first_row + start + row)
        return int(is_one.sum())

    if not is_numeric(dtype) and not is_decimal(dtype):
        raise HeadraceError(
            f"The label {label!r} must be 0 or 1 (or false or true), but in {where} its type is {dtype}. "
            f"Name a binary column as the label, or read yes and no with dtypes={{{label!r}: 'bool'}}."
        )

    def count_own_share() -> int:
        with lazy_table_of(labels).start_pass(current_world().share_of(labels.num_rows)) as scan:
            return sum(scan.map("Checking labels", count))

    return sum(on_every_rank(count_own_share))


def _scorer(workflow: Workflow, model: nn.Module, features: Schema, options: ScoreOptions) -> Probabilities:
    return Probabilities(model, features)


RANKING = Family(
    name="ranking",
    base_class=RankingModel,
    task=BinaryTask,
    scorer=_scorer,
    saved_classes={"DLRM": DLRM, "DCN": DCN},
    takes_missing_values=True,
    # A replay runs no Python, so it would skip whatever a subclass or a wrapper adds.
    can_capture=lambda model: type(model) in (DLRM, DCN) and model.is_capturable,
    can_shard=True,
    export_formats=("onnx", "pt2"),
)
CUSTOM = Family(name="custom", base_class=nn.Module, task=BinaryTask, scorer=_scorer)
