"""The family of NextItem: its losses and exact ranking metrics, its top-k output, and its defaults."""

import logging
import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.dataset import Dataset, lazy_table_of
from headrace.distributed.collectives import all_reduce
from headrace.distributed.ranks import on_every_rank
from headrace.distributed.world import current_world
from headrace.errors import HeadraceError, unknown_column
from headrace.loader import Batch
from headrace.metrics import Metrics
from headrace.metrics.top_k import Evaluation, metrics_of, rank_counts
from headrace.models import NextItem, NextItemHead
from headrace.models.features import check_supplies
from headrace.models.next_item.exported import SessionQueries
from headrace.models.next_item.heads import MAX_ITEMS_IN_FULL
from headrace.models.scoring import unwrapped
from headrace.ops.conversion import numbers_of
from headrace.runtime.memory import budget_for, format_size
from headrace.runtime.threads import parallel_chunks
from headrace.table import Lists, Table
from headrace.tasks.family import Criterion, Family, Recommends
from headrace.tasks.hyperparameters import Choices, Hyperparameters
from headrace.tasks.top_items import TopItems, top_items_options

_log = logging.getLogger(__name__)

# The model bounds its own scores, so these only keep the body's work in the cache, or the launches few.
_MAX_ROWS = {"cpu": 512, "cuda": 8192}
_BYTES_PER_STATE = 64

_WIDTH = {"cpu": 128, "cuda": 256}
_MIN_WIDTH = 16
# The item vectors, with their gradient, AdamW's moments and two copies, must fit the budget.
_BYTES_PER_WEIGHT = 6 * 4
_EVENTS_FOR_TWO_LAYERS = 500_000
_EVENTS_FOR_LESS_SMOOTHING = 4_000_000
# On a CPU the softmax is nearly all the work.
_MAX_ITEMS_IN_FULL_ON_CPU, _SAMPLES_ON_CPU = 16_384, 4096
# The events that a repeat boost looks back over. Its cost grows with the square of their number.
_SHORT_REPEATS, _LONG_REPEATS = 16, 32

_MIN_EPOCHS, _MAX_EPOCHS = 2, 50
# With nothing to say when overfitting starts, stop well before it usually does.
_MAX_EPOCHS_UNVALIDATED = 20
# More epochs are allowed until this many events have been seen, and more still while they are cheap.
_EVENTS_WORTH_SEEING = {"cpu": 20_000_000, "cuda": 500_000_000}
_MAX_COSTLY_EPOCHS_ON_CPU, _CHEAP_EVENTS_ON_CPU = 25, 4_000_000
_MIN_STEP_EVENTS, _MAX_STEP_EVENTS = 128, 32_768
_BYTES_PER_STEP_EVENT = 65_536
_EVENTS_BETWEEN_VALIDATIONS = 20_000_000
_LEARNING_RATE = 0.002
# With a repeat boost, weights decay over this many epochs, within these bounds on AdamW's weight decay.
_DECAY_EPOCHS, _MIN_DECAY, _MAX_DECAY = 6, 0.1, 0.5
_AVERAGED_EPOCHS, _AVERAGED_SHARE = 3, 0.12
# A small dataset has short epochs and noisy validation, so its patience is counted in steps.
_PATIENCE, _PATIENT_STEPS = 5, 200


class _EventCounts(NamedTuple):
    by_id: Tensor
    in_longest_session: int


class NextItemTask:
    """Trains on the sum of the heads' losses, and measures by the rank of each session's last item."""

    loss_name = "loss"

    def __init__(self, model: NextItem, device: torch.device, evaluation: object) -> None:
        evaluation = Evaluation() if evaluation is None else evaluation
        if not isinstance(evaluation, Evaluation):
            raise HeadraceError(f"evaluation must be an hr.Evaluation, not {evaluation!r}.")
        model = _bare(model)
        self._model, self._device, self._evaluation = model, device, evaluation
        self._counted: tuple[Dataset, _EventCounts] | None = None
        self.head_weights = model.head_weights
        k = min(evaluation.ks, key=lambda k: abs(k - 10))
        # Repeats fill the first ranks and are soon learnt, so NDCG alone hides what is still being learnt.
        hits = () if model.repeat_boost is None else (f"hr@{max(evaluation.ks)}",)
        self.criterion = Criterion(f"ndcg@{k}", higher_is_better=True, plus=hits)

    def select(self, dataset: Dataset, where: str) -> Dataset:
        model = self._model
        if model.item in dataset.schema and (dataset.schema[model.item].cardinality or 0) > len(
            model.popularity
        ):
            raise HeadraceError(
                f"{model.item!r} has more ids in {where} than the model has. If partial_fit added them, call "
                "model.grow(workflow.output_schema). Else use the workflow that the model was built from."
            )
        check_supplies(dataset.schema, model.schema, where)
        for label in model.labels:
            if label not in dataset.schema:
                raise unknown_column(label, dataset.schema.names, f"{where}, and a head predicts it")
        return dataset.select([*model.schema.names, *model.labels])

    def default_hyperparameters(
        self, train: Dataset, choices: Choices, *, validated: bool
    ) -> Hyperparameters:
        counts, longest = self._counts(train)
        amount = Amount(train.num_rows, int(counts.sum()), len(counts))
        if amount.events == 0:
            raise HeadraceError(f"Every list of {self._model.item!r} in the training data is empty.")
        budget = budget_for(self._device, train.memory_limit).device
        if longest > (limit := max_step_events(budget)) and longest * _BYTES_PER_STEP_EVENT > budget:
            warnings.warn(
                f"A session has {longest:,} events, and a step takes a session whole, so it may exceed the "
                f"memory budget of {format_size(budget)}. Keep each session's latest events with "
                f"ops.ListSlice(-{limit}), or use hr.train_next_item, which cuts long sessions into pieces.",
                stacklevel=5,
            )
        head = self._model.config.item_head
        if amount.items > MAX_ITEMS_IN_FULL and not head.popularity_prior and current_world().rank == 0:
            _log.warning(
                "With %s items, the model learns better and faster if it is built with "
                "heads=[hr.models.NextItemHead(popularity_prior=1, sparse=True)].",
                f"{amount.items:,}",
            )
        return default_hyperparameters(amount, head, choices, self._device, budget, validated=validated)

    def prepare(self, train: Dataset) -> None:
        """Counts add up over fits, since the model still knows the items that only earlier data had."""
        first, popularity = self._model.first_item, self._model.popularity
        popularity[first:] += self._counts(train).by_id[first:].to(popularity.device)

    def target_counts(self, batch: Batch) -> Tensor:
        return self._model.target_counts(batch)

    def losses(self, batch: Batch) -> Tensor:
        return self._model.losses(batch)

    def evaluation_rows(self, dataset: Dataset) -> int:
        return evaluation_rows(self._model, self._device, dataset.memory_limit)

    def measure(self, batches: Iterable[Batch], rows: int) -> Metrics:
        ks, exclude_seen = self._evaluation.ks, self._evaluation.exclude_seen
        by_popularity = self._evaluation.by_popularity
        counts = torch.zeros(max(ks) + 1, dtype=torch.int64, device=self._device)
        for batch in batches:
            ranks = self._model.target_ranks(
                batch, exclude_seen=exclude_seen, by_popularity=by_popularity, limit=max(ks)
            )
            counts += rank_counts(ranks, ks)
        return metrics_of(all_reduce(counts), ks)

    def _counts(self, train: Dataset) -> _EventCounts:
        if self._counted is None or self._counted[0] is not train:
            self._counted = train, _count_events(train, self._model.item, len(self._model.popularity))
        return self._counted[1]


class _SessionsTopItems(TopItems):
    """The body's states take more memory than the search does, so they decide the rows of a batch."""

    def batch_rows(self, device: torch.device, memory_limit: int | None) -> int:
        return evaluation_rows(cast(NextItem, self._model), device, memory_limit)


def evaluation_rows(model: NextItem, device: torch.device, memory_limit: int | None) -> int:
    """A power of two of sessions, which at full length take a quarter of the budget in all threads."""
    session_bytes = _BYTES_PER_STATE * model.config.width * model.config.max_length
    rows = budget_for(device, memory_limit).device // (4 * parallel_chunks(device) * session_bytes)
    return min(_MAX_ROWS[device.type], 1 << (max(rows, 16).bit_length() - 1))


def max_step_events(budget: int) -> int:
    """The most events that a training step should take in `budget` bytes."""
    return max(_MIN_STEP_EVENTS, min(_MAX_STEP_EVENTS, budget // _BYTES_PER_STEP_EVENT))


def _count_events(sessions: Dataset, item: str, cardinality: int) -> _EventCounts:
    """On the CPU. Each rank counts its share of the rows."""

    def count(table: Table, first_row: int) -> tuple[NDArray[np.int64], NDArray[np.int64], int]:
        lists = table[item]
        assert isinstance(lists, Lists)
        ids, counts = numbers_of(lists.elements).values.unique(return_counts=True)
        longest = int(lists.offsets.diff().max()) if table.num_rows else 0
        return ids.long().cpu().numpy(), counts.cpu().numpy(), longest

    def own_share() -> tuple[NDArray[np.int64], int]:
        share, totals = current_world().share_of(sessions.num_rows), np.zeros(cardinality, np.int64)
        longest = 0
        with lazy_table_of(sessions.select([item]).slice(share.start, share.stop)).scan() as scan:
            for ids, counts, length in scan.map("Counting items", count):
                totals[ids] += counts
                longest = max(longest, length)
        totals[0] = 0  # Padding.
        return totals, longest

    totals, lengths = zip(*on_every_rank(own_share), strict=True)
    return _EventCounts(torch.from_numpy(np.sum(totals, axis=0)), max(lengths))


@dataclass(frozen=True)
class Amount:
    """The amount of training data, from which the model's size and the hyperparameters follow."""

    sessions: int
    events: int
    items: int


def default_arguments(
    amount: Amount, device: torch.device, budget: int, *, exclude_seen: bool = False
) -> dict[str, Any]:
    """For NextItem, within `budget` bytes of the device."""
    arguments = version_1_arguments(amount, device, budget)
    is_large = amount.items > MAX_ITEMS_IN_FULL
    repeats = _SHORT_REPEATS if amount.events < _SHORT_REPEATS * amount.sessions else _LONG_REPEATS
    head = replace(
        arguments["heads"][0],
        label_smoothing=0.2 if exclude_seen or amount.events >= _EVENTS_FOR_LESS_SMOOTHING else 0.4,
        repeats=0 if exclude_seen else repeats,
        popularity_prior=1.0 if is_large else 0.0,
        cold_start=True,
        sparse=is_large,
    )
    return arguments | {"heads": [head]}


def version_1_arguments(amount: Amount, device: torch.device, budget: int) -> dict[str, Any]:
    """What the first release chose. Its checkpoints resume only with these, so they never change."""
    width = _WIDTH[device.type]
    while width > _MIN_WIDTH and amount.items * width * _BYTES_PER_WEIGHT > budget:
        width //= 2
    is_sampled = device.type == "cpu" and amount.items > _MAX_ITEMS_IN_FULL_ON_CPU
    sampling: dict[str, Any] = {"softmax": "sampled", "samples": _SAMPLES_ON_CPU} if is_sampled else {}
    mean_length = amount.events / amount.sessions
    return {
        "width": width,
        "layers": 1 if amount.events < _EVENTS_FOR_TWO_LAYERS else 2,
        "attention_heads": 2,
        "max_length": 50 if mean_length < 30 else 100 if mean_length < 100 else 200,
        "dropout": _dropout(amount.events, width),
        "heads": [NextItemHead(cosine=True, temperature=0.1, label_smoothing=0.2, **sampling)],
    }


def default_hyperparameters(
    amount: Amount,
    head: NextItemHead,
    choices: Choices,
    device: torch.device,
    budget: int,
    *,
    validated: bool,
) -> Hyperparameters:
    events = amount.events
    epochs = choices.epochs or min(
        _affordable_epochs(events, device), _MAX_EPOCHS if validated else _MAX_EPOCHS_UNVALIDATED
    )
    # The square root shares growth between larger batches and more steps.
    step_events = max(_MIN_STEP_EVENTS, min(max_step_events(budget), round(5 * math.sqrt(events))))
    batch_size = choices.batch_size or 2 ** max(0, round(math.log2(step_events * amount.sessions / events)))
    steps = math.ceil(amount.sessions / batch_size)
    averaged_steps = min(_AVERAGED_EPOCHS, _AVERAGED_SHARE * epochs) * steps
    # On large data, a fast decay would wipe out a rare item's vector between its events.
    decay = min(_MAX_DECAY, max(_MIN_DECAY, 1 / (_LEARNING_RATE * _DECAY_EPOCHS * steps)))
    return Hyperparameters(
        epochs=epochs,
        batch_size=batch_size,
        learning_rate=_LEARNING_RATE,
        table_learning_rate=0.4 if head.sparse else 0.1,
        weight_decay=decay if head.repeats else _MIN_DECAY,
        decays_vectors=False,
        betas=(0.9, 0.98),
        average_decay=1 - 1 / max(1, averaged_steps),
        patience=max(_PATIENCE, _PATIENT_STEPS // steps),
        most_checks_per_epoch=min(4, 1 + events // _EVENTS_BETWEEN_VALIDATIONS),
    )


def _dropout(events: int, width: int) -> float:
    """It helps while the model could memorise its data."""
    return round(min(0.5 if width > 128 else 0.4, max(0.1, 0.25 * (7.15 - math.log10(events)))), 1)


def _affordable_epochs(events: int, device: torch.device) -> int:
    epochs = _EVENTS_WORTH_SEEING[device.type] // events
    if device.type == "cpu":
        epochs = min(epochs, max(_MAX_COSTLY_EPOCHS_ON_CPU, _CHEAP_EVENTS_ON_CPU // events))
    return max(_MIN_EPOCHS, epochs)


def _bare(model: NextItem) -> NextItem:
    """A wrapper changes only `forward`, which this family never calls."""
    return cast(NextItem, unwrapped(model))


NEXT_ITEM = Family(
    name="next-item",
    base_class=NextItem,
    task=NextItemTask,
    scorer=_SessionsTopItems,
    score_options=top_items_options,
    recommends=Recommends(
        bias_columns=2,
        boosts_seen=lambda model: _bare(model).repeat_boost is not None and not _bare(model).exclude_seen,
        item_features=lambda model: _bare(model).items,
        query_module=SessionQueries,
    ),
    export_formats=("onnx", "pt2", "vectors"),
    output_name="sessions' next items",
    saved_classes={"NextItem": NextItem},
    # The catalogue has an id for every item, also for those that no training event has.
    untrained_ids=lambda model: {_bare(model).item: _bare(model).popularity == 0},
    held_data=lambda model: {
        f"the item table's {name!r}": each for name, each in _bare(model).items.columns().items()
    },
    takes_missing_values=True,
    can_shard=True,
    # A replay runs no Python, so it would skip whatever a subclass or a wrapper adds.
    can_capture=lambda model: type(model) is NextItem and model.is_capturable,
)
