"""The rows to train on, to stop early on, and to report on."""

from dataclasses import dataclass
from typing import NamedTuple

from headrace.dataset import Dataset
from headrace.errors import HeadraceError


@dataclass(frozen=True)
class Split:
    """Rows, and where a message should say they are: from `first_row` on in the files at `origin`."""

    dataset: Dataset
    origin: str
    first_row: int = 0

    def slice(self, start: int, stop: int) -> "Split":
        return Split(self.dataset.slice(start, stop), self.origin, self.first_row + start)


class Splits(NamedTuple):
    train: Split
    valid: Split
    test: Split


def split_in_order(data: Split, *, valid: Split | None = None, test: Split | None = None) -> Splits:
    """Take each part that is not given as a tenth of `data`, from its end: logs are in time order."""
    end = data.dataset.num_rows
    tenth = end // 10
    if tenth == 0 and (valid is None or test is None):
        raise HeadraceError(
            f"{data.origin} has {end} rows, too few to hold out a tenth. Give more, or --valid and --test."
        )
    if test is None:
        test, end = data.slice(end - tenth, end), end - tenth
    if valid is None:
        valid, end = data.slice(end - tenth, end), end - tenth
    return Splits(data.slice(0, end), valid, test)
