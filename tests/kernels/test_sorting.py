from bisect import bisect_left, bisect_right

import pyarrow as pa
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.kernels.sorting import order_by_bounds, order_of_integers, order_of_strings
from headrace.table.arrow import from_arrow

PIECES = st.sampled_from([b"\0", b"a", b"\xff", b"prefix7", b"prefix08"])


@settings(max_examples=60)
@given(st.lists(st.lists(PIECES, max_size=5).map(b"".join), max_size=40))
def test_strings_sort_by_their_bytes(device, values):
    strings = from_arrow(pa.array(values, pa.binary()), device)
    assert [values[row] for row in order_of_strings(strings.data, strings.offsets).tolist()] == sorted(values)


@settings(max_examples=60)
@given(st.lists(st.integers(-(2**63), 2**63 - 1) | st.integers(-3, 3), max_size=40))
def test_integers_sort_stably(device, values):
    order = order_of_integers(torch.tensor(values, dtype=torch.int64, device=device))
    assert order.tolist() == sorted(range(len(values)), key=values.__getitem__)


INTEGERS = st.integers(-(2**63), 2**63 - 1) | st.integers(-5, 5)


@settings(max_examples=60)
@given(st.lists(INTEGERS, max_size=40), st.sets(INTEGERS, min_size=1), st.sampled_from([1, 70]))
def test_rows_are_cut_before_and_after_each_bound(values, bounds, repeats):
    values, bounds = values * repeats, sorted(bounds)
    order, cuts = order_by_bounds(torch.tensor(values, dtype=torch.int64), torch.tensor(bounds))
    parts = [bisect_left(bounds, value) + bisect_right(bounds, value) for value in values]
    assert order.tolist() == sorted(range(len(values)), key=parts.__getitem__)
    assert cuts == [sum(part <= each for part in parts) for each in range(2 * len(bounds))]
