"""Hash tables on the CPU. `kernels/hashing.py` gives the layout; integer keys have no offsets."""

import numpy as np

from headrace.kernels.cpu.primitives import (
    Array,
    Bytes,
    bytes_at,
    compiled,
    load8,
    load64,
    mix,
    prefetch,
    store32,
    store64,
)

_ROW_BITS = 0xFFFFFFFF
# Large tables miss the cache at each step from slot to key to bytes. So each step is taken for a whole
# batch of keys before the next, which lets the misses overlap.
_BATCH = 256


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
def _fetch_batch(
    hashes: Array, queries: Array, slots: Array, words: Array, data: Bytes, offsets: Array
) -> None:
    """Fill `hashes` for the queries, and bring into the cache what looking them up is likely to read."""
    mask, is_text = len(slots) - 1, len(offsets) > 0
    for query in range(len(queries)):
        hashes[query] = mix(queries[query])
        prefetch(slots, hashes[query] & mask)
    for query in range(len(queries)):
        held = (load64(slots, 8 * (hashes[query] & mask)) & _ROW_BITS) - 1
        prefetch(offsets if is_text else words, held)
    for query in range(len(queries) if is_text else 0):
        held = (load64(slots, 8 * (hashes[query] & mask)) & _ROW_BITS) - 1
        prefetch(data, load64(offsets, 8 * max(held, 0)))


@compiled
def probe(
    slots: Array,
    words: Array,
    data: Bytes,
    offsets: Array,
    query_words: Array,
    query_data: Bytes,
    query_offsets: Array,
    rows: Array,
    inserts: bool,
) -> None:
    """Find each query's row, or -1. With `inserts` the queries are the keys, and a new one takes a slot."""
    mask, is_text, hashes = len(slots) - 1, len(offsets) > 0, np.empty(_BATCH, np.int64)
    for first in range(0, len(query_words), _BATCH):
        batch = query_words[first : first + _BATCH]
        _fetch_batch(hashes, batch, slots, words, data, offsets)
        for index in range(len(batch)):
            query, tag, place = first + index, hashes[index] & ~_ROW_BITS, hashes[index] & mask
            while True:
                slot = load64(slots, 8 * place)
                held = (slot & _ROW_BITS) - 1
                if slot == 0:
                    if inserts:
                        store64(slots, 8 * place, tag | (query + 1))
                        held = query
                    break
                place = (place + 1) & mask
                if slot & ~_ROW_BITS != tag:
                    continue
                if not is_text:
                    if load64(words, 8 * held) == batch[index]:
                        break
                    continue
                # Written out, because a call would count references to its arrays for every key.
                at, query_at = load64(offsets, 8 * held), load64(query_offsets, 8 * query)
                left = load64(offsets, 8 * held + 8) - at
                difference = left ^ (load64(query_offsets, 8 * query + 8) - query_at)
                while difference == 0 and left >= 8:
                    left -= 8
                    difference = load64(data, at + left) ^ load64(query_data, query_at + left)
                while difference == 0 and left:
                    left -= 1
                    difference = load8(data, at + left) ^ load8(query_data, query_at + left)
                if difference == 0:
                    break
            store32(rows, 4 * query, held)


@compiled
def probe_each(tables: Array, words: Array, data: Bytes, offsets: Array, rows: Array) -> None:
    """Look up an equal share of the queries in each table, given as four arrays' addresses and sizes."""
    share = len(words) // len(tables)
    for number in range(len(tables)):
        table, start, stop = tables[number], number * share, (number + 1) * share
        probe(
            bytes_at(table[0], table[1]).view(np.int64),
            bytes_at(table[2], table[3]).view(np.int64),
            bytes_at(table[4], table[5]),
            bytes_at(table[6], table[7]).view(np.int64),
            words[start:stop],
            data,
            offsets[start : stop + 1],
            rows[start:stop],
            False,
        )


@compiled
def histogram(totals: Array, codes: Array, weights: Array) -> None:
    if len(weights):
        for row in range(len(codes)):
            totals[np.uint32(codes[row])] += weights[row]
    else:
        for row in range(len(codes)):
            totals[np.uint32(codes[row])] += 1
