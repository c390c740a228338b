"""What DLRM and DCN have in common."""

import dataclasses
import json

import pyarrow as pa
import pytest
import torch

import headrace as hr
from tests.models.ranking_rows import SCHEMA, batch_on, scrambled


@pytest.fixture(params=[hr.models.DLRM, hr.models.DCN])
def kind(request):
    return request.param


def gradients(model, batch):
    return torch.autograd.grad(model(batch).sum(), list(model.parameters()))


@pytest.mark.parametrize("rows", [4, 0])
@pytest.mark.parametrize("pooling", ["mean", "sum"])
def test_slack_after_the_last_list_changes_nothing(kind, device, rows, pooling):
    model, batch = kind(SCHEMA, pooling=pooling).to(device), batch_on(device).slice(0, rows)
    slack = batch.with_columns(
        {
            name: hr.Ragged(torch.nn.functional.pad(batch[name].values, (0, extra)), batch[name].offsets)
            for name, extra in [("tags", 3), ("seen", 9)]
        }
    )
    assert model(slack).shape == (rows,)
    torch.testing.assert_close(model(slack), model(batch))
    torch.testing.assert_close(gradients(model, slack), gradients(model, batch))


def test_no_value_is_read_on_the_host(kind):
    # A meta tensor has a shape and no values, so anything that would wait for a GPU fails.
    model, batch = kind(SCHEMA).to("meta"), batch_on(torch.device("cpu")).to("meta")
    assert [each.shape for each in gradients(model, batch)] == [each.shape for each in model.parameters()]


@pytest.mark.parametrize("plain", [False, True])
def test_bfloat16_is_close_to_float32(kind, device, plain):
    torch.manual_seed(0)
    model, batch = kind(SCHEMA, plain=plain).to(device), batch_on(device)
    with torch.autocast(device.type, torch.bfloat16):
        logits = model(batch).float()
    torch.testing.assert_close(logits, model(batch), atol=0.02, rtol=0.02)


def with_cardinalities(**sizes):
    return hr.Schema(
        dataclasses.replace(column, cardinality=sizes.get(column.name, column.cardinality))
        for column in SCHEMA
    )


def test_growing_keeps_the_scores_of_known_ids_and_admits_new_ones(kind, device):
    model, batch = scrambled(kind(SCHEMA, width=4)).to(device), batch_on(device)
    before, grown = model(batch), with_cardinalities(user=9, tags=7)
    model.grow(grown)
    torch.testing.assert_close(model(batch), before)

    rebuilt = kind.from_saved(model.schema, json.loads(json.dumps(model.saved_arguments()))).to(device)
    rebuilt.load_state_dict(model.state_dict())
    newcomers = batch.with_columns({"user": torch.full((4,), 8, device=device)})
    assert (model.schema, rebuilt.config) == (grown, model.config)
    torch.testing.assert_close(model(newcomers), rebuilt(newcomers))


def test_a_model_cannot_shrink_or_lose_a_column(kind):
    model = kind(SCHEMA)
    with pytest.raises(hr.HeadraceError, match="'item' has 2 ids, but the model has 4"):
        model.grow(with_cardinalities(user=9, item=2))
    with pytest.raises(hr.HeadraceError, match="reads 'tags'"):
        model.grow(SCHEMA.select(["user"]))
    assert model.schema == SCHEMA


def test_padding_a_list_changes_nothing(kind, device):
    model, batch = kind(SCHEMA).to(device), batch_on(device)
    torch.testing.assert_close(model(hr.Pad(5, columns=["tags"])(batch)), model(batch))


def test_an_ordinary_optimiser_trains_every_parameter(kind, device):
    torch.manual_seed(0)
    model = kind(SCHEMA).to(device)
    before = [parameter.detach().clone() for parameter in model.parameters()]
    optimizer = torch.optim.Adam(model.parameters())
    model(batch_on(device)).sum().backward()
    optimizer.step()
    for old, new in zip(before, model.parameters(), strict=True):
        assert new.isfinite().all()
        assert not torch.equal(old, new)


def test_a_target_is_never_a_feature(kind):
    schema = hr.Schema(
        [SCHEMA["user"], SCHEMA["item"].with_tags("target"), hr.ColumnSchema("note", pa.string())]
    )
    assert kind(schema).schema.names == ["user"]


@pytest.mark.parametrize(
    ("column", "arguments", "message"),
    [
        (hr.ColumnSchema("a", pa.int32()), {}, "no column tagged"),
        (hr.ColumnSchema("a", pa.string(), {"categorical"}), {}, "'a' is not encoded.*Categorify"),
        (hr.ColumnSchema("a", pa.list_(pa.float32()), {"continuous"}), {}, "one number per row"),
        (SCHEMA["user"].with_tags("continuous"), {}, "tagged both"),
        (SCHEMA["user"], {"width": 0}, "width"),
        (SCHEMA["user"], {"top_layers": 64}, "top_layers"),
        (SCHEMA["user"], {"dropout": 1}, "dropout"),
        (SCHEMA["user"], {"pooling": "max"}, "pooling"),
    ],
)
def test_what_cannot_be_built_is_refused(kind, column, arguments, message):
    with pytest.raises(hr.HeadraceError, match=message):
        kind(hr.Schema([column]), **arguments)
