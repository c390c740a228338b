from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

import headrace as hr
from tests.catalogue.shop import EVENTS, assert_best, scores_by_item, vectors_by_item
from tests.catalogue.test_text import TITLED, folder  # noqa: F401
from tests.distributed.launching import torchrun


def test_ranks_share_the_encoding_of_text_and_apply_the_same_filters(folder, device, tmp_path):  # noqa: F811
    pq.write_table(EVENTS, tmp_path / "events.parquet")
    pq.write_table(TITLED, tmp_path / "items.parquet")
    torchrun(Path(__file__).with_name("catalogue_job.py"), tmp_path, device, ranks_by_node=[2], device=device)
    recommender = hr.Recommender.load(tmp_path / "run", device=device)
    passing = {row["item_id"] for row in TITLED.to_pylist() if row["title"] == "big toys"}
    scores = scores_by_item(recommender.predict(EVENTS, top_k=1000))
    assert_best(pq.read_table(tmp_path / "out"), scores, 10, passing.__contains__)
    again = vectors_by_item(recommender.with_items(TITLED))
    np.testing.assert_allclose(list(again.values()), list(vectors_by_item(recommender).values()), atol=1e-4)
