"""Concatenates columns."""

from collections.abc import Sequence
from itertools import accumulate

import pyarrow as pa
import torch
from torch import Tensor

from headrace.kernels.buffers import empty
from headrace.table.column import Coded, Column, Flat, Lists, Numbers, Opaque, Strings


def concat(columns: Sequence[Column]) -> Column:
    """The rows of one or more columns of one type, in order."""
    if len(columns) == 1:
        return columns[0]
    if opaque := [column.array for column in columns if isinstance(column, Opaque)]:
        return Opaque(pa.concat_arrays(opaque))
    if lists := [column for column in columns if isinstance(column, Lists)]:
        offsets = _concat_offsets([part.offsets for part in lists], [len(part.elements) for part in lists])
        return Lists(offsets, concat([part.elements for part in lists]), _concat_valid(lists))
    flat = [column for column in columns if isinstance(column, Flat)]
    if len(flat) == len(columns):
        return concat_flat(flat)
    coded = [column if isinstance(column, Coded) else _with_codes(column) for column in columns]
    bases = accumulate((len(part.entries) for part in coded), initial=0)
    codes = torch.cat([part.codes + base for part, base in zip(coded, bases, strict=False)])
    return Coded(codes, concat_flat([part.entries for part in coded]))


def concat_flat(columns: Sequence[Flat]) -> Flat:
    if len(columns) == 1:
        return columns[0]
    dtype, valid = columns[0].dtype, _concat_valid(columns)
    if numbers := [column.values for column in columns if isinstance(column, Numbers)]:
        return Numbers(dtype, _joined(numbers), valid)
    strings = [column for column in columns if isinstance(column, Strings)]
    # One wait for the device, not one for each part.
    bounds = torch.stack([part.offsets[end] for part in strings for end in (0, -1)]).view(-1, 2).tolist()
    pieces = [part.data[first:last] for part, (first, last) in zip(strings, bounds, strict=True)]
    offsets = _concat_offsets(
        [part.offsets for part in strings], [len(piece) for piece in pieces], [first for first, _ in bounds]
    )
    return Strings(dtype, _joined(pieces), offsets, valid)


def _with_codes(column: Column) -> Coded:
    assert isinstance(column, Flat)
    return Coded(torch.arange(len(column), dtype=torch.int32, device=column.device), column)


def _concat_offsets(parts: list[Tensor], sizes: list[int], firsts: list[int] | None = None) -> Tensor:
    joined = empty(1 + sum(len(offsets) - 1 for offsets in parts), torch.int64, parts[0].device)
    start, *targets = joined.split([1, *(len(offsets) - 1 for offsets in parts)])
    start.zero_()
    bases = accumulate(sizes, initial=0)
    for offsets, target, base, first in zip(parts, targets, bases, firsts or [0] * len(parts), strict=False):
        torch.add(offsets[1:], base - first, out=target)
    return joined


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts, out=empty(sum(map(len, parts)), parts[0].dtype, parts[0].device))


def _concat_valid(columns: Sequence[Flat] | Sequence[Lists]) -> Tensor | None:
    if all(column.valid is None for column in columns):
        return None
    return torch.cat(
        [
            torch.ones(len(column), dtype=torch.bool, device=column.device)
            if column.valid is None
            else column.valid
            for column in columns
        ]
    )
