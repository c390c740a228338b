"""Gathers and the shuffle on the CPU. `kernels/gather.py` gives the layouts."""

import numpy as np

from headrace.kernels.cpu.primitives import Array, Bytes, compiled, copy_bytes, load64, mix, prefetch, store64
from headrace.kernels.cpu.sorting import counts_to_starts

TILE_BITS = 16
VALUES_AHEAD = 512
_RUN_TILE = 1 << 15
_ROUNDS = 6
_AHEAD = 16
_LINE = 16  # Values of four bytes in a cache line.


@compiled
def gather(target: Array, values: Array, rows: Array) -> None:
    # Unsigned indices spare Numba's test for negative ones.
    for index in range(len(rows)):
        target[index] = values[np.uint32(rows[index])]


@compiled
def gather_coded(target: Array, values: Array, codes: Array, rows: Array) -> None:
    for index in range(len(rows)):
        target[index] = values[codes[np.uint32(rows[index])]]


@compiled
def sort_by_tile(places: Array, within: Array, ends: Array, rows: Array) -> None:
    """A stable counting sort of `rows` by their tiles. `ends` comes zeroed."""
    for row in rows:
        ends[np.uint32(row) >> TILE_BITS] += 1
    counts_to_starts(ends)
    for index in range(len(rows)):
        own = np.uint32(rows[index]) >> TILE_BITS
        places[index], within[np.uint64(ends[own])] = ends[own], rows[index] & ((1 << TILE_BITS) - 1)
        ends[own] += 1


@compiled
def gather_prefetching(
    target: Array, values: Array, entries: Array | None, rows: Array, coming: Array
) -> None:
    """A gather that prefetches as many of `coming` meanwhile. With `entries`, the values are their codes."""
    whole = len(rows) - len(rows) % _LINE
    for line in range(0, whole, _LINE):
        prefetch(coming, line)
        prefetch(target, line + VALUES_AHEAD)
        for lane in range(_LINE):
            value = values[np.uint32(rows[np.uint64(line + lane)])]
            target[np.uint64(line + lane)] = value if entries is None else entries[np.uint32(value)]
    for index in range(whole, len(rows)):
        target[index] = values[rows[index]] if entries is None else entries[values[rows[index]]]


@compiled
def gather_by_tile(target: Array, values: Array, entries: Array | None, within: Array, ends: Array) -> None:
    """The processor does not foresee reads at random, so each tile prefetches the next."""
    start = 0
    for tile, end in enumerate(ends):
        own = values[tile << TILE_BITS :]
        gather_prefetching(target[start:end], own, entries, within[start:end], own[1 << TILE_BITS :])
        start = end


@compiled
def gather_runs(target: Array, values: Array, rows: Array, nexts: Array, ends: Array) -> None:
    """`nexts` comes with the start of each run. After the last tile no row is left, whatever their order."""
    for stop in range(_RUN_TILE, len(values) + _RUN_TILE, _RUN_TILE):
        for run in range(len(ends)):
            at, end = nexts[run], ends[run]
            while at < end and rows[np.uint64(at)] < stop:
                target[np.uint64(at)] = values[np.uint32(rows[np.uint64(at)])]
                at += 1
            nexts[run] = at


@compiled
def compact(target: Array, values: Array, kept: Array) -> int:
    """Every value is written, and overwritten unless it is kept, which takes no branch."""
    count = 0
    for row in range(len(values)):
        target[np.uint64(count)] = values[row]
        count += kept[row]
    return count


@compiled
def gather_ranges(target: Bytes, offsets: Array, source: Bytes, starts: Array) -> None:
    for row in range(len(starts)):
        if row + _AHEAD < len(starts):
            prefetch(source, starts[row + _AHEAD])
        at, start, length = offsets[row], starts[row], offsets[row + 1] - offsets[row]
        if length <= 8 and at + 8 <= len(target) and 0 <= start <= len(source) - 8:
            store64(target, at, load64(source, start))  # Later rows overwrite the excess.
        elif length:
            copy_bytes(target, at, source, start, length)


@compiled
def range_positions(positions: Array, offsets: Array, starts: Array) -> None:
    for row in range(len(starts)):
        for element in range(offsets[row + 1] - offsets[row]):
            positions[offsets[row] + element] = starts[row] + element


@compiled
def _feistel(position: int, bits: int, key: int) -> int:
    low_bits = bits // 2
    low_mask, high_mask = (1 << low_bits) - 1, (1 << (bits - low_bits)) - 1
    low, high = position & low_mask, position >> low_bits
    for turn in range(0, _ROUNDS, 2):
        high ^= mix(key ^ (turn << 32) ^ low) & high_mask
        low ^= mix(key ^ ((turn + 1) << 32) ^ high) & low_mask
    return (high << low_bits) | low


@compiled
def shuffled_positions(positions: Array, start: int, size: int, bits: int, key: int) -> None:
    # The first step has no branch, so it is vectorised.
    for index in range(len(positions)):
        positions[index] = _feistel(start + index, bits, key)
    for index in range(len(positions)):
        while positions[index] >= size:
            positions[index] = _feistel(positions[index] + 0, bits, key)
