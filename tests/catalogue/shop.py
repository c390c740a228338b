"""One small shop, a recommender of each family for it, and the answers of brute force."""

from functools import cache

import numpy as np
import pyarrow as pa
import pytest

import headrace as hr
from headrace.recipes.retrieval.synthetic import shop

EVENTS, _ITEMS = shop(90, seed=0)
# The shop sold one item that its table lacks.
UNLISTED = "books-0"
ITEMS = (
    _ITEMS.append_column("stock", pa.array([None if n % 7 == 0 else n % 3 for n in range(len(_ITEMS))]))
    .append_column("tags", pa.array([f"a{n % 2}|b{n % 3}" for n in range(len(_ITEMS))]))
    .slice(1)
)
ALL = [UNLISTED, *ITEMS["item_id"].to_pylist()]
COLD = sorted(set(ALL) - set(EVENTS["item_id"].to_pylist()))
STRANGER = {"user_id": 999, "item_id": "never seen", "time": EVENTS["time"][0].as_py()}
ROWS = pa.concat_tables(
    [EVENTS.filter(EVENTS["user_id"].to_numpy() < 12), pa.Table.from_pylist([STRANGER], EVENTS.schema)]
)
WITH_VECTORS, BASELINES = ["next-item", "two-tower"], ["popularity", "item-knn", "ease"]
FAMILIES = WITH_VECTORS + BASELINES


def train(family, device, events=EVENTS, **arguments):
    arguments |= {"item": "item_id", "time": "time", "device": device}
    if family in WITH_VECTORS:
        arguments = {"epochs": 2, "width": 16} | arguments
    if family == "next-item":
        return hr.train_next_item(events, session="user_id", **arguments)
    return hr.train_retrieval(events, user="user_id", model=family, **arguments)


@cache
def trained(family, device):
    return train(family, device, items=ITEMS, multi_valued="tags", ignore=["stock", "new"])


def scores_by_item(lists):
    return [dict(zip(row["items"], row["scores"], strict=True)) for row in lists.to_pylist()]


def assert_best(lists, all_scores, k, passes=lambda item: True):
    """Each row has the k highest of its scores among the items that pass. Ties may be in any order."""
    for row, scores in zip(lists.to_pylist(), all_scores, strict=True):
        left = {item: score for item, score in scores.items() if passes(item)}
        assert row["scores"] == pytest.approx(sorted(left.values(), reverse=True)[:k], rel=1e-4, abs=1e-4)
        assert row["scores"] == pytest.approx([left[item] for item in row["items"]], rel=1e-4, abs=1e-4)
        assert len(set(row["items"])) == len(row["items"])


def vectors_by_item(recommender):
    table = recommender.item_vectors()
    return dict(zip(table["item_id"].to_pylist(), np.array(table["vector"].to_pylist()), strict=True))
