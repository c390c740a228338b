"""Which inputs are ids, and that an id gives one result in whatever type it arrives."""

import numpy as np
import pyarrow as pa
import pytest

import headrace as hr
from headrace import ops
from headrace.workflow.workflow import fitted_graph_of

col = hr.col


@pytest.mark.parametrize(
    ("graph", "expected"),
    [
        ((["a"] >> ops.Categorify()) + (["b"] >> ops.Normalize()) + "c", "a"),
        (["a"] >> ops.FillMissing() >> ops.Rename(name="z") >> ops.HashBucket(9), "a"),
        ((["a", "b", "c"] >> ops.Filter(col("c") > 0))["a", "b"] >> ops.HashedCross(9), "ab"),
        (["a"] >> ops.FillMedian() >> ops.ReduceDtypeSize() >> ops.JoinGroupby("b", ["sum"]), "a"),
        ([["a", "b"]] >> ops.TargetEncoding("c"), "ab"),
        (["b"] >> ops.Groupby("a", sort_cols="c"), "a"),
        (["b"] >> ops.Groupby("a") >> ops.ListSlice(2) >> ops.Categorify(), "ab"),
        (["b"] >> ops.DifferenceLag("a"), "a"),
        (["a", "b"] >> ops.JoinExternal(pa.table({"a": [1], "z": [2]}), "a"), "a"),
        ([["a", "b"]] >> ops.ColumnSimilarity(np.eye(3)), "ab"),
        (["a"] >> ops.AddTags(["categorical"]), "a"),
        (["a"] >> ops.Bucketize([1]) >> ops.HashBucket(9), ""),
        (["a"] >> ops.LogOp() >> ops.HashBucket(9), ""),
        (["a"] >> ops.Clip(0, 1) >> ops.Categorify(), ""),
        (["a"] >> ops.Clip(0, 1) >> ops.HashBucket(9), "a"),
        (["a", "b"] >> ops.Derive(z=col("a") // 2) >> ops.HashBucket(9), "a"),
        ((["a", "b"] >> ops.Categorify())["b"], "b"),
    ],
)
def test_a_plan_tells_ids_from_quantities(graph, expected):
    workflow = hr.Workflow(graph).fit(pa.table({name: [1, 2] for name in "abc"}))
    assert fitted_graph_of(workflow).plan_for(workflow.input_schema).id_inputs == frozenset(expected)
