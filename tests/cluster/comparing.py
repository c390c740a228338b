import numpy as np
import pyarrow as pa

import headrace as hr
from headrace import ops


def features():
    """Two rounds of fitting, and statistics of every kind."""
    prices = ["price"] >> ops.FillMedian() >> ops.LogOp() >> ops.Normalize()
    ids = ["user", "item"] >> ops.Categorify(freq_threshold=2)
    rates = ["user"] >> ops.TargetEncoding("click", kfold=3)
    bins = ["price"] >> ops.QuantileBins(20) >> ops.Rename(postfix="_bin")
    return hr.Workflow(prices + ids + rates + bins + ["row"])


def assert_equal(actual, expected):
    assert actual.schema.equals(expected.schema)
    assert len(actual) == len(expected)
    for name in expected.column_names:
        if pa.types.is_floating(expected[name].type):
            np.testing.assert_allclose(actual[name].to_numpy(), expected[name].to_numpy(), 1e-5, 1e-6)
        else:
            assert actual[name].equals(expected[name]), name
