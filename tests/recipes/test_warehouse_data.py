"""Recipes take decimals, UUIDs and Spark's vectors in every argument, and leave out a saved index."""

import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace as hr
from tests.tables import SPARK_VECTOR, dense, sparse

pytestmark = pytest.mark.slow


def test_ranking(device, tmp_path):
    random = np.random.default_rng(0)
    numbers = random.integers(8, size=400).tolist()
    frame = pd.DataFrame(
        {
            "click": [Decimal(each % 2) for each in numbers],
            "price": [Decimal(int(each)) / 100 for each in random.integers(9999, size=400)],
            "shop": [Decimal(2**70 + each) for each in numbers],
            "visitor": [uuid.UUID(int=each) for each in numbers],
        }
    )
    frame.sample(frac=1, random_state=0).to_parquet(tmp_path / "in.parquet")
    trained = hr.train_ranking(
        tmp_path / "in.parquet", label="click", epochs=1, out=tmp_path / "m", device=device
    )
    outputs = trained.workflow.output_schema
    assert sorted(outputs.names) == sorted(frame.columns)
    assert outputs.tagged("continuous").names == ["price"]
    assert [column.cardinality for column in outputs.tagged("categorical")] == [3 + 8] * 2
    loaded = hr.Recommender.load(tmp_path / "m", device=device)
    rows = hr.Dataset(tmp_path / "in.parquet", device=device)
    scored = loaded.predict_to_parquet(rows, tmp_path / "scores", keep=["shop", "visitor"]).to_arrow()
    assert scored.select(["shop", "visitor"]).equals(rows.select(["shop", "visitor"]).to_arrow())
    few = rows.head(3).to_pandas()
    np.testing.assert_allclose(np.ravel(loaded.predict(few)), scored["score"][:3], rtol=1e-5)


@pytest.mark.parametrize(
    "id_of", [lambda n: uuid.UUID(int=n), lambda n: Decimal(2**70 + n)], ids=["uuid", "decimal"]
)
def test_next_item(device, tmp_path, id_of):
    events = {
        "session": [id_of(row // 5) for row in range(200)],
        "item": [id_of(row % 12) for row in range(200)],
        "time": [Decimal(row) / 10 for row in range(200)],
        "price": [Decimal(row % 7) / 4 for row in range(200)],
    }
    vectors = pa.array([dense(n, 1, 2) if n % 2 else sparse(3, {1: n}) for n in range(12)], SPARK_VECTOR)
    pq.write_table(pa.table(events), tmp_path / "events.parquet")
    pq.write_table(pa.table({"item": events["item"][:12], "vector": vectors}), tmp_path / "items.parquet")
    trained = hr.train_next_item(
        tmp_path / "events.parquet",
        **{name: name for name in ("session", "item", "time")},
        features=["price"],
        items=tmp_path / "items.parquet",
        epochs=1,
        out=tmp_path / "m",
        device=device,
    )
    found = hr.Recommender.load(tmp_path / "m", device=device).predict(pa.table(events)[:10], top_k=12)
    assert found["session"].to_pylist() == [id_of(0), id_of(1)]
    assert sorted(found["items"][0].as_py()) == events["item"][:12]
    assert any(
        "vector" in name or each.shape[-1:] == (3,) for name, each in trained.model.state_dict().items()
    )
