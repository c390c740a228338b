"""A training run as one HTML page, with its charts inside. It has no scripts, and loads nothing."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from importlib.util import find_spec

from headrace.metrics import Metrics
from headrace.recipes.roles import ColumnRole
from headrace.reporting.features import MAX_ROWS, Rates
from headrace.version import __version__

_CURVES = {
    "Loss": {"train_logloss": "training", "train_loss": "training", "logloss": "validation"},
    "Validation": {"auc": "AUC", "hr@10": "HR@10", "ndcg@10": "NDCG@10"},
}


@dataclass(frozen=True)
class Report:
    """`metrics` is a table of text. Its first row is headings, and its first two columns are labels."""

    title: str
    summary: str
    metrics: Sequence[Sequence[str]]
    history: Sequence[Metrics]
    roles: Sequence[ColumnRole]
    rates: Mapping[str, Rates]
    seconds: Mapping[str, float]

    def html(self) -> str:
        from jinja2 import Environment

        template = files(__package__).joinpath("report.html").read_text("utf-8")
        charts = filter(None, (_chart(title, lines, self.history) for title, lines in _CURVES.items()))
        page = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(template)
        return page.render(vars(self), charts=list(charts), version=__version__, max_rows=MAX_ROWS)


def can_report() -> bool:
    return all(map(find_spec, ("jinja2", "matplotlib")))


def _chart(title: str, lines: Mapping[str, str], history: Sequence[Metrics]) -> str:
    """SVG that holds no text of the user's, or nothing if the history has none of the lines."""
    from matplotlib.figure import Figure

    if not (names := [name for name in lines if history and name in history[0]]):
        return ""
    figure = Figure((5, 3.2), layout="constrained")
    axes = figure.subplots()
    for name in names:
        points = [(check["epoch"], check[name]) for check in history]
        axes.plot(*zip(*points, strict=True), marker=".", label=lines[name])
    axes.set(title=title, xlabel="epoch")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    figure.savefig(
        svg := io.StringIO(), format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
    )
    return "<svg" + svg.getvalue().partition("<svg")[2]
