"""The ops that recipes choose for categorical and continuous features."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from headrace import ops
from headrace.ops.graph import Node
from headrace.recipes.roles import ColumnRole, Role

SAMPLE_ROWS = 50_000
"""How many training rows decide the roles and the ops."""

_MAX_IDS = 2**20
_LONG_TAIL_SKEWNESS = 2.0


def encoded(
    roles: Sequence[ColumnRole], sample: pa.Table, rows: int, *, max_ids: int = _MAX_IDS
) -> list[Node]:
    """Ids for the categorical columns and standardised continuous ones, for `rows` rows like `sample`."""
    categorical = [column.name for column in roles if column.role == Role.CATEGORICAL]
    continuous = [column.name for column in roles if column.role == Role.CONTINUOUS]
    nodes = []
    if categorical:
        nodes.append(
            categorical >> ops.Categorify(freq_threshold=frequency_threshold(rows), max_size=max_ids)
        )
    return nodes + _standardised(continuous, sample)


def _standardised(names: Sequence[str], sample: pa.Table) -> list[Node]:
    """Nulls are left in: the model learns what a missing value means."""
    nodes = []
    if long_tailed := [name for name in names if _is_long_tailed(sample[name])]:
        nodes.append(long_tailed >> ops.Clip(min_value=0) >> ops.LogOp() >> ops.Normalize())
    if others := [name for name in names if name not in long_tailed]:
        nodes.append(others >> ops.Normalize())
    return nodes


def frequency_threshold(rows: int) -> int:
    """Rarer values share one id with unseen ones. It is at least 2, so that this id is trained."""
    return max(2, min(15, round(float(rows**0.25) / 5)))


def _is_long_tailed(column: pa.ChunkedArray) -> bool:
    """Whether it is like a count or a price, so that a logarithm helps and clipping at 0 loses little."""
    values = column.cast(pa.float64(), safe=False).to_numpy()
    values = values[np.isfinite(values)]
    if len(values) == 0 or (spread := values.std()) == 0:
        return False
    lowest, highest = np.quantile(values, [0.01, 0.99])
    skewness = (((values - values.mean()) / spread) ** 3).mean()
    return bool(skewness > _LONG_TAIL_SKEWNESS and lowest >= -0.01 * highest)
