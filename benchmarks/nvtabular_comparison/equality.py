"""Whether a column of Headrace's equals NVTabular's, but for the differences that the docs list."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.outputs import ATOL, RTOL

FIRST_ID = 3


def same_values(ours: pa.ChunkedArray, theirs: pa.ChunkedArray) -> bool:
    """Widths may differ, and null is NaN. Integers must be equal exactly."""
    if not _same_lengths(ours, theirs):
        return False
    if pa.types.is_floating(_flat(ours).type):
        return np.allclose(_numbers(ours), _numbers(theirs), RTOL, ATOL, equal_nan=True)
    return np.array_equal(_numbers(ours), _numbers(theirs), equal_nan=True)


def same_ids_up_to_ties(ours: pa.ChunkedArray, theirs: pa.ChunkedArray, counts: np.ndarray) -> bool:
    """One renaming turns ours into theirs, and it swaps only ids whose fitted `counts` are equal."""
    if not _same_lengths(ours, theirs):
        return False
    left, right = np.unique(np.stack([_numbers(ours), _numbers(theirs)]), axis=1)
    is_renaming = len(set(left)) == len(set(right)) == len(left)
    # Each reserved id is a class of its own.
    classes = np.concatenate([-np.arange(1, FIRST_ID + 1), counts])
    return (
        is_renaming
        and max(left.max(), right.max()) < len(classes)
        and np.array_equal(classes[left], classes[right])
    )


def _same_lengths(ours: pa.ChunkedArray, theirs: pa.ChunkedArray) -> bool:
    lengths = [
        pc.list_value_length(each).to_pylist() if _flat(each) is not each else len(each)
        for each in (ours, theirs)
    ]
    return lengths[0] == lengths[1]


def _flat(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.list_flatten(column) if pa.types.is_list(column.type) else column


def _numbers(column: pa.ChunkedArray) -> np.ndarray:
    return _flat(column).to_numpy()
