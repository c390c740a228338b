"""Aggregates of one key whose rows come in parts. Each part gives a row of totals, and those are merged."""

from collections.abc import Sequence

import pyarrow as pa

from headrace.ops.aggregates import aggregate, spread_of, stored_as, sum_of, sum_type
from headrace.ops.conversion import converted, numbers_of, zero_where_missing
from headrace.table import Column, Numbers
from headrace.table.concat import concat
from headrace.table.groups import Groups

MERGING = ("count", "sum", "mean", "min", "max", "std", "var")

Totals = tuple[Column, ...]


def totals_of(groups: Groups, arranged: Column, aggregation: str, name: str) -> Totals:
    """What `merged` needs of one part, which is one group."""
    if aggregation in ("min", "max"):
        return (aggregate(groups, arranged, aggregation, name).expanded(),)
    counts = Numbers(pa.int64(), groups.count(arranged))
    if aggregation == "count":
        return (counts,)
    numbers = numbers_of(arranged)
    if aggregation == "sum":
        return (sum_of(groups, numbers, name),)
    present = numbers.present()
    values = zero_where_missing(numbers.as_float64(), present)
    total = values.sum(0, keepdim=True)
    squares = zero_where_missing(values - total / counts.values.clamp(min=1), present).square_()
    return counts, Numbers(pa.float64(), total), Numbers(pa.float64(), squares.sum(0, keepdim=True))


def merged(parts: Groups, totals: Sequence[Totals], like: Column, aggregation: str, name: str) -> Column:
    """`parts` is one group with a row for each part. `like` has the type of the aggregated column."""
    first, *others = (concat(columns) for columns in zip(*totals, strict=True))
    if aggregation in ("min", "max"):
        return aggregate(parts, first, aggregation, name)
    numbers = numbers_of(first)
    if aggregation == "sum":
        # A part whose infinities cancel has the sum NaN, which `sum_of` would skip.
        is_float = numbers.values.is_floating_point()
        total = parts.add_up(numbers.values) if is_float else sum_of(parts, numbers, name).values
        return stored_as(sum_type(numbers_of(like).dtype), total)
    counts, count = numbers.values, parts.add_up(numbers.values)
    if aggregation == "count":
        refusal = f"A key of {name!r} has over 2^31 rows. Leave out the aggregation 'count'."
        return converted(Numbers(pa.int64(), count), pa.int32(), refusal)
    sums, squares = (numbers_of(column).values for column in others)
    mean = parts.add_up(sums) / count.clamp(min=1)
    if aggregation == "mean":
        return stored_as(pa.float32(), mean, count > 0)
    between = (sums / counts.clamp(min=1) - mean).square_().mul_(counts)
    return spread_of(aggregation, parts.add_up(squares + between), count)
