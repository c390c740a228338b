"""ColumnSimilarity, which compares two ids by their rows in sparse feature matrices."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from headrace.errors import HeadraceError
from headrace.kernels.gather import offsets_from_lengths, range_positions
from headrace.ops.arguments import one_of
from headrace.ops.base import Unit
from headrace.ops.conversion import both, numbers_of, zero_where_missing
from headrace.ops.mixins.ids import ReadsIds
from headrace.ops.mixins.numbers import ReadsNumbers
from headrace.runtime.merlin_arguments import ignores_tuning
from headrace.runtime.prepared import Prepared
from headrace.schema import ColumnSchema, Schema, Tags
from headrace.table import Column, Lists, Numbers, Table

# Every pair of ids is expanded to the features of the left one, this many at a time.
_FEATURES_AT_ONCE = 1 << 22
_ROW_STRIDE = 1 << 32


class _Matrix(NamedTuple):
    """A sparse matrix, in ascending order of its `cells`, which are row * _ROW_STRIDE + feature."""

    offsets: Tensor
    cells: Tensor
    weights: Tensor


@ignores_tuning("on_device")
@dataclass(frozen=True, eq=False)
class ColumnSimilarity(ReadsIds, ReadsNumbers):
    """For each pair `[a, b]` of id columns, the inner product of their feature rows, as `a_b_sim`.

    The features are SciPy sparse matrices or 2-D arrays with a row for each id, and are saved with the
    workflow. The metric "cosine" scales rows to length 1, "tfidf" first weights each feature by
    ln(rows / rows that have it), and "inner" does neither. A null id gives null.
    """

    left_features: Any
    right_features: Any = None
    metric: str = "tfidf"

    def __post_init__(self) -> None:
        one_of("ColumnSimilarity's metric", self.metric, ("tfidf", "cosine", "inner"))
        self._settle("left_features", _as_lists("left_features", self.left_features))
        if self.right_features is not None:
            self._settle("right_features", _as_lists("right_features", self.right_features))
        self._settle("_prepared", Prepared())

    def units(self, groups: Sequence[Unit]) -> list[Unit]:
        if others := [group for group in groups if len(group) != 2]:
            raise HeadraceError(
                f"ColumnSimilarity needs pairs of columns, such as [['a', 'b']], not {list(others[0])}."
            )
        return list(groups)

    def describe(self, inputs: Schema, state: None) -> Schema:
        for column in inputs:
            if not pa.types.is_integer(column.dtype) and not pa.types.is_null(column.dtype):
                raise HeadraceError(
                    f"ColumnSimilarity needs row numbers, but column {column.name!r} is {column.dtype}. "
                    "Give it integers."
                )
        return Schema([ColumnSchema(self._name, pa.float32(), frozenset({Tags.CONTINUOUS}))])

    def apply(self, inputs: Table, state: None) -> dict[str, Column]:
        sides = ("left_features", "left_features" if self.right_features is None else "right_features")
        left, right = (self._matrix(side, inputs.device) for side in sides)
        first, second = (numbers_of(column) for column in inputs.columns.values())
        left_ids, right_ids = map(_ids, self.binding.columns, (first, second), (left, right))
        lengths = left.offsets.diff().index_select(0, left_ids)
        pieces = offsets_from_lengths(lengths)[:-1] // _FEATURES_AT_ONCE
        bounds = [0, *(pieces.diff().nonzero().view(-1) + 1).tolist(), inputs.num_rows]
        products = [
            _products(left, right, left_ids[a:b], right_ids[a:b], lengths[a:b]) for a, b in pairwise(bounds)
        ]
        return {
            self._name: Numbers(pa.float32(), torch.cat(products).float(), both(first.valid, second.valid))
        }

    @property
    def _name(self) -> str:
        return "_".join([*self.binding.columns, "sim"])

    def _matrix(self, side: str, device: torch.device) -> _Matrix:
        prepared: Prepared = vars(self)["_prepared"]
        return prepared.get(
            side, device, lambda: _weighted(Table.from_arrow(getattr(self, side), device), self.metric)
        )


def _as_lists(argument: str, matrix: Any) -> pa.Table:
    """A row for each id, with its "features" in ascending order and their "weights"."""
    if isinstance(matrix, pa.Table) and matrix.column_names == ["features", "weights"]:
        return matrix
    if hasattr(matrix, "tocsr"):
        rows = (matrix.get() if type(matrix).__module__.startswith("cupy") else matrix).tocsr().copy()
        rows.sum_duplicates()
        rows.eliminate_zeros()
        offsets, features, weights = rows.indptr, rows.indices, rows.data
    elif (dense := np.asarray(matrix)).ndim == 2 and dense.dtype.kind in "biuf":
        offsets, features = np.cumsum([0, *np.count_nonzero(dense, axis=1)]), dense.nonzero()[1]
        weights = dense[dense != 0]
    else:
        offsets = []
    if len(offsets) < 2:
        raise HeadraceError(
            f"ColumnSimilarity's {argument} must be a sparse matrix or 2-D array with a row for each id."
        )
    columns = {"features": features.astype(np.int64), "weights": weights.astype(np.float64)}
    return pa.table(
        {
            name: pa.LargeListArray.from_arrays(offsets.astype(np.int64), each)
            for name, each in columns.items()
        }
    )


def _weighted(table: Table, metric: str) -> _Matrix:
    lists, weight_lists = table["features"], table["weights"]
    assert isinstance(lists, Lists)
    assert isinstance(weight_lists, Lists)
    features, weights = numbers_of(lists.elements).values, numbers_of(weight_lists.elements).values
    rows = torch.repeat_interleave(lists.offsets.diff(), output_size=len(features))
    if metric == "tfidf":
        _, which, counts = features.unique(return_inverse=True, return_counts=True)
        weights = weights * (table.num_rows / counts.double()).log()[which]
    if metric != "inner":
        norms = weights.new_zeros(table.num_rows).index_add_(0, rows, weights.square()).sqrt_()
        weights = weights / norms.masked_fill_(norms == 0, 1)[rows]
    # One last cell, above all others, gives every search something to land on.
    cells = torch.cat([rows * _ROW_STRIDE + features, rows.new_full((1,), table.num_rows * _ROW_STRIDE)])
    return _Matrix(lists.offsets, cells, torch.cat([weights, weights.new_zeros(1)]))


def _ids(name: str, numbers: Numbers, matrix: _Matrix) -> Tensor:
    ids, rows = zero_where_missing(numbers.values.long(), numbers.valid), len(matrix.offsets) - 1
    if (outside := (ids < 0) | (ids >= rows)).any():
        raise HeadraceError(
            f"Column {name!r} has the id {int(ids[outside][0])}, but ColumnSimilarity's features "
            f"have rows 0 to {rows - 1}. Give them a row for every id."
        )
    return ids


def _products(left: _Matrix, right: _Matrix, left_ids: Tensor, right_ids: Tensor, lengths: Tensor) -> Tensor:
    offsets = offsets_from_lengths(lengths)
    size = int(offsets[-1])
    entries = range_positions(left.offsets.index_select(0, left_ids), offsets, size)
    pairs = torch.repeat_interleave(lengths, output_size=size)
    wanted = left.cells.index_select(0, entries) + ((right_ids - left_ids) * _ROW_STRIDE)[pairs]
    places = torch.searchsorted(right.cells, wanted)
    products = left.weights.index_select(0, entries) * right.weights[places]
    return products.new_zeros(len(lengths)).index_add_(
        0, pairs, products.masked_fill_(right.cells[places] != wanted, 0)
    )
