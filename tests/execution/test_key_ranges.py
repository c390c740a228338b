"""Summaries that merge by ranges of keys give what they give when merged whole."""

import decimal

import numpy as np
import pyarrow as pa
import pytest

from headrace import ops
from headrace.execution.key_ranges import key_sample, range_bounds, split_by_range
from headrace.table import Table

RANDOM = np.random.default_rng(0)
NUMBERS = RANDOM.integers(-150, 150, 900)
NULLS = RANDOM.random(900) < 0.05
KEYS = {
    "integers": [pa.array(NUMBERS, mask=NULLS)],
    "unsigned": [pa.array(NUMBERS.astype(np.uint64))],
    "floats": [pa.array(NUMBERS / 4, mask=NULLS)],
    "mostly null": [pa.array(NUMBERS, mask=~NULLS)],
    "one key": [pa.array(NUMBERS * 0)],
    "text": [pa.array([f"a long prefix {each}" for each in NUMBERS], mask=NULLS)],
    "decimals": [pa.array([decimal.Decimal(int(each)) / 10 for each in NUMBERS])],
    "tuples": [pa.array(NUMBERS % 3, mask=NULLS), pa.array(NUMBERS.astype(str), mask=NULLS[::-1])],
}


def by_ranges(summaries, keys, ranges, device):
    """For each range, the parts of all the summaries."""
    bounds = range_bounds([key_sample(each, keys, 64) for each in summaries], ranges, device)
    parts = [split_by_range(Table.from_arrow(each, device), bounds) for each in summaries]
    return [Table.concat(each) for each in zip(*parts, strict=True)]


@pytest.mark.parametrize("ranges", [1, 5])
@pytest.mark.parametrize("kind", KEYS)
def test_ranges_ascend_and_share_no_key(kind, ranges, device):
    keys = [f"key {number}" for number in range(len(KEYS[kind]))]
    rows = pa.table([*KEYS[kind], np.arange(900)], names=[*keys, "row"])
    found = by_ranges([rows[:0], rows[:400], rows[400:]], keys, ranges, device)
    order = [(name, "ascending") for name in rows.column_names]
    tables = [each.to_arrow().sort_by(order) for each in found]
    assert len(tables) == ranges
    assert pa.concat_tables(tables).to_pydict() == rows.sort_by(order).to_pydict()
    assert sum(len(each.group_by(keys).aggregate([])) for each in tables) == len(
        rows.group_by(keys).aggregate([])
    )
    assert kind in ("mostly null", "one key") or max(map(len, tables)) < 1.5 * len(rows) / ranges


@pytest.mark.parametrize("kind", [kind for kind in KEYS if kind != "tuples"])
def test_a_vocabulary_from_sorted_ranges_has_the_same_ids(kind, device):
    op, rows = ops.Categorify(), pa.table({"item": KEYS[kind][0]})
    summaries = [op.merge(op.summarise(Table.from_arrow(each, device))) for each in (rows[:400], rows[400:])]
    parts = by_ranges([each.to_arrow() for each in summaries], ["value"], 4, device)
    vocabulary = op.finish_sorted(Table.concat(list(map(op.merge_sorted, parts))), None)
    counts = rows.drop_null().group_by("item").aggregate([([], "count_all")])
    expected = counts.sort_by([("count_all", "descending"), ("item", "ascending")])
    assert list(vocabulary.to_arrow().to_pydict().values()) == list(expected.to_pydict().values())
