"""Sorting on the CPU."""

import numpy as np

from headrace.kernels.cpu.primitives import (
    Array,
    Bytes,
    bit_length,
    compiled,
    load8,
    load64,
    shift_right,
    store64,
)

_SIGN = -(1 << 63)
_MAX_DIGIT_BITS = 11
_SEARCHES = 1024


@compiled
def counts_to_starts(counts: Array) -> None:
    """Replace each count by the sum of those before it, as a counting sort needs."""
    total = 0
    for index in range(len(counts)):
        counts[index], total = total, total + counts[index]


@compiled
def _sort_by_bits(items: Array, spare: Array, low: int, high: int) -> tuple[Array, Array]:
    """Sort stably by the bits from `low` up to `high`. Returns the result, and the other array."""
    passes = -(-(high - low) // _MAX_DIGIT_BITS)
    bits = -(-(high - low) // passes)
    mask = (1 << bits) - 1
    for shift in range(low, high, bits):
        places = np.zeros(mask + 1, np.int64)
        for item in items:
            places[np.uint64(shift_right(item, shift) & mask)] += 1
        counts_to_starts(places)
        for item in items:
            own = np.uint64(shift_right(item, shift) & mask)
            store64(spare, 8 * places[own], item)
            places[own] += 1
        items, spare = spare, items
    return items, spare


@compiled
def radix_order(values: Array, items: Array, spare: Array) -> Array:
    """A stable argsort, in `items` or `spare`. PyTorch's and NumPy's compare, which is slower.

    An item is a row's number below as many bits of its value as fit, so that one array moves, not two.
    Bits that all values share are skipped.
    """
    count = len(values)
    lowest, varying = values[0] if count else 0, 0
    for value in values:  # Loading Numba's `ndarray.min` imports SciPy.
        lowest = value if value < lowest else lowest
    for row in range(count):
        items[row] = row
        varying |= values[row] - lowest
    row_bits = bit_length(count)
    row_mask, shift = (1 << row_bits) - 1, 0
    while shift < 64 and shift_right(varying, shift):
        if not shift_right(varying, shift) & 1:
            shift += 1
            continue
        for index in range(count):
            row = items[index] & row_mask
            items[index] = shift_right(load64(values, 8 * row) - lowest, shift) << row_bits | row
        bits = bit_length(shift_right(varying, shift) & shift_right(-1, row_bits))
        items, spare = _sort_by_bits(items, spare, row_bits, row_bits + bits)
        shift += bits
    for index in range(count):
        items[index] &= row_mask
    return items


@compiled
def order_by_bounds(order: Array, ends: Array, parts: Array, values: Array, bounds: Array) -> None:
    """A counting sort into the parts below, at and above each bound. `ends` comes zeroed."""
    for first in range(0, len(values), _SEARCHES):
        some, found = values[first : first + _SEARCHES], parts[first : first + _SEARCHES]
        # Many binary searches go in step. One at a time, they are compiled to branches that mispredict.
        found[:], left = 0, len(bounds)
        while left > 1:
            half = left >> 1
            for row in range(len(some)):
                found[row] += half * (bounds[np.uint32(found[row] + half)] <= some[row])
            left -= half
        for row in range(len(some)):
            bound = bounds[np.uint32(found[row])]
            found[row] = 2 * found[row] + (bound <= some[row]) + (bound < some[row])
            ends[np.uint32(found[row])] += 1
    counts_to_starts(ends)
    for row in range(len(values)):
        own = np.uint32(parts[row])
        order[np.uint64(ends[own])] = row
        ends[own] += 1


@compiled
def words_at(words: Array, depth: int, data: Bytes, offsets: Array, rows: Array) -> None:
    for index in range(len(rows)):
        at = offsets[rows[index]] + depth
        left = offsets[rows[index] + 1] - at
        word = min(left, 8)
        for byte in range(min(left, 7)):
            word |= load8(data, at + byte) << (56 - 8 * byte)
        words[index] = word ^ _SIGN
