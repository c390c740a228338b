"""Hand-worked results. Each row runs from a frame, from small files, one row at a time and after loading."""

import math
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace as hr
from headrace import ops

NAN = math.nan
BIG = 1_700_000_000_000_000_000
U64 = pa.uint64()


@dataclass
class Case:
    op: object
    fit: object
    expected: object
    transform: object = None
    dtype: str = "int32"


CASES = {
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
    "ties by bytes": Case(ops.Categorify(), ["é", "b", "B", "", "b\0"], [7, 5, 4, 3, 6]),
    "ties by sign": Case(ops.Categorify(), [1, -1, 0], [5, 3, 4]),
    "unsigned": Case(ops.Categorify(), pa.array([2**64 - 1, 1], U64), [4, 3]),
    "signed is not unsigned": Case(ops.Categorify(), pa.array([2**64 - 1, 1], U64), [2, 3], [-1, 1]),
    "other width": Case(ops.Categorify(), [300, 44, 44], [3, 2], pa.array([44, 1], pa.int8())),
    "floats": Case(ops.Categorify(), [0.0, -0.0, NAN, -2.5, -1.0, None], [3, 3, 1, 4, 5, 1]),
    "floats for integers": Case(ops.Categorify(), [7, 0], [4, 2, 1, 2], [7.0, 7.5, NAN, 1e30]),
    "integers for floats": Case(ops.Categorify(), [2.0**53], [3, 2], [2**53, 2**53 + 1]),
    "booleans": Case(ops.Categorify(dtype=np.int64), [True, True, False, None], [3, 3, 4, 1], dtype="int64"),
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
}


def approximately(expected):
    if isinstance(expected, list):
        return [approximately(value) for value in expected]
    return (
        pytest.approx(expected, rel=1e-5, abs=1e-6, nan_ok=True) if isinstance(expected, float) else expected
    )


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_op(device, tmp_path, case):
    def from_file(table):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.parquet"
        pq.write_table(table, path, row_group_size=2)
        return hr.Dataset(path, device=device, memory_limit=600)

    fit = pa.table({"x": case.fit})
    given = fit if case.transform is None else pa.table({"x": case.transform})
    workflow = hr.Workflow(["x"] >> case.op).fit(hr.Dataset(fit, device=device))
    workflow.save(tmp_path / "workflow")
    results = [
        workflow.transform(given, device=device),
        hr.Workflow(["x"] >> case.op).fit(from_file(fit)).transform(from_file(given)).to_arrow(),
        pa.concat_tables(workflow.transform(given[row : row + 1], device="cpu") for row in range(len(given))),
        hr.Workflow.load(tmp_path / "workflow")
        .transform(from_file(given))
        .to_parquet(tmp_path / "out")
        .to_arrow(),
    ]
    for result in results:
        assert result["x"].to_pylist() == approximately(case.expected)
        assert str(getattr(result["x"].type, "value_type", result["x"].type)) == case.dtype
    assert workflow.transform(given[:0], device=device).schema == results[0].schema


def test_fill_missing_says_where(device):
    workflow = hr.Workflow(["x", "y"] >> ops.FillMissing(add_binary_cols=True))
    result = workflow.transform(pa.table({"x": [1.0, NAN, None], "y": [1, 2, 3]}), device=device).to_pydict()
    assert result == {
        "x": [1, 0, 0],
        "y": [1, 2, 3],
        "x_filled": [False, True, True],
        "y_filled": [False] * 3,
    }


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ["text"] >> ops.LogOp(), "LogOp needs numbers, but column 'text' is string"),
        (lambda: ["text"] >> ops.FillMissing(), "cannot put 0 in column 'text'"),
        (lambda: ["x"] >> ops.Clip(), "no range"),
        (lambda: ["x"] >> ops.Clip(2, 1), "no range"),
        (lambda: ["x"] >> ops.Clip("0"), "min_value must be a finite number"),
        (lambda: ["x"] >> ops.LogOp() >> ops.Normalize(), "infinite value in column 'x'.*Clip"),
        (lambda: ["x"] >> ops.Normalize("int8"), "out_dtype"),
        (lambda: ["x"] >> ops.Categorify(freq_threshold=-1), "freq_threshold"),
        (lambda: ["x"] >> ops.Categorify(max_size={"y": 9}), "no column 'y'.*max_size"),
        (lambda: ["x"] >> ops.Categorify(max_size=4, num_buckets=3), "5 ids are reserved"),
        (lambda: ["x"] >> ops.Categorify(dtype="int8"), "203 ids, which int8 cannot hold"),
        (lambda: [["x", "text"]] >> ops.Categorify(), "cannot share a vocabulary"),
        (lambda: ["struct"] >> ops.Categorify(), "cannot read column 'struct'"),
        (lambda: ["x"] >> ops.LogOp() >> ops.Normalize, r"Call it: Normalize\(\)"),
    ],
)
def test_mistakes_are_named(device, make, message):
    table = pa.table({"x": range(-1, 199), "text": ["a"] * 200, "struct": [{"a": 1}] * 200})
    with pytest.raises(hr.HeadraceError, match=message):
        hr.Workflow(make()).fit(hr.Dataset(table, device=device))
