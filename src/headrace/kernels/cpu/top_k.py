"""The steps of an exact top-k search on the CPU that are no matrix product, or too small a one for BLAS."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from headrace.kernels.cpu.primitives import Array, compiled, prefetch

# In float32. The processor's own prefetching stops at the end of each page.
_AHEAD, _CACHE_LINE = 1024, 16


@compiled
def block_maxima(out: Array, scores: Array, allowed: Array, block: int, lowest: Array) -> None:
    """`out[query, b]` is the largest allowed score among the rows of block b, or else `lowest[0]`.

    All three hold the bits of floats as signed integers, which any processor compares in wide registers.
    """
    shift, queries = 8 * scores.itemsize - 1, scores.shape[1]
    magnitude, best = (1 << shift) - 1, np.empty(queries, scores.dtype)
    for number in range(len(scores) // block):
        best[:] = lowest[0] ^ magnitude
        for row in range(number * block, (number + 1) * block):
            if allowed[row]:
                own = scores[row]
                for query in range(queries):
                    bits = own[query]
                    best[query] = max(best[query], scores.dtype.type(bits ^ ((bits >> shift) & magnitude)))
        for query in range(queries):
            out[query, number] = best[query] ^ ((best[query] >> shift) & magnitude)


@compiled
def block_scores(out: Array, queries: Array, vectors: Array, blocks: Array, allowed: Array) -> None:
    """`out[query, place, i]` is the query's score of item i of the block `blocks[query, place]`."""
    size = out.shape[2]
    for query in range(len(blocks)):
        for place in range(blocks.shape[1]):
            for offset in range(size):
                item = blocks[query, place] * size + offset
                out[query, place, offset] = dot(queries[query], vectors[item]) if allowed[item] else -np.inf


@compiled
def all_scores(out: Array, queries: Array, vectors: Array) -> None:
    """`out[query, item]` is their dot product. It reads the vectors once."""
    width = vectors.shape[1]
    for item in range(len(vectors)):
        for ahead in range(_AHEAD, _AHEAD + width, _CACHE_LINE):
            prefetch(vectors, item * width + ahead)
        for query in range(len(queries)):
            out[query, item] = dot(queries[query], vectors[item])


@compiled
def best_of_rows(
    ids: Array, best: Array, scores: Array, allowed: Array, excluded: Array, offsets: Array
) -> None:
    """Each row's best `ids` and their scores: NaN first, and of equal scores the lower id.

    A short row ends in -1. An empty `allowed` allows all, and empty `offsets` exclude nothing.
    """
    last, keys = ids.shape[1] - 1, np.empty(ids.shape[1], np.float64)
    for row in range(len(scores)):
        own, bar = scores[row], np.float32(-np.inf)
        ids[row], best[row], keys[:] = -1, bar, bar
        if len(offsets):
            for item in excluded[offsets[row] : offsets[row + 1]]:
                if 0 <= item < len(own):
                    own[item] = bar
        for item in range(len(own)):
            score = own[item]
            if score <= bar or (len(allowed) and not allowed[item]):
                continue
            key, place = np.inf if np.isnan(score) else min(np.float64(score), 1e300), last
            if key <= keys[last]:
                continue
            while place and key > keys[place - 1]:
                keys[place], ids[row, place] = keys[place - 1], ids[row, place - 1]
                best[row, place] = best[row, place - 1]
                place -= 1
            keys[place], ids[row, place], best[row, place] = key, item, score
            bar = best[row, last]


@intrinsic  # type: ignore[untyped-decorator]
def _add_in_any_order(_typing: Any, left: Any, right: Any) -> Any:
    """A float32 sum that the compiler may regroup, and so vectorise. Every item is summed in the same way."""

    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.fadd(*args, flags=("reassoc", "nsz"))

    return types.float32(types.float32, types.float32), generate


@compiled
def dot(left: Array, right: Array) -> Any:
    """In float32, over the length of `left`."""
    total = np.float32(0)
    for index in range(len(left)):
        total = _add_in_any_order(total, left[index] * right[index])
    return total
