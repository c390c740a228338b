"""Co-occurrences of the columns of a sparse matrix on the CPU, summed for one column at a time."""

import numpy as np

from headrace.kernels.cpu.primitives import Array, compiled

Compressed = tuple[Array, Array, Array]


@compiled
def _add_column(sums: Array, column: int, rows: Compressed, columns: Compressed, touched: Array) -> int:
    """The columns whose sum was 0 are listed in `touched`, and their number is returned."""
    (row_offsets, row_ids, row_values), (offsets, ids, values) = rows, columns
    count = 0
    for entry in range(offsets[column], offsets[column + 1]):
        row, value = ids[entry], np.float64(values[entry])
        for other in range(row_offsets[row], row_offsets[row + 1]):
            place = row_ids[other]
            touched[count] = place
            count += sums[place] == 0
            sums[place] += value * row_values[other]
    return count


@compiled
def add_products(out: Array, rows: Compressed, columns: Compressed, first: int, step: int) -> None:
    touched = np.empty(len(out) + 1, np.int32)
    for column in range(first, len(out), step):
        _add_column(out[column], column, rows, columns, touched)


@compiled
def nearest_columns(
    ids: Array,
    similarities: Array,
    rows: Compressed,
    columns: Compressed,
    norms: Array,
    shrinkage: float,
    first: int,
    step: int,
) -> None:
    k, sums, touched = ids.shape[1], np.zeros(len(ids)), np.empty(len(ids) + 1, np.int32)
    keys, rounded = np.empty(len(ids), np.int64), np.empty(1, np.float32)
    bits = rounded.view(np.int32)
    for column in range(first, len(ids), step):
        count = 0
        for other in touched[: _add_column(sums, column, rows, columns, touched)]:
            rounded[0] = sums[other] / (norms[column] * norms[other] + shrinkage)
            sums[other] = 0
            # The bits of positive floats have their order, so the lowest key is the nearest, lowest column.
            keys[count] = other - (np.int64(bits[0]) << 32)
            count += other != column
        best = keys[:count] if count <= k else np.partition(keys[:count], k)[:k]
        for place, key in enumerate(np.sort(best)):
            bits[0] = -(key >> 32)
            ids[column, place], similarities[column, place] = key & 0xFFFFFFFF, rounded[0]
