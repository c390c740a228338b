import uuid
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import headrace as hr
from headrace.dataset import incremental_writer
from headrace.inference import predictor
from headrace.inference.request import Request
from headrace.models.top_k import ItemIndex
from headrace.tasks.top_items import TopItems
from tests.catalogue.shop import (
    ALL,
    COLD,
    EVENTS,
    FAMILIES,
    ITEMS,
    ROWS,
    UNLISTED,
    assert_best,
    scores_by_item,
    train,
    trained,
)
from tests.released import cases

WITH_UNLISTED = pa.concat_tables([ITEMS, pa.Table.from_pylist([{"item_id": UNLISTED}], ITEMS.schema)])
FILTERS = [
    {"allow": [*ALL[::9], "no such item"]},
    {"allow": COLD[:2]},
    {"allow": []},
    {"block": ALL[::2]},
    {"where": [("stock", ">", 0), ("price", "<", 30)]},
    {"where": [[("department", "in", ["toys", "music"])], [("stock", "in", [None])]]},
    {"where": [("department", "!=", "toys"), ("new", "=", True)]},
    {"where": [("tags", "==", "a1|b2")]},
    {"where": [("item_id", ">=", "sport"), ("item_id", "not in", ["toys-1", "unknown"])]},
    {"allow": ALL[:90], "block": ALL[5:50], "where": [("stock", "not in", [1])]},
]


def passing(allow=ALL, block=(), where=None):
    rows = WITH_UNLISTED if where is None else WITH_UNLISTED.filter(pq.filters_to_expression(where))
    return set(rows["item_id"].to_pylist()) & set(allow) - set(block)


@pytest.mark.parametrize("exclude_seen", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_lists_are_the_best_of_the_items_that_pass(family, exclude_seen, device):
    recommender = trained(family, device)
    scores = scores_by_item(recommender.predict(ROWS, top_k=1000, exclude_seen=exclude_seen))
    assert set(scores[-1]) == set(ALL)
    for filters in FILTERS:
        found = recommender.predict(ROWS, top_k=5, exclude_seen=exclude_seen, **filters)
        assert_best(found, scores, 5, passing(**filters).__contains__)


@pytest.mark.parametrize("family", ["next-item", "two-tower"])
def test_threads_with_filters_of_their_own_share_one_predictor_and_index(family, device, monkeypatch):
    recommender = trained(family, device)
    expected = [recommender.predict(ROWS, **filters) for filters in FILTERS]
    for costly in (ItemIndex, Request, TopItems):
        monkeypatch.setattr(costly, "__init__", None)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda filters: recommender.predict(ROWS, **filters), FILTERS)) == expected


def numbered(events, convert):
    places = pa.array([convert(ALL.index(item)) for item in events["item_id"].to_pylist()])
    return events.set_column(1, "item_id", places)


@pytest.mark.parametrize(
    ("convert", "given"),
    [
        (int, ["1", " 2 ", "3.0", "three"]),
        (int, [1.0, 2.0, 3.0, 4.5, None, float("nan")]),
        (int, [1, "2", 3.0, 2**70]),
        (int, np.array([1, 2, 3], np.uint8)),
        (int, torch.tensor([1, 2, 3])),
        (int, pd.Series([1, 2, 3, None])),
        (int, pd.Series([1, 2, 3]).astype("category")),
        (int, pa.chunked_array([[1], [2, 3]])),
        (int, {1, 2, 3}),
        (int, range(1, 4)),
        (str, [1, 2, 3.0]),
        (lambda n: uuid.UUID(int=n), [uuid.UUID(int=1), str(uuid.UUID(int=2)), uuid.UUID(int=3), "none"]),
    ],
)
def test_ids_are_brought_to_the_fitted_type(convert, given):
    events = numbered(EVENTS, convert)
    recommender, rows = train("popularity", "cpu", events), events.slice(0, 1)
    expected, everything = set(map(convert, (1, 2, 3))), set(events["item_id"].to_pylist())

    def found(**filters):
        return set(recommender.predict(rows, top_k=1000, **filters)["items"][0].as_py())

    assert found(allow=given) == expected <= everything
    assert found(block=given) == everything - expected
    assert found(where=[("item_id", "==", str(convert(2)))]) == found(allow=convert(2)) == {convert(2)}


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ({"where": [("prise", "<", 3)]}, "no column 'prise' in the catalogue. Did you mean 'price'"),
        ({"where": [("price", "<", "cheap")]}, "where.*'price'"),
        ({"where": "price < 3"}, "where.*Give a list"),
        ({"allow": ITEMS}, "allow must list items"),
        ({"block": [["toys-1"], ["toys-2"]]}, "block must be one flat list"),
        ({"allow": ITEMS["new"]}, "allow must list values of 'item_id'.*true or false"),
        ({"block": [2.0**60]}, "block.*loses its last digits"),
    ],
)
def test_a_filter_that_makes_no_sense_is_refused_by_name(filters, message):
    with pytest.raises(hr.HeadraceError, match=message):
        trained("popularity", torch.device("cpu")).predict(ROWS, **filters)


def test_a_model_of_the_first_release_takes_allow_and_block(device):
    recommender, rows = (
        hr.Recommender.load(cases.COMMANDS / "next-item" / "model", device=device),
        cases.events(),
    )
    scores = scores_by_item(recommender.predict(rows, top_k=1000))
    some = sorted(scores[0])[::2]
    assert_best(recommender.predict(rows, top_k=3, allow=some), scores, 3, some.__contains__)
    assert_best(recommender.predict(rows, top_k=3, block=some), scores, 3, lambda item: item not in some)
    with pytest.raises(hr.HeadraceError, match="no column 'price': the model has no catalogue"):
        recommender.predict(rows, where=[("price", "<", 3)])


def test_a_ranking_model_refuses_all_that_is_about_items(tmp_path):
    recommender, rows = hr.Recommender.load(cases.COMMANDS / "ctr" / "model", device="cpu"), cases.events()
    for name, call in {
        "allow": lambda: recommender.predict(rows, allow=[]),
        "where": lambda: recommender.predict_to_parquet(hr.Dataset(rows), tmp_path / "out", where=[]),
        "similar_items": lambda: recommender.similar_items([1]),
        "item_vectors": recommender.item_vectors,
        "query_vectors": lambda: recommender.query_vectors(rows),
        "with_items": lambda: recommender.with_items(rows),
    }.items():
        with pytest.raises(hr.HeadraceError, match=f"{name}.* is for models that recommend items"):
            call()
    assert not (tmp_path / "out").exists()


def test_a_job_resumes_only_with_filters_that_pass_the_same_items(device, tmp_path, monkeypatch):
    recommender, events, out = (
        trained("two-tower", device),
        hr.Dataset(EVENTS, device=device),
        tmp_path / "out",
    )
    monkeypatch.setattr(incremental_writer, "CHECKPOINT_SECONDS", 0)
    for name, value in {"_OUTPUT_SECONDS": 0, "_TURN_BATCHES": 1, "_TURN_BATCHES_PER_CORE": 0}.items():
        monkeypatch.setattr(predictor, name, value)
    batches, score, where = count(), TopItems.score, [("stock", ">", 0)]
    with monkeypatch.context() as failing:
        failing.setattr(TopItems, "batch_rows", lambda *_: 10)
        failing.setattr(TopItems, "score", lambda *given: score(*given) if next(batches) < 5 else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            recommender.predict_to_parquet(events, out, where=where)
    for other in ({}, {"where": [("stock", ">", 1)]}, {"where": where, "block": [min(passing(where=where))]}):
        with pytest.raises(hr.HeadraceError, match="the options changed"):
            recommender.predict_to_parquet(events, out, resume=True, **other)
    written = recommender.predict_to_parquet(events, out, resume=True, allow=passing(where=where)).to_arrow()
    scores = scores_by_item(recommender.predict(EVENTS, top_k=1000))
    assert_best(written, scores, 10, passing(where=where).__contains__)


def test_dicts_and_lists_are_read_as_a_table_is(device):
    recommender = trained("next-item", device)
    expected = recommender.predict(ROWS)
    assert recommender.predict(ROWS.to_pydict() | {"unread": [object()] * len(ROWS)}) == expected
    assert recommender.predict([{"user_id": 5}, *ROWS.to_pylist()]) == expected
    assert recommender.predict([]).to_pydict() == {"user_id": [], "items": [], "scores": []}
    for rows, message in [
        (ROWS.to_pylist()[0], "'user_id' is .*, and not a list"),
        (ROWS.to_pydict() | {"item_id": ["toys-1"]}, "'item_id' has 1"),
        ([{"item_id": "toys-1"}, {"item_id": 2}], "'item_id' cannot be read"),
        (["toys-1"], "a list of dicts, not list"),
    ]:
        with pytest.raises(hr.HeadraceError, match=message):
            recommender.predict(rows)
