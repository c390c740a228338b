"""The training, validation and test rows of a recipe."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from headrace.dataset import Dataset, dataset_of, lazy_table_of
from headrace.dataset.recounted import RowChange
from headrace.errors import HeadraceError
from headrace.io.remote import AnyPath
from headrace.recipes.arguments import option
from headrace.table import Table


@dataclass(frozen=True)
class Split:
    """Some rows of an input. Messages call the input `origin`, and count its rows from `first_row`."""

    dataset: Dataset
    origin: str
    first_row: int = 0
    files: frozenset[AnyPath] = frozenset()
    """The input's files, if it was given as paths."""

    def slice(self, start: int, stop: int) -> "Split":
        return replace(self, dataset=self.dataset.slice(start, stop), first_row=self.first_row + start)


class Splits(NamedTuple):
    """The training, validation and test rows."""

    train: Split
    valid: Split
    test: Split


def rows_where(rows: Dataset, label: str, deciding: str, keeps: Callable[[Table], Tensor]) -> Dataset:
    """The rows for which `keeps`, which reads the column `deciding`, is true. `label` says which they are."""

    def needs(names: Sequence[str]) -> list[str]:
        return list(dict.fromkeys([deciding, *names]))

    def compute(table: Table, names: Sequence[str]) -> Table:
        kept = keeps(table).nonzero().view(-1)
        return Table({name: table[name].take(kept) for name in names}, len(kept), table.device)

    whole, change = lazy_table_of(rows), RowChange(label, rows.schema, [deciding], keeps, needs, compute)
    return dataset_of(whole.change_rows(change).made_from(whole, label))


def split_in_order(data: Split, *, valid: Split | None = None, test: Split | None = None) -> Splits:
    """Take each part that is not given as a tenth of `data`, from its end: logs are in time order."""
    end = data.dataset.num_rows
    tenth = end // 10
    if tenth == 0 and (valid is None or test is None):
        raise HeadraceError(
            f"{data.origin} has {end} rows, too few to hold out a tenth. "
            f"Give more, or {option('valid')} and {option('test')}."
        )
    if test is None:
        test, end = data.slice(end - tenth, end), end - tenth
    if valid is None:
        valid, end = data.slice(end - tenth, end), end - tenth
    return Splits(data.slice(0, end), valid, test)
