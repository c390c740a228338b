"""What a ranking run predicts: the checks of its targets, their baseline, and the table of their metrics."""

import math
from collections.abc import Mapping

from headrace.errors import HeadraceError
from headrace.metrics import Metrics
from headrace.models.ranking.mmoe import Targets
from headrace.recipes.arguments import option
from headrace.recipes.splits import Split, Splits
from headrace.tasks.multi_task import TargetSummary, check_learnable, summarise_targets
from headrace.tasks.ranking import count_positives

Baseline = dict[str, dict[str, Metrics]]
"""By held-out part and then by target, the metrics of giving every row the training rows' mean."""

_HEADINGS = {
    "auc": "AUC",
    "logloss": "log loss",
    "calibration": "calibration",
    "group_auc": "group AUC",
    "ndcg@10": "NDCG@10",
    "rmse": "RMSE",
}


def is_one_label(targets: Targets) -> bool:
    """Whether DLRM and DCN can learn them. Anything else takes an MMoE."""
    return len(targets.columns) == len(targets.labels) == 1


def checked_baseline(splits: Splits, targets: Targets) -> Baseline:
    """Read every target and weight, and refuse what could not be learnt."""
    if is_one_label(targets):
        train, *held_out = _summaries_of_label(splits, targets.labels[0])
    else:
        train, *held_out = (
            summarise_targets(part.dataset, targets, part.origin, part.first_row) for part in splits
        )
        check_learnable(train, targets)
    return {
        part: {
            name: _of_constant(train[name].mean, own[name], name in targets.labels) for name in targets.names
        }
        for part, own in zip(("valid", "test"), held_out, strict=True)
    }


def check_targets(part: Split, targets: Targets) -> None:
    """Refuse a value that a target or a weight cannot have, by its row in `part`."""
    if is_one_label(targets):
        count_positives(part.dataset, targets.labels[0], part.origin, part.first_row)
    else:
        summarise_targets(part.dataset, targets, part.origin, part.first_row)


def check_all_positive(part: Split, label: str) -> None:
    if others := part.dataset.num_rows - count_positives(part.dataset, label, part.origin, part.first_row):
        raise HeadraceError(
            f"{option('negatives')} is for a log of positives only, but the label {label!r} is 0 in "
            f"{others:,} rows of {part.origin}. Leave out {option('negatives')}, or those rows."
        )


def metrics_table(
    metrics: Mapping[str, Metrics], linear: Mapping[str, Metrics], baseline: Baseline, targets: Targets
) -> list[list[str]]:
    """By held-out part: the model's `metrics`, the `linear` baseline's, and the constant's."""
    columns = [name for name in _HEADINGS if name in metrics["test"]]

    def shown(value: float | None) -> str:
        return "" if value is None else "undefined" if math.isnan(value) else f"{value:.4f}"

    table = [["", "", "rows", *(_HEADINGS[name] for name in columns)]]
    for part, own in metrics.items():
        for target, constant in baseline[part].items():
            suffix = "" if is_one_label(targets) else f"_{target}"
            heading = [part, target if len(targets.names) > 1 else "model", f"{constant['rows']:,}"]
            table.append([*heading, *(shown(own.get(name + suffix)) for name in columns)])
            rows = "" if linear[part]["rows"] == own["rows"] else f"{linear[part]['rows']:,}"
            table.append(["", "linear", rows, *(shown(linear[part].get(name + suffix)) for name in columns)])
            table.append(["", "constant", "", *(shown(constant.get(name)) for name in columns)])
    return table


def _summaries_of_label(splits: Splits, label: str) -> list[dict[str, TargetSummary]]:
    summaries = []
    for part in splits:
        rows = part.dataset.num_rows
        share = count_positives(part.dataset, label, part.origin, part.first_row) / rows
        summaries.append({label: TargetSummary(rows, rows, share, share * (1 - share))})
    if not (train := summaries[0][label]).variance:
        raise HeadraceError(
            f"The label {label!r} is {train.mean:.0f} in all {train.rows:,} training rows, so "
            "there is nothing to learn. If the data is sorted by label, shuffle it."
            + (f" For a log of positives only, use {option('negatives')}." if train.mean else "")
        )
    return summaries


def _of_constant(constant: float, own: TargetSummary, is_label: bool) -> Metrics:
    if not own.rows:
        return {"rows": 0}
    if not is_label:
        return {"rows": own.rows, "rmse": math.sqrt(own.variance + (own.mean - constant) ** 2)}
    constant = min(max(constant, 1e-15), 1 - 1e-15)  # Very unequal weights may round it to 0 or 1.
    loss = -(own.mean * math.log(constant) + (1 - own.mean) * math.log1p(-constant))
    return {"rows": own.rows, "auc": 0.5 if own.variance else math.nan, "logloss": loss}
