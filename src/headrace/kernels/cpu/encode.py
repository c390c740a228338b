"""Dictionaries and bit packing on the CPU. `kernels/encode.py` gives the layouts."""

from typing import Any

import numpy as np

from headrace.kernels.cpu.primitives import (
    Array,
    Bytes,
    bit_length,
    bytes_at,
    compiled,
    copy_bytes,
    load8,
    load16,
    load32,
    load64,
    shift_right,
    store8,
    store16,
    store32,
    store64,
)

_EVEN_CODES, _EVEN_BYTES = 0x0000FFFF0000FFFF, 0x00FF00FF00FF00FF
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


@compiled
def _code_values(job: Any, values: Bytes, count: int, codes: Bytes, table: Array, keys: Array) -> int:
    room, wide = min(job["room"], count), job["width"] == 8
    bits = bit_length(4 * room - 1)
    mask, shift, size = np.uint64((1 << bits) - 1), np.uint64(64 - bits), 0
    table[: 1 << bits] = 0
    for row in range(count):
        value = load64(values, row * 8) if wide else load32(values, row * 4)
        place = (np.uint64(value) * _GOLDEN_RATIO) >> shift
        while table[place] and keys[table[place]] != value:
            place = (place + np.uint64(1)) & mask
        if table[place] == 0:
            if size == room:
                return 0
            size += 1
            table[place], keys[size] = size, value
        store16(codes, row * 2, int(table[place]) - 1)

    entries = bytes_at(job["entries"], size * job["width"])
    for entry in range(size):
        if wide:
            store64(entries, entry * 8, keys[entry + 1])
        else:
            store32(entries, entry * 4, keys[entry + 1])
    return size


@compiled
def _code_picks(job: Any, codes: Bytes, table: Array, keys: Array) -> int:
    """Hashes each value that is picked once, however often it is picked."""
    count, choices, width = job["count"], job["choices"], job["width"]
    values, picks = bytes_at(job["values"], choices * width), bytes_at(job["picks"], count * 4)
    is_picked = np.zeros(choices, np.uint8)
    for row in range(count):
        store8(is_picked, load32(picks, row * 4), 1)
    picked, distinct = np.empty(min(count, choices) + 1, np.uint32), 0
    for choice in range(choices):
        store32(picked, distinct * 4, choice)
        distinct += load8(is_picked, choice)

    picked_values, picked_codes = np.empty(distinct * width, np.uint8), np.empty(distinct * 2, np.uint8)
    for index in range(distinct):
        if width == 8:
            store64(picked_values, index * 8, load64(values, load32(picked, index * 4) * 8))
        else:
            store32(picked_values, index * 4, load32(values, load32(picked, index * 4) * 4))
    size = _code_values(job, picked_values, distinct, picked_codes, table, keys)
    if size:
        code_of = np.empty(choices, np.uint16)
        for index in range(distinct):
            store16(code_of, load32(picked, index * 4) * 2, load16(picked_codes, index * 2))
        for row in range(count):
            store16(codes, row * 2, load16(code_of, load32(picks, row * 4) * 2))
    return size


@compiled
def build_dictionaries(jobs: Array, sizes: Array) -> None:
    most = 0
    for job in jobs:
        most = max(most, job["room"])
    table, keys = np.empty(8 * most, np.uint32), np.empty(most + 1, np.int64)
    for index in range(len(jobs)):
        job = jobs[index]
        count, codes = job["count"], bytes_at(job["codes"], job["count"] * 2)
        if count and job["picks"]:
            sizes[index] = _code_picks(job, codes, table, keys)
        elif count:
            values = bytes_at(job["values"], count * job["width"])
            sizes[index] = _code_values(job, values, count, codes, table, keys)


@compiled
def _four_codes(codes: int, bits: int) -> int:
    """Four uint16 codes with the gaps between them closed."""
    pairs = (codes & _EVEN_CODES) | (shift_right(codes, 16) & _EVEN_CODES) << bits
    return (pairs & 0xFFFFFFFF) | shift_right(pairs, 32) << 2 * bits


@compiled
def _pack(target: Bytes, at: int, piece: Any) -> None:
    count, bits, end = piece["count"], piece["bits"], at + piece["bytes"]
    source = bytes_at(piece["source"], count * piece["item_bytes"])
    # Eight codes at a time, while whole words stay inside the piece.
    groups, is_wide = max(0, min(count >> 3, (end - at - 16) // bits + 1)), piece["item_bytes"] == 2
    for group in range(0 if is_wide else groups):
        eight = load64(source, group * 8)
        pairs = (eight & _EVEN_BYTES) | (shift_right(eight, 8) & _EVEN_BYTES) << bits
        store64(target, at + group * bits, _four_codes(pairs, 2 * bits))
    for group in range(groups if is_wide else 0):
        low, high = (
            _four_codes(load64(source, group * 16), bits),
            _four_codes(load64(source, group * 16 + 8), bits),
        )
        store64(target, at + group * bits, low | high << 2 * bits << 2 * bits)
        store64(target, at + group * bits + 8, shift_right(high, 64 - 4 * bits))
    at, done = at + groups * bits, groups * 8
    pending, held = 0, 0
    while at < end:
        while held < 8 and done < count:
            pending |= (load16(source, done * 2) if is_wide else load8(source, done)) << held
            held, done = held + bits, done + 1
        store8(target, at, pending)
        at, pending, held = at + 1, pending >> 8, held - 8


@compiled
def assemble(target: Bytes, pieces: Array, literals: Bytes) -> None:
    for piece in pieces:
        copy_bytes(target, piece["target"], literals, piece["literal_at"], piece["literal_bytes"])
        at = piece["target"] + piece["literal_bytes"]
        if piece["item_bytes"] == 1 and piece["bits"] == 8:
            copy_bytes(target, at, bytes_at(piece["source"], piece["bytes"]), 0, piece["bytes"])
        elif piece["bytes"]:
            _pack(target, at, piece)
