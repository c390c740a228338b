from types import SimpleNamespace

import pyarrow as pa
import pytest

from headrace.kernels.hashing import HashIndex, IndexStack
from headrace.table.arrow import flat_from_arrow
from headrace.table.keys import hash_keys


@pytest.mark.parametrize("dtype", [pa.int64(), pa.string()], ids=str)
@pytest.mark.parametrize("wrapped", [False, True])
def test_each_index_gets_its_share_of_the_queries(device, dtype, wrapped):
    def keys(*values):
        return hash_keys(flat_from_arrow(pa.array(values).cast(dtype), device))

    first, second = HashIndex(keys(5, 600)), HashIndex(keys(600, 70, 5))
    stack = IndexStack([first, SimpleNamespace(find=second.find) if wrapped else second])
    assert stack.find(keys(600, 70, 5, 600, 70, 8)).tolist() == [1, -1, 0, 0, 1, -1]
