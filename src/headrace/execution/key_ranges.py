"""Summaries cut by ranges of their keys, so that several processes merge one statistic side by side.

Each process samples its summary, and all take the same bounds from all the samples. One process then gives
each range's parts to `Combiner.merge_sorted`. The merged ranges, end to end, are what `finish_sorted` takes.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import pyarrow as pa
import torch
from torch import Tensor

from headrace.execution.partitions import taken
from headrace.kernels.hashing import histogram
from headrace.kernels.sorting import order_of_integers
from headrace.table import Numbers, Table
from headrace.table.concat import concat
from headrace.table.ordering import order_by, ordered_words, sort_fields


def key_sample(summary: pa.Table, keys: Sequence[str], count: int) -> pa.Table:
    """At most `count` of a summary's keys, evenly spaced."""
    return summary.select(list(keys)).take(pa.arange(0, len(summary), len(summary) // count + 1))


def range_bounds(samples: Sequence[pa.Table], ranges: int, device: torch.device) -> Table:
    """The key at which each range but the first starts. Some sample must have rows.

    They are the same on every device. With few distinct keys some repeat, and those ranges are empty.
    """
    sample = Table.from_arrow(pa.concat_tables(samples), device)
    order = order_by([field for column in sample.columns.values() for field in sort_fields(column)])
    return taken(sample, order[torch.arange(1, ranges, device=device) * sample.num_rows // ranges])


def split_by_range(summary: Table, bounds: Table) -> list[Table]:
    """The rows of each range. There is one more range than there are bounds."""
    if not bounds.num_rows:
        return [summary]
    order, counts = (_by_search if _is_one_number(bounds) else _by_sorting)(summary, bounds)
    arranged = taken(summary, order)
    return [arranged.slice(start, stop) for start, stop in pairwise(accumulate(counts, initial=0))]


def _is_one_number(bounds: Table) -> bool:
    first, *others = bounds.columns.values()
    return not others and isinstance(first, Numbers)


def _by_search(summary: Table, bounds: Table) -> tuple[Tensor, list[int]]:
    ((name, bound),) = bounds.columns.items()
    keys, words = summary[name].expanded(), ordered_words(bound)
    assert isinstance(keys, Numbers)
    assert isinstance(bound, Numbers)
    words = words if (is_value := bound.present()) is None else words[is_value]
    ranges = torch.bucketize(ordered_words(keys).contiguous(), words, right=True)
    if (present := keys.present()) is not None:
        ranges.masked_fill_(~present, bounds.num_rows)
    return order_of_integers(ranges), histogram(ranges.int(), bounds.num_rows + 1).tolist()


def _by_sorting(summary: Table, bounds: Table) -> tuple[Tensor, list[int]]:
    # The sort is stable, so each bound ends up just before the rows of its range.
    keys = [concat([bound, summary[name]]) for name, bound in bounds.columns.items()]
    order = order_by([field for key in keys for field in sort_fields(key)]) - bounds.num_rows
    places = [-1, *(order < 0).nonzero().view(-1).tolist(), len(order)]
    return order[order >= 0], [stop - start - 1 for start, stop in pairwise(places)]
