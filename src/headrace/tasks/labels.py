"""The label of a binary task: which column it is, and that it holds only 0 and 1."""

from headrace.dataset import Dataset, lazy_table_of
from headrace.distributed.ranks import on_every_rank
from headrace.distributed.world import current_world
from headrace.errors import HeadraceError
from headrace.ops.conversion import both, numbers_of
from headrace.schema import Schema, Tags
from headrace.table import Table
from headrace.table.dtypes import is_numeric


def label_name(schema: Schema, where: str) -> str:
    names = schema.tagged(Tags.TARGET).names
    if len(names) != 1:
        found = ", ".join(map(repr, names)) or "none"
        raise HeadraceError(
            f"Exactly one column of {where} must be tagged 'target', but it has {found}. "
            "Tag the label in the workflow with ops.AddTags(['target']), and pass the transformed Dataset."
        )
    return names[0]


def count_positives(dataset: Dataset, label: str, where: str, first_row: int = 0) -> int:
    """Read the whole label, so that a bad one stops the work before it starts and not hours into it."""
    labels = dataset.select([label])
    dtype = labels.schema[label].dtype
    if dataset.num_rows == 0:
        raise HeadraceError(f"There are no rows in {where}. Give data with at least one.")

    def refusal(found: object, row: int) -> HeadraceError:
        shown = "is empty" if found is None else f"is {found!r} ({dtype})"
        return HeadraceError(
            f"The label {label!r} must be 0 or 1 (or false or true), but in row {row + 1:,} of {where} it "
            f"{shown}. Name a binary column as the label, or mend or drop such rows."
        )

    def count(table: Table, start: int) -> int:
        numbers = numbers_of(table[label])
        is_one = numbers.values == 1
        is_fine = both(is_one | (numbers.values == 0), numbers.valid)
        assert is_fine is not None
        if not is_fine.all():
            row = int(is_fine.byte().argmin())
            (found,) = table.slice(row, row + 1).to_arrow(labels.schema)[label].to_pylist()
            raise refusal(found, first_row + start + row)
        return int(is_one.sum())

    if not is_numeric(dtype):
        raise HeadraceError(
            f"The label {label!r} must be 0 or 1 (or false or true), but in {where} its type is {dtype}. "
            f"Name a binary column as the label, or read yes and no with dtypes={{{label!r}: 'bool'}}."
        )

    def count_own_share() -> int:
        with lazy_table_of(labels).start_pass(current_world().share_of(labels.num_rows)) as scan:
            return sum(scan.map("Checking labels", count))

    return sum(on_every_rank(count_own_share))
