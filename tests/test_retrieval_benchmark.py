import math

import pandas as pd
import pytest

from benchmarks.retrieval import protocols, quality, speed
from headrace.recipes.retrieval.synthetic import shop


def test_metrics_skip_users_without_a_list_and_count_a_target_once():
    test = pd.DataFrame({"user": [1, 1, 1, 2], "item": [5, 5, 6, 5]})
    found = protocols.measured({1: [9, 5, 6]}, test, k=2)
    assert found == pytest.approx({"recall": 0.5, "ndcg": 1 / (math.log2(3) + 1)})


def test_each_engine_is_timed_at_its_quickest_way_to_a_recall():
    als = [[speed.Point("small", 2.0, 0.1)], [speed.Point("large", 1.0, 0.1), speed.Point("large", 9.0, 0.3)]]
    first, second = speed.comparisons(als, [speed.Point("1 epochs", 4.0, 0.2)])
    assert "ALS 1.0 s (large)" in first
    assert first.endswith("0.25x")
    assert second.endswith("never")


@pytest.mark.slow
def test_cold_items_are_ranked_by_the_real_commands(device, tmp_path):
    events, items = (
        table.to_pandas().rename(columns=lambda name: name.removesuffix("_id")) for table in shop(120, seed=0)
    )
    cold = [each for each in items.item if each.endswith("-3")]
    is_cold = events.item.isin(cold)
    protocol = protocols.Protocol(
        events[~is_cold], events[is_cold], 1, {}, [], items[["item", "department"]], cold
    )
    found = quality.run(protocol, tmp_path, 0, str(device), ["--width", "16", "--epochs", "4"])
    assert found["recall"] > 0.7
