"""Limits on the size of lines, pages and schemas, past which a file is refused before it exhausts memory."""

from headrace.errors import HeadraceError
from headrace.runtime.memory import format_size

MAX_LINE_BYTES = 64_000_000
MAX_COLUMNS = 50_000
MAX_NESTING = 64
MAX_PAGE_BYTES = 1_000_000_000


def check_columns(where: object, count: int) -> None:
    if count > MAX_COLUMNS:
        raise HeadraceError(
            f"{where} has over {MAX_COLUMNS:,} columns, which is the limit. Keep long vectors in lists."
        )


def check_nesting(where: object, depth: int) -> None:
    if depth > MAX_NESTING:
        raise HeadraceError(
            f"{where} is nested over {MAX_NESTING} levels deep, which is the limit. Flatten it."
        )


def check_line(where: object, nbytes: int) -> None:
    if nbytes > MAX_LINE_BYTES:
        raise HeadraceError(
            f"{where} is longer than {format_size(MAX_LINE_BYTES)}, which is the limit. "
            "Save the file with a line for each row."
        )
