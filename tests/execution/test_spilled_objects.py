import numpy as np
import pyarrow as pa

from headrace.execution.spilled_objects import mapped_object, spill_object
from headrace.runtime.scratch import Scratch


def test_an_object_is_mapped_without_a_copy_and_outlives_its_folder():
    table = pa.table({"text": ["a", None, "ccc"], "none": pa.nulls(3), "number": [1, 2, 3]})
    scratch, item = Scratch(), [table, table[:0], np.arange(7, dtype=np.int8), np.arange(9.0), "other"]
    found = mapped_object(spill_object(scratch, item))
    scratch.remove()
    assert [found[0], found[1], found[4]] == [table, table[:0], "other"]
    for array, expected in zip(found[2:4], item[2:4], strict=True):
        np.testing.assert_array_equal(array, expected, strict=True)
        assert not array.flags.writeable
        assert array.ctypes.data % 64 == 0
