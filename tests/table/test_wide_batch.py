import numpy as np
import pyarrow as pa
import pytest

from headrace.table.arrow import to_arrow
from headrace.table.wide_batch import BatchLayout, WideBatch

TYPES = [pa.int32(), pa.int64(), pa.float32(), pa.float64(), pa.string(), pa.large_string()]


def wide(batch):
    return WideBatch(batch, BatchLayout(batch.schema, batch.schema.names))


def column(random, dtype, rows, nulls):
    """A slice, so that its first row is at any bit of its bitmap."""
    skipped = int(random.integers(20))
    values = random.integers(-1000, 1000, skipped + rows).tolist()
    if dtype in TYPES[4:]:
        values = [f"é{each}" * (each % 3) for each in values]
    return pa.array(values, dtype, mask=random.random(len(values)) < nulls)[skipped:]


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("rows", [1, 7, 70])
def test_a_stack_equals_arrows_concatenation(dtype, rows):
    random = np.random.default_rng(rows)
    for nulls in ([0, 0, 0, 0], [0, 0.3, 1, 0.5], [1, 1, 1, 1]):
        columns = [column(random, dtype, rows + 3, share) for share in nulls]
        batch = pa.record_batch(columns, names=list("abcd")).slice(3)
        for names in ("a", "dba", "abcd"):
            expected, stack = pa.concat_arrays([batch[name] for name in names]), wide(batch).stacked(names)
            assert to_arrow(stack, dtype).equals(expected)
            assert (stack.valid is None) == (expected.null_count == 0)


def test_other_types_and_mixed_ones_are_left_to_arrow():
    coded = pa.array(["x"]).dictionary_encode()
    batch = pa.record_batch({"a": [1], "b": [1.0], "c": [True], "d": coded, "e": [[1]]})
    assert [wide(batch).stacked(names) for names in ("ab", "c", "d", "e")] == [None] * 4
    assert dict(WideBatch(batch, BatchLayout(batch.schema, ["e", "a"]))) == {"a": batch["a"], "e": batch["e"]}


def test_the_batch_is_freed_with_its_last_user():
    before = pa.total_allocated_bytes()
    held = wide(pa.record_batch({"a": pa.array(range(100_000))}))
    stack = held.stacked("a")
    assert pa.total_allocated_bytes() >= before + 800_000
    del held
    assert pa.total_allocated_bytes() < before + 800_000
    assert stack.values.tolist() == list(range(100_000))
