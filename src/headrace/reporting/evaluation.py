"""The results of `evaluate` as tables for a terminal, and as one HTML page without scripts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from headrace.reporting.charts import curve_chart, interval_chart
from headrace.reporting.page import render_page
from headrace.reporting.results import log_line, log_table
from headrace.tasks.baselines import BASELINES

Results = Mapping[str, Any]

MAX_PSI = 0.2
"""The usual limit of the population stability index, beyond which a column has drifted."""
CONSTANT = "constant"
"""The baseline of models that score rows."""

_OF_LISTS = {"recall@10": "Recall@10", "ndcg@10": "NDCG@10", "recall@20": "Recall@20", "ndcg@20": "NDCG@20"}
_OF_NEXT_ITEMS = {"hr@10": "HR@10", "ndcg@10": "NDCG@10", "hr@20": "HR@20", "mrr@20": "MRR@20"}
_OF_SCORES = {
    "auc": "AUC",
    "logloss": "log loss",
    "calibration": "calibration",
    "group_auc": "group AUC",
    "ndcg@10": "NDCG@10",
    "rmse": "RMSE",
}
_APART = ("known_users", "new_users", "known_items", "new_items")
_MAX_SLICES_SHOWN = 20


class Section(NamedTuple):
    """A table, whose first row is headings and whose first `labels` columns are no numbers.

    `points` has a label, a value and a standard error for each line of its chart, which shows `metric`
    and marks any `limit`.
    """

    title: str
    note: str
    rows: Sequence[Sequence[str]]
    labels: int = 1
    metric: str = ""
    points: Sequence[tuple[str, float | None, float | None]] = ()
    limit: float | None = None


@dataclass(frozen=True)
class EvaluationReport:
    """`results` is what `evaluate` returns, and `summary` says how they were measured."""

    title: str
    summary: str
    results: dict[str, Any]

    def log(self) -> None:
        log_line(self.summary)
        for section in self._sections():
            log_line(f"{section.title}. {section.note}".strip())
            log_table(section.rows, numbers_from=section.labels)

    def html(self) -> str:
        sections = [(each, interval_chart(each.metric, each.points, each.limit)) for each in self._sections()]
        curves = {
            label: [
                curve_chart("ROC curve", "false positive rate", "true positive rate", own["roc"]),
                curve_chart("Calibration", "mean score", "share of positives", own["calibration"]),
            ]
            for label, own in self.results.get("curves", {}).items()
            if own["roc"]
        }
        return render_page("evaluation.html", **vars(self), sections=sections, curves=curves)

    def _sections(self) -> Iterator[Section]:
        results, is_top_k = self.results, "catalogue" in self.results
        note, baselines = "Each is followed by its standard error.", _baselines(results)
        if results["test"]["rows"]:
            yield self._metrics("Metrics", note, {"": results}, baselines)
        if is_top_k and "new_users" in results:
            note = "They have no history, and are left out of all other figures."
            yield self._metrics("New users", note, {"": results["new_users"]}, baselines)
        if is_top_k and results["test"]["rows"]:
            yield self._catalogue()
        shown = _APART[2:] if is_top_k else _APART
        apart = {name.replace("_", " "): results[name] for name in shown if name in results}
        if any(name.startswith("new") for name in apart):
            note = "Only the targets of each kind count." if is_top_k else ""
            yield self._metrics("New and known", f"New is unknown from training. {note}".strip(), apart, [])
        for column, slices in results.get("by", {}).items():
            largest = sorted(slices, key=lambda value: -slices[value]["test"]["rows"])[:_MAX_SLICES_SHOWN]
            note = f"These are the largest of {len(slices):,} slices." if len(slices) > len(largest) else ""
            own = {value: each for value, each in slices.items() if value in largest}
            yield self._metrics(f"By {column}", note, own, [])
        yield self._drift()

    def _metrics(self, title: str, note: str, slices: Mapping[str, Results], baselines: list[str]) -> Section:
        test, is_top_k = self.results["test"], "catalogue" in self.results
        shown = _OF_SCORES if not is_top_k else _OF_NEXT_ITEMS if "mrr@20" in test else _OF_LISTS
        shown = {name: heading for name, heading in shown.items() if name in test}
        charted = "ndcg@10" if is_top_k else next(iter(shown))
        targets = [name.partition("_")[2] for name in test if name.startswith(("logloss_", "rmse_"))]
        suffixes = {name: f"_{name}" for name in targets} if len(targets) > 1 else {"": ""}
        # A line for each slice or, if there are baselines, for each of those in the only slice.
        lines = dict(slices)
        if baselines:
            (found,) = slices.values()
            lines = {"model": found} | {name: found[name] for name in baselines}
        labels = 1 + (len(suffixes) > 1)
        rows = [[*[""] * labels, "users" if is_top_k else "rows", *shown.values()]]
        for label, own in lines.items():
            heading, count = label, f"{own['test']['rows']:,}"
            for target, suffix in suffixes.items():
                rows.append(
                    [*[heading, target][:labels], count, *(_estimate(own, name + suffix) for name in shown)]
                )
                heading = count = ""
        points = [
            (label, own["test"][charted], own["standard_errors"][charted]) for label, own in lines.items()
        ]
        return Section(title, note, rows, labels, shown[charted], points)

    def _catalogue(self) -> Section:
        results = self.results
        rows = [["", "coverage@10", "coverage@20", "popularity bias@10", "popularity bias@20"]]
        for name, own in ({"model": results} | {name: results[name] for name in _baselines(results)}).items():
            found = own["catalogue"]
            rows.append(
                [
                    name,
                    *(_number(found[f"coverage@{k}"], ".1%") for k in (10, 20)),
                    *(_number(found[f"popularity_bias@{k}"], ".2f") for k in (10, 20)),
                ]
            )
        note = (
            f"Coverage is the share of its {results['catalogue']['items']:,} items that anyone is offered. "
            "A bias above 1 means that those offered are more popular than those that users chose."
        )
        return Section("Catalogue", note, rows)

    def _drift(self) -> Section:
        drift = {name: own for name, own in self.results["drift"].items() if own["drifted"] is not None}
        order = sorted(drift, key=lambda name: (not drift[name]["drifted"], -drift[name].get("psi", 0)))
        rows = [["column", "", "PSI", "missing", "unseen", "mean"]]
        for name in order[:_MAX_SLICES_SHOWN]:
            own = drift[name]
            changes = [
                f"{_number(own[then], form)} → {own[now]:{form}}"
                if own.get(then) is not None
                else _number(own.get(now), form)
                for then, now, form in (
                    ("training_missing", "missing", ".1%"),
                    ("expected_unseen", "unseen", ".1%"),
                    ("training_mean", "mean", ".4g"),
                )
            ]
            rows.append([name, "drifted" * own["drifted"], _number(own.get("psi"), ".3f"), *changes])
        drifted = sum(each["drifted"] for each in drift.values())
        note = (
            f"{drifted:,} of {len(drift):,} columns drifted. PSI is the population stability index, and each "
            "arrow goes from training to this data."
        )
        if len(drift) > _MAX_SLICES_SHOWN:
            note += f" These are the {_MAX_SLICES_SHOWN} that changed most."
        if others := len(self.results["drift"]) - len(drift):
            note += f" The model was saved without a profile of {others:,} more."
        points = [(name, drift[name].get("psi"), None) for name in order[:_MAX_SLICES_SHOWN]]
        return Section("Drift", note, rows, 2, "PSI", points, MAX_PSI)


def _baselines(results: Results) -> list[str]:
    return [name for name in (*BASELINES, CONSTANT) if name in results]


def _estimate(found: Results, metric: str) -> str:
    if metric not in found["test"]:
        return ""
    value, error = found["test"][metric], found["standard_errors"][metric]
    return "undefined" if value is None else f"{value:.4f}" + ("" if error is None else f"±{error:.4f}")


def _number(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)
