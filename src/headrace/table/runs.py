"""Merges runs of consecutive rows."""

from collections.abc import Iterable


def joined_ranges(pieces: Iterable[tuple[int, int]]) -> list[range]:
    """Pieces given as (first row, rows), with those that follow on from one another made one."""
    runs: list[range] = []
    for first, rows in pieces:
        start = runs.pop().start if runs and runs[-1].stop == first else first
        runs.append(range(start, first + rows))
    return runs
