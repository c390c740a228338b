import numpy as np
import pyarrow as pa
import pytest
import torch

import headrace as hr
from headrace.tasks.registry import family_of
from tests.catalogue.shop import (
    ALL,
    BASELINES,
    COLD,
    EVENTS,
    ITEMS,
    ROWS,
    STRANGER,
    WITH_VECTORS,
    assert_best,
    scores_by_item,
    train,
    trained,
    vectors_by_item,
)

ASKED = ["toys-1", "books-3", "toys-1"]
IN_STOCK = {row["item_id"] for row in ITEMS.to_pylist() if row["stock"]}


@pytest.mark.filterwarnings("ignore:The model boosts")
@pytest.mark.parametrize("family", WITH_VECTORS)
def test_dot_products_give_the_scores_of_the_items_that_a_row_has_not_seen(family, device):
    recommender = trained(family, device)
    items, queries = vectors_by_item(recommender), recommender.query_vectors(ROWS.to_pandas())
    assert sorted(items) == sorted(ALL)
    assert queries["user_id"].to_pylist() == [*range(12), 999]
    scores = []
    for query in queries.to_pylist():
        seen = {row["item_id"] for row in ROWS.to_pylist() if row["user_id"] == query["user_id"]}
        scores.append({item: vector @ query["vector"] for item, vector in items.items() if item not in seen})
    assert_best(recommender.predict(ROWS, top_k=1000, exclude_seen=True), scores, 1000)


def test_dot_products_give_every_score_unless_a_warning_says_otherwise(device):
    with pytest.warns(UserWarning, match="no vector holds that boost"):
        trained("next-item", device).query_vectors(ROWS)
    recommender = trained("two-tower", device)
    items, queries = vectors_by_item(recommender), recommender.query_vectors(ROWS)["vector"].to_pylist()
    scores = [{item: vector @ query for item, vector in items.items()} for query in queries]
    assert_best(recommender.predict(ROWS, top_k=1000), scores, 1000)


@pytest.mark.parametrize("family", WITH_VECTORS)
def test_similar_items_are_the_nearest_by_cosine(family, device):
    recommender, asked = trained(family, device), [*ASKED, COLD[0]]
    biases = family_of(recommender.model).recommends.bias_columns
    units = {
        item: own[:-biases] / np.linalg.norm(own[:-biases])
        for item, own in vectors_by_item(recommender).items()
    }
    cosines = [
        {other: units[item] @ unit for other, unit in units.items() if other != item} for item in asked
    ]
    assert_best(recommender.similar_items(asked, top_k=1000), cosines, 1000)
    found = recommender.similar_items(iter(asked), allow=ALL[:150], block=ALL[:9], where=[("stock", ">", 0)])
    assert found["item_id"].to_pylist() == asked
    assert_best(found, cosines, 10, (IN_STOCK & set(ALL[9:150])).__contains__)


@pytest.mark.parametrize("family", BASELINES)
def test_a_baseline_has_similar_items_but_no_vectors(family, device):
    recommender = trained(family, device)
    histories = [STRANGER | {"user_id": user, "item_id": item} for user, item in enumerate(ASKED)]
    scores = scores_by_item(recommender.predict(histories, top_k=1000, exclude_seen=True))
    found = recommender.similar_items(ASKED, where=[("stock", ">", 0)])
    assert_best(found, scores, 10, (IN_STOCK - set(COLD)).__contains__)
    for method, arguments in {"item_vectors": (), "query_vectors": (ROWS,)}.items():
        with pytest.raises(hr.HeadraceError, match=f"{type(recommender.model).__name__} .* no {method}"):
            getattr(recommender, method)(*arguments)


@pytest.mark.parametrize("family", [*WITH_VECTORS, "ease"])
def test_an_item_that_the_model_knows_nothing_of_has_no_neighbours_and_is_none(family, device):
    recommender = train(family, device, items=ITEMS.select(["item_id"]))
    found = recommender.similar_items(["unknown", None, COLD[0], "toys-1"], top_k=1000)
    assert found["items"].to_pylist()[:3] == found["scores"].to_pylist()[:3] == [[], [], []]
    assert set(found["items"][3].as_py()) <= set(EVENTS["item_id"].to_pylist()) - {"toys-1"}
    assert len(found["items"][3]) > 100
    assert recommender.similar_items([]).schema == found.schema


def test_the_results_follow_the_weights_and_do_not_share_their_memory(device):
    recommender = train("two-tower", device)
    before, vectors = recommender.similar_items(ASKED), recommender.item_vectors()
    values = vectors.to_pylist()
    with torch.no_grad():
        for weight in recommender.model.parameters():
            weight.copy_(weight.flip(0))
    assert recommender.similar_items(ASKED) != before
    assert vectors.to_pylist() == values != recommender.item_vectors().to_pylist()


def test_a_workflow_on_lists_calls_the_key_item():
    sessions = pa.table({"items": [["tent", "stove"], ["stove", "gas"]]})
    workflow = hr.Workflow(["items"] >> hr.ops.Categorify()).fit(sessions)
    recommender = hr.Recommender(workflow, hr.models.NextItem(workflow.output_schema, width=8))
    (row,) = recommender.similar_items("gas").to_pylist()
    assert (row["item"], sorted(row["items"])) == ("gas", ["stove", "tent"])
