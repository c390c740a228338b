"""The rows that a read asks for, and the way back from one of them to its line."""

from collections.abc import Sequence
from typing import NamedTuple

from headrace.errors import HeadraceError
from headrace.io.text.csv.columns import CsvColumn
from headrace.io.text.csv.survey import Block

_CHARACTERS_SHOWN = 60


class BlockRows(NamedTuple):
    """Rows `start` to `stop` of a block."""

    block: Block
    start: int
    stop: int

    @property
    def rows(self) -> int:
        return self.stop - self.start


def place_of(parts: Sequence[BlockRows], row: int, column: CsvColumn) -> str:
    """`row` counts through all `parts`."""
    for part in parts:
        if row < part.rows:
            break
        row -= part.rows
    return f"{part.block.layout.file}, line {part.block.line_of(part.start + row)}, column {column.name!r}"


def misfit(parts: Sequence[BlockRows], row: int, column: CsvColumn, value: str) -> HeadraceError:
    """The error for a value that its column's type cannot hold."""
    shown = value if len(value) <= _CHARACTERS_SHOWN else value[:_CHARACTERS_SHOWN] + "..."
    return HeadraceError(
        f"{place_of(parts, row, column)}: {shown!r} does not fit the type {column.dtype}. Correct the value, "
        "or give the column a type that holds it in dtypes, such as 'string'."
    )


def changed(parts: Sequence[BlockRows]) -> HeadraceError:
    """The error for bytes that are not those of the survey, although sizes and times are the same."""
    files = " or ".join(dict.fromkeys(str(part.block.layout.file) for part in parts))
    return HeadraceError(f"{files} changed after its Dataset was made. Make the Dataset again.")
