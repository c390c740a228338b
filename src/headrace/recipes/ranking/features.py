"""The default workflow for ranking, and how its vocabularies scale with the data."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace import ops
from headrace.errors import HeadraceError
from headrace.ops.graph import Node
from headrace.recipes.arguments import option
from headrace.recipes.features import encoded
from headrace.recipes.ranking.target_rates import unused_name
from headrace.recipes.roles import ColumnRole, Role
from headrace.schema import Tags, is_list_type

_MAX_TABLE_ROWS = 2**26
_BYTES_PER_TABLE_ROW = 80  # An embedding of the default dimension, and its optimiser's state.
_MIN_IDS = 64

# With fewer rows, the embeddings of bins learn more noise than signal.
_MIN_ROWS_FOR_BINS = 30_000
_MAX_BINS, _MIN_ROWS_PER_BIN = 256, 500
_MIN_REPEATS, _MIN_SHARE_REPEATED = 20, 0.1
_GROUP_HASHES = 2**63 - 1

GROUP = "headrace_group"
"""The output that holds a hash of each row's group."""
TARGET_ROLES = (Role.LABEL, Role.REGRESSION, Role.WEIGHT)


def default_nodes(
    roles: Sequence[ColumnRole],
    sample: pa.Table,
    *,
    rows: int,
    budget: int,
    group: str | None = None,
    with_bins: bool = True,
) -> list[Node]:
    """The parts of a workflow for `rows` training rows like `sample`, whose model fits `budget` bytes."""

    def named(*wanted: Role) -> list[str]:
        return [column.name for column in roles if column.role in wanted]

    max_ids = most_ids_per_column(max(1, len(named(Role.CATEGORICAL))), budget)
    vectors = [each.name for each in roles if each.role == Role.CONTINUOUS and is_list_type(each.dtype)]
    nodes = encoded([each for each in roles if each.name not in vectors], sample, rows, max_ids=max_ids)
    nodes += [
        [name] >> ops.AsVector(_usual_length(name, sample[name])) >> ops.Normalize() for name in vectors
    ]
    taken = {column.name for column in roles}
    spiky = [name for name in named(Role.CONTINUOUS) if name not in vectors and _has_spikes(sample[name])]
    if with_bins and rows >= _MIN_ROWS_FOR_BINS and spiky:
        names = {name: unused_name(f"{name}_bin", taken) for name in spiky}
        nodes.append(
            spiky >> ops.QuantileBins(min(_MAX_BINS, rows // _MIN_ROWS_PER_BIN)) >> ops.Rename(names)
        )
    if group is not None:
        nodes.append([group] >> ops.HashBucket(_GROUP_HASHES) >> ops.Rename(name=GROUP))
    # A weight is tagged as a target too, so that no model takes it for a feature.
    return [*nodes, named(*TARGET_ROLES) >> ops.AddTags([Tags.TARGET])]


def _usual_length(name: str, vectors: pa.ChunkedArray) -> int:
    lengths = pc.list_value_length(vectors)
    usual = pc.mode(lengths.filter(pc.greater(lengths, 0)))
    if not len(usual):
        raise HeadraceError(
            f"{name!r} is to be read as vectors, but it is empty in the first {len(vectors):,} training "
            f"rows. Name it in {option('ignore')}."
        )
    return int(usual[0]["mode"].as_py())


def _has_spikes(column: pa.ChunkedArray) -> bool:
    """Whether many rows hold a value that recurs, so that particular values may mean something."""
    values = column.cast(pa.float64(), safe=False).to_numpy()
    counts = np.unique(values[~np.isnan(values)], return_counts=True)[1]
    return bool(
        len(counts) > 2 and counts[counts >= _MIN_REPEATS].sum() >= _MIN_SHARE_REPEATED * counts.sum()
    )


def most_ids_per_column(columns: int, budget: int) -> int:
    """An even share of a table that takes at most a quarter of the budget."""
    table_rows = max(1, min(_MAX_TABLE_ROWS, budget // (4 * _BYTES_PER_TABLE_ROW)))
    # A power of two, so that small changes in free memory do not change the features.
    return max(_MIN_IDS, (1 << (table_rows.bit_length() - 1)) // columns)
