"""Side features, context, item tables and further heads."""

import math

import pyarrow as pa
import pytest
import torch

import headrace as hr
from headrace import ops
from headrace.loader import Batch
from headrace.models import BinaryHead, NextItemHead, RegressionHead
from headrace.schema import ColumnSchema
from tests.models.next_item.sessions import (
    IDS,
    all_scores,
    assert_close,
    batch_of,
    every_objective,
    item_table,
    new_model,
    ragged,
    random_lists,
    schema_of,
    stirred_model,
    train,
)

FLOATS, PAIRS = pa.list_(pa.float32()), pa.list_(pa.float32(), 2)
NAN = math.nan

# Each is a column and its values for two sessions of two events. It alone tells the sessions apart.
CLUES = {
    "category": (IDS, {"categorical"}, ragged([[3, 0], [4, 0]])),
    "number": (FLOATS, {"continuous"}, ragged([[-1, 0], [1, 0]], dtype=torch.float32)),
    "missing number": (FLOATS, {"continuous"}, ragged([[NAN, 0], [0, 0]], dtype=torch.float32)),
    "categories": (
        pa.list_(pa.list_(pa.int32(), 2)),
        {"categorical"},
        ragged([[[3, 4], [0, 0]], [[3, 0]] * 2]),
    ),
    "vector": (
        pa.list_(PAIRS),
        {"embedding"},
        ragged([[[0, 1], [0, 0]], [[1, 0], [0, 0]]], dtype=torch.float32),
    ),
    "session's category": (pa.int32(), {"categorical"}, torch.tensor([3, 4])),
    "session's number": (pa.float64(), {"continuous"}, torch.tensor([-1.0, 1.0]).double()),
    "session's categories": (IDS, {"categorical", "context"}, ragged([[3, 4, 4], []])),
    "session's vector": (PAIRS, {"embedding"}, torch.tensor([[0.0, 1.0], [1.0, NAN]])),
}


@pytest.mark.parametrize("clue", CLUES)
def test_each_kind_of_feature_is_learnt_from(device, clue):
    dtype, tags, values = CLUES[clue]
    model = new_model(
        device, schema_of(ColumnSchema("clue", dtype, tags, 5 if "categorical" in tags else None))
    )
    batch = batch_of([[3, 8], [3, 9]], device, clue=values)
    assert train(model, batch, 25, 0.01).target_ranks(batch).tolist() == [1, 1]


@every_objective
@pytest.mark.parametrize("merge", ["concat", "sum"])
def test_the_features_of_the_event_to_predict_are_not_seen(device, objective, merge):
    schema = schema_of(ColumnSchema("brand", IDS, {"categorical"}, 20))
    model = stirred_model(device, schema, objective=objective, merge=merge)

    def measure(brands):
        batch = batch_of([[3, 4, last] for last in range(3, 20)], device, brand=ragged([brands] * 17))
        return model.target_ranks(batch).tolist(), model.losses(batch).tolist()

    assert measure([5, 6, 7]) == measure([5, 6, 8])
    assert measure([5, 6, 7])[0] != measure([5, 9, 7])[0]


def test_padded_lists_give_what_ragged_ones_do(device):
    model = stirred_model(device, schema_of(ColumnSchema("brand", IDS, {"categorical"}, 20)))
    items, brands = (ragged(random_lists([3, 0, 9, 1], seed=seed)) for seed in (0, 1))
    plain = Batch({"item": items, "brand": brands}).to(device)
    for side in ("left", "right"):
        batch = Batch({"item": items.to_padded(side=side), "brand": brands.to_padded(side=side)}).to(device)
        assert_close(model.losses(batch), model.losses(plain))
        assert_close(all_scores(model, batch), all_scores(model, plain))


def test_only_features_are_read():
    schema = schema_of(
        ColumnSchema("time", pa.list_(pa.int64())),
        ColumnSchema("session", pa.int32(), {"categorical", "session_id"}, 9),
        ColumnSchema("item_last", pa.int32(), {"categorical", "item_id"}, 20),
        ColumnSchema("bought", pa.int32(), {"categorical", "target"}, 4),
        ColumnSchema("country", pa.int32(), {"categorical"}, 9),
    )
    assert new_model(schema=schema).schema.names == ["item", "country"]


@pytest.mark.parametrize("feature", ["genre", "tags", "price", "picture"])
def test_an_item_table_lets_unseen_items_be_recommended_by_their_features(device, feature):
    """Even items are of one kind and odd ones of another. 18 and 19 have no events."""
    model = new_model(device, item_table=item_table(20, [feature]))
    model.popularity[3:18] = 1
    lists = [[one, other] for one in range(3, 18) for other in range(3, 18) if (one + other) % 2 == 0]
    train(model, batch_of(lists, device), 20)
    with torch.no_grad():
        model.items.ids.weight[18:] = 0
    after_even, after_odd = all_scores(model, batch_of([[18], [19]], device))
    assert after_even[18] > after_even[3::2].max()
    assert after_odd[19] > after_odd[4::2].max()


def test_an_item_table_is_matched_by_id_and_not_by_row(device):
    def vectors(rows):
        return stirred_model(device, item_table=item_table(20, rows=rows)).items.all()

    whole, shuffled = vectors(range(3, 20)), vectors([19, 4, 2, 7, 2])
    assert_close(shuffled[[4, 7, 19]], whole[[4, 7, 19]])
    assert shuffled.isfinite().all()
    assert not torch.allclose(shuffled[5], whole[5], atol=1e-3)


def test_labels_are_learnt_beside_the_next_item_and_null_ones_skipped(device):
    schema = schema_of(
        ColumnSchema("bought", pa.bool_()), ColumnSchema("spent", pa.float32(), {"continuous"})
    )
    heads = [BinaryHead("bought", weight=2), NextItemHead(), RegressionHead("spent", weight=0.5)]
    model = new_model(device, schema, heads=heads)
    assert (model.head_names, model.head_weights) == (("next_item", "bought", "spent"), (1, 2, 0.5))
    assert model.schema.names == ["item"]

    lists = [[3, 4], [5, 6, 7], [8, 9]]
    bought, spent = torch.tensor([True, False, True]), torch.tensor([2.0, -1.0, NAN])
    batch = batch_of(lists, device, bought=bought, spent=spent)
    assert model.target_counts(batch).tolist() == [4, 3, 2]
    probabilities, amounts = (each.cpu() for each in model.predict_labels(batch).values())
    by_hand = [
        -probabilities.where(bought, 1 - probabilities).log().sum(),
        (amounts - spent)[:2].square().sum(),
    ]
    assert_close(model.losses(batch)[1:], torch.stack(by_hand))

    predicted = train(model, batch, 80, 0.01).predict_labels(batch_of(lists, device))
    assert predicted["bought"].tolist() == pytest.approx([1, 0, 1], abs=0.1)
    assert predicted["spent"][:2].tolist() == pytest.approx([2, -1], abs=0.2)
    assert model.target_ranks(batch).tolist() == [1, 1, 1]


def test_a_workflows_sessions_go_through_the_loader_into_the_model(device):
    events = {
        "session": [1, 1, 2, 2, 2],
        "item": [*"abacb"],
        "price": [1.0, None, 2, 3, 4],
        "shop": [*"xxyyy"],
    }
    raw = hr.Dataset(pa.table(events), device=device)
    columns = (
        (["item"] >> ops.Categorify() >> ops.TagAsItemID())
        + (["shop"] >> ops.Categorify())
        + (["price"] >> ops.Normalize())
    )
    aggs = {"item": ["list", "last"], "price": "list", "shop": "first"}
    sessions = hr.Workflow(columns + "session" >> ops.Groupby("session", aggs=aggs)).fit_transform(raw)
    model = new_model(device, sessions.schema)
    assert model.schema.names == ["item_list", "price_list", "shop_first"]
    with hr.Loader(sessions, 2) as loader:
        (batch,) = loader
        assert train(model, batch, 25, 0.01).target_ranks(batch).tolist() == [1, 1]
