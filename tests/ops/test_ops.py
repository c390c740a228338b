"""Every op against hand-worked results, and the mistakes that each must name."""

import numpy as np
import pyarrow as pa
import pytest

import headrace as hr
from headrace import ops
from tests.ops import own_code
from tests.ops.column_cases import COLUMN_CASES
from tests.ops.harness import BIG, check
from tests.ops.table_cases import TABLE_CASES

CASES = COLUMN_CASES | TABLE_CASES
col = hr.col


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_op(device, tmp_path, case):
    check(case, device, tmp_path)


def test_every_op_has_a_case():
    tested = {kind.__name__ for case in CASES.values() for op in case.ops for kind in type(op).__mro__}
    assert set(ops.__all__) - tested == {"get_embedding_sizes"}


def test_tuning_arguments_give_one_warning():
    with pytest.warns(UserWarning, match="JoinGroupby ignores out_path, on_host") as caught:
        op = ops.JoinGroupby("x", ["sum"], out_path="stats", on_host=True)
    assert [warning.filename for warning in caught] == [__file__]
    assert op == ops.JoinGroupby("x", ["sum"])
    with pytest.raises(TypeError, match="out_paht"):
        ops.JoinGroupby(out_paht="stats")


@pytest.mark.parametrize("value", [128, -129])
def test_a_value_beyond_the_narrowed_type_is_refused(device, value):
    workflow = hr.Workflow(["x"] >> ops.ReduceDtypeSize()).fit(pa.table({"x": [1]}))
    with pytest.raises(hr.HeadraceError, match="'x' has a value outside the int8"):
        workflow.transform(pa.table({"x": [value]}), device=device)


def test_dictionary_entries_that_no_row_uses_do_not_count(device):
    table = pa.table({"x": pa.DictionaryArray.from_arrays([1, 2, 2], [BIG, 1, 3])})
    kinds = [ops.ReduceDtypeSize(), ops.NormalizeMinMax(), ops.DataStats(), ops.Derive(x=col("x") * 99)]
    results = [hr.Workflow(["x"] >> op).fit_transform(hr.Dataset(table, device=device)) for op in kinds]
    assert [each.to_arrow()["x"].to_pylist() for each in results] == [
        [1, 3, 3],
        [0, 1, 1],
        [1, 3, 3],
        [99, 297, 297],
    ]
    assert results[0].schema["x"].dtype == pa.int8()
    assert results[2].schema["x"].properties["stats"]["cardinality"] == 2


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
        (lambda: ["x"] >> ops.Categorify(encode_type="both"), "encode_type is 'both'"),
        (lambda: ["x"] >> ops.Categorify(start_index=1), "only for Workflow.from_merlin"),
        (lambda: ["x"] >> ops.Categorify(vocabs=[1]), "vocabs must be a dict"),
        (lambda: ["x"] >> ops.Categorify(vocabs={"y": [1]}), "no column 'y'.*vocabs"),
        (lambda: ["x"] >> ops.Categorify(vocabs={"x": [1, 2, 1]}), "a value twice for 'x'"),
        (lambda: ["x"] >> ops.Categorify(vocabs={"x": [1, "a"]}), "vocabs for 'x' cannot be read"),
        (lambda: ["x"] >> ops.Categorify(vocabs={"x": {1, 2}}), "a set is not a sequence"),
        (lambda: ["x"] >> ops.Categorify(vocabs={"x": "absent.parquet"}), "absent.parquet cannot be read"),
        (lambda: ["x"] >> ops.Categorify(vocabs={"x": ["a"]}), "vocabulary was fitted on string"),
        (lambda: ["x"] >> ops.Categorify(encode_type="combo", vocabs={"x": [1]}), "Leave one out"),
        (lambda: ["x"] >> ops.Categorify(max_size={"y": 9}), "no column 'y'.*max_size"),
        (lambda: ["x"] >> ops.Categorify(max_size=4, num_buckets=3), "5 ids are reserved"),
        (lambda: ["x"] >> ops.Categorify(dtype="int8"), "203 ids, which int8 cannot hold"),
        (lambda: [["x", "text"]] >> ops.Categorify(), "cannot share a vocabulary"),
        (lambda: ["struct"] >> ops.Categorify(), "cannot read column 'struct'"),
        (lambda: ["x"] >> ops.LogOp() >> ops.Normalize, r"Call it: Normalize\(\)"),
        (lambda: ["x"] >> ops.LogOp() >> ops.NormalizeMinMax(), "infinite value in column 'x'"),
        (lambda: ["text"] >> ops.FillMedian(), "FillMedian needs numbers"),
        (lambda: ["x"] >> ops.Bucketize([2, 1]), "out of order"),
        (lambda: ["x", "big"] >> ops.Bucketize({"x": [1]}), "nothing for column 'big'"),
        (lambda: ["x"] >> ops.HashBucket({"x": 2, "y": 2}), "no column 'y'.*num_buckets"),
        (lambda: ["struct"] >> ops.HashBucket(9), "cannot use column 'struct'"),
        (lambda: ["x"] >> ops.HashedCross(9), "no column to cross 'x' with"),
        (lambda: ["x", "list"] >> ops.HashedCross(9), "'list'.*one in each row"),
        (lambda: ["x"] >> ops.ListSlice(2), "needs lists"),
        (lambda: ["list"] >> ops.ListSlice(1, -1, pad=True), "no length to pad to"),
        (lambda: ["list"] >> ops.ListSlice(2, pad=True, pad_value=0.5), "cannot pad column 'list'"),
        (lambda: ["x"] >> ops.Groupby("txt"), "no column 'txt'.*Groupby needs.*Did you mean 'text'"),
        (lambda: ["x"] >> ops.Groupby("text", aggs="mode"), "aggs is 'mode'"),
        (lambda: ["x"] >> ops.Groupby("text", aggs={"big": "sum"}), "no column 'big'.*aggs"),
        (lambda: ["text"] >> ops.Groupby("x", aggs="mean"), "'mean' needs numbers, but column 'text'"),
        (lambda: ["list"] >> ops.Groupby("x", aggs="min"), "'min' needs numbers, text or times"),
        (lambda: ["struct"] >> ops.Groupby("x"), "'list' needs numbers, text, times or lists"),
        (lambda: ["list"] >> ops.Groupby("x") >> ops.ListSlice(2, pad=True), "cannot use column 'list_list'"),
        (lambda: ["x"] >> ops.FrameOp(len, ["y"]), "dtypes must be a dict of types by column"),
        (lambda: ["x"] >> ops.FrameOp(dict, {"y": int}), "gave no column 'y'"),
        (lambda: ["text"] >> ops.FrameOp(dict, {"text": int}), "does not fit the type int64"),
        (lambda: ["x"] >> ops.FrameOp(lambda rows: rows[:0], {"x": int}), "gave 0 values for"),
        (lambda: ["big"] >> ops.Groupby("text", aggs="sum"), "'big_sum' does not fit in 64 bits"),
        (lambda: ["text"] >> ops.JoinGroupby("big", ["sum"]), "'text_big_sum' does not fit in 64 bits"),
        (lambda: ["text"] >> ops.JoinGroupby(stats=["sum"]), "Give cont_cols"),
        (lambda: ["text"] >> ops.DifferenceLag("x"), "needs numbers or timestamps"),
        (lambda: ["x"] >> ops.TargetEncoding("text"), "one number in each row of column 'text'"),
        (lambda: ["x", "text"] >> ops.TargetEncoding("big", out_col="a"), "1 names for 2 outputs"),
        (lambda: ["x"] >> ops.JoinExternal(pa.table({"x": ["a"]}), "x"), "'x' is int64, but the key"),
        (
            lambda: ["x"] >> ops.JoinExternal(pa.table({"y": [1]}), "x"),
            "no column 'x' in JoinExternal's table",
        ),
        (
            lambda: ["x", "big"] >> ops.JoinExternal(pa.table({"x": [1], "big": [1]}), "x"),
            "both have a column 'big'",
        ),
        (lambda: ["x"] >> ops.JoinExternal(pa.table({"x": [1]}), "x", "outer"), "how is 'outer'"),
        (lambda: [["x", "big"]] >> ops.ColumnSimilarity(np.eye(3)), "'x' has the id -1.*rows 0 to 2"),
        (lambda: ["x"] >> ops.ColumnSimilarity(np.eye(3)), "needs pairs"),
        (lambda: ["x"] >> ops.ColumnSimilarity([1, 2]), "left_features must be"),
        (lambda: ["x", "big"] >> ops.Rename(name="y"), "two of the columns"),
        (lambda: ["x"] >> ops.AddProperties({"a": object()}), "must be a dict of numbers"),
        (lambda: ["x"] >> ops.Filter(col("x")), "true or false for each row"),
        (
            lambda: ["x"] >> ops.Filter(lambda df: df[df.x > 5].reset_index(drop=True)),
            "index and values unchanged",
        ),
        (lambda: ["x"] >> ops.Filter(lambda df: df.x), "a boolean for each row"),
        (lambda: ["x"] >> ops.LambdaOp(lambda x: x[x > 0]), "198 values for 200 rows"),
        (
            lambda: ["x"] >> ops.LambdaOp(lambda x: x / 2, dtype={"x": "int8"}),
            r"LambdaOp\(f, dtype=...\)",
        ),
        (lambda: ["big"] >> ops.Derive(y=col("big") * 9), "does not fit in 64 bits"),
        (lambda: ["x"] >> ops.Derive(y=col("x").cast("int8")), r"does not fit the type of col\('x'\).cast"),
        (lambda: ["x"] >> ops.Derive(y=col("text") + 1), "got string and int64"),
        (lambda: ["x"] >> ops.Derive(y=col("x") == "a"), "two values of one kind"),
        (lambda: ["x"] >> ops.Derive(y=col("x").hour()), "needs a timestamp"),
        (lambda: ["x"] >> ops.Derive(y=col("x") + col("list")), "combines a list"),
        (lambda: ["x"] >> ops.Derive(y=0 < col("x") < 5), "in place of and"),
        (lambda: ["x"] >> ops.Derive(y=col("x") == None), "is_null"),  # noqa: E711
        (lambda: ["x"] >> ops.LogOp() >> col("x"), "goes in ops.Derive"),
        (lambda: ["x"] >> ops.Derive(x=col("x") % 0) >> own_code.Centre(), "found no values in column 'x'"),
    ],
)
def test_mistakes_are_named(device, make, message):
    table = pa.table(
        {
            "x": range(-1, 199),
            "text": ["a"] * 200,
            "struct": [{"a": 1}] * 200,
            "big": [BIG] * 200,
            "list": [[1]] * 200,
        }
    )
    with pytest.raises(hr.HeadraceError, match=message):
        hr.Workflow(make()).fit_transform(hr.Dataset(table, device=device)).to_arrow()
