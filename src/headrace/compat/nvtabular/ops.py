"""NVTabular's operators. Each holds the op of Headrace's that does its work, with NVTabular's defaults."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from headrace import ops
from headrace.compat.merlin.dag import (
    ColumnSelector,
    Node,
    Operator,
    StatOperator,
    Subgraph,
    core_columns,
    nodes_in,
)
from headrace.compat.merlin.io import Dataset
from headrace.compat.names import complete
from headrace.compat.nvtabular.calls import with_frame
from headrace.compat.nvtabular.categories import write_categories
from headrace.dataset import Dataset as AnyDataset
from headrace.dataset import dataset_of, lazy_table_of
from headrace.distributed.ranks import on_first_rank
from headrace.errors import HeadraceError
from headrace.io.remote import as_path
from headrace.ops.base import Op
from headrace.ops.embedding_sizes import Sizes
from headrace.workflow.fitted_graph import not_fitted
from headrace.workflow.plan import Step, Value

__all__ = [
    "UDF",
    "AddMetadata",
    "AddProperties",
    "AddTags",
    "Bucketize",
    "Categorify",
    "Clip",
    "ColumnSelector",
    "ColumnSimilarity",
    "DataStats",
    "DifferenceLag",
    "DropLowCardinality",
    "Dropna",
    "FillMedian",
    "FillMissing",
    "Filter",
    "Groupby",
    "HashBucket",
    "HashedCross",
    "JoinExternal",
    "JoinGroupby",
    "LambdaOp",
    "ListSlice",
    "LogOp",
    "Normalize",
    "NormalizeMinMax",
    "Operator",
    "ReduceDtypeSize",
    "Rename",
    "StatOperator",
    "Subgraph",
    "TagAsItemFeatures",
    "TagAsItemID",
    "TagAsUserFeatures",
    "TagAsUserID",
    "TargetEncoding",
    "ValueCount",
    "get_embedding_sizes",
]


class _BuiltIn(Operator):
    """An operator that stands for an op of this `kind`, whose arguments it shows as attributes."""

    kind: ClassVar[Callable[..., Op]]

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self._nodes = [node for each in (*arguments, *keywords.values()) for node in nodes_in(each)]
        self._op = type(self).kind(
            *map(core_columns, arguments), **{name: core_columns(each) for name, each in keywords.items()}
        )

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if "_op" in vars(self) and name in (field.name for field in self._op.arguments()):
                return getattr(self._op, name)
            return super().__getattr__(name)

    def transform(self, col_selector: ColumnSelector, df: Any) -> Any:
        raise HeadraceError(
            f"{self.label}'s transform cannot be called or overridden. Use it in a Workflow, and put your "
            "own code in an Operator before or after it."
        )

    def applied_to(self, node: Node) -> Node:
        if type(self).transform is not _BuiltIn.transform:
            _BuiltIn.transform(self, ColumnSelector(), None)
        return Node(node.as_node() >> self._op, [node, *self._nodes], self)


def _same_as(op: type[Op]) -> Any:
    """The operator whose arguments and results are this op's."""
    members = {"__doc__": op.__doc__, "__module__": __name__, "__signature__": inspect.signature(op)}
    return type(op.__name__, (_BuiltIn,), {"kind": op, **members})


AddMetadata = _same_as(ops.AddMetadata)
AddProperties = _same_as(ops.AddProperties)
AddTags = _same_as(ops.AddTags)
Bucketize = _same_as(ops.Bucketize)
Clip = _same_as(ops.Clip)
ColumnSimilarity = _same_as(ops.ColumnSimilarity)
DataStats = _same_as(ops.DataStats)
DifferenceLag = _same_as(ops.DifferenceLag)
DropLowCardinality = _same_as(ops.DropLowCardinality)
Dropna = _same_as(ops.Dropna)
FillMissing = _same_as(ops.FillMissing)
Filter = _same_as(ops.Filter)
Groupby = _same_as(ops.Groupby)
HashBucket = _same_as(ops.HashBucket)
HashedCross = _same_as(ops.HashedCross)
JoinGroupby = _same_as(ops.JoinGroupby)
LogOp = _same_as(ops.LogOp)
ReduceDtypeSize = _same_as(ops.ReduceDtypeSize)
Rename = _same_as(ops.Rename)
TagAsItemFeatures = _same_as(ops.TagAsItemFeatures)
TagAsItemID = _same_as(ops.TagAsItemID)
TagAsUserFeatures = _same_as(ops.TagAsUserFeatures)
TagAsUserID = _same_as(ops.TagAsUserID)
ValueCount = _same_as(ops.ValueCount)


class Categorify(_BuiltIn):
    """Its ids are int64. A fit writes each vocabulary to `<out_path>/categories/unique.<column>.parquet`."""

    kind = ops.Categorify

    def __init__(
        self,
        freq_threshold: Any = 0,
        out_path: str | os.PathLike[str] | None = None,
        *,
        dtype: Any = None,
        num_buckets: Any = None,
        **arguments: Any,
    ) -> None:
        dtype = "int64" if dtype is None else dtype
        super().__init__(freq_threshold or 0, dtype=dtype, num_buckets=num_buckets or None, **arguments)
        self.out_path = out_path or "./"

    def learn(self, outputs: Sequence[Value]) -> None:
        on_first_rank(lambda: write_categories(as_path(self.out_path, None), _fitted_steps(outputs)))


class Normalize(_BuiltIn):
    """Its results are float64. A fit fills `means` and `stds`, by column."""

    kind = ops.Normalize

    def __init__(self, out_dtype: Any = None) -> None:
        super().__init__("float64" if out_dtype is None else out_dtype)
        self.means: dict[str, float] = {}
        self.stds: dict[str, float] = {}

    def learn(self, outputs: Sequence[Value]) -> None:
        for step in _fitted_steps(outputs):
            self.means[step.inputs[0].name], self.stds[step.inputs[0].name] = step.state.mean, step.state.std


class NormalizeMinMax(_BuiltIn):
    """Its results are float64. A fit fills `mins` and `maxs`, by column."""

    kind = ops.NormalizeMinMax

    def __init__(self, out_dtype: Any = None) -> None:
        super().__init__("float64" if out_dtype is None else out_dtype)
        self.mins: dict[str, float] = {}
        self.maxs: dict[str, float] = {}

    def learn(self, outputs: Sequence[Value]) -> None:
        self.mins |= _findings(outputs, "min")
        self.maxs |= _findings(outputs, "max")


class FillMedian(_BuiltIn):
    """A fit fills `medians`, by column."""

    kind = ops.FillMedian

    def __init__(self, add_binary_cols: bool = False) -> None:
        super().__init__(add_binary_cols)
        self.medians: dict[str, float] = {}

    def learn(self, outputs: Sequence[Value]) -> None:
        self.medians |= _findings(outputs, "median")


class JoinExternal(_BuiltIn):
    """Its table may also be a Dask frame."""

    kind = ops.JoinExternal

    def __init__(self, df_ext: Any, *arguments: Any, **keywords: Any) -> None:
        table = df_ext if isinstance(df_ext, AnyDataset) else Dataset(df_ext, cpu=True, client=None)
        super().__init__(dataset_of(lazy_table_of(table)), *arguments, **keywords)


class LambdaOp(_BuiltIn):
    """A function such as `f(col, df=None)` gets the frame too."""

    kind = ops.LambdaOp

    def __init__(self, f: Callable[..., Any], *arguments: Any, **keywords: Any) -> None:
        with suppress(TypeError, ValueError):  # It has no signature, or not two parameters.
            _, second = inspect.signature(f).parameters.values()
            if second.default is None and second.kind is second.POSITIONAL_OR_KEYWORD:
                f = partial(with_frame, f)
        super().__init__(f, *arguments, **keywords)


UDF = LambdaOp


class ListSlice(_BuiltIn):
    """It also records the greatest length as "value_count", by which models size their inputs."""

    kind = ops.ListSlice

    def applied_to(self, node: Node) -> Node:
        sliced, op = super().applied_to(node), self._op
        assert isinstance(op, ops.ListSlice)
        if op.pad or op.width is None:
            return sliced
        return sliced >> ops.AddProperties({"value_count": {"min": 0, "max": op.width}})


class TargetEncoding(_BuiltIn):
    """Its folds apply only to the dataset of the fit, and their numbers are never a column."""

    kind = ops.TargetEncoding

    def __init__(self, *arguments: Any, drop_folds: bool = True, **keywords: Any) -> None:
        if not drop_folds:
            raise HeadraceError("TargetEncoding gives no column of folds. Leave out drop_folds.")
        super().__init__(*arguments, **keywords)


def get_embedding_sizes(source: Any, output_dtypes: object = None) -> Sizes | tuple[Sizes, Sizes]:
    """The cardinality and embedding dimension of each categorical column of a fitted Workflow or node."""
    if isinstance(source, Node) and source.output_schema is None:
        raise not_fitted()
    return ops.get_embedding_sizes(source)


def _fitted_steps(outputs: Sequence[Value]) -> Iterator[Step]:
    """A column that no output of the workflow needs is not fitted."""
    steps = dict.fromkeys(value.step for value in outputs)
    return (step for step in steps if step and step.state is not None)


def _findings(outputs: Sequence[Value], name: str) -> dict[str, float]:
    steps: list[Any] = list(_fitted_steps(outputs))
    return {step.inputs[0].name: step.op.findings(step.state)[name] for step in steps}


complete(__name__)
