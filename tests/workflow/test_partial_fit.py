"""`partial_fit` against plain counting, and against one fit on all the data."""

import json
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

import headrace as hr
from headrace import ops
from tests.distributed.launching import torchrun
from tests.ops import own_code
from tests.ops.harness import BIG, approximately, chunks_of


def column(values, device="cpu"):
    return hr.Dataset(pa.table({"x": values}), device=device)


def ids_of(workflow, values):
    return workflow.transform(pa.table({"x": values}))["x"].to_pylist()


def reloaded(workflow, folder):
    workflow.save(folder / "saved", overwrite=True)
    return hr.Workflow.load(folder / "saved", allow_imports=True)


def test_new_values_get_new_ids_and_earlier_datasets_keep_theirs(device):
    workflow = hr.Workflow(["x"] >> ops.Categorify()).fit(column([*"aab"], device))
    earlier = workflow.transform(column([*"abc"], device))
    assert workflow.partial_fit(column([*"cccb"], device)) is workflow
    assert (ids_of(workflow, [*"abc"]), workflow.output_schema["x"].cardinality) == ([3, 4, 5], 6)
    assert (earlier.to_arrow()["x"].to_pylist(), earlier.schema["x"].cardinality) == ([3, 4, 2], 5)


@pytest.mark.parametrize(("threshold", "max_size"), [(0, 0), (4, 0), (0, 40), (3, 25)])
@pytest.mark.parametrize("kind", ["integers", "text", "tuples"])
def test_ids_follow_a_running_count(device, tmp_path, kind, threshold, max_size):
    random, counts, ids = np.random.default_rng(0), Counter(), {}
    value_of = {
        "integers": lambda n: (BIG + n,),
        "text": lambda n: (f"v{n}",),
        "tuples": lambda n: (f"{n % 7}", n),
    }
    names = ["a", "b"] if kind == "tuples" else ["a"]
    workflow = hr.Workflow([names] >> ops.Categorify(threshold, max_size, encode_type="combo"))
    everything = [value_of[kind](n) for n in range(80)]

    def table(rows):
        return pa.table(list(map(list, zip(*rows, strict=True))), names=names)

    for day in range(4):
        rows = [everything[n] for n in random.integers(0, 20 + 20 * day, 60)]
        with chunks_of(25):
            workflow.partial_fit(hr.Dataset(table(rows), device=device))
        workflow = reloaded(workflow, tmp_path) if day % 2 else workflow
        counts.update(rows)
        for value in sorted(counts, key=lambda value: (-counts[value], value)):
            if value not in ids and counts[value] >= threshold and len(ids) + 3 != max_size:
                ids[value] = len(ids) + 3
        found = workflow.transform(table(everything), device=device).column(0).to_pylist()
        assert found == [ids.get(value, 2) for value in everything]


def test_other_statistics_equal_those_of_one_fit(device, tmp_path):
    random = np.random.default_rng(0)
    parts = [
        pa.table({"key": [*"ab", None], "x": pa.array([1, None, 100], pa.int8()), "l": [[1], [], [2]]}),
        pa.table({"key": pa.nulls(2), "x": pa.nulls(2), "l": [[1, 2, 3], []]}),
        pa.table({"key": random.choice([*"abc"], 40), "x": random.integers(0, 9999, 40), "l": [[1]] * 40}),
    ]
    whole = pa.concat_tables(parts, promote_options="permissive")
    by_column = [
        ops.Normalize(),
        ops.NormalizeMinMax(),
        ops.FillMedian(),
        ops.DataStats(),
        ops.ReduceDtypeSize(),
    ]
    graph = [
        ["x"] >> op >> ops.Rename(postfix=str(n)) for n, op in enumerate([*by_column, own_code.Centre()])
    ]
    graph += [["l"] >> ops.ValueCount(), ["key"] >> ops.Categorify() >> ops.TargetEncoding("x")]
    graph += [["key"] >> ops.JoinGroupby("x", ["count", "std", "sum", "max"])]
    workflow, once = hr.Workflow(graph), hr.Workflow(graph).fit(whole)
    for part in parts:
        workflow = reloaded(workflow.partial_fit(hr.Dataset(part, device=device)), tmp_path)
    found, expected = workflow.transform(whole), once.transform(whole)
    assert found.schema == expected.schema
    assert found.to_pydict() == {name: approximately(each) for name, each in expected.to_pydict().items()}
    assert workflow.output_schema["l"].properties == {"value_count": {"min": 0, "max": 3}}
    assert workflow.output_schema["x3"].properties["stats"] == pytest.approx(
        once.output_schema["x3"].properties["stats"]
    )


@pytest.mark.parametrize(
    ("first", "second", "probe"),
    [
        (pa.array([1], pa.int8()), [300], [1, 300]),
        ([BIG + 1], [7.0, None], [BIG + 1, 7]),
        ([0.5], [7], [0.5, 7]),
        (pa.nulls(1), [*"aab"], [*"ab"]),
        ([*"aab"], pa.nulls(1), [*"ab"]),
        ([*"aab"], pa.array([], pa.string()), [*"ab"]),
    ],
)
def test_the_new_data_may_have_another_type(device, first, second, probe):
    workflow = hr.Workflow(["x"] >> ops.Categorify()).fit(column(first, device))
    assert ids_of(workflow.partial_fit(column(second, device)), probe) == [3, 4]


def test_given_vocabularies_stay_as_they_are():
    workflow = hr.Workflow(["x"] >> ops.Categorify(2, vocabs={"x": [5]}) >> ops.NormalizeMinMax())
    assert ids_of(workflow.fit(column([5])).partial_fit(column([6, 6])), [5, 6]) == [1, 0]


@pytest.mark.parametrize(
    ("graph", "more", "message"),
    [
        (["x"] >> ops.Categorify(single_table=True), [3], "single_table=True: a column's new ids would move"),
        (["x"] >> ops.FillMedian() >> ops.Normalize(), [3], "Normalize of 'x'.*output of FillMedian of 'x'"),
        (["x"] >> ops.Categorify(2) >> ops.JoinGroupby(), [3], "JoinGroupby of 'x'.*output of Categorify"),
        (["x"] >> ops.Categorify(), [0.5], "'x' has a value that its vocabulary of int64 cannot hold"),
        (["x"] >> ops.Categorify(), ["a"], "'x' was int64 when the workflow was fitted.*'a'"),
        (["x"] >> ops.Categorify(dtype="int8"), range(200), "203 ids, which int8 cannot hold"),
        (["x"] >> ops.FillMedian(), [True], "FillMedian cannot add the new values of 'x'"),
        (
            (["x"] >> ops.Categorify()) + (["x"] >> ops.Normalize() >> ops.Rename(name="y")),
            [3.0, 2.0**52, np.inf],
            "infinite value|cannot hold",
        ),
        (
            (["x"] >> ops.Categorify() >> ops.DropLowCardinality(5) >> ops.JoinGroupby()) + "x",
            [3],
            "JoinGroupby of 'x', which the earlier data never reached",
        ),
    ],
)
def test_what_cannot_hold_is_refused_and_changes_nothing(device, graph, more, message):
    workflow, probe = hr.Workflow(graph).fit(column([1, 1, 2], device)), pa.table({"x": [1, 2, 3]})
    before = str(workflow), workflow.output_schema, workflow.transform(probe)
    with pytest.raises(hr.HeadraceError, match=message):
        workflow.partial_fit(column(more, device))
    assert (str(workflow), workflow.output_schema, workflow.transform(probe)) == before


def test_a_statistic_after_a_groupby_warns_that_keys_may_be_split():
    graph = ["x"] >> ops.Groupby("x", aggs={"x": "count"}) >> ops.Categorify()
    workflow = hr.Workflow(graph).fit(column([1]))
    with pytest.warns(UserWarning, match="Groupby sees only the new rows") as caught:
        workflow.partial_fit(column([1]))
    assert caught[0].filename == __file__


JOB = """
import json, os, sys
import pyarrow as pa
import headrace as hr
from headrace import ops

graph = (["x"] >> ops.Categorify(2)) + (["y"] >> ops.Normalize())
workflow = hr.Workflow(graph).fit(pa.table({"x": [*"aab"], "y": [0, 0, 0]}))
workflow.partial_fit(pa.table({"x": [*"cccb"], "y": [1, 2, 2, 2]}))
result = workflow.transform(pa.table({"x": [*"abc"], "y": [0, 1, 2]})).to_pydict()
with open(os.path.join(sys.argv[1], os.environ["RANK"]), "w") as file:
    json.dump(result, file)
"""


def test_every_rank_gets_the_same_under_torchrun(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    torchrun(tmp_path / "job.py", tmp_path, ranks_by_node=[2], device="cpu")
    for rank in "01":
        assert json.loads((tmp_path / rank).read_text()) == {
            "x": [3, 5, 4],
            "y": approximately([-1.0, 0.0, 1.0]),
        }
