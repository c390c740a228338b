"""ONNX for the PyTorch operations that the models use and that its exporter lacks or translates badly."""

from collections.abc import Callable
from typing import Any

import onnxscript
import torch

OPSET = 18

op: Any = onnxscript.opset18
_aten = torch.ops.aten


def _whole(*values: int) -> Any:
    return op.Constant(value_ints=list(values))


def _searchsorted(bounds, values, out_int32: bool = False, right: bool = False, side: str = "", sorter=None):  # type: ignore[no-untyped-def]
    """The models search only among positions, so a running count of the bounds answers every query."""
    beyond = op.Add(op.ReduceMax(op.Concat(values, _whole(0), axis=0)), _whole(1))
    zeros, ones = op.Expand(_whole(0), op.Add(beyond, _whole(1))), op.Expand(_whole(1), op.Shape(bounds))
    counts = op.ScatterElements(zeros, op.Min(bounds, beyond), ones, reduction="add")
    return op.Gather(op.CumSum(counts, op.Constant(value_int=0), exclusive=int(not right)), values)


def _index_add(sums, dim: int, index, terms, alpha: float = 1):  # type: ignore[no-untyped-def]
    """The exporter's choice is ScatterND, in which ONNX Runtime's threads race for an index that repeats."""
    assert (dim, alpha) == (0, 1)
    if len(terms.shape) > 1:
        index = op.Expand(op.Unsqueeze(index, _whole(*range(1, len(terms.shape)))), op.Shape(terms))
    return op.ScatterElements(sums, index, terms, reduction="add")


def _repeat_interleave(counts, output_size=None):  # type: ignore[no-untyped-def]
    ends = op.CumSum(counts, op.Constant(value_int=0))
    return _searchsorted(ends, _range(op.ReduceSum(counts, keepdims=0)), right=True)


def _embedding_bag(  # type: ignore[no-untyped-def]
    table,
    ids,
    starts,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights=None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
):
    """A weighted sum. The exporter's own is a loop over the bags. Only the backward pass reads the rest."""
    assert (mode, include_last_offset) == (0, False)
    terms = op.Mul(op.Gather(table, ids), op.Unsqueeze(per_sample_weights, _whole(1)))
    bags = op.Sub(_searchsorted(starts, _range(op.Size(ids)), right=True), _whole(1))
    sums = op.ConstantOfShape(op.Concat(op.Shape(starts), op.Shape(table, start=1), axis=0))
    places = op.Expand(op.Unsqueeze(bags, _whole(1)), op.Shape(terms))
    return op.ScatterElements(sums, places, terms, reduction="add"), *(op.Identity(bags) for _ in range(3))


def _triu_indices(  # type: ignore[no-untyped-def]
    row: int,
    col: int,
    offset: int = 0,
    dtype: int = -1,
    layout: str = "",
    device: str = "",
    pin_memory: bool = False,
):
    """A constant. The exporter computes it in the graph, and fails if there is no pair."""
    return op.Constant(value=onnxscript.ir.tensor(torch.triu_indices(row, col, offset).numpy()))


def _range(stop: Any) -> Any:
    return op.Range(op.Constant(value_int=0), stop, op.Constant(value_int=1))


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    _aten.searchsorted.Tensor: _searchsorted,
    _aten.index_add.default: _index_add,
    _aten.triu_indices.default: _triu_indices,
    _aten.repeat_interleave.Tensor: _repeat_interleave,
    _aten.embedding_bag.default: _embedding_bag,
    _aten.embedding_bag.padding_idx: _embedding_bag,
}
