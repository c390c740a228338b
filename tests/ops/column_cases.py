"""Hand-worked results of the ops that turn one column into one."""

import math
from datetime import datetime

import numpy as np
import pyarrow as pa

from headrace import ops
from tests.ops import own_code
from tests.ops.harness import BIG, NAN, U64, Case

LISTS = [[1, 2, 3, 4], [5], [], None, [6, None]]

COLUMN_CASES = {
    "vectors": Case(ops.AsVector(2), [[1, 2], None, []], {"x": [[1.0, 2.0], [NAN, NAN], [NAN, NAN]]}),
    "max_size": Case(ops.Categorify(max_size=5), [*"pppqqr", None], [3, 4, 2, 1, 2], [*"pqr", None, "z"]),
    "typed nulls": Case(ops.Categorify(), [7, 7, 9], [1, 1], pa.array([None, None], pa.int64())),
    "untyped nulls": Case(ops.Categorify(), [7, 7, 9], [1, 1], pa.nulls(2)),
    "untyped nulls for text": Case(ops.Categorify(), ["a"], [1], pa.nulls(1)),
    "fitted on nulls": Case(ops.Categorify(), pa.nulls(2), [2, 1], ["a", None]),
    "fitted on nothing": Case(ops.Categorify(), pa.array([], pa.string()), [2, 1], ["a", None]),
    "lists": Case(ops.Categorify(), [[1, None], [2], [3], None, []], [[3, 1], [4], [5], None, []]),
    "lists of text": Case(ops.Categorify(), [["b", "a"], ["b"]], [[4, 2], []], [["a", "c"], []]),
    "threshold": Case(ops.Categorify(freq_threshold=2), [5, 5, 6, 7, 7, 7], [4, 4, 2, 3, 3, 3]),
    "threshold by column": Case(ops.Categorify({"x": 2}), [5, 5, 6], [3, 3, 2]),
    "no buckets for a column": Case(ops.Categorify(num_buckets={"x": None}), [5], [3, 2], [5, 6]),
    "ties by bytes": Case(ops.Categorify(), ["é", "b", "B", "", "b\0"], [7, 5, 4, 3, 6]),
    "ties by sign": Case(ops.Categorify(), [1, -1, 0], [5, 3, 4]),
    "unsigned": Case(ops.Categorify(), pa.array([2**64 - 1, 1], U64), [4, 3]),
    "signed is not unsigned": Case(ops.Categorify(), pa.array([2**64 - 1, 1], U64), [2, 3], [-1, 1]),
    "other width": Case(ops.Categorify(), [300, 44, 44], [3, 2], pa.array([44, 1], pa.int8())),
    "floats": Case(ops.Categorify(), [0.0, -0.0, NAN, -2.5, -1.0, None], [3, 3, 1, 4, 5, 1]),
    "floats for integers": Case(ops.Categorify(), [7, 0], [4, 2, 1, 2], [7.0, 7.5, NAN, 1e30]),
    "integers for floats": Case(ops.Categorify(), [2.0**53], [3, 2], [2**53, 2**53 + 1]),
    "booleans": Case(ops.Categorify(dtype=np.int64), [True, True, False, None], [3, 3, 4, 1], dtype="int64"),
    "vocabs": Case(
        ops.Categorify(num_buckets=2, vocabs={"x": ["red", "green", "blue"]}),
        ["blue", "red", "green"],
        [6, 4, 5],
        schema={"x": {"cardinality": 7}},
    ),
    "vocabs are not pruned or grown": Case(
        ops.Categorify(5, vocabs={"x": np.array([9.0, NAN, 7.0])}), [[7, 8, None], [9]], [[4, 2, 1], [3]]
    ),
    "fill": Case(ops.FillMissing(), [BIG + 1, None], [BIG + 1, 0], dtype="int64"),
    "fill NaN": Case(ops.FillMissing(-1), [0.5, NAN, None], [0.5, -1, -1], dtype="double"),
    "fill a fraction": Case(ops.FillMissing(0.5), [1, None], [1, 0.5], dtype="double"),
    "fill out of range": Case(
        ops.FillMissing(-1), pa.array([255, None], pa.uint8()), [255, -1], dtype="int64"
    ),
    "fill booleans": Case(ops.FillMissing(), [True, None], [True, False], dtype="bool"),
    "fill text": Case(ops.FillMissing("?"), ["a", None, ""], ["a", "?", ""], dtype="string"),
    "fill untyped": Case(ops.FillMissing("?"), pa.nulls(2), ["?", "?"], dtype="string"),
    "fill lists": Case(ops.FillMissing(9), [[1, None], None], [[1, 9], None], dtype="int64"),
    "clip": Case(ops.Clip(min_value=0), [-2, BIG + 1, None], [0, BIG + 1, None], dtype="int64"),
    "clip NaN": Case(ops.Clip(-1, 1), [-2.0, NAN, 3.0], [-1, NAN, 1], dtype="double"),
    "clip a fraction": Case(ops.Clip(max_value=1.5), [1, 2], [1, 1.5], dtype="double"),
    "clip wide": Case(ops.Clip(-999, 999), pa.array([-128, 127], pa.int8()), [-128, 127], dtype="int8"),
    "clip unsigned": Case(ops.Clip(5), pa.array([1, 2**64 - 1], U64), [5, 2**64 - 1], dtype="uint64"),
    "log": Case(ops.LogOp(), [0, 9, None], [0, math.log(10), None], dtype="float"),
    "log of a double": Case(ops.LogOp(), [1e300], [300 * math.log(10)], dtype="float"),
    "normalize": Case(ops.Normalize(), [1_700_000_000 + n for n in (1, 2, 3)], [-1, 0, 1], dtype="float"),
    "normalize nulls": Case(
        ops.Normalize("float64"), [1, None, NAN, 3, 5], [-1, None, NAN, 0, 1], dtype="double"
    ),
    "normalize a constant": Case(ops.Normalize(), [0.1] * 7, [0, 2], [0.1, 2.1], dtype="float"),
    "normalize lists": Case(ops.Normalize(), [[2, 4], [], [6]], [[-1, 0], [], [1]], dtype="float"),
    "normalize nothing": Case(ops.Normalize(), pa.nulls(2), [3], [3], dtype="float"),
    "median": Case(ops.FillMedian(), [9, 1, None, 1, 5, 100], [9, 1, 5, 1, 5, 100], dtype="int64"),
    "median between two": Case(ops.FillMedian(), [2, 1, None], [2, 1, 1.5], dtype="double"),
    "median of large integers": Case(
        ops.FillMedian(), [BIG + 1, BIG + 4], [BIG + 2, BIG + 1], [None, BIG + 1], "int64"
    ),
    "median of floats": Case(ops.FillMedian(), [NAN, -0.5, 3.0, None, -2.0], [-0.5, 7], [NAN, 7], "double"),
    "median of lists": Case(
        ops.FillMedian(), [[1, None], None, [3, 8]], [[1, 3], None, [3, 8]], dtype="int64"
    ),
    "median of nothing": Case(ops.FillMedian(), pa.nulls(2, pa.int64()), [None, 1], [None, 1], "int64"),
    "min-max": Case(
        ops.NormalizeMinMax(), [2, None, 6, NAN], [0, 0.25, 2, None, NAN], [2, 3, 10, None, NAN], "float"
    ),
    "min-max of a constant": Case(
        ops.NormalizeMinMax("float64"), [3, 3], [0.5, 0.5, None], [3, 9, None], "double"
    ),
    "min-max of large integers": Case(
        ops.NormalizeMinMax(), [BIG, BIG + 1, BIG + 4], [0, 0.25, 1], dtype="float"
    ),
    "min-max of the widest range": Case(
        ops.NormalizeMinMax(), [-(2**63), 0, 2**63 - 1], [0, 0.5, 1], dtype="float"
    ),
    "min-max of lists": Case(ops.NormalizeMinMax(), [[1, 5], [], [2]], [[0, 1], [], [0.25]], dtype="float"),
    "bucketize": Case(ops.Bucketize([0, 2.5, 10]), [-1, 0, 2, 3, 10, None], [0, 1, 1, 2, 3, None]),
    "bucketize floats": Case(
        ops.Bucketize({"x": [0.5, math.inf]}), [0.4, 0.5, NAN, math.inf], [0, 1, None, 2]
    ),
    "bucketize large integers": Case(ops.Bucketize([-math.inf, BIG + 1, 1e30]), [BIG, BIG + 1], [1, 2]),
    "bucketize unsigned": Case(ops.Bucketize([-1, 2**63]), pa.array([0, 2**64 - 1], U64), [1, 2]),
    "quantile bins": Case(
        ops.QuantileBins(3),
        [6, 5, 4, 3, 2, 1, None],
        [1, 1, 2, 3, 3, 0],
        [-9, 2, 3, 5, 99, None],
        schema={"x": {"cardinality": 4}},
    ),
    "a frequent value has its own bin": Case(
        ops.QuantileBins(3), [1.0, 2, 5, 5, 5, 5, 8, 9], [1, 2, 3, 0], [4.999, 5.0, 5.001, NAN]
    ),
    "a bin for each of few values": Case(
        ops.QuantileBins(9), [-math.inf, -0.0, 0.0, 7, math.inf], [1, 2, 2, 3, 4]
    ),
    "bins fitted on nulls": Case(ops.QuantileBins(9), pa.nulls(2), [1, 0], [2.5, None]),
    "bins of untyped nulls": Case(ops.QuantileBins(2), [1, 2], [0], pa.nulls(1)),
    "bucketize lists": Case(ops.Bucketize([2]), [[1, 2], None], [[0, 1], None]),
    "F9": Case(ops.HashBucket(1000), [42] * 4, [own_code.bucket(42, 1000)] * 4),
    "hash of a narrow integer": Case(
        ops.HashBucket({"x": 97}),
        pa.array([-3, None], pa.int8()),
        [own_code.bucket(each, 97) for each in (-3, None)],
    ),
    "hash of floats": Case(
        ops.HashBucket(2**40),
        [-0.0, 1.5, NAN],
        [own_code.bucket(each, 2**40) for each in (0.0, 1.5, None)],
        dtype="int64",
    ),
    "hash of lists of text": Case(
        ops.HashBucket(999),
        [["", "é long enough"], None],
        [[own_code.bucket("", 999), own_code.bucket("é long enough", 999)], None],
    ),
    "first elements": Case(ops.ListSlice(2), LISTS, [[1, 2], [5], [], None, [6, None]], dtype="int64"),
    "last elements": Case(ops.ListSlice(-3), LISTS, [[2, 3, 4], [5], [], None, [6, None]], dtype="int64"),
    "inner elements": Case(ops.ListSlice(1, -1), LISTS, [[2, 3], [], [], None, []], dtype="int64"),
    "F8": Case(ops.ListSlice(-3, pad=True), [[1, 2, 3, 4], [5]], [[2, 3, 4], [5, 0, 0]], dtype="int64"),
    "pad on the left": Case(
        ops.ListSlice(-3, -1, True, 9, pad_side="left"),
        LISTS,
        [[2, 3], [9, 9], [9, 9], None, [9, 6]],
        dtype="int64",
    ),
    "pad text": Case(
        ops.ListSlice(1, 3, True, "-"), [["a", "b"], []], [["b", "-"], ["-", "-"]], dtype="string"
    ),
    "narrow": Case(ops.ReduceDtypeSize(), [-129, None, 5], [-129, None, 5], dtype="int16"),
    "narrow lists": Case(ops.ReduceDtypeSize(), [[127], None], [[127], None], dtype="int8"),
    "narrow floats": Case(ops.ReduceDtypeSize(), [0.5, NAN, None], [0.5, NAN, None], dtype="float"),
    "never widen": Case(ops.ReduceDtypeSize(), pa.array([255], pa.uint8()), [255], dtype="uint8"),
    "narrow leaves text": Case(ops.ReduceDtypeSize(), ["a", None], ["a", None], dtype="string"),
    "function": Case(own_code.plus_one, [BIG, None], [BIG + 1, None], dtype="int64"),
    "function of text": Case(ops.LambdaOp(own_code.hour_of), ["2024-05-01 07:30"], [7]),
    "function of lists": Case(
        ops.LambdaOp(own_code.lengths, dtype="int8"), LISTS, [4, 1, 0, None, 2], dtype="int8"
    ),
    "function of times": Case(own_code.year_of, [datetime(2024, 5, 1), None], [2024, None]),
    "own op": Case(own_code.Power(2), [[3, None], [], None], [[9, None], [], None], dtype="int64"),
    "own fitted op": Case(
        own_code.Centre(), [None, NAN, None, 1, 2, 6], [None, None, None, -2, -1, 3], dtype="float"
    ),
    "own fitted vector": Case(
        own_code.ShareOfParity(), [1, 2, 3, 5], [0.75, 0.25, 0.75, 0.75], dtype="float"
    ),
}
