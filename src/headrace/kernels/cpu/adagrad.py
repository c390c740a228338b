"""Adagrad for the rows of a table, on the CPU."""

import numpy as np

from headrace.kernels.cpu.primitives import Array, compiled


@compiled
def update_rows(
    table: Array, squares: Array, rate: float, rows: Array, uses: Array, gradients: Array
) -> None:
    """`uses` lists the places of `rows` and `gradients` so that equal rows follow each other."""
    total = np.zeros(table.shape[1], table.dtype)
    for place, use in enumerate(uses):
        row = rows[use]
        for column in range(len(total)):
            total[column] += gradients[use, column]
        if place + 1 < len(uses) and rows[uses[place + 1]] == row:
            continue
        square = 0.0
        for value in total:
            square += value * value
        squares[row] += square
        scale = rate / np.sqrt(squares[row])
        for column in range(len(total)):
            table[row, column] -= scale * total[column]
            total[column] = 0
