"""Splitting delimited text without quotes into columns of integers and strings.

The text is whole lines, each ended by LF or CRLF, and then `PADDING` bytes of any value that wide
loads may touch. The caller has checked it: other bytes give wrong values, but stay in bounds.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headrace.kernels import cuda
from headrace.kernels.buffers import empty, upload
from headrace.kernels.cpu import fields as cpu
from headrace.kernels.gather import gather_ranges, offsets_from_lengths
from headrace.runtime.threads import spread, spread_on

PADDING = cpu.PADDING

_BYTES_PER_WARP = 2048
_LINES_PER_TASK = 1 << 15


class Wanted(NamedTuple):
    """A field to keep. Empty text is null, and so is an integer that does not end in a digit."""

    position: int
    is_text: bool
    has_nulls: bool


class Field(NamedTuple):
    """int64 `values` (0 under a null, wrapped from 2^63 on), or the bytes that `offsets` cut up."""

    values: Tensor
    offsets: Tensor | None
    valid: Tensor | None


def line_starts(text: Tensor, count: int, *, keep_blank: bool) -> Tensor | None:
    """Where each of the `count` lines starts (int64), or None if there is another number of them."""
    starts = empty(count, torch.int64, text.device)
    if not text.is_cuda:
        return starts if cpu.line_starts(starts.numpy(), text.numpy(), keep_blank) == count else None
    size = len(text) - PADDING
    counts = empty(-(-size // _BYTES_PER_WARP), torch.int64, text.device)
    threads = len(counts) * cuda.WARP
    cuda.launch("fields.count_lines", threads, counts, text, size, keep_blank)
    lines_before = offsets_from_lengths(counts)
    if int(lines_before[-1]) != count:
        return None
    cuda.launch("fields.line_starts", threads, starts, lines_before, text, size, keep_blank)
    return starts


def split_fields(
    text: Tensor, starts: Tensor, separator: int, width: int, wanted: Sequence[Wanted]
) -> list[Field]:
    """The `wanted` fields, no two alike, of the lines at `starts`, which have `width` fields each."""
    device, count = text.device, len(starts)
    fields = [
        Field(
            empty(count, torch.int64, device),
            empty(count + 1, torch.int64, device) if is_text else None,
            empty(count, torch.bool, device) if has_nulls else None,
        )
        for _, is_text, has_nulls in wanted
    ]
    # For each position, the addresses of its integers or text starts, its text lengths and its
    # validity; or 0. Lengths go to `offsets[1:]`, where they are then summed.
    targets = np.zeros((width, 3), np.int64)
    for (position, _, _), (values, offsets, valid) in zip(wanted, fields, strict=True):
        lengths = None if offsets is None else offsets[1:]
        targets[position] = [0 if part is None else part.data_ptr() for part in (values, lengths, valid)]

    if text.is_cuda:
        table, size = upload(targets, device), len(text) - PADDING
        cuda.launch("fields.split_fields", count, table, width, text, size, starts, count, separator)
    else:

        def split(first: int) -> None:
            last = min(count, first + _LINES_PER_TASK)
            cpu.split_fields(targets, text.numpy(), starts.numpy(), separator, first, last)

        spread(split, range(0, count, _LINES_PER_TASK))
    _gather_text(text, fields)
    return fields


def _gather_text(text: Tensor, fields: list[Field]) -> None:
    """Replace the starts and lengths of text fields by their bytes and offsets."""
    offsets = {index: field.offsets for index, field in enumerate(fields) if field.offsets is not None}
    if not offsets:
        return

    def sum_lengths(lengths: Tensor) -> Tensor:
        lengths[:1].zero_()
        return lengths.cumsum_(0)[-1]

    # One wait for the device, not one for each column.
    totals = torch.stack(spread_on(text.device, sum_lengths, list(offsets.values()))).tolist()
    sizes = dict(zip(offsets, totals, strict=True))

    def gather(index: int) -> None:
        data = gather_ranges(text, fields[index].values, offsets[index], sizes[index])
        fields[index] = fields[index]._replace(values=data)

    spread_on(text.device, gather, list(offsets))
