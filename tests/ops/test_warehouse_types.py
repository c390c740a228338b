"""Decimals, UUIDs and Spark ML's vectors give what the same values give as numbers, text and lists."""

import uuid
from decimal import Decimal

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace as hr
from headrace import ops
from tests.tables import SPARK_VECTOR, dense, sparse

PRICES = ["19.99", "-0.07", None, "19.99", "1200.50", "0.00"]
KEYS = [3, 0, 3, None, 1, 3]
# Neighbours that a float64 or an int64 would make equal, in ascending order.
IDS = {
    "over 2^53": pa.array([Decimal(2**53 + n) for n in range(4)], pa.decimal128(18, 0)),
    "over 2^64": pa.array([-(2**70), 5, 2**64 + 5, 2**65 + 5], pa.decimal128(38, 0)),
    "with a scale": pa.array([10**20 + n for n in range(4)], pa.decimal128(38, 10)),
    "256 bits": pa.array([10**60 + n for n in range(4)], pa.decimal256(70, 0)),
    "uuid": pa.array([uuid.UUID(int=(n << 126) + 255).bytes for n in range(4)], pa.uuid()),
    "fixed binary": pa.array([b"aa", b"ab", b"b\0", b"\xff\0"], pa.binary(2)),
}
VECTORS = pa.array([dense(1.5, 0, 2), sparse(3, {1: 4.0}), None, sparse(3, {})], SPARK_VECTOR)
LISTS = [[1.5, 0, 2], [0, 4, 0], None, [0, 0, 0]]


def decimals(texts, dtype):
    return pa.array(texts, pa.string()).cast(dtype)


def transformed(node, table, device):
    return hr.Workflow(node).fit_transform(hr.Dataset(table, device=device)).to_arrow()


@pytest.mark.parametrize("dtype", [pa.decimal32(8, 2), pa.decimal128(10, 2), pa.decimal128(38, 18)], ids=str)
@pytest.mark.parametrize(
    "node",
    [
        ["x"] >> ops.FillMissing(0.5) >> ops.Clip(min_value=0) >> ops.LogOp() >> ops.Normalize(),
        ["x"] >> ops.FillMedian(),
        ["x"] >> ops.NormalizeMinMax(),
        ["x"] >> ops.Bucketize([0, 19.99]),
        ["x"] >> ops.Categorify(),
        ["x"] >> ops.DifferenceLag("key"),
        ["key"] >> ops.JoinGroupby(["x"], ["sum", "mean", "max"]),
        ["key"] >> ops.TargetEncoding("x", kfold=1),
        ["x"] >> ops.Groupby("key", aggs=["sum", "mean", "median", "std", "nunique"]),
        ["key"] >> ops.Filter(hr.col("x") >= 19.99),
        ["key"] >> ops.Filter((hr.col("x") < Decimal("19.995")) & (hr.col("x") != hr.col("key"))),
        ["key"] >> ops.Filter(hr.col("x").is_in([19.99, 0.001, -0.07])),
        ["x"] >> ops.Derive(y=hr.col("x").fill_null(2) * 3, z=hr.col("x").abs().cast("int32")),
    ],
    ids=lambda node: type(node.op).__name__,
)
def test_decimal_prices_act_as_their_floats(device, node, dtype):
    floats = pa.table({"x": decimals(PRICES, pa.float64()), "key": KEYS})
    assert transformed(node, floats.set_column(0, "x", decimals(PRICES, dtype)), device).equals(
        transformed(node, floats, device)
    )


@pytest.mark.parametrize("kind", IDS)
def test_ids_stay_distinct_and_keep_their_type(device, tmp_path, kind):
    ids = IDS[kind]
    table = pa.table({"id": ids.take(pa.array(KEYS)), "n": range(6)})
    pq.write_table(table, tmp_path / "in.parquet")
    rows = hr.Dataset(tmp_path / "in.parquet", device=device)
    assert rows.to_parquet(tmp_path / "out", shuffle=True).to_arrow().sort_by("n").equals(table)

    hr.Workflow(["id"] >> ops.Categorify()).fit(rows).save(tmp_path / "workflow")
    workflow = hr.Workflow.load(tmp_path / "workflow")
    assert workflow.transform(rows).to_arrow()["id"].to_pylist() == [3, 4, 3, 1, 5, 3]
    assert workflow.decode("id", [4, 5, 3]).tolist() == ids.take([0, 1, 3]).to_pylist()
    assert workflow.partial_fit(pa.table({"id": ids})).transform(pa.table({"id": ids}))["id"].to_pylist() == [
        4,
        5,
        6,
        3,
    ]

    grouped = transformed(["id", "n"] >> ops.Groupby("id", aggs="list"), table, device)
    assert grouped["id"].combine_chunks().equals(ids.take(pa.array([0, 1, 3, None])))
    assert grouped["n_list"].to_pylist() == [[1], [4], [0, 2, 5], [3]]
    lists = ["id"] >> ops.Dropna() >> ops.Derive(one=hr.col("id").is_null(), copy=hr.col("id"))
    lists = lists >> ops.Groupby("one", aggs=["list", "max"])
    assert transformed(lists, table, device).to_pydict() == {
        "one": [False],
        "copy_list": [ids.take([3, 0, 3, 1, 3]).to_pylist()],
        "copy_max": [ids[3].as_py()],
    }
    joined = transformed(
        ["id"] >> ops.JoinExternal(pa.table({"id": ids, "place": range(4)}), "id"), table, device
    )
    assert joined["place"].to_pylist() == KEYS
    assert joined["id"].equals(table["id"])
    counts = transformed(["id"] >> ops.JoinGroupby(), table, device)["id_count"].to_pylist()
    assert counts == [3, 1, 3, 1, 1, 3]
    assert len(set(transformed(["id"] >> ops.HashBucket(2**30), pa.table({"id": ids}), device)["id"])) == 4


@pytest.mark.parametrize("kind", IDS)
def test_filters_tell_neighbouring_ids_apart(device, kind):
    table, second = pa.table({"id": IDS[kind], "n": range(4)}), IDS[kind][1].as_py()
    for operation, value, kept in [
        ("=", second, [1]),
        (">", second, [2, 3]),
        ("not in", [second], [0, 2, 3]),
    ]:
        rows = hr.Dataset(table, filters=[("id", operation, value)], device=device)
        assert rows.to_arrow().equals(table.take(kept))
    if kind != "fixed binary":
        assert transformed(["n"] >> ops.Filter(hr.col("id") > second), table, device)["n"].to_pylist() == [
            2,
            3,
        ]


@pytest.mark.parametrize(
    ("term", "kept"),
    [
        (("=", 19.99), 2),
        (("<", 19.991), 4),
        ((">=", Decimal("19.991")), 1),
        (("<", 1e300), 5),
        (("in", [0, 0.001]), 1),
    ],
)
def test_filters_on_prices(device, term, kept):
    table = pa.table({"x": decimals(PRICES, pa.decimal128(10, 2))})
    assert hr.Dataset(table, filters=[("x", *term)], device=device).num_rows == kept


def test_decimal_ids_meet_integers_and_uuids_meet_text(device):
    whole = pa.table({"id": [7, -2, 2**62]})
    as_decimals = whole.cast(pa.schema({"id": pa.decimal128(38, 0)}))
    hashed = ["id"] >> ops.HashBucket(1000)
    assert transformed(hashed, as_decimals, device).equals(transformed(hashed, whole, device))
    join = ["id"] >> ops.JoinExternal(pa.table({"id": [2**62, 7], "n": [1, 2]}), "id")
    fractions = pa.table({"id": decimals(["7.5", "7.0", str(2**62), str(2**64 + 7)], pa.decimal128(30, 1))})
    assert transformed(join, fractions, device)["n"].to_pylist() == [None, 2, 1, None]
    join = ["id"] >> ops.JoinExternal(pa.table({"id": IDS["uuid"], "n": range(4)}), "id")
    texts = pa.table({"id": [str(IDS["uuid"][2].as_py()).upper(), "no id"]})
    assert transformed(join, texts, device)["n"].to_pylist() == [2, None]


@pytest.mark.parametrize(
    "frame_of", [pa.table, pd.DataFrame, pl.DataFrame], ids=["arrow", "pandas", "polars"]
)
@pytest.mark.parametrize("copies", [1, 600])
def test_frames_of_python_objects(device, frame_of, copies):
    users = IDS["uuid"].to_pylist()
    prices = decimals(["1.50", "2.25", "1.50", "9.00"], pa.decimal128(10, 2))
    fitted = pa.table({"user": IDS["uuid"], "price": prices, "tax": prices, "code": prices, "kept": prices})
    node = (["user", "code"] >> ops.Categorify()) + (["price", "tax"] >> ops.Clip(max_value=2)) + "kept"
    asked = [Decimal("1.5"), Decimal("9")] * copies
    frame = frame_of({"user": users[2:] * copies} | dict.fromkeys(("price", "tax", "code", "kept"), asked))
    found = hr.Workflow(node).fit(fitted).transform(frame, device=device)
    expected = {"user": [5, 6], "code": [3, 5], "price": [1.5, 2], "tax": [1.5, 2], "kept": asked[:2]}
    assert pa.table(found).to_pydict() == {name: values * copies for name, values in expected.items()}


def test_ids_that_numbers_would_merge_are_refused_with_advice_that_works(device):
    for kind in ("over 2^64", "with a scale"):
        table = pa.table({"id": IDS[kind]})
        with pytest.raises(hr.HeadraceError, match=r"'id' cannot be used as .*Categorify.*'float64'"):
            transformed(["id"] >> ops.FillMissing(), table, device)
        with pytest.raises(hr.HeadraceError, match="'id' cannot be used as"):
            list(hr.Loader(hr.Dataset(table, device=device), 4))
        (batch,) = hr.Loader(hr.Dataset(table, dtypes={"id": "float64"}, device=device), 4)
        assert batch["id"].tolist() == list(map(float, IDS[kind].to_pylist()))


@pytest.mark.parametrize("shuffle", [False, True])
def test_the_loader_gives_numbers_and_lists(device, tmp_path, shuffle):
    prices = decimals(["19.99", "0.07", "1", "2"], pa.decimal128(10, 2))
    pq.write_table(pa.table({"id": IDS["over 2^53"], "x": prices, "v": VECTORS}), tmp_path / "in.parquet")
    (batch,) = hr.Loader(hr.Dataset(tmp_path / "in.parquet", device=device), 4, shuffle=shuffle)
    vectors = [each.tolist() for each in batch["v"].values.split(batch["v"].offsets.diff().tolist())]
    assert sorted(zip(batch["id"].tolist(), batch["x"].tolist(), vectors, strict=True)) == [
        (2**53 + n, price, LISTS[n] or []) for n, price in enumerate([19.99, 0.07, 1, 2])
    ]


@pytest.mark.parametrize(
    "node",
    [["v"] >> ops.ListSlice(-2), ["v"] >> ops.Normalize(), ["v"] >> ops.Derive(n=hr.col("v").len())],
    ids=lambda node: type(node.op).__name__,
)
def test_spark_vectors_act_as_lists(device, node):
    expected = transformed(node, pa.table({"v": LISTS}), device)
    assert transformed(node, pa.table({"v": VECTORS}), device).equals(expected)
    assert (
        hr.Workflow(node).fit(pa.table({"v": VECTORS})).transform(pa.table({"v": VECTORS})).equals(expected)
    )


@pytest.mark.parametrize(
    ("vector", "cause"), [(sparse(2**30, {5: 1}), "too long"), (sparse(2, {2: 1}), "indices")]
)
def test_sparse_vectors_that_make_no_list_are_refused(device, vector, cause):
    with pytest.raises(hr.HeadraceError, match=f"'v'.*{cause}"):
        transformed(["v"] >> ops.ListSlice(1), pa.table({"v": pa.array([vector], SPARK_VECTOR)}), device)


def test_lists_of_ids_are_padded_in_their_type(device):
    for ids, zero in ((IDS["uuid"], uuid.UUID(int=0)), (IDS["over 2^64"], 0)):
        table = pa.table({"ids": pa.ListArray.from_arrays([0, 1, 4], ids)})
        padded = transformed(["ids"] >> ops.ListSlice(2, pad=True), table, device)
        assert padded["ids"].to_pylist() == [[ids[0].as_py(), zero], ids[1:3].to_pylist()]
        assert transformed(["ids"] >> ops.Filter(hr.col("ids").len() > 5), table, device).equals(table[:0])


@pytest.mark.parametrize(
    ("stored", "dtype", "expected"),
    [
        (IDS["uuid"][:1], "string", ["00000000-0000-0000-0000-0000000000ff"]),
        (pa.array(["00000000-0000-0000-0000-0000000000FF"]), "uuid", [uuid.UUID(int=255)]),
        (IDS["over 2^64"][2:3], "string", [str(2**64 + 5)]),
        (IDS["over 2^53"][1:2], "int64", [2**53 + 1]),
        (pa.array([12]), "decimal(5, 2)", [Decimal(12)]),
        (decimals(["0.35"], pa.decimal128(5, 2)), "float64", [0.35]),
        (VECTORS, pa.list_(pa.float32()), LISTS),
    ],
)
def test_dtypes_convert_them(device, tmp_path, stored, dtype, expected):
    pq.write_table(pa.table({"x": stored}), tmp_path / "in.parquet")
    for source in (tmp_path / "in.parquet", pa.table({"x": stored})):
        assert hr.Dataset(source, dtypes={"x": dtype}, device=device).to_arrow()["x"].to_pylist() == expected


@pytest.mark.slow
def test_ids_that_are_spilled_give_the_same(device):
    numbers = [row * 7919 % 20_011 for row in range(40_000)]
    table = pa.table(
        {"d": [Decimal(2**70 + each) for each in numbers], "u": [uuid.UUID(int=each) for each in numbers]}
    )
    rows = hr.Dataset(table, device=device, memory_limit="2MB")
    grouped = hr.Workflow(["d", "u"] >> ops.Groupby("d", aggs="list")).transform(rows).to_arrow()
    assert grouped["d"].to_pylist() == [2**70 + each for each in range(20_011)]
    assert [each[0].int for each in grouped["u_list"].to_pylist()] == list(range(20_011))
    node = ["d", "u"] >> ops.Categorify()
    assert hr.Workflow(node).fit_transform(rows).to_arrow().equals(hr.Workflow(node).fit_transform(table))
