"""The rows of one key, where they are too many for one table."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from headrace.table.table import Table


@dataclass(eq=False)
class KeyInParts(Table):
    """As a table it is only the key's first row."""

    each_part: Callable[[Callable[[Table], Any]], list[Any]]
    """Gives a function's results, which must be small, for the key's rows, part by part and in order."""
    refusal: str
    """What to tell the user if the work needs all the rows at once."""
