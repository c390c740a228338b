"""The default workflow for ranking, and how its vocabularies scale with the data."""

import operator
from collections.abc import Sequence
from functools import reduce

import pyarrow as pa

from headrace import ops
from headrace.recipes.features import encoded
from headrace.recipes.roles import ColumnRole, Role
from headrace.schema import Tags
from headrace.workflow import Workflow

_MAX_TABLE_ROWS = 2**26
_BYTES_PER_TABLE_ROW = 80  # An embedding of the default dimension, and its optimiser's state.
_MIN_IDS = 64


def default_workflow(roles: Sequence[ColumnRole], sample: pa.Table, *, rows: int, budget: int) -> Workflow:
    """An unfitted workflow for `rows` training rows like `sample`, whose model fits `budget` bytes."""

    categorical = sum(column.role == Role.CATEGORICAL for column in roles)
    nodes = encoded(roles, sample, rows, max_ids=most_ids_per_column(max(1, categorical), budget))
    labels = [column.name for column in roles if column.role == Role.LABEL]
    return Workflow(reduce(operator.add, [*nodes, labels >> ops.AddTags([Tags.TARGET])]))


def most_ids_per_column(columns: int, budget: int) -> int:
    """An even share of a table that takes at most a quarter of the budget."""
    table_rows = max(1, min(_MAX_TABLE_ROWS, budget // (4 * _BYTES_PER_TABLE_ROW)))
    # A power of two, so that small changes in free memory do not change the features.
    return max(_MIN_IDS, (1 << (table_rows.bit_length() - 1)) // columns)
