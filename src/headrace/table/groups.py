"""Group-by: sorts rows into groups by key, and reduces all the groups at once."""

from collections.abc import Sequence
from functools import cached_property, reduce

import numpy as np
import torch
from torch import Tensor

from headrace.kernels.gather import offsets_from_lengths
from headrace.table.column import Column, Numbers
from headrace.table.ordering import order_by, ordered_words, present_rows, sort_fields

_LARGEST = (1 << 63) - 1
_FEW_ROWS = 8192


class Groups:
    """Rows grouped by key, in ascending order of key. Null and NaN are one key, which comes last.

    Within a group, rows follow the fields `then_by` and then their own order. Group i is the rows
    `order[offsets[i]:offsets[i + 1]]`. The reductions take columns that `arranged` has put in that
    order, and skip nulls and NaN.
    """

    def __init__(self, keys: Sequence[Column], then_by: Sequence[Tensor] = ()) -> None:
        fields = [field for key in keys for field in sort_fields(key)]
        self.order = order_by([*fields, *then_by])
        self._is_start = _changes([field.index_select(0, self.order) for field in fields])
        self.offsets = self._is_start.nonzero().view(-1)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @cached_property
    def ids(self) -> Tensor:
        """The group of each arranged row."""
        return self._is_start[:-1].cumsum(0).sub_(1)

    def arranged(self, column: Column) -> Column:
        return column.take(self.order)

    def first(self, column: Column) -> Column:
        """The first row of each group, from a column that is not arranged."""
        return column.take(self.order.index_select(0, self.offsets[:-1]))

    def last(self, column: Column) -> Column:
        return column.take(self.order.index_select(0, self.offsets[1:] - 1))

    def add_up(self, values: Tensor) -> Tensor:
        """Sums of float64, or of integers, which wrap at 64 bits."""
        if values.is_floating_point():
            return values.new_zeros(len(self)).index_add_(0, self.ids, values)
        return offsets_from_lengths(values.long()).index_select(0, self.offsets).diff()

    def count(self, column: Column) -> Tensor:
        present = present_rows(column)
        return self.offsets.diff() if present is None else self.add_up(present)

    def extreme(self, column: Column, *, highest: bool) -> Column:
        words, present = ordered_words(column), present_rows(column)
        words = ~words if highest else words
        if present is not None:
            words = torch.where(present, words, _LARGEST)
        least = words.new_full((len(self),), _LARGEST).scatter_reduce_(0, self.ids, words, "amin")
        is_least = words == least.index_select(0, self.ids)
        rows = torch.arange(len(words), device=words.device) * (
            is_least if present is None else is_least & present
        )
        # A group without values keeps its first row, which is null.
        return column.take(self.offsets[:-1].scatter_reduce(0, self.ids, rows, "amax"))

    def distinct_count(self, column: Column) -> Tensor:
        fields, present = sort_fields(column), present_rows(column)
        order = order_by([self.ids, *fields])
        is_new = (_changes([field.index_select(0, order) for field in fields]) | self._is_start)[:-1]
        return self.add_up(is_new if present is None else is_new & present.index_select(0, order))

    def median(self, numbers: Numbers) -> Tensor:
        """In float64. That of a group without values is unspecified."""
        order, counts = order_by([self.ids, *sort_fields(numbers)]), self.count(numbers)
        lower, upper = (
            numbers.take(order.index_select(0, self.offsets[:-1] + middle)).as_float64()
            for middle in ((counts - 1).clamp_(min=0) // 2, counts // 2)
        )
        return lower / 2 + upper / 2


def _changes(fields: Sequence[Tensor]) -> Tensor:
    """Where a row differs from the one before it, with one more entry for the end."""
    first = fields[0]
    if first.is_cpu and first.shape[0] <= _FEW_ROWS:  # NumPy's calls take a third of the time.
        on_host = np.ones(first.shape[0] + 1, np.bool_)
        on_host[1:-1] = reduce(np.logical_or, [each[1:] != each[:-1] for each in map(Tensor.numpy, fields)])
        return torch.from_numpy(on_host)
    changes = torch.ones(first.shape[0] + 1, dtype=torch.bool, device=first.device)
    between = torch.ne(first[1:], first[:-1], out=changes[1:-1])
    for field in fields[1:]:
        between |= field[1:] != field[:-1]
    return changes
