"""How often a model's features are missing, or hold a value that it has not learnt."""

from collections import Counter
from typing import NamedTuple

from torch import nn

from headrace.dataset import Dataset, lazy_table_of
from headrace.models import NextItem
from headrace.models.features import declared_features
from headrace.ops.conversion import numbers_of
from headrace.ops.vocabulary import IdLayout
from headrace.schema import Schema, Tags
from headrace.table import Lists, Table

MAX_ROWS = 1_000_000
_IDS = IdLayout.standard(buckets=1)


class Rates(NamedTuple):
    """Shares of a column's values. Only ids can be unseen."""

    ids: int | None
    missing: float
    unseen: float | None


def feature_rates(model: nn.Module, held_out: Dataset) -> dict[str, Rates]:
    """Over the first rows, of a workflow that the command line made."""
    features = declared_features(model) or Schema()
    item, is_untrained = (
        (model.item, (model.popularity == 0).cpu()) if isinstance(model, NextItem) else (None, None)
    )

    def count(table: Table, first_row: int) -> Counter[tuple[str, str]]:
        found = Counter[tuple[str, str]]()
        for name, column in table.columns.items():
            numbers = numbers_of(column.elements if isinstance(column, Lists) else column)
            values, present = numbers.values, numbers.present()
            found[name, "values"] = len(values)
            if Tags.CATEGORICAL not in features[name].tags:
                found[name, "missing"] = 0 if present is None else int((~present).sum())
                continue
            # The catalogue has an id for every item, also for those that no training event has.
            is_unseen = (
                is_untrained[values.cpu()]
                if is_untrained is not None and name == item
                else values == _IDS.unseen_id
            )
            found[name, "missing"], found[name, "unseen"] = (
                int((values == _IDS.null_id).sum()),
                int(is_unseen.sum()),
            )
        return found

    with lazy_table_of(held_out.select(features.names).slice(0, MAX_ROWS)).scan() as scan:
        totals = sum(scan.map("Counting unseen values", count), Counter[tuple[str, str]]())

    def share(name: str, kind: str) -> float:
        return totals[name, kind] / max(1, totals[name, "values"])

    return {
        each.name: Rates(
            each.cardinality,
            share(each.name, "missing"),
            share(each.name, "unseen") if each.cardinality else None,
        )
        for each in features
    }
