import pyarrow.parquet as pq
import torch

import headrace as hr
from tests.catalogue.shop import ALL, EVENTS, ITEMS, assert_best, scores_by_item, trained

PASSING = {row["item_id"] for row in ITEMS.to_pylist() if row["stock"]} - set(ALL[:3])


def test_workers_apply_the_filters(client, tmp_path):
    recommender = trained("two-tower", torch.device("cpu"))
    pq.write_table(EVENTS, tmp_path / "events.parquet")
    events = hr.Dataset(tmp_path / "events.parquet", client=client)
    recommender.predict_to_parquet(events, tmp_path / "out", block=ALL[:3], where=[("stock", ">", 0)])
    scores = scores_by_item(recommender.predict(EVENTS, top_k=1000))
    assert_best(pq.read_table(tmp_path / "out"), scores, 10, PASSING.__contains__)
