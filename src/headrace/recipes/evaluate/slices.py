"""The slices of an evaluation, and the metrics that add up in each for the model and its baselines."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from headrace import ops
from headrace.dataset import Dataset
from headrace.inference.catalogue import Catalogue
from headrace.metrics.estimates import Estimate, Ratio
from headrace.models.item_ids import ItemIds
from headrace.ops.vocabulary import IdLayout
from headrace.recipes.evaluate.partitions import keys_of
from headrace.workflow import Workflow

MODEL = "model"
ALL, KNOWN_USERS, NEW_USERS, KNOWN_ITEMS, NEW_ITEMS = range(5)
"""The numbers of the slices that every evaluation has. Those of `by` follow."""
FAMILIARITY = {
    KNOWN_USERS: "known_users",
    NEW_USERS: "new_users",
    KNOWN_ITEMS: "known_items",
    NEW_ITEMS: "new_items",
}
MAX_VALUES = 1000
NULLS, OTHERS = "(empty)", "(others)"

_IDS = IdLayout.standard(buckets=1)


class _ByColumn(NamedTuple):
    """The slices of one column's values. That of the id i has the number `first + i`."""

    ids: ItemIds
    first: int

    def labels(self) -> Iterator[tuple[int, str]]:
        values = self.ids.items()
        comparable = getattr(values, "storage", values)
        for place in pc.sort_indices(comparable).to_pylist():
            yield self.first + self.ids.first_id + place, str(values[place].as_py())
        yield self.first + _IDS.unseen_id, OTHERS
        yield self.first + _IDS.null_id, NULLS


class Slices:
    """Numbers the slices. `by` has each column to slice by, with rows that hold its values.

    The columns `of_items` are not in the data, but are looked up in the `catalogue`.
    """

    def __init__(
        self, by: Mapping[str, Dataset], catalogue: Catalogue | None = None, of_items: Collection[str] = ()
    ) -> None:
        self._catalogue, self._of_items = catalogue if of_items else None, of_items
        self.count, self._by = NEW_ITEMS + 1, dict[str, _ByColumn]()
        for name, rows in by.items():
            encoding = [name] >> ops.Categorify(max_size=_IDS.first_id + MAX_VALUES)
            ids = ItemIds(Workflow(encoding).fit(rows.select([name])), name)
            self._by[name] = _ByColumn(ids, self.count)
            self.count += ids.first_id + len(ids)

    @property
    def columns(self) -> list[str]:
        return list(self._by)

    @property
    def raw_names(self) -> list[str]:
        """The columns of the data that `numbers_in` reads."""
        own = [name for name in self._by if name not in self._of_items]
        return own if self._catalogue is None else [*own, self._catalogue.item]

    def numbers_in(self, rows: pa.Table) -> list[Tensor]:
        """For each column, the slice of each row."""
        columns = {name: rows[name] for name in self.raw_names}
        if self._catalogue is not None:
            items, key = self._catalogue.rows, self._catalogue.item
            places = pc.index_in(*(keys_of(each, key, items[key].type) for each in (rows, items)))
            columns |= {name: items[name].take(places) for name in self._of_items}
        return [own.first + own.ids.ids_of(columns[name]).long() for name, own in self._by.items()]

    def labels(self, name: str) -> Iterator[tuple[int, str]]:
        """The number and the text of each of a column's slices, in the order of the values."""
        return self._by[name].labels()


class Tally:
    """The sums behind each metric of the model and of its baselines, in every slice."""

    def __init__(self, slices: Slices, device: torch.device) -> None:
        self.slices, self.device = slices, device
        self._rows = torch.zeros(slices.count, dtype=torch.int64, device=device)
        new_ratio = partial(Ratio, slices.count, device)
        self._ratios = defaultdict[tuple[str, str], Ratio](new_ratio)
        self._differences = defaultdict[tuple[str, str], Ratio](new_ratio)

    def count(self, slices: Tensor) -> None:
        self._rows += slices.bincount(minlength=self.slices.count)

    def add(
        self, metric: str, slices: Tensor, values: Mapping[str, Tensor], below: Tensor, *, paired: bool = True
    ) -> None:
        """`values` has the numerators of the model and of each baseline, which share the denominators."""
        for name, own in values.items():
            self._ratios[name, metric].add(slices, own, below)
            if paired and name != MODEL:
                self._differences[name, metric].add(slices, values[MODEL] - own, below)

    def estimates(self) -> "Estimates":
        found = Estimates(self._rows.tolist(), defaultdict(dict), defaultdict(dict))
        for sums, into in ((self._ratios, found.metrics), (self._differences, found.differences)):
            for (name, metric), ratio in sums.items():
                into[name][metric] = ratio.estimates()
        return found


class Estimates(NamedTuple):
    """The rows of each slice and, by model or baseline and then by metric, an estimate for each slice.

    `differences` are the model's lead over a baseline on the same rows.
    """

    rows: list[int]
    metrics: dict[str, dict[str, list[Estimate]]]
    differences: dict[str, dict[str, list[Estimate]]]

    def of_slice(self, number: int, suffix: str = "") -> dict[str, Any]:
        """In the form of metrics.json: the model's at the top, and each baseline's under its name."""

        def picked(
            metrics: Mapping[str, list[Estimate]], part: Callable[[Estimate], float]
        ) -> dict[str, Any]:
            found = {name + suffix: part(each[number]) for name, each in metrics.items()}
            return {name: each if math.isfinite(each) else None for name, each in found.items()}

        def of(name: str) -> dict[str, Any]:
            own = {
                "test": {"rows" + suffix: self.rows[number]} | picked(self.metrics[name], lambda e: e.value),
                "standard_errors": picked(self.metrics[name], lambda each: each.error),
            }
            if name != MODEL:
                own["standard_errors_of_difference"] = picked(self.differences[name], lambda e: e.error)
            return own

        return of(MODEL) | {name: of(name) for name in self.metrics if name != MODEL}

    def sliced(self, slices: Slices) -> dict[str, Any]:
        """All that is reported apart. A slice without rows is left out."""
        found: dict[str, Any] = {
            name: self.of_slice(number) for number, name in FAMILIARITY.items() if self.rows[number]
        }
        if slices.columns:
            found["by"] = {
                name: {text: self.of_slice(each) for each, text in slices.labels(name) if self.rows[each]}
                for name in slices.columns
            }
        return found
