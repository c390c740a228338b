"""Measuring a Recommender that scores rows, from the scores that its `predict_to_parquet` writes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from headrace import ops
from headrace.dataset import Dataset, dataset_of, lazy_table_of
from headrace.distributed.ranks import from_first_rank, on_every_rank
from headrace.errors import unknown_column
from headrace.inference import Recommender
from headrace.metrics.estimates import MAX_DISTINCT_SCORES, Auc, Estimate
from headrace.metrics.ranking import metrics_by_group
from headrace.models.ranking.mmoe import MMoE, Targets
from headrace.models.scoring import unwrapped
from headrace.recipes.evaluate.partitions import keys_of, partitions, rows_at_once
from headrace.recipes.evaluate.slices import (
    ALL,
    KNOWN_ITEMS,
    KNOWN_USERS,
    MODEL,
    NEW_ITEMS,
    NEW_USERS,
    Estimates,
    Slices,
    Tally,
)
from headrace.recipes.known_ids import KnownIds, known_ids, raw_name
from headrace.recipes.splits import Split
from headrace.reporting.evaluation import CONSTANT
from headrace.runtime.device import device_scope
from headrace.runtime.memory import budget_for
from headrace.runtime.scratch import Scratch
from headrace.schema import Schema, Tags
from headrace.table import Table
from headrace.table.numbers import array_as_numbers
from headrace.tasks.multi_task import summarise_targets
from headrace.tasks.ranking import label_name
from headrace.workflow import Workflow, fitted_graph_of

_KEPT = "raw "
_CALIBRATION_BINS = 10
_BYTES_PER_SCORE, _MIN_DISTINCT_SCORES = 400, 2**17
# A float32 probability of 0 or 1 stands for one at least this close to it.
_LOWEST, _HIGHEST = 2.0**-149, 1 - 2.0**-25


def targets_of(recommender: Recommender) -> Targets:
    """By their names among the workflow's outputs."""
    if isinstance(model := unwrapped(recommender.model), MMoE):
        return model.targets
    return Targets((label_name(recommender.workflow.output_schema, "the workflow's output"),))


class ScoreTally:
    """Adds up the metrics of a model's scores, and of the constant that is each target's mean in `data`."""

    def __init__(self, recommender: Recommender, data: Split, slices: Slices) -> None:
        self._recommender, self._data, self._targets = recommender, data, targets_of(recommender)
        workflow, rows, made = recommender.workflow, data.dataset, recommender.provenance
        self._group = group = made and made.column("group")
        plan = fitted_graph_of(workflow).plan_for(workflow.input_schema)
        for name in [*plan.needs(self._targets.columns), *filter(None, [group])]:
            if name not in rows.schema:
                raise unknown_column(name, rows.schema.names, f"{data.origin}, and the metrics need it")
        self._truth = workflow.transform(rows).select(self._targets.columns)
        self._summaries = summarise_targets(self._truth, self._targets, data.origin)
        # Raw columns are copied beside the scores. A target that the workflow computes is read apart.
        self._are_raw = not any(isinstance(step.op, ops.Groupby) for step in plan.steps) and all(
            raw_name(plan.outputs[name]) == name for name in self._targets.columns
        )
        self._familiar = _users_and_items(recommender)
        self._tally, device = Tally(slices, rows.device), rows.device
        room = budget_for(device, rows.memory_limit).device // max(1, len(self._targets.labels))
        limit = min(MAX_DISTINCT_SCORES, max(_MIN_DISTINCT_SCORES, room // _BYTES_PER_SCORE))
        self._aucs = {name: Auc(slices.count, device, limit) for name in self._targets.labels}

    def add_all(self) -> None:
        group = [self._group] if self._group else []
        kept = [*self._tally.slices.raw_names, *(each.name for each in self._familiar.values()), *group]
        kept += self._targets.columns if self._are_raw else []
        scratch = Scratch()
        try:
            scored = self._scored(list(dict.fromkeys(kept)), from_first_rank(lambda: scratch.path))
            with device_scope(self._tally.device):
                for rows in self._in_parts(scored):
                    self._add(rows)
            on_every_rank(lambda: None)  # The others may still be reading the first rank's folder.
        finally:
            scratch.remove()

    def results(self) -> dict[str, Any]:
        estimates = self._named_as_in_training(self._tally.estimates())
        curves = {name: auc.curves(ALL, _CALIBRATION_BINS) for name, auc in self._aucs.items()}
        return estimates.of_slice(ALL) | estimates.sliced(self._tally.slices) | {"curves": curves}

    def _scored(self, kept: Sequence[str], folder: Path) -> Dataset:
        """A kept column gets a prefix, since it may have the name of a score."""
        raw = lazy_table_of(self._data.dataset)
        sources = {name: name for name in raw.schema.names} | {_KEPT + name: name for name in kept}
        schema = Schema(replace(raw.schema[source], name=name) for name, source in sources.items())

        def copied(table: Table, names: Sequence[str]) -> Table:
            return Table({name: table[sources[name]] for name in names}, table.num_rows, table.device)

        both = raw.derive(schema, lambda names: list(dict.fromkeys(map(sources.get, names, names))), copied)
        return self._recommender.predict_to_parquet(
            dataset_of(both.made_from(raw, f"copies of {kept}")),
            folder / "scores",
            keep=[_KEPT + name for name in kept],
        )

    def _in_parts(self, scored: Dataset) -> Iterator[pa.Table]:
        if self._group:
            key = _KEPT + self._group
            yield from (rows for (rows,) in partitions([scored], key, scored.schema[key].dtype))
            return
        step = rows_at_once(scored)
        for start in range(0, scored.num_rows, step):
            rows = scored.slice(start, start + step).to_arrow()
            if not self._are_raw:
                truth = self._truth.slice(start, start + step).to_arrow()
                for name in truth.column_names:
                    rows = rows.append_column(_KEPT + name, truth[name])
            yield rows

    def _add(self, scored: pa.Table) -> None:
        targets, tally = self._targets, self._tally
        raw = pa.table(
            {name.removeprefix(_KEPT): scored[name] for name in scored.column_names if name.startswith(_KEPT)}
        )

        def numbers(table: pa.Table, name: str) -> Tensor:
            values = array_as_numbers(table[name], name).cast(pa.float64(), safe=False)
            return torch.tensor(values.to_numpy(), device=tally.device)

        slicings = [torch.full((len(raw),), ALL), *tally.slices.numbers_in(raw)]
        for (known, new), ids in self._familiar.items():
            slicings.append(torch.where(ids.are_new(raw[ids.name]), new, known))
        groups = None
        if self._group:
            keys = keys_of(raw, self._group, raw[self._group].type).dictionary_encode(null_encoding="encode")
            groups = torch.tensor(np.asarray(keys.indices), dtype=torch.int64, device=tally.device)
        slicings = [each.to(tally.device) for each in slicings]
        tally.count(torch.cat(slicings))
        for name in targets.names:
            values, scores = (
                numbers(raw, name),
                numbers(scored, f"score_{name}" if len(targets.names) > 1 else "score"),
            )
            weights = torch.ones_like(values) if targets.weight is None else numbers(raw, targets.weight)
            rows = (~values.isnan() & (weights > 0)).nonzero().view(-1)
            both = {MODEL: scores[rows], CONSTANT: torch.full_like(values[rows], self._summaries[name].mean)}
            for slices in slicings:
                if name not in targets.labels:
                    errors = {who: weights[rows] * (own - values[rows]).square() for who, own in both.items()}
                    tally.add(f"rmse_{name}", slices[rows], errors, weights[rows], paired=False)
                    continue
                self._add_label(name, slices[rows], both, values[rows], weights[rows])
                if groups is not None:
                    self._add_groups(name, slices[rows], both, values[rows], weights[rows], groups[rows])

    def _add_label(
        self, name: str, slices: Tensor, scores: dict[str, Tensor], labels: Tensor, weights: Tensor
    ) -> None:
        self._aucs[name].add(slices, scores[MODEL], labels, weights)
        losses = {
            who: -weights
            * torch.where(labels == 1, own.clamp(min=_LOWEST), 1 - own.clamp(max=_HIGHEST)).log()
            for who, own in scores.items()
        }
        self._tally.add(f"logloss_{name}", slices, losses, weights)
        predicted = {who: weights * own for who, own in scores.items()}
        self._tally.add(f"calibration_{name}", slices, predicted, weights * labels, paired=False)

    def _add_groups(
        self,
        name: str,
        slices: Tensor,
        scores: dict[str, Tensor],
        labels: Tensor,
        weights: Tensor,
        groups: Tensor,
    ) -> None:
        """Within a slice, a group has only its rows of that slice."""
        count = self._tally.slices.count
        found = {
            who: metrics_by_group(own, labels, weights, groups * count + slices)
            for who, own in scores.items()
        }
        for metric, (ids, _, totals) in found[MODEL].items():
            values = {who: totals * own[metric].values for who, own in found.items()}
            self._tally.add(f"{metric}_{name}", ids % count, values, totals)

    def _named_as_in_training(self, found: Estimates) -> Estimates:
        """A metric has its plain name for the first target that has it. An MMoE's has `_<target>` too."""
        model, targets = unwrapped(self._recommender.model), self._targets
        aucs = {name: auc.estimates() for name, auc in self._aucs.items()}

        def named(by_target: dict[str, list[Estimate]]) -> dict[str, list[Estimate]]:
            own: dict[str, list[Estimate]] = {}
            for name in targets.names:
                for metric in ("auc", "logloss", "calibration", "group_auc", "ndcg@10", "rmse"):
                    if (each := by_target.get(f"{metric}_{name}")) is not None:
                        each = [one.sqrt() for one in each] if metric == "rmse" else each
                        own.setdefault(metric, each)
                        own |= {f"{metric}_{name}": each} if isinstance(model, MMoE) else {}
            return own

        for name, each in aucs.items():
            found.metrics[MODEL][f"auc_{name}"] = found.differences[CONSTANT][f"auc_{name}"] = each
            # 0.5 without any error, wherever an AUC is defined.
            found.metrics[CONSTANT][f"auc_{name}"] = [Estimate(0.5 + 0 * auc, 0 * auc) for auc, _ in each]
        metrics = {who: named(each) for who, each in found.metrics.items()}
        if isinstance(model, MMoE):
            for own in metrics.values():
                own["loss"] = _total_losses(own, model)
        return Estimates(found.rows, metrics, {CONSTANT: named(found.differences[CONSTANT])})


def _total_losses(metrics: dict[str, list[Estimate]], model: MMoE) -> list[Estimate]:
    """The sum that training minimises. The targets' errors depend on each other, so it is given none."""
    parts = [
        [each.value for each in metrics[f"logloss_{name}"]]
        if name in model.targets.labels
        else [(each.value / scale) ** 2 / 2 for each in metrics[f"rmse_{name}"]]
        for name, scale in zip(model.targets.names, model.scales.tolist(), strict=True)
    ]
    return [Estimate(float(total), math.nan) for total in np.nansum(parts, axis=0)]


def _users_and_items(recommender: Recommender) -> dict[tuple[int, int], KnownIds]:
    """The vocabularies of those that the recipe named or the workflow tags, by their two slices."""
    workflow: Workflow = recommender.workflow
    made, found = recommender.provenance, dict[tuple[int, int], KnownIds]()
    for argument, tag, slices in (
        ("user", Tags.USER_ID, (KNOWN_USERS, NEW_USERS)),
        ("item", Tags.ITEM_ID, (KNOWN_ITEMS, NEW_ITEMS)),
    ):
        for name, ids in known_ids(workflow).items():
            is_meant = (
                name == (made and made.column(argument)) or tag in workflow.output_schema[ids.output].tags
            )
            if is_meant and not workflow.input_schema[name].is_list:
                found.setdefault(slices, ids)
    return found
