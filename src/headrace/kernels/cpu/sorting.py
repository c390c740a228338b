"""Sorting on the CPU."""

import numpy as np

from headrace.kernels.cpu.primitives import Array, Bytes, compiled, load8, shift_right

_SIGN = -(1 << 63)
_DIGIT_BITS = 11
_DIGIT_MASK = (1 << _DIGIT_BITS) - 1


@compiled
def radix_order(values: Array) -> Array:
    """A stable argsort that skips the bits all values share. PyTorch's and NumPy's compare instead."""
    count = len(values)
    order, spare_order = np.arange(count), np.empty(count, np.int64)
    if count == 0:
        return order
    keys = (values.view(np.uint64) - np.uint64(values.min())).view(np.int64)
    spare_keys = np.empty_like(keys)
    varying = 0
    for row in range(count):
        varying |= keys[row]
    shift = 0
    while shift < 64 and shift_right(varying, shift):
        if not shift_right(varying, shift) & 1:
            shift += 1
            continue
        places = np.zeros(_DIGIT_MASK + 2, np.int64)
        for row in range(count):
            places[(shift_right(keys[row], shift) & _DIGIT_MASK) + 1] += 1
        places = np.cumsum(places)
        for row in range(count):
            digit = shift_right(keys[row], shift) & _DIGIT_MASK
            place = np.uint64(places[digit])
            places[digit] += 1
            spare_keys[place], spare_order[place] = keys[row], order[row]
        keys, spare_keys, order, spare_order = spare_keys, keys, spare_order, order
        shift += _DIGIT_BITS
    return order


@compiled
def words_at(words: Array, depth: int, data: Bytes, offsets: Array, rows: Array) -> None:
    for index in range(len(rows)):
        at = offsets[rows[index]] + depth
        left = offsets[rows[index] + 1] - at
        word = min(left, 8)
        for byte in range(min(left, 7)):
            word |= load8(data, at + byte) << (56 - 8 * byte)
        words[index] = word ^ _SIGN
