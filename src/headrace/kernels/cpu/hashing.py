"""Hash tables on the CPU. `kernels/hashing.py` gives the layout; integer keys have no offsets."""

import numpy as np

from headrace.kernels.cpu.primitives import Array, Bytes, compiled, load8, load64, mix, prefetch

_ROW_BITS = 0xFFFFFFFF
# Large tables miss the cache on every key, so each key's slot is asked for this far ahead.
_AHEAD = 16


@compiled
def hash_strings(words: Array, data: Bytes, offsets: Array) -> None:
    for row in range(len(words)):
        at, end = offsets[row], offsets[row + 1]
        word = mix(end - at)
        while at + 8 <= end:
            word = mix(word ^ load64(data, at))
            at += 8
        for byte in range(end - at):
            word ^= load8(data, at + byte) << (8 * byte)
        words[row] = word


@compiled
def _same_bytes(data: Bytes, at: int, end: int, other: Bytes, other_at: int, other_end: int) -> bool:
    length = end - at
    if length != other_end - other_at:
        return False
    difference = 0
    for word in range(length >> 3):
        difference |= load64(data, at + 8 * word) ^ load64(other, other_at + 8 * word)
    for byte in range(length & ~7, length):
        difference |= load8(data, at + byte) ^ load8(other, other_at + byte)
    return difference == 0


@compiled
def insert(slots: Array, words: Array, data: Bytes, offsets: Array, representatives: Array) -> None:
    mask, count, is_text = len(slots) - 1, len(words), len(offsets) > 0
    for row in range(count):
        prefetch(slots, mix(words[min(row + _AHEAD, count - 1)]) & mask)
        hashed = mix(words[row])
        tag, place = hashed & ~_ROW_BITS, hashed & mask
        while True:
            slot = slots[place]
            if slot == 0:
                slots[place] = tag | (row + 1)
                representatives[row] = row
                break
            held = (slot & _ROW_BITS) - 1
            if slot & ~_ROW_BITS == tag and (
                _same_bytes(data, offsets[row], offsets[row + 1], data, offsets[held], offsets[held + 1])
                if is_text
                else words[held] == words[row]
            ):
                representatives[row] = held
                break
            place = (place + 1) & mask


@compiled
def find(
    slots: Array,
    words: Array,
    data: Bytes,
    offsets: Array,
    query_words: Array,
    query_data: Bytes,
    query_offsets: Array,
    rows: Array,
) -> None:
    mask, count, is_text = len(slots) - 1, len(query_words), len(offsets) > 0
    for query in range(count):
        prefetch(slots, mix(query_words[min(query + _AHEAD, count - 1)]) & mask)
        likely = slots[mix(query_words[min(query + _AHEAD // 2, count - 1)]) & mask] & _ROW_BITS
        prefetch(offsets if is_text else words, likely - 1)
        hashed = mix(query_words[query])
        tag, place = hashed & ~_ROW_BITS, hashed & mask
        while True:
            slot = slots[place]
            held = (slot & _ROW_BITS) - 1
            if slot == 0:
                break
            if slot & ~_ROW_BITS == tag and (
                _same_bytes(
                    query_data,
                    query_offsets[query],
                    query_offsets[query + 1],
                    data,
                    offsets[held],
                    offsets[held + 1],
                )
                if is_text
                else words[held] == query_words[query]
            ):
                break
            place = (place + 1) & mask
        rows[query] = held


@compiled
def histogram(totals: Array, codes: Array, weights: Array) -> None:
    if len(weights):
        for row in range(len(codes)):
            totals[np.uint32(codes[row])] += weights[row]
    else:
        for row in range(len(codes)):
            totals[np.uint32(codes[row])] += 1
