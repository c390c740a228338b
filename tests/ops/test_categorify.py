from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import headrace as hr
from headrace import ops
from headrace.execution.summary_buffer import SummaryBuffer
from headrace.workflow.workflow import fitted_graph_of
from tests.tables import INTEGERS, random_table


def encode(op, table, device, columns=None):
    dataset = hr.Dataset(table, device=device)
    workflow = hr.Workflow((columns or dataset.schema.names) >> op).fit(dataset)
    return workflow, workflow.transform(dataset).to_arrow()


@settings(max_examples=40)
@given(
    dtype=st.sampled_from([*INTEGERS, pa.string(), pa.binary(), pa.float32(), pa.timestamp("us")]),
    distinct=st.sampled_from([1, 30, 2000]),
    threshold=st.sampled_from([0, 3]),
    max_size=st.sampled_from([0, 3, 20]),
    dictionary=st.booleans(),
    memory_limit=st.sampled_from([None, "200kB"]),
)
def test_ids_follow_a_plain_count(
    device, tmp_path_factory, dtype, distinct, threshold, max_size, dictionary, memory_limit
):
    table, path = random_table([dtype], 4000, distinct=distinct), tmp_path_factory.mktemp("ids") / "a.parquet"
    pq.write_table(table, path, row_group_size=700, use_dictionary=dictionary, dictionary_pagesize_limit=500)
    values = table.column(0).to_pylist()
    counts = Counter(value for value in values if value is not None)
    kept = sorted((value for value in counts if counts[value] >= threshold), key=lambda v: (-counts[v], v))
    ids = {value: place for place, value in enumerate(kept[: max_size - 3 if max_size else None], 3)} | {
        None: 1
    }

    dataset = hr.Dataset(path, device=device, memory_limit=memory_limit)
    workflow = hr.Workflow(table.column_names >> ops.Categorify(threshold, max_size)).fit(dataset)
    assert workflow.transform(dataset).to_arrow().column(0).to_pylist() == [
        ids.get(value, 2) for value in values
    ]
    assert workflow.output_schema[str(dtype)].cardinality == len(ids) + 2


def test_large_consecutive_ids_stay_distinct(device):
    values = [1_700_000_000_000_000_000 + n for n in range(10_000)]
    workflow, result = encode(ops.Categorify(), pa.table({"id": [*values, None]}), device)
    assert result["id"].to_pylist() == [*range(3, 10_003), 1]
    assert workflow.decode("id", result["id"]).tolist() == [*values, None]


def test_unused_dictionary_entries_get_no_id(device):
    column = pa.DictionaryArray.from_arrays([2, 2, 0, 2], ["a", "unused", "b"])
    workflow, result = encode(ops.Categorify(), pa.table({"x": column}), device)
    assert (result["x"].to_pylist(), workflow.output_schema["x"].cardinality) == ([3, 3, 4, 3], 5)


def test_a_group_shares_its_ids(device):
    table = pa.table({"item": pa.array([1, 2], pa.int8()), "history": [[2, 3], [2]]})
    _, result = encode(ops.Categorify(), table, device, [["item", "history"]])
    assert result.to_pydict() == {"item": [4, 3], "history": [[3, 5], [3]]}


def splitmix(bits):
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
    return bits ^ bits >> 31


def documented_bucket(value, buckets):
    word = value
    if isinstance(value, str):
        text = value.encode()
        word = splitmix(len(text))
        while len(text) >= 8:
            word, text = splitmix(word ^ int.from_bytes(text[:8], "little")), text[8:]
        word ^= int.from_bytes(text, "little")
    return (splitmix(word % 2**64) >> 1) % buckets


@pytest.mark.parametrize(
    ("known", "unseen"), [(1000, list(range(-50, 50))), ("known", ["é" * n for n in range(30)])]
)
def test_unseen_values_go_to_the_documented_bucket(device, known, unseen):
    workflow, _ = encode(ops.Categorify(num_buckets=7), pa.table({"x": [known]}), device)
    result = workflow.transform(pa.table({"x": [known, None, *unseen]}), device=device)
    assert result["x"].to_pylist() == [9, 1, *(2 + documented_bucket(value, 7) for value in unseen)]


def test_decode_keeps_the_shape_and_refuses_other_ids(device):
    node = (["x"] >> ops.Categorify() >> ops.AddTags(["item"])) + ["y"]
    workflow = hr.Workflow(node).fit(
        hr.Dataset(pa.table({"x": ["a", "b", "b"], "y": [1, 2, 3]}), device=device)
    )
    assert workflow.decode("x", torch.tensor([[3, 4], [0, 2]], device=device)).tolist() == [
        ["b", "a"],
        [None, None],
    ]
    for column, ids, message in [("x", [5], "0 to 4"), ("x", [0.5], "whole"), ("y", [3], "not the output")]:
        with pytest.raises(hr.HeadraceError, match=message):
            workflow.decode(column, ids)


def test_text_that_is_no_number_is_not_looked_up_among_integers(device):
    workflow = hr.Workflow(["x"] >> ops.Categorify()).fit(pa.table({"x": [1]}))
    with pytest.raises(hr.HeadraceError, match=r"'x' was int64 when the workflow was fitted.*'one'"):
        workflow.transform(pa.table({"x": ["one"]}), device=device)


def test_summaries_are_merged_as_they_pile_up(device, tmp_path, monkeypatch):
    pq.write_table(pa.table({"x": np.arange(100_000) % 500}), tmp_path / "a.parquet", row_group_size=2000)
    merged, merge = [], SummaryBuffer._for_each
    monkeypatch.setattr(
        SummaryBuffer,
        "_for_each",
        lambda self, *rest: (merged.append(len(self.parts[0])), merge(self, *rest))[1],
    )
    workflow = hr.Workflow(["x"] >> ops.Categorify(200)).fit(
        hr.Dataset(tmp_path, device=device, memory_limit="200kB")
    )
    assert workflow.output_schema["x"].cardinality == 503
    assert max(merged) < 10 < len(merged)


def test_unseen_tuples_go_to_the_bucket_of_their_cross(device):
    op = ops.Categorify(num_buckets=7, encode_type="combo")
    workflow, _ = encode(op, pa.table({"a": [99], "b": [5]}), device, [["a", "b"]])
    expected = [2 + documented_bucket(documented_bucket(a, 2**63 - 1) ^ 5, 7) for a in range(20)]
    for five in (5, 5.0):
        rows = pa.table({"a": [99, *range(20)], "b": [five] * 21})
        assert workflow.transform(rows, device=device)["a_b"].to_pylist() == [9, *expected]
    assert workflow.decode("a_b", [[9], [1]]).tolist() == [[(99, 5)], [None]]


def test_a_single_table_decodes_each_column_from_its_own_ids(device):
    workflow, result = encode(ops.Categorify(single_table=True), pa.table({"a": ["x"], "b": [7]}), device)
    assert result.to_pydict() == {"a": [3], "b": [7]}
    assert workflow.decode("b", [0, 5, 6, 7]).tolist() == [None, None, None, 7]
    with pytest.raises(hr.HeadraceError, match="3 is not an id of column 'b', whose ids run from 4 to 7"):
        workflow.decode("b", [3])


def test_a_column_of_a_group_is_encoded_without_the_others():
    graph = (["item"] + (["next"] >> ops.AddTags(["target"])))[[["item", "next"]]] >> ops.Categorify()
    workflow = hr.Workflow(graph).fit(pa.table({"item": [1, 2], "next": [2, 3]}))
    assert workflow.transform(pa.table({"item": [3, 2]})).to_pydict() == {"item": [5, 3]}


def test_vocabs_come_from_a_series_or_a_file_and_need_no_fit(tmp_path):
    pd.DataFrame({"b": [7, 5], "b_size": [1, 9]}, index=[3, 4]).to_parquet(tmp_path / "unique.b.parquet")
    vocabs = {"a": pd.Series(["y", None, "x"], dtype="category"), "b": tmp_path / "unique.b.parquet"}
    with pytest.warns(UserWarning, match="Categorify ignores search_sorted, out_path"):
        workflow = hr.Workflow(["a", "b"] >> ops.Categorify(vocabs=vocabs, search_sorted=True, out_path="."))
    assert workflow.transform(pa.table({"a": [*"xy"], "b": [5, 6]})).to_pydict() == {"a": [4, 3], "b": [4, 2]}
    assert "vocabs={'a': <2 rows>, 'b': <2 rows>}" in str(workflow)


def test_embedding_sizes_follow_merlins_rule():
    table = pa.table({"few": [1] * 997, "many": range(997), "tags": [[1]] * 997})
    flat = (["few", "many"] >> ops.Categorify()) + (
        ["many"] >> ops.HashBucket(10**6) >> ops.Rename(name="huge")
    )
    sizes = {"few": (4, 16), "many": (1000, 77), "huge": (10**6, 512)}
    tags = ["tags"] >> ops.Categorify()
    for graph, expected in [
        (flat, sizes),
        (flat + tags, (sizes, {"tags": (4, 16)})),
        (tags >> ops.ListSlice(2, pad=True), {"tags": (4, 16)}),
    ]:
        assert ops.get_embedding_sizes(hr.Workflow(graph).fit(table)) == expected
    with pytest.raises(hr.HeadraceError, match="not fitted"):
        ops.get_embedding_sizes(hr.Workflow(flat))


@pytest.mark.parametrize(
    ("arguments", "values", "expected"),
    [
        ({}, "aaabbc", 1 / 6),
        ({}, "aaabb", 0),
        ({"freq_threshold": 2}, "aaabbc", 3 / 6),
        ({"max_size": 4}, "aaabbc", 1),
        ({"vocabs": {"x": ["a"]}}, "abc", 0),
    ],
)
def test_the_expected_unseen_rate_is_that_of_leaving_one_row_out(device, arguments, values, expected):
    workflow = hr.Workflow(["x"] >> ops.Categorify(**arguments))
    workflow.fit(hr.Dataset(pa.table({"x": list(values)}), device=device))
    (step,) = fitted_graph_of(workflow).plan_for(workflow.input_schema).steps
    assert step.op.expected_unseen_rate(step.state) == pytest.approx(expected)
