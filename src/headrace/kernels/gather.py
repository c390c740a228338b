"""Moving rows: gathers of flat and ragged columns, and a shuffle that is the same on every device."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headrace.kernels import cuda
from headrace.kernels.buffers import empty, upload
from headrace.kernels.cpu import gather as cpu
from headrace.kernels.cpu.primitives import Array
from headrace.runtime.threads import spread

_SAME_SIZE_INTEGER = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_LANES_PER_RANGE = 8
_SPARSE = 4
_TILED_FROM_ROWS, _TILED_FROM_COLUMNS = 1 << 19, 4
_POSITIONS_PER_TASK = 1 << 17


class Values(NamedTuple):
    """A flat column whose row i is `values[codes[i]]`, or `values[i]` if it has no codes."""

    values: Tensor
    codes: Tensor | None = None


def gather_block(columns: Sequence[Values], rows: Tensor) -> Tensor:
    """The int32 `rows` of columns of one type, as one tensor of shape [columns, rows]."""
    dtype = columns[0].values.dtype
    block = empty((len(columns), len(rows)), dtype, rows.device)
    if rows.is_cuda:
        addresses = [
            (values.data_ptr(), 0 if codes is None else codes.data_ptr()) for values, codes in columns
        ]
        table = upload(np.array(addresses, np.int64), rows.device)
        kernel = f"gather.gather_block_{dtype.itemsize}"
        cuda.launch(kernel, len(rows), block, table, rows, len(rows), columns=len(columns))
        return block
    spread(lambda index: gather_on_host(block[index], columns[index], rows), range(len(columns)))
    return block


def gather_on_host(target: Tensor, column: Values, rows: Tensor) -> None:
    """One row of `gather_block`, into a tensor that is already there."""
    bits, codes = _SAME_SIZE_INTEGER[target.itemsize], column.codes
    into, values = target.view(bits).numpy(), column.values.view(bits).numpy()
    if codes is None:
        cpu.gather(into, values, rows.numpy())
    elif _SPARSE * len(rows) < len(codes):
        cpu.gather(into, values, codes.index_select(0, rows).numpy())
    elif len(values) <= 1 << 16:
        # Random reads are quicker from a copy that is half the size, or has no dictionary behind it.
        narrow = empty(len(codes), torch.int16, rows.device).copy_(codes)
        cpu.gather_coded(into, values, narrow.numpy().view(np.uint16), rows.numpy())
    else:
        expanded = empty(len(codes), bits, rows.device).numpy()
        cpu.gather(expanded, values, codes.numpy())
        cpu.gather(into, expanded, rows.numpy())


class TiledGather:
    """`gather_on_host` of the same `rows` from many columns, which are too long for a core's own cache.

    The rows are sorted by tile once. A column then takes two passes that stay in the cache: one reads a tile
    at a time, and the other reads on in each tile's result.
    """

    def __init__(self, rows: Tensor, size: int) -> None:
        self._places = empty(len(rows), torch.int32, rows.device)
        self._within = empty(len(rows), torch.uint16, rows.device).numpy()
        self._ends = np.zeros((size >> cpu.TILE_BITS) + 1, np.int64)
        cpu.sort_by_tile(self._places.numpy(), self._within, self._ends, rows.numpy())

    def __call__(self, target: Tensor, column: Values) -> None:
        bits, places = _SAME_SIZE_INTEGER[target.itemsize], self._places.numpy()
        into, values = target.view(bits).numpy(), column.values.view(bits).numpy()
        if column.codes is None:
            tiled, entries = self._by_tile(values, None, bits), None
        elif len(values) <= 1 << 16:
            tiled, entries = self._by_tile(column.codes.numpy(), None, torch.uint16), values
        else:  # A tile's rows come from few row groups, and so use only a part of a long dictionary.
            tiled, entries = self._by_tile(column.codes.numpy(), values, bits), None
        cpu.gather_prefetching(into, tiled, entries, places, places[cpu.VALUES_AHEAD :])

    def _by_tile(self, values: Array, entries: Array | None, dtype: torch.dtype) -> Array:
        result = empty(len(self._places), dtype, self._places.device).numpy()
        cpu.gather_by_tile(result, values, entries, self._within, self._ends)
        return result


def host_gather(rows: Tensor, size: int, columns: int) -> Callable[[Tensor, Values], None]:
    """The quicker way to gather `rows` from this many columns of `size` rows."""
    if columns >= _TILED_FROM_COLUMNS and _TILED_FROM_ROWS <= size <= _SPARSE * len(rows):
        return TiledGather(rows, size)
    return partial(gather_on_host, rows=rows)


def gather_runs(values: Tensor, rows: Tensor, cuts: Sequence[int]) -> Tensor:
    """`values[rows]` on the CPU, for int32 rows that ascend between the `cuts`, as those of partitions do.

    Each run reads from all of `values`, so the runs take turns at one tile while it is in the cache.
    """
    bits, target = _SAME_SIZE_INTEGER[values.itemsize], empty(len(rows), values.dtype, values.device)
    into, source = target.view(bits).numpy(), values.view(bits).numpy()
    cpu.gather_runs(into, source, rows.numpy(), np.array([0, *cuts]), np.array([*cuts, len(rows)]))
    return target


def compacted(values: Tensor, kept: Tensor) -> Tensor:
    """`values[kept]`, which PyTorch is slow at on the CPU."""
    if values.is_cuda:
        return values[kept]
    bits, target = _SAME_SIZE_INTEGER[values.itemsize], empty(len(values), values.dtype, values.device)
    return target[: cpu.compact(target.view(bits).numpy(), values.view(bits).numpy(), kept.numpy())]


def offsets_from_lengths(lengths: Tensor) -> Tensor:
    offsets = empty(len(lengths) + 1, torch.int64, lengths.device)
    offsets[:1].zero_()
    torch.cumsum(lengths, 0, out=offsets[1:])
    return offsets


def gather_ranges(source: Tensor, starts: Tensor, offsets: Tensor, size: int) -> Tensor:
    """`size` bytes, of which `offsets[i]` to `offsets[i + 1]` are copied from `source[starts[i]:]`."""
    target = empty(size, torch.uint8, source.device)
    if source.is_cuda:
        count = len(starts)
        cuda.launch("gather.gather_ranges", count * _LANES_PER_RANGE, target, offsets, source, starts, count)
    else:
        cpu.gather_ranges(target.numpy(), offsets.numpy(), source.numpy(), starts.numpy())
    return target


def range_positions(starts: Tensor, offsets: Tensor, size: int) -> Tensor:
    """The int32 positions that `gather_ranges` would read, for elements of any type."""
    positions = empty(size, torch.int32, offsets.device)
    if offsets.is_cuda:
        count = len(starts)
        cuda.launch("gather.range_positions", count * _LANES_PER_RANGE, positions, offsets, starts, count)
    else:
        cpu.range_positions(positions.numpy(), offsets.numpy(), starts.numpy())
    return positions


def shuffled_positions(size: int, key: int, start: int, stop: int, device: torch.device) -> Tensor:
    """Items `start` to `stop` (int32) of the permutation of `range(size)` that the 63-bit `key` picks.

    It is a Feistel network on the next power of two, repeated on results that fall outside the
    range. Saved loader states rely on this order, so it must never change.
    """
    positions = empty(stop - start, torch.int32, device)
    bits = max(2, (size - 1).bit_length())
    if device.type == "cuda":
        cuda.launch(
            "gather.shuffled_positions", stop - start, positions, stop - start, start, size, bits, key
        )
    else:
        array, step = positions.numpy(), _POSITIONS_PER_TASK
        spread(
            lambda at: cpu.shuffled_positions(array[at : at + step], start + at, size, bits, key),
            range(0, len(array), step),
        )
    return positions
