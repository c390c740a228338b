"""A training run as one HTML page, with its charts inside. It has no scripts, and loads nothing."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any, NamedTuple

from torch import nn

from headrace.dataset import Dataset, lazy_table_of
from headrace.metrics import Metrics
from headrace.models.features import declared_features
from headrace.ops.conversion import numbers_of
from headrace.ops.vocabulary import IdLayout
from headrace.reporting.charts import line_chart
from headrace.reporting.page import render_page
from headrace.schema import Schema, Tags
from headrace.table import Lists, Table
from headrace.tasks.registry import family_of

_MAX_ROWS = 1_000_000
_IDS = IdLayout.standard(buckets=1)
_CURVES = {
    "Loss": {
        "train_logloss": "training",
        "train_loss": "training",
        "logloss": "validation",
        "loss": "validation",
    },
    "Validation": {"auc": "AUC", "hr@10": "HR@10", "ndcg@10": "NDCG@10"},
}


class Rates(NamedTuple):
    """The size of a feature's vocabulary, and the shares of its values that are missing and unseen."""

    ids: int | None
    missing: float
    unseen: float | None


@dataclass(frozen=True)
class Report:
    """What the page shows.

    `metrics` is a table of text: its first row is headings, and its first two columns are labels.
    Each of `roles` has the `name`, `dtype`, `role` and `reason` of a raw column.
    `importance` is by target and then by column, the most important first.
    """

    title: str
    summary: str
    metrics: Sequence[Sequence[str]]
    history: Sequence[Metrics]
    roles: Sequence[Any]
    rates: Mapping[str, Rates]
    seconds: Mapping[str, float]
    importance: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    warnings: Sequence[str] = ()

    def html(self) -> str:
        charts = filter(None, (_chart(title, lines, self.history) for title, lines in _CURVES.items()))
        return render_page("report.html", **vars(self), charts=list(charts), max_rows=_MAX_ROWS)


def can_report() -> bool:
    return all(map(find_spec, ("jinja2", "matplotlib")))


def feature_rates(model: nn.Module, held_out: Dataset) -> dict[str, Rates]:
    """How often each feature is missing or unseen, in the first rows of a recipe's transformed data."""
    features = declared_features(model) or Schema()
    untrained = {name: flags.cpu() for name, flags in family_of(model).untrained_ids(model).items()}

    def count(table: Table, first_row: int) -> Counter[tuple[str, str]]:
        found = Counter[tuple[str, str]]()
        for name, column in table.columns.items():
            numbers = numbers_of(column.elements if isinstance(column, Lists) else column)
            values, present = numbers.values, numbers.present()
            found[name, "values"] = len(values)
            if Tags.CATEGORICAL not in features[name].tags:
                found[name, "missing"] = 0 if present is None else int((~present).sum())
                continue
            is_unseen = untrained[name][values.cpu()] if name in untrained else values == _IDS.unseen_id
            found[name, "missing"], found[name, "unseen"] = (
                int((values == _IDS.null_id).sum()),
                int(is_unseen.sum()),
            )
        return found

    with lazy_table_of(held_out.select(features.names).slice(0, _MAX_ROWS)).scan() as scan:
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


def _chart(title: str, lines: Mapping[str, str], history: Sequence[Metrics]) -> str:
    """SVG that holds no text of the user's, or nothing if the history has none of the lines."""
    # Of two metrics with one label, the later is drawn.
    if not (names := {label: name for name, label in lines.items() if history and name in history[0]}):
        return ""
    points = {label: [(each["epoch"], each[name]) for each in history] for label, name in names.items()}
    return line_chart(title, "epoch", points)
