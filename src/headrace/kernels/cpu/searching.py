"""Searching sorted words on the host, where they lie in mapped files. There is no GPU version."""

import numpy as np

from headrace.kernels.cpu.primitives import Array, compiled

_STRIDES_PER_WANTED = 4


@compiled
def matching_rows(words: Array, wanted: Array) -> Array:
    """The rows of `words` that are among the distinct `wanted`. Both ascend.

    It strides ahead and then bisects one stride. Bisecting all the words would miss the cache at each step.
    """
    rows, found, row = np.empty(len(wanted) + 1, np.int64), 0, 0
    stride = len(words) // (_STRIDES_PER_WANTED * len(rows)) + 1
    for word in wanted:
        while row + stride < len(words) and words[np.uint64(row + stride)] < word:
            row += stride
        left = min(stride, len(words) - row)
        while left:
            half = (left + 1) >> 1
            row += half * (words[np.uint64(row + half - 1)] < word)
            left -= half
        while row < len(words) and words[np.uint64(row)] == word:
            if found == len(rows):
                rows = np.concatenate((rows, rows))
            rows[found] = row
            found, row = found + 1, row + 1
    return rows[:found]
