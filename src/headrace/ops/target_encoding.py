"""TargetEncoding, which replaces a key by its smoothed mean of a target."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import pyarrow as pa
import torch
from torch import Tensor

from headrace.errors import HeadraceError, whole_number
from headrace.execution.large_table import LargeTable
from headrace.kernels.hashing import Keys
from headrace.ops.aggregates import stored_as
from headrace.ops.arguments import columns_in, float_type, integer, names_in, plain_number
from headrace.ops.base import ROW_NUMBER, NumberedOp, Unit
from headrace.ops.by_key import ByKeyOp
from headrace.ops.conversion import numbers_of, zero_where_missing
from headrace.ops.graph import Columns, Node
from headrace.ops.non_finite import cannot_fit
from headrace.ops.summaries import Summary, table_of
from headrace.runtime.device import CPU
from headrace.runtime.merlin_arguments import STATISTICS_TUNING, ignores_tuning
from headrace.schema import ColumnSchema, Schema, Tags
from headrace.table import Column, Numbers, Table
from headrace.table.dtypes import storage_dtype
from headrace.table.groups import Groups
from headrace.table.keys import buckets
from headrace.table.lookup import RowIndex

_SEED_STRIDE = 0x2545F4914F6CDD1D


class _Totals(NamedTuple):
    """Counts and sums, after a first row of zeros for the keys that were never seen."""

    keys: RowIndex
    columns: dict[str, Tensor]

    def find(self, keys: Sequence[Column]) -> dict[str, Tensor]:
        rows = self.keys.find(keys).add_(1)
        return {name: column.index_select(0, rows) for name, column in self.columns.items()}


@ignores_tuning(*STATISTICS_TUNING)
@dataclass(frozen=True)
class TargetEncoding(ByKeyOp, NumberedOp):
    """(sum + p_smooth * mean) / (count + p_smooth) of the target by key, as `TE_<keys>_<target>`.

    `transform` uses all the statistics, needs no target, and gives an unseen key the mean.
    `fit_transform` leaves out each row's own fold, so that no row sees its own target.

    Args:
        target: A name, several, or a part of the graph. Rows where it is null do not count.
        target_mean: The mean to smooth toward. By default, the fitted one.
        kfold: The number of folds. 1 turns them off.
        fold_seed: Folds are a hash of this and the row's number. With None, rows take turns.
        p_smooth: How many rows the mean is worth.
        out_col: Names for the outputs, in the order of the keys and then of the targets.
        out_dtype: A float type.
        name_sep: What joins the names of a key's columns.

    >>> from headrace import Workflow
    >>> rows = pa.table({"ad": ["a", "a", "b", "b"], "click": [1, 1, 0, 0]})
    >>> Workflow(["ad"] >> TargetEncoding("click", kfold=1, p_smooth=2)).fit_transform(rows).to_pydict()
    {'TE_ad_click': [0.75, 0.75, 0.25, 0.25]}
    """

    target: Columns
    target_mean: float | None = None
    kfold: int = 3
    fold_seed: int | None = 42
    p_smooth: float = 20
    out_col: str | Sequence[str] | Sequence[Sequence[str]] | None = None
    out_dtype: Any = "float32"
    _: KW_ONLY
    name_sep: str = "_"

    def __post_init__(self) -> None:
        self._settle("target", columns_in("TargetEncoding's target", self.target, required=True))
        if self.target_mean is not None:
            self._settle("target_mean", plain_number("TargetEncoding's target_mean", self.target_mean))
        self._settle(
            "kfold",
            whole_number("TargetEncoding's kfold", 3 if self.kfold is None else self.kfold, minimum=1),
        )
        if self.fold_seed is not None:
            self._settle("fold_seed", integer("TargetEncoding's fold_seed", self.fold_seed))
        self._settle("p_smooth", plain_number("TargetEncoding's p_smooth", self.p_smooth))
        if self.p_smooth < 0:
            raise HeadraceError(f"TargetEncoding's p_smooth is {self.p_smooth}. Give 0 or more.")
        nested = self.out_col if isinstance(self.out_col, list | tuple) else [self.out_col]
        self._settle(
            "out_col", tuple(name for each in nested for name in names_in("TargetEncoding's out_col", each))
        )
        self._settle("out_dtype", float_type("TargetEncoding's out_dtype", self.out_dtype))

    def also_reads(self) -> Node | Unit:
        assert isinstance(self.target, Node | tuple)
        return self.target

    def sources(self, output: str, inputs: Unit) -> Unit:
        return self.binding.columns + ((ROW_NUMBER,) if self._uses_folds else ())

    def describe(self, inputs: Schema, state: Summary | None) -> Schema:
        self._check_inputs(inputs, state)
        if state is not None and self.binding.on_fitted_rows:
            self._check_means(state)
        return Schema(
            ColumnSchema(name, self.out_dtype, frozenset({Tags.CONTINUOUS})) for name in self._names()
        )

    def summarise(self, inputs: Table) -> Table:
        rows = self._named_keys(self._keys(inputs)) | {"fold": self._folds(inputs)}
        for target in self.binding.others:
            numbers = numbers_of(inputs[target])
            values, present = numbers.as_float64(), numbers.present()
            rows[f"count {target}"] = Numbers(
                pa.float64(), zero_where_missing(torch.ones_like(values), present)
            )
            rows[f"sum {target}"] = Numbers(pa.float64(), zero_where_missing(values, present))
        return self.merge(table_of(rows))

    def merge(self, summaries: Table) -> Table:
        keys = self._summary_keys(summaries)
        groups = Groups([*keys, summaries["fold"]])
        sums = {name: Numbers(pa.float64(), each) for name, each in self._added_up(summaries, groups).items()}
        return table_of({**self._named_keys(keys, groups), "fold": groups.first(summaries["fold"]), **sums})

    def conclude(self, summary: Table) -> dict[str, Any]:
        # The findings are kept, and the op that is first asked for them may not be bound to its targets.
        targets = [name.removeprefix("sum ") for name in summary.columns if name.startswith("sum ")]
        return {
            f"mean of {target}": float(
                summary.tensor(f"sum {target}").sum() / summary.tensor(f"count {target}").sum().clamp(min=1)
            )
            for target in targets
        }

    def conclude_large(self, summary: LargeTable) -> dict[str, Any]:
        names = [name for name in summary.schema.names if name.startswith(("count ", "sum "))]
        parts = summary.each_part(
            lambda part: {name: float(part.tensor(name).sum()) for name in names}, names
        )
        return self.conclude(Table.from_arrow(pa.Table.from_pylist(parts), CPU))

    def joined(self, inputs: Table, state: Summary) -> dict[str, Column]:
        totals = state.prepared(inputs.device, self._by_key).find(self._keys(inputs))
        if self._uses_folds:
            own = state.prepared(inputs.device, self._by_fold).find(
                [*self._keys(inputs), self._folds(inputs)]
            )
            totals = {name: each - own[name] for name, each in totals.items()}
        outputs: dict[str, Column] = {}
        for name, target in zip(self._names(), self.binding.others, strict=True):
            mean = self.findings(state)[f"mean of {target}"] if self.target_mean is None else self.target_mean
            counts, sums = totals[f"count {target}"], totals[f"sum {target}"]
            smoothed = (sums + self.p_smooth * mean) / (counts + self.p_smooth)
            outputs[name] = stored_as(self.out_dtype, smoothed.masked_fill_(counts == 0, mean))
        return outputs

    @property
    def _uses_folds(self) -> bool:
        return self.binding.on_fitted_rows and self.kfold > 1

    def _check_means(self, state: Summary) -> None:
        largest = torch.finfo(storage_dtype(self.out_dtype) or torch.float64).max
        for target in self.binding.others:
            if not abs(self.findings(state)[f"mean of {target}"]) <= largest:
                raise cannot_fit(self, target)

    def _folds(self, inputs: Table) -> Numbers:
        rows = inputs.tensor(ROW_NUMBER)
        if self.fold_seed is None:
            return Numbers(pa.int64(), rows % self.kfold)
        return Numbers(pa.int64(), buckets(Keys(rows + self.fold_seed * _SEED_STRIDE % 2**62), self.kfold))

    def _names(self) -> Sequence[str]:
        keys, targets = self.name_sep.join(self.binding.columns), self.binding.others
        if not self.out_col:
            return [f"TE_{keys}_{target}" for target in targets]
        if len(self.out_col) != (needed := self.binding.total * len(targets)):
            raise HeadraceError(
                f"TargetEncoding's out_col has {len(self.out_col)} names for {needed} "
                "outputs. Give one for each key and target."
            )
        return [str(name) for name in self.out_col[self.binding.number * len(targets) :][: len(targets)]]

    def _added_up(self, summary: Table, groups: Groups) -> dict[str, Tensor]:
        names = [f"{part} {target}" for target in self.binding.others for part in ("count", "sum")]
        return {name: groups.add_up(summary.tensor(name).index_select(0, groups.order)) for name in names}

    def _by_key(self, summary: Table) -> _Totals:
        return self._totals(summary, self._summary_keys(summary))

    def _by_fold(self, summary: Table) -> _Totals:
        return self._totals(summary, [*self._summary_keys(summary), summary["fold"]])

    def _totals(self, summary: Table, keys: Sequence[Column]) -> _Totals:
        groups = Groups(keys)
        columns = {
            name: torch.cat([each.new_zeros(1), each])
            for name, each in self._added_up(summary, groups).items()
        }
        return _Totals(RowIndex([groups.first(key) for key in keys]), columns)
