"""The log of a recipe's results: the lines and tables that the command line prints as they come.

The library itself prints nothing. The command line imports this at its start, so it must not import PyTorch.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from headrace.distributed.world import is_later_rank

RESULTS = logging.getLogger("headrace.results")


@dataclass(frozen=True)
class TextTable:
    """A table as a log message. Its first row is headings, and columns from `numbers_from` on are numbers."""

    rows: Sequence[Sequence[str]]
    numbers_from: int | None = None

    def __str__(self) -> str:
        widths = [max(map(len, column)) for column in zip(*self.rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in self.rows)


def log_line(line: str) -> None:
    if not is_later_rank():
        RESULTS.info(line)


def log_table(rows: Sequence[Sequence[str]], *, numbers_from: int | None = None) -> None:
    if not is_later_rank():
        RESULTS.info(TextTable(rows, numbers_from))
