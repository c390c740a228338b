"""The default workflow for ranking, and how its vocabularies scale with the data."""

import operator
from collections.abc import Sequence
from functools import reduce

import numpy as np
import pyarrow as pa

from headrace import ops
from headrace.ops.graph import Node
from headrace.recipes.roles import ColumnRole, Role
from headrace.schema import Tags
from headrace.workflow import Workflow

_MAX_TABLE_ROWS = 2**26
_BYTES_PER_TABLE_ROW = 80  # A vector of the default width, and its optimiser's state.
_MIN_IDS = 64
_LONG_TAIL_SKEWNESS = 2.0


def default_workflow(roles: Sequence[ColumnRole], sample: pa.Table, *, rows: int, budget: int) -> Workflow:
    """An unfitted workflow for `rows` training rows like `sample`, whose model fits `budget` bytes."""

    def having(role: Role) -> list[str]:
        return [column.name for column in roles if column.role == role]

    nodes = []
    if categorical := having(Role.CATEGORICAL):
        most_ids = most_ids_per_column(len(categorical), budget)
        nodes.append(
            categorical >> ops.Categorify(freq_threshold=frequency_threshold(rows), max_size=most_ids)
        )
    nodes += standardised(having(Role.CONTINUOUS), sample)
    nodes.append(having(Role.LABEL) >> ops.AddTags([Tags.TARGET]))
    return Workflow(reduce(operator.add, nodes))


def standardised(names: Sequence[str], sample: pa.Table) -> list[Node]:
    """Nulls are left in: the model learns what a missing number means."""
    nodes = []
    if long_tailed := [name for name in names if _is_long_tailed(sample[name])]:
        nodes.append(long_tailed >> ops.Clip(min_value=0) >> ops.LogOp() >> ops.Normalize())
    if others := [name for name in names if name not in long_tailed]:
        nodes.append(others >> ops.Normalize())
    return nodes


def frequency_threshold(rows: int) -> int:
    """Rarer values share one id with unseen ones. It is at least 2, so that this id is trained."""
    return max(2, min(15, round(float(rows**0.25) / 5)))


def most_ids_per_column(columns: int, budget: int) -> int:
    """An even share of a table that takes at most a quarter of the budget."""
    table_rows = max(1, min(_MAX_TABLE_ROWS, budget // (4 * _BYTES_PER_TABLE_ROW)))
    # A power of two, so that small changes in free memory do not change the features.
    return max(_MIN_IDS, (1 << (table_rows.bit_length() - 1)) // columns)


def _is_long_tailed(column: pa.ChunkedArray) -> bool:
    """Whether it is like a count or a price, so that a logarithm helps and clipping at 0 loses little."""
    values = column.cast(pa.float64(), safe=False).to_numpy()
    values = values[np.isfinite(values)]
    if len(values) == 0 or (spread := values.std()) == 0:
        return False
    lowest, highest = np.quantile(values, [0.01, 0.99])
    skewness = (((values - values.mean()) / spread) ** 3).mean()
    return bool(skewness > _LONG_TAIL_SKEWNESS and lowest >= -0.01 * highest)
