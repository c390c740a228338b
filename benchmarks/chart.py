"""A bar chart of each engine's warm and whole-process times, with a group of bars for each case."""

import hashlib
import io
from pathlib import Path

from benchmarks.report import HEADRACE, display_name
from benchmarks.results import KeptResult

# The background is transparent, so every colour is a mid-tone that reads on both white and black.
INK, ACCENT, PEER = "#747d88", "#2f81f7", "#9aa3ad"
STYLE = {"text.color": INK, "ytick.color": INK, "svg.hashsalt": "headrace", "svg.fonttype": "none"}


def svg(result: KeptResult) -> str:
    import matplotlib
    from matplotlib.figure import Figure

    bars = [(case, *each) for case, own in result.measurements().items() for each in own.items()]
    cases = list(result.measurements())
    places = [place + 0.6 * cases.index(case) for place, (case, _, _) in enumerate(bars)]
    colours = [ACCENT if engine == HEADRACE else PEER for _, engine, _ in bars]
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(9, 0.8 + 0.3 * len(bars)), layout="constrained")
        panels = figure.subplots(1, 2, sharex=True, sharey=True)
        titles = {"seconds": "Warm", "process_seconds": "Whole process"}
        for axes, (name, title) in zip(panels, titles.items(), strict=True):
            drawn = axes.barh(places, [getattr(timed, name) for _, _, timed in bars], color=colours)
            axes.bar_label(drawn, fmt="{:.3g} s", padding=4)
            axes.set_title(title, loc="left", fontsize=11, fontweight="bold")
            axes.set(xticks=[], frame_on=False, xmargin=0.15)
            axes.tick_params(length=0)
        panels[0].set_yticks(places, [f"{case}: {display_name(engine)}" for case, engine, _ in bars])
        panels[0].invert_yaxis()
        metadata = {"Date": None, "Creator": None, "Description": _digest(result)}
        figure.savefig(text := io.StringIO(), format="svg", transparent=True, metadata=metadata)
    return text.getvalue()


def shows(file: Path, result: KeptResult) -> bool:
    """By a digest in the file, since each version of matplotlib draws a little differently."""
    return file.exists() and _digest(result) in file.read_text()


def _digest(result: KeptResult) -> str:
    return hashlib.sha256(repr(result.results).encode()).hexdigest()
