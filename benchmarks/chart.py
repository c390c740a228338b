"""Draw the JSON results of `benchmarks.preprocess` as a bar chart, with a panel for each machine."""

import argparse
import json
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.report import HEADRACE

ENGINE_NAMES = {
    HEADRACE: "Headrace",
    "pyarrow": "pyarrow",
    "polars": "Polars",
    "duckdb": "DuckDB",
    "nvtabular": "NVTabular",
}
FORM_NAMES = {"int32": "Parquet, int32 keys", "hex": "Parquet, string keys", "tsv": "Raw TSV"}

# The background is transparent, so every colour is a mid-tone that reads on both white and black.
INK, ACCENT, PEER = "#747d88", "#2f81f7", "#9aa3ad"
STYLE = {"font.size": 10, "text.color": INK, "ytick.color": INK, "svg.hashsalt": "headrace"}


def draw(reports: list[dict], out: Path) -> None:
    panels: dict[tuple[bool, int, int], list[dict]] = {}
    for report in reports:
        if results := [result for result in report["results"] if result["seconds"] and not result["failed"]]:
            key = (report["device"] != "cpu", report["rows"], report["machine"]["cores"])
            panels.setdefault(key, []).extend(results)
    if not panels:
        raise SystemExit("These files hold no successful result to draw.")
    with matplotlib.rc_context(STYLE):
        height = 1.6 + 0.28 * max(map(len, panels.values()))
        figure = Figure(figsize=(5 * len(panels), height), layout="constrained")
        figure.suptitle("Fit, transform and write: million rows a second", fontweight="bold")
        every_axes = figure.subplots(1, len(panels), squeeze=False)[0]
        for axes, ((_, rows, cores), results) in zip(every_axes, sorted(panels.items()), strict=True):
            gpu = next(filter(None, (result["measurement"]["gpu"] for result in results)), None)
            hardware = f"{gpu}, peers on {cores} cores" if gpu else f"{cores} CPU cores"
            axes.set_title(f"{hardware}; {rows / 1e6:g}M rows", loc="left", fontsize=10)
            _draw_panel(axes, results, rows)
        figure.savefig(out, transparent=True, metadata={"Date": None})


def _draw_panel(axes: Axes, results: list[dict], rows: int) -> None:
    position, ticks = 0.0, {}
    for form, form_name in FORM_NAMES.items():
        group = [result for result in results if result["case"] == form]
        if not group:
            continue
        axes.text(0, position, form_name, va="center", fontweight="bold")
        for result in sorted(group, key=lambda result: result["seconds"]):
            position += 1
            ours, speed = result["engine"] == HEADRACE, rows / result["seconds"] / 1e6
            bar = axes.barh(position, speed, height=0.72, color=ACCENT if ours else PEER)
            label = f"{speed:.0f}" if speed >= 10 else f"{speed:#.2g}"
            axes.bar_label(bar, [label], padding=4, color=ACCENT if ours else INK)
            ticks[position] = ENGINE_NAMES[result["engine"]]
        position += 1.4
    axes.set_yticks(list(ticks), list(ticks.values()))
    axes.set(xticks=[], ylim=(position - 0.8, -0.8), frame_on=False, xmargin=0.12)
    axes.tick_params(length=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="JSON files from preprocess and nvtabular_peer")
    parser.add_argument("--out", type=Path, required=True, help="an .svg or .png file")
    arguments = parser.parse_args()
    draw([json.loads(file.read_text()) for file in arguments.results], arguments.out)


if __name__ == "__main__":
    main()
