"""The stand-in for a group-by key that has too many rows for one table."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from headrace.table.table import Table


@dataclass(eq=False)
class KeyInParts(Table):
    """The rows of one very large key, which are read part by part. As a table it is only the first row."""

    each_part: Callable[[Callable[[Table], Any]], list[Any]]
    """Gives a function's results, which must be small, for the key's rows, part by part and in order."""
    refusal: str
    """What to tell the user if the work needs all the rows at once."""
