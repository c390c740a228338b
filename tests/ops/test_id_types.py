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


def id_ops(keys):
    side = pa.table({"a": keys[:2], "z": [10, 20]})
    return {
        "hash": ["a"] >> ops.HashBucket(1000),
        "cross": ["a", "n"] >> ops.HashedCross(1000),
        "buckets": ["a"] >> ops.Categorify(freq_threshold=2, num_buckets=50),
        "combo": [["a", "n"]] >> ops.Categorify(2, num_buckets=50, encode_type="combo"),
        "vocabs": ["a"] >> ops.Categorify(vocabs={"a": keys[:2]}),
        "join": (["a"] >> ops.JoinExternal(side, "a"))["z"],
        "statistics": ["a"] >> ops.JoinGroupby("n", ["count", "sum"]),
        "target": ["a"] >> ops.TargetEncoding("n"),
        "groups": ["n"] >> ops.Groupby("a", aggs="sum"),
        "lag": ["n"] >> ops.DifferenceLag("a"),
    }


SECONDS = pa.array([5, 7, 5, None, 100], pa.timestamp("s"))
ARRIVALS = {
    "signed": (pa.array([5, -7, 5, None, 100]), [pa.int8(), pa.int32(), pa.float32(), pa.float64()]),
    "times": (SECONDS.cast(pa.timestamp("ms")), [pa.timestamp("s"), pa.timestamp("ns")]),
    "unsigned": (pa.array([5, 7, 5, None, 100], pa.int32()), [pa.uint8(), pa.uint32(), pa.uint64()]),
    "text": (pa.array(["e", "a long name", "e", None, ""]), [pa.large_string(), pa.string_view()]),
}


@pytest.mark.parametrize("op", id_ops(SECONDS))
@pytest.mark.parametrize("kind", ARRIVALS)
def test_an_id_gives_one_result_in_every_type(device, kind, op):
    keys, types = ARRIVALS[kind]
    table = pa.table({"a": keys, "n": [1, 2, 1, 4, 5]})
    workflow = hr.Workflow(id_ops(keys)[op]).fit(table)
    expected = workflow.transform(table).to_pydict()
    for arrived in [keys.dictionary_encode(), *map(keys.cast, types)]:
        given = table.set_column(0, "a", arrived)
        assert workflow.transform(given, device=device).to_pydict() == expected, arrived.type
        lazy = workflow.transform(hr.Dataset(given, device=device))
        assert lazy.to_arrow().to_pydict() == expected, arrived.type


def joined(values, keys, device):
    side = pa.table({"a": keys, "z": range(len(keys))})
    workflow = hr.Workflow(["a"] >> ops.JoinExternal(side, "a"))
    return workflow.transform(pa.table({"a": values}), device=device)["z"].to_pylist()


def listed(values, keys, device):
    workflow = hr.Workflow(["a"] >> ops.Categorify(vocabs={"a": keys}))
    ids = workflow.transform(pa.table({"a": values}), device=device)["a"].to_pylist()
    return [each - 3 if each > 2 else None for each in ids]


def test_a_join_matches_times_across_units_and_zones(device):
    seconds = pa.array([1, 2, None], pa.timestamp("s", "UTC"))
    fine = pa.array([2 * 10**9, 10**9 + 1, None], pa.timestamp("ns", "Asia/Tokyo"))
    assert joined(fine, seconds, device) == [1, None, 2]
    assert joined(seconds, fine, device) == [None, 0, 2]
    # In nanoseconds, 2^55 seconds would wrap around to 0.
    assert joined(pa.array([2**55, 0], pa.duration("s")), pa.array([0], pa.duration("ns")), device) == [
        None,
        0,
    ]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("look_up", [joined, listed])
def test_given_keys_of_another_type_match_or_are_named(device, look_up):
    def single(values):
        return pa.array(values, pa.float32())

    assert look_up(single([7, 7.5, 5]), pa.array([5, 7], pa.uint8()), device) == [1, None, 0]
    assert look_up(pa.array([7, -1], pa.int8()), pa.array([0.5, 7]), device) == [1, None]
    assert look_up(single([0.5]), pa.array([0.5]), device) == [0]
    for values, keys in [
        (single([0.1]), pa.array([0.1, 0.2])),
        (single([2.0**24]), pa.array([2**24 + 1])),
        (pa.array([5]), pa.array(["5"])),
        (pa.array(["5"]), pa.array([5])),
        (pa.array([5]), SECONDS[:1]),
        (SECONDS, SECONDS[:1].cast(pa.timestamp("s", "UTC"))),
    ]:
        with pytest.raises(hr.HeadraceError, match=r"Column 'a' is .*dtypes"):
            look_up(values, keys, device)
    for values, keys in [
        (single([0.1, 0.5]), pa.array([0.1, 0.5])),
        (pa.array([0.1, 0.5]), single([0.1, 0.5])),
    ]:
        with pytest.warns(UserWarning, match="1 of the 2 keys.*will not match"):
            assert look_up(values, keys, device) == [None, 1]
