"""Vocabularies in Merlin's layouts, written with pandas as Merlin writes them."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import headrace as hr
from benchmarks.nvtabular_comparison.equality import same_ids_up_to_ties, same_values
from headrace import ops

PROBE = pa.table({"x": ["z", "a", "m", None, "new"]})


def write(folder, name, columns, first_id, part=""):
    """`first_id` is None for a file without an index."""
    file = folder / "categories" / f"unique.{name}.parquet" / part
    file.parent.mkdir(parents=True, exist_ok=True)
    frame = pd.DataFrame(columns if isinstance(columns, dict) else {name: columns}).assign(
        **{f"{name}_size": 1}
    )
    frame.index += first_id or 0
    frame.to_parquet(file, index=False if first_id is None else None)
    # Opening this would fail.
    (folder / "workflow.pkl").write_bytes(b"not a pickle")
    return folder


def ids(workflow, table=PROBE, device="cpu"):
    batch = workflow.transform(hr.Dataset(table, device=device)).to_arrow()
    assert workflow.transform(table, device=device) == batch
    return batch.column(0).to_pylist()


@pytest.mark.parametrize(
    ("values", "first_id", "arguments", "expected", "cardinality"),
    [
        ([*"zam"], 3, {}, [3, 4, 5, 1, 2], 6),
        ([*"zam"], None, {}, [3, 4, 5, 1, 2], 6),
        ([*"zam"], 9, {"single_table": True}, [9, 10, 11, 9, 10], 12),
        ([None, *"zam"], 0, {}, [1, 2, 3, 0, 0], 4),
        ([None, *"zam"], None, {"start_index": 1}, [2, 3, 4, 1, 1], 5),
        ([None], 3, {}, [2, 2, 2, 1, 2], 3),
    ],
    ids=["23.08", "no index", "single table", "before 23.06", "start_index", "empty"],
)
def test_ids_are_kept_through_fit_save_and_load(
    device, tmp_path, values, first_id, arguments, expected, cardinality
):
    graph = ["x"] >> ops.Categorify(**arguments)
    workflow = hr.Workflow.from_merlin(graph, write(tmp_path, "x", values, first_id))
    assert ids(workflow, device=device) == expected
    workflow.save(tmp_path / "ours")
    workflow = hr.Workflow.load(tmp_path / "ours").fit(
        hr.Dataset(pa.table({"x": ["new"] * 9}), device=device)
    )
    assert (ids(workflow, device=device), workflow.output_schema["x"].cardinality) == (expected, cardinality)
    if cardinality > 3:
        assert workflow.decode("x", expected[:3]).tolist() == [*"zam"]


@pytest.mark.parametrize(
    ("values", "first_id", "expected"), [([*"za"], 3, [3, 4, 6, 1, 5]), ([None, *"za"], 0, [1, 2, 4, 0, 3])]
)
def test_an_imported_vocabulary_grows(device, tmp_path, values, first_id, expected):
    workflow = hr.Workflow.from_merlin(["x"] >> ops.Categorify(), write(tmp_path, "x", values, first_id))
    workflow.partial_fit(hr.Dataset(pa.table({"x": ["new", "new", "m", "a"]}), device=device)).save(
        tmp_path / "ours"
    )
    assert ids(hr.Workflow.load(tmp_path / "ours"), device=device) == expected


def test_a_folder_of_parts_is_read_in_the_order_of_its_ids(tmp_path):
    for part in range(12):
        write(tmp_path, "x", [100 - part], 3 + part, f"part.{part}.parquet")
    graph = ["x"] >> ops.Categorify()
    assert ids(hr.Workflow.from_merlin(graph, tmp_path / "categories"), pa.table({"x": [100, 98, 89]})) == [
        3,
        5,
        14,
    ]
    (tmp_path / "categories" / "unique.x.parquet" / "part.4.parquet").unlink()
    with pytest.raises(hr.HeadraceError, match=r"unique\.x\.parquet.*a part is missing"):
        hr.Workflow.from_merlin(graph, tmp_path)


def test_groups_and_integers_that_pandas_made_floats(device, tmp_path):
    write(tmp_path, "a_b", [7.0, 5.0], 3)
    write(tmp_path, "a-b", {"a": [5, None], "b": [7, 5]}, 3)
    graph = [
        [["a", "b"]] >> op for op in (ops.Categorify(), ops.Categorify(encode_type="combo", name_sep="-"))
    ]
    table = pa.table({"a": [5, None, None, 9], "b": [7, 5, None, 7]})
    assert hr.Workflow.from_merlin(graph, tmp_path).transform(table, device=device).to_pydict() == {
        "a": [4, 1, 1, 2],
        "b": [3, 4, 1, 3],
        "a-b": [3, 4, 1, 2],
    }


def test_it_says_what_still_needs_fitting_and_that_hashes_differ(tmp_path):
    graph = (
        (["x"] >> ops.Categorify(num_buckets=3)) + (["y"] >> ops.Normalize()) + (["z"] >> ops.HashBucket(5))
    )
    with pytest.warns(UserWarning, match="Hashed buckets|need fitting") as caught:
        workflow = hr.Workflow.from_merlin(graph, write(tmp_path, "x", [*"zam"], 5))
    hashes, unfitted = (str(each.message) for each in caught)
    assert "#1 Categorify(num_buckets=3), #5 HashBucket(num_buckets=5)." in hashes
    assert "still need fitting: #3 Normalize()." in unfitted
    assert {each.filename for each in caught} == {__file__}
    assert "Vocabularies from Merlin: x (3)" in str(workflow)
    table = pa.table({"x": [*"mma"], "y": [1, 2, 3], "z": [0, 0, 0]})
    with pytest.raises(hr.HeadraceError, match="not fitted: Normalize needs statistics"):
        workflow.transform(table)
    result = workflow.fit_transform(table)
    assert (result["x"].to_pylist(), result["y"].to_pylist()) == ([7, 7, 6], [-1, 0, 1])


@pytest.mark.filterwarnings("ignore:Hashed buckets")
@pytest.mark.parametrize(
    ("name", "values", "first_id", "arguments", "message"),
    [
        ("X", ["a"], 3, {}, "no column 'x' in the vocabularies from Merlin.*Did you mean 'X'"),
        ("x", ["a"], 5, {}, "starts at id 5, but this Categorify's would start at 3"),
        ("x", ["a"], 3, {"start_index": 1}, "has no start_index"),
        ("x", ["a"], None, {"single_table": True}, "has no index"),
        ("x", [None, "a"], 0, {"num_buckets": 4}, "before 23.06.*num_buckets"),
        ("x", ["a", None], 3, {}, "has a null among its values"),
        ("x", {"a": [1], "b": [2]}, 3, {}, "2 columns of values.*encode_type"),
        ("x", [1], 3, {}, "'x' is string, but its vocabulary was fitted on int64"),
    ],
)
def test_what_would_give_other_ids_is_refused(tmp_path, name, values, first_id, arguments, message):
    write(tmp_path, name, values, first_id)
    with pytest.raises(hr.HeadraceError, match=message):
        hr.Workflow.from_merlin(["x"] >> ops.Categorify(**arguments), tmp_path).fit(PROBE)


def test_the_wrong_folder_or_call_is_named(tmp_path):
    with pytest.raises(hr.HeadraceError, match="has no categories/unique"):
        hr.Workflow.from_merlin(["x"] >> ops.Categorify(), tmp_path)
    with pytest.raises(hr.HeadraceError, match=r"saved by NVTabular.*Workflow\.from_merlin"):
        hr.Workflow.load(write(tmp_path, "x", ["a"], 3))
    (tmp_path / "categories" / "unique.x.parquet").write_text("damaged")
    with pytest.raises(hr.HeadraceError, match=r"unique\.x\.parquet cannot be read"):
        hr.Workflow.from_merlin(["x"] >> ops.Categorify(), tmp_path)


@pytest.mark.parametrize(
    ("theirs", "equal"),
    [
        ([3, 4, 5, 1], True),
        ([3, 5, 4, 1], True),
        ([4, 3, 5, 1], False),
        ([3, 4, 4, 1], False),
        ([3, 4, 5, 2], False),
    ],
)
def test_the_comparison_with_nvtabular_allows_only_ties_to_differ(theirs, equal):
    ours, column = pa.chunked_array([[3, 4, 5, 1]]), pa.chunked_array([theirs])
    assert same_ids_up_to_ties(ours, column, np.array([9, 2, 2])) == equal
    assert same_values(ours, column) == (theirs == [3, 4, 5, 1])
    assert not same_values(pa.chunked_array([[[1, 2], []]]), pa.chunked_array([[[1], [2]]]))
