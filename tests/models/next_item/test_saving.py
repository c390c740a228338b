"""Growing a model, and building it again from what is saved."""

import json

import pyarrow as pa
import pytest
import torch

from headrace import HeadraceError
from headrace.models import BinaryHead, NextItem, NextItemHead
from headrace.schema import ColumnSchema, Schema
from tests.models.next_item.sessions import (
    IDS,
    all_scores,
    assert_close,
    batch_of,
    every_pairing,
    item_table,
    new_model,
    ragged,
    schema_of,
    stirred_model,
    train,
)


def reloaded(model):
    schema, arguments = json.loads(json.dumps([model.schema.to_json(), model.saved_arguments()]))
    copy = NextItem.from_saved(Schema.from_json(schema), arguments)
    copy.load_state_dict(model.state_dict())
    return copy.to(model.popularity.device).eval()


def schema_with_features(items, others):
    return schema_of(
        ColumnSchema("brand", IDS, {"categorical"}, others),
        ColumnSchema("country", pa.int32(), {"categorical"}, others),
        ColumnSchema("bought", pa.int8()),
        cardinality=items,
    )


def batch_with_features(lists, other, device):
    columns = {
        "brand": ragged([[other] * len(each) for each in lists]),
        "country": torch.full([len(lists)], other),
    }
    return batch_of(lists, device, bought=torch.ones(len(lists)), **columns)


@every_pairing
def test_a_saved_model_predicts_and_trains_alike(device, body, objective):
    heads = [NextItemHead(temperature=0.5, label_smoothing=0.1), BinaryHead("bought", weight=3)]
    arguments = {"body": body, "objective": objective, "heads": heads, "exclude_seen": True}
    model = stirred_model(device, schema_with_features(20, 5), **arguments)
    model.popularity[3:15] = 2
    copy, batch = reloaded(model), batch_with_features([[3, 4, 5], [2], [9, 8]], 4, device)
    assert_close(all_scores(copy, batch), all_scores(model, batch))
    assert_close(copy.losses(batch), model.losses(batch))
    assert copy.head_weights == model.head_weights


def test_a_hugging_face_configuration_is_saved(device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    model = stirred_model(device, body=transformers.LlamaConfig(**sizes))
    batch = batch_of([[3, 4, 5], [9]], device)
    assert_close(all_scores(reloaded(model), batch), all_scores(model, batch))


@pytest.mark.parametrize("table", ["none", "kept", "replaced"])
def test_growing_keeps_what_was_learnt_and_training_goes_on(device, table):
    old_table = None if table == "none" else item_table(20)
    model = stirred_model(device, schema_with_features(20, 5), item_table=old_table)
    model.popularity[3:] = 1
    old_batch = batch_with_features([[3, 4, 5], [19]], 4, device)
    before = all_scores(model, old_batch)

    model.grow(schema_with_features(24, 7), item_table=item_table(24) if table == "replaced" else None)
    assert [column.cardinality for column in model.schema] == [24, 7, 7]
    assert_close(all_scores(model, old_batch)[:, :20], before)
    if table == "none":
        assert model.top_k(old_batch, 17)[0].max() == 19, "Items that are not yet trained come last."

    new_batch = batch_with_features([[20, 21], [22, 23]], 6, device)
    model.popularity[20:] = 1
    assert train(model, new_batch, 150, 0.005).target_ranks(new_batch).tolist() == [1, 1]
    assert_close(all_scores(reloaded(model), new_batch), all_scores(model, new_batch))


def test_a_refused_growth_changes_nothing():
    model = new_model(schema=schema_with_features(20, 5), item_table=item_table(20, ["genre"]))
    for schema, table, message in [
        (schema_with_features(24, 4), None, "'brand' has 5 ids in the model, but fewer"),
        (schema_of(cardinality=24), None, "reads 'brand'"),
        (schema_with_features(24, 5), item_table(24, ["price"]), "built with the item features"),
        ("workflow", None, "output_schema"),
    ]:
        with pytest.raises(HeadraceError, match=message):
            model.grow(schema, item_table=table)
    assert len(model.popularity) == len(model.items.all()) == 20
