"""Decimals, UUIDs and Spark's vectors in every argument that names a column."""

from decimal import Decimal
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import headrace as hr

ROWS = np.arange(120)
VECTOR = pa.struct(
    {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
)


def decimals(values, scale=0):
    return pa.array([Decimal(str(value)) for value in values.tolist()], pa.decimal128(20, scale))


def uuids(values):
    """They sort as the numbers do."""
    return pa.array([UUID(int=value).bytes for value in values.tolist()], pa.binary(16)).cast(pa.uuid())


def assert_same_weights(found, expected):
    torch.testing.assert_close(found.model.state_dict(), expected.model.state_dict(), equal_nan=True)


def test_ranking_learns_the_same_as_from_plain_numbers(device):
    plain = {
        "user_id": ROWS % 40,
        "visitor": ROWS % 7,
        "price": ROWS / 4,
        "stock": ROWS % 5,
        "size": ROWS % 3 / 2,
    }
    plain |= {"click": ROWS % 2}
    scales = {"price": 2, "size": 1}
    stored = {name: decimals(values, scales.get(name, 0)) for name, values in plain.items()}
    pq.write_table(pa.table(stored | {"visitor": uuids(plain["visitor"])}), "logs.parquet")
    arguments = {
        "label": "click",
        "continuous": "stock",
        "categorical": "size",
        "epochs": 1,
        "device": device,
    }
    found = hr.train_ranking("logs.parquet", test="logs.parquet", out="run", **arguments)
    expected = hr.train_ranking(pa.table(plain), test=pa.table(plain), **arguments)
    assert found.workflow.output_schema.tagged("categorical").names == ["user_id", "visitor", "size"]
    assert_same_weights(found, expected)
    scores = hr.Recommender.load("run", device=device).predict(pq.read_table("logs.parquet"))["score"]
    np.testing.assert_allclose(scores, expected.predict(pa.table(plain))["score"], atol=1e-6)


@pytest.mark.parametrize(("ids", "window"), [(uuids, None), (decimals, "7.5")])
def test_next_item_learns_the_same_as_from_plain_numbers(headrace, device, ids, window):
    plain = {"s": ROWS // 6, "i": ROWS % 7, "t": ROWS / 4, "price": ROWS % 9 / 4, "shop_id": ROWS // 6 % 2}
    stored = {name: ids(plain[name]) for name in ("s", "i", "shop_id")}
    pq.write_table(
        pa.table(stored | {name: decimals(plain[name], 2) for name in ("t", "price")}), "events.parquet"
    )
    seven = np.arange(7)
    vectors = [[each / 2, 1.0] for each in range(7)]
    spark = pa.array([{"type": 1, "values": each} for each in vectors], VECTOR)
    items = {"i": ids(seven), "weight": decimals(seven / 2, 1), "maker_id": ids(seven % 2), "vector": spark}
    pq.write_table(pa.table(items), "items.parquet")

    flags = "--session s --item i --time t --features price --context shop_id --items items.parquet"
    flags += f" --window {window}" * bool(window)
    trained = headrace(f"train next-item events.parquet {flags} --width 8 --epochs 1 --out run")
    assert trained.status == 0, trained.err
    items = pa.table({"i": seven, "weight": seven / 2, "maker_id": seven % 2, "vector": vectors})
    columns = {"session": "s", "item": "i", "time": "t", "features": "price", "context": "shop_id"}
    expected = hr.train_next_item(
        pa.table(plain), **columns, items=items, window=window, width=8, epochs=1, device=device
    )
    assert_same_weights(hr.Recommender.load("run", device=device), expected)

    assert headrace("predict run events.parquet --top-k 1 --out top").status == 0
    best = np.concatenate(expected.predict(pa.table(plain), top_k=1)["items"].to_pylist())
    assert pq.read_table("top")["items"].to_pylist() == [[each] for each in ids(best).to_pylist()]
