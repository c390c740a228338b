"""Charts as SVG, to be put inside a page. A label stays text, whatever it holds."""

import io
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

_MAX_LABEL = 32
# Two standard errors on either side hold the true value about 19 times in 20.
_ERRORS = 2


def interval_chart(
    metric: str, points: Sequence[tuple[str, float | None, float | None]], limit: float | None
) -> str:
    """A bar for each label that has a value, with its standard error if any. Nothing for fewer than two."""
    known = [(label, value, error) for label, value, error in points if value is not None]
    if len(known) < 2:
        return ""
    labels, values, errors = zip(*known, strict=True)
    axes = _axes(7, 0.9 + 0.27 * len(known))
    spreads = [_ERRORS * (each or 0) for each in errors] if any(errors) else None
    axes.barh(range(len(known)), values, 0.6, xerr=spreads, color="#6ea8d8", ecolor="#1c2430")
    if limit is not None:
        axes.axvline(limit, linestyle="--", linewidth=1, color="#c0392b")
    axes.set_yticks(range(len(known)), list(map(_shortened, labels)), parse_math=False)
    axes.set(xlabel=f"{metric}, with {_ERRORS} standard errors" if spreads else metric, xlim=(0, None))
    axes.set_ylim(len(known) - 0.4, -0.6)
    axes.grid(visible=False, axis="y")
    return _svg(axes.figure)


def curve_chart(title: str, across: str, up: str, points: Sequence[Sequence[float]]) -> str:
    """A line through the points, beside the diagonal."""
    axes = _axes(4.5, 3.6)
    top = max(map(max, points))
    axes.plot([0, top], [0, top], linestyle="--", linewidth=1, color="#9aa4b0")
    axes.plot(*zip(*points, strict=True), marker="." if len(points) < 20 else None)
    axes.set(title=title, xlabel=across, ylabel=up)
    return _svg(axes.figure)


def line_chart(title: str, across: str, lines: Mapping[str, Sequence[tuple[float, float]]]) -> str:
    """A line through each label's points, and a legend."""
    axes = _axes(5, 3.2)
    for label, points in lines.items():
        axes.plot(*zip(*points, strict=True), marker=".", label=label)
    axes.set(title=title, xlabel=across)
    axes.legend(frameon=False)
    return _svg(axes.figure)


def _shortened(label: str) -> str:
    text = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in label)
    return text if len(text) <= _MAX_LABEL else text[: _MAX_LABEL - 1] + "…"


def _axes(width: float, height: float) -> Any:
    from matplotlib.figure import Figure

    axes = Figure((width, height), layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.set_axisbelow(True)
    return axes


def _svg(figure: Any) -> str:
    from matplotlib import rc_context

    # The browser draws the text, so it does not matter which letters matplotlib's font has.
    with rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        metadata = dict.fromkeys(("Date", "Creator", "Format", "Type"))
        figure.savefig(svg := io.StringIO(), format="svg", metadata=metadata)
    return "<svg" + svg.getvalue().partition("<svg")[2]
