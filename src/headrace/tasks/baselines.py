"""The family of Popularity, ItemKNN and EASE: their fit in closed form, its limits, and their top-k output.

Each rank reads all of the training rows and computes the whole model, so their number cannot change it.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from headrace.dataset import Dataset
from headrace.distributed.collectives import broadcast
from headrace.distributed.ranks import all_gather_int, on_every_rank
from headrace.errors import HeadraceError
from headrace.kernels.cooccurrence import SparseRows
from headrace.loader import Loader
from headrace.metrics import Metrics
from headrace.models.retrieval.baseline import Baseline, Interactions
from headrace.models.retrieval.ease import EASE
from headrace.models.retrieval.item_knn import ItemKNN
from headrace.models.retrieval.popularity import Popularity
from headrace.models.scoring import unwrapped
from headrace.runtime.device import device_scope
from headrace.runtime.memory import budget_for, format_size
from headrace.tasks.family import Family, Recommends
from headrace.tasks.retrieval import TARGETS, RetrievalMeasurer
from headrace.tasks.top_items import TopItems, top_items_options

BASELINES: Mapping[str, type[Baseline]] = {"popularity": Popularity, "item-knn": ItemKNN, "ease": EASE}
"""By their names in `--model`."""

_BATCH_ROWS = {"cpu": 8192, "cuda": 65_536}
# Validation multiplies or divides each hyperparameter by this, a few times, for as long as that helps.
_FACTOR, _MAX_MOVES, _MIN_USERS_TO_CHOOSE = 3, 2, 300
# Below these, one fit takes a few seconds at most.
_CHEAP_ITEMS = {"cpu": 5000, "cuda": 50_000}
_CHEAP_PAIRS = {"cpu": 1e9, "cuda": 5e9}


class BaselineTask(RetrievalMeasurer):
    """Fits a baseline, and measures it as any retrieval model."""

    _model: Baseline

    def fit(self, train: Dataset, valid: Dataset | None) -> Metrics:
        if valid is not None and TARGETS not in valid.schema:
            self._validate(valid)  # It refuses them, before the work is done.
        model, data = self._model, self.checked_data(train)
        settings = self._settings(data)
        unset = [name for name, value in model.settings.items() if value is None]
        self._solve(data, settings)
        if valid is None:
            return {"rows": train.num_rows}
        best = self._validate(valid)
        if best["rows"] >= _MIN_USERS_TO_CHOOSE and _is_quick(
            type(model), data.users, data.entries, data.items, self._device
        ):
            for name in unset:
                best = self._choose(name, data, valid, best)
        return best

    def checked_data(self, train: Dataset) -> Interactions:
        """Sum the rows up in one pass, and refuse them if the model would exceed any rank's budget."""
        model, budget = self._model, budget_for(self._device, train.memory_limit).device
        if train.memory_limit is None:  # The sizes allow for the tensors of an earlier fit.
            budget += sum(buffer.nbytes for buffer in model.buffers())
        counted: list[Interactions] = []
        read = partial(_strengths, model, train)
        on_every_rank(lambda: counted.append(Interactions.of(read, model.popularity, budget)))
        data = replace(counted[0], budget=min(all_gather_int(budget)))
        if not data.entries:
            raise HeadraceError(f"No list of {model.item!r} in the training data has an event to learn from.")
        if (needed := model.needed_bytes(data.entries, data.items, self._settings(data))) > data.budget:
            raise HeadraceError(
                f"{model.title} needs {format_size(needed)} for {data.items:,} items and {data.users:,} "
                f"users, but the memory budget on {self._device} is {format_size(data.budget)}. "
                f"{model.limit}. If that much memory is free, raise memory_limit (--memory-limit)."
            )
        return data

    def _settings(self, data: Interactions) -> dict[str, Any]:
        """Defaults are rounded, so that the last bits of a sum cannot make ranks or devices differ."""
        defaults = self._model.default_settings(data)
        given = {name: value for name, value in self._model.settings.items() if value is not None}
        return {name: _scaled(value, 1) for name, value in defaults.items()} | given

    def _solve(self, data: Interactions, settings: dict[str, Any]) -> None:
        tensors: dict[str, Tensor] = {}
        on_every_rank(lambda: tensors.update(self._model.solve(data, settings)))
        broadcast(tensors.values())  # A GPU adds in no fixed order, and the ranks must have the same bits.
        self._install(tensors, settings)

    def _install(self, tensors: Mapping[str, Tensor], settings: dict[str, Any]) -> None:
        self._model.settings = settings
        for name, tensor in tensors.items():
            setattr(self._model, name, tensor)

    def _validate(self, valid: Dataset) -> Metrics:
        with Loader(valid, self.evaluation_rows(valid)) as loader:
            return self.measure(loader, valid.num_rows)

    def _choose(self, name: str, data: Interactions, valid: Dataset, best: Metrics) -> Metrics:
        """Leave the model with the value of one hyperparameter that validates best, and give its metrics."""
        model, first = self._model, best
        for factor in (_FACTOR, 1 / _FACTOR):
            for _ in range(_MAX_MOVES):
                tensors, settings = dict(model.named_buffers()), model.settings
                tried = settings | {name: _scaled(settings[name], factor)}
                if model.needed_bytes(data.entries, data.items, tried) > data.budget:
                    break
                self._solve(data, tried)
                if not self.criterion.prefers(metrics := self._validate(valid), best):
                    self._install(tensors, settings)
                    break
                best = metrics
            if best is not first:
                break
        return best


def fit_baseline(
    name: str,
    train: Dataset,
    *,
    item: str,
    weight: str | None = None,
    exclude_seen: bool = False,
    valid: Dataset | None = None,
) -> Baseline:
    """One of `BASELINES`, fitted on the device of `train`. Every rank calls it."""
    schema = train.schema.select([item] if weight is None else [item, weight])
    with device_scope(train.device):
        model = BASELINES[name](schema, item=item, weight=weight, exclude_seen=exclude_seen).to(train.device)
        task = BaselineTask(model, train.device, None)
        held_out = None if valid is None else task.select(valid, "the validation data")
        task.fit(task.select(train, "the training data"), held_out)
    return model


def check_size(model: Baseline, rows: Dataset) -> None:
    """Refuse now the rows that a later fit would refuse. Every rank calls it."""
    with device_scope(rows.device):
        task = BaselineTask(model.to(rows.device), rows.device, None)
        task.checked_data(task.select(rows, "the training data"))


def is_cheap(
    name: str, users: int, events: int, items: int, device: torch.device, memory_limit: int | None = None
) -> bool:
    """Whether a baseline is so quick and small that it may be fitted unasked. Every rank calls it."""
    needed = {"item-knn": ItemKNN.bytes_for(events, items), "ease": EASE.bytes_for(items)}.get(name, 0)
    budget = min(all_gather_int(budget_for(device, memory_limit).device))
    return needed <= budget and _is_quick(BASELINES[name], users, events, items, device)


def _is_quick(kind: type[Baseline], users: int, events: int, items: int, device: torch.device) -> bool:
    if issubclass(kind, EASE) and items > _CHEAP_ITEMS[device.type]:
        return False
    # Histories differ in length, which about doubles the sum of their squares.
    return issubclass(kind, Popularity) or 2 * events**2 <= _CHEAP_PAIRS[device.type] * users


def _strengths(model: Baseline, rows: Dataset) -> Iterator[SparseRows]:
    size = _BATCH_ROWS[rows.device.type]
    with Loader(rows, size, columns=model.schema.names, rank=0, world_size=1) as loader:
        yield from map(model.strengths, loader)


def _scaled(value: float, factor: float) -> float:
    """A whole number stays one, and any other is rounded to two digits."""
    return round(value * factor) if isinstance(value, int) else float(f"{value * factor:.2g}")


def _bare(model: Baseline) -> Baseline:
    return cast(Baseline, unwrapped(model))


BASELINE = Family(
    name="baseline",
    base_class=Baseline,
    task=BaselineTask,
    scorer=TopItems,
    score_options=top_items_options,
    recommends=Recommends(
        similar_items=lambda model, ids, k, allowed: model.similar_items(ids, k, allowed=allowed)
    ),
    output_name="users' recommendations",
    saved_classes={each.__name__: each for each in BASELINES.values()},
    untrained_ids=lambda model: {_bare(model).item: _bare(model).popularity == 0},
)
