"""Where a count of ids meets the reserved ones. The expected values follow NVTabular 23.08's source."""

from pathlib import Path

import pyarrow as pa
import pytest

import headrace as hr
from headrace import ops

ROWS = pa.table({"none": pa.nulls(3, pa.int64()), "one": [7, 7, None], "two": [7, 8, 8], "three": [7, 8, 9]})
NAMES = ROWS.column_names


@pytest.mark.parametrize(
    ("graph", "arguments", "kept"),
    [
        (NAMES >> ops.Categorify(), [], ["two", "three"]),
        (NAMES >> ops.Categorify(), [5], ["three"]),
        (NAMES >> ops.Categorify(), [3], ["one", "two", "three"]),
        (NAMES >> ops.Categorify(num_buckets=2), [], ["one", "two", "three"]),
        (NAMES >> ops.Categorify(freq_threshold=2), [3], ["one", "two"]),
        (NAMES >> ops.Categorify(single_table=True) >> ops.AddTags(["item"]), [], ["two", "three"]),
        (["one", "two"] >> ops.HashBucket({"one": 3, "two": 4}), [], ["two"]),
        (["one"] >> ops.Bucketize([1]), [], ["one"]),
        (["one", "two"] >> ops.HashedCross(2), [], ["one_X_two"]),
    ],
)
def test_low_cardinality_columns_are_dropped_as_in_nvtabular(device, tmp_path, graph, arguments, kept):
    workflow = hr.Workflow(graph >> ops.DropLowCardinality(*arguments))
    assert workflow.fit_transform(hr.Dataset(ROWS, device=device)).to_arrow().column_names == kept
    workflow.save(tmp_path / "saved")
    assert hr.Workflow.load(tmp_path / "saved").transform(ROWS).column_names == kept


def test_ids_that_were_encoded_earlier_are_dropped_alike(device):
    encoded = hr.Workflow(NAMES >> ops.Categorify()).fit_transform(hr.Dataset(ROWS, device=device))
    assert hr.Workflow(NAMES >> ops.DropLowCardinality()).transform(encoded).schema.names == ["two", "three"]


def test_a_workflow_of_the_first_release_keeps_its_columns(tmp_path):
    """The sample is (Categorify of "one" and "two" + Bucketize of "x") >> DropLowCardinality()."""
    workflow = hr.Workflow.load(Path(__file__).parent / "samples" / "low_cardinality_v1")
    workflow.save(tmp_path / "again")
    rows = pa.table({"one": [7, 7], "two": [7, 8], "x": [0, 2]})
    for each in (workflow, hr.Workflow.load(tmp_path / "again")):
        assert each.transform(rows).to_pydict() == {"one": [3, 3], "two": [3, 4]}


@pytest.mark.parametrize(
    ("arguments", "with_ids", "cardinality"),
    [
        ({}, "abc", 6),
        ({"max_size": 6}, "abc", 6),
        ({"max_size": 5}, "ab", 5),
        ({"max_size": 3}, "", 3),
        ({"max_size": 6, "num_buckets": 3}, "a", 6),
        ({"freq_threshold": 2}, "ab", 5),
        ({"freq_threshold": 3}, "a", 4),
    ],
)
def test_limits_and_embedding_sizes_count_the_reserved_ids(device, arguments, with_ids, cardinality):
    workflow = hr.Workflow(["x"] >> ops.Categorify(**arguments))
    workflow.fit(hr.Dataset(pa.table({"x": list("aaabbc")}), device=device))
    assert ops.get_embedding_sizes(workflow) == {"x": (cardinality, 16)}
    assert "".join(filter(None, workflow.decode("x", range(cardinality)))) == with_ids
