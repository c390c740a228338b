"""What NextItem refuses, and bodies of a user's own."""

import sys

import pyarrow as pa
import pytest
import torch
from torch import nn

from headrace import HeadraceError
from headrace.models import BinaryHead, NextItem, NextItemHead
from headrace.schema import ColumnSchema, Schema
from tests.models.next_item.sessions import IDS, batch_of, item_table, new_model, ragged, schema_of, train


class Mean(nn.Module):
    """Adds the mean of the inputs so far or, if it `peeks`, of all. Its weight starts at zero."""

    def __init__(self, peeks):
        super().__init__()
        self.peeks, self.weight = peeks, nn.Parameter(torch.zeros(16))

    def forward(self, inputs, present):
        sums = (inputs * present[..., None]).cumsum(1)
        return inputs + self.weight * (sums[:, -1:] if self.peeks else sums) / inputs.shape[1]


@pytest.mark.parametrize(
    ("body", "objective"),
    [
        ("bert", "causal"),
        (Mean(peeks=True), "causal"),
        *((body, "permutation") for body in ("bert", "gpt2", "gru", Mean(peeks=False))),
    ],
)
def test_a_pairing_that_would_leak_is_refused(body, objective):
    with pytest.raises(HeadraceError, match="would see its targets"):
        new_model(body=body, objective=objective)


@pytest.mark.parametrize(("peeks", "objective"), [(False, "causal"), (True, "masked")])
def test_a_body_of_ones_own_trains_but_is_not_saved(device, peeks, objective):
    model, batch = new_model(device, body=Mean(peeks), objective=objective), batch_of([[3, 4, 5]], device)
    before = model.eval().losses(batch)
    assert train(model, batch, 10).losses(batch) < before
    assert model.body.inner.weight.any()
    with pytest.raises(HeadraceError, match="state_dict"):
        model.saved_arguments()


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(HeadraceError, match=r"headrace\[transformers\]"):
        NextItem(schema_of(), body="gpt2")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"body": "lstm"}, "body cannot be 'lstm'"),
        ({"body": nn.Linear(16, 16)}, "must map inputs"),
        ({"objective": "mlm"}, "objective='mlm' is unknown"),
        ({"width": 15}, "attention_heads=2"),
        ({"max_length": 1}, "max_length"),
        ({"dropout": 1}, "dropout must be"),
        ({"mask_probability": 0}, "mask_probability must be"),
        ({"heads": [BinaryHead("bought")]}, "one NextItemHead"),
        ({"heads": [NextItemHead(weight=0)]}, "weight 0"),
        ({"heads": [NextItemHead(), BinaryHead("bought")]}, "bought"),
        ({"heads": [NextItemHead(), BinaryHead("item")]}, "one number for each session"),
        ({"item": "items"}, "items"),
        ({"item_table": "items.csv"}, "must be a Dataset"),
        ({"schema": schema_of(cardinality=3)}, "has no items"),
        (
            {"schema": schema_of(ColumnSchema("other", IDS, {"item_id"}, 9))},
            "could be any of 'item', 'other'",
        ),
        ({"schema": schema_of(ColumnSchema("brand", IDS, {"categorical"}))}, "ops.Categorify"),
        ({"schema": Schema([ColumnSchema("item", pa.int32(), {"categorical"}, 9)])}, "ops.Groupby"),
    ],
)
def test_a_bad_argument_is_named(arguments, message):
    with pytest.raises(HeadraceError, match=message):
        new_model(**arguments)


@pytest.mark.parametrize(
    ("rows", "message"), [([3, 4, 4], "several rows for item id 4"), ([3, 20], "one vocabulary")]
)
def test_an_item_table_with_wrong_ids_is_refused(rows, message):
    with pytest.raises(HeadraceError, match=message):
        new_model(item_table=item_table(20, rows=rows))


def test_a_list_that_does_not_follow_the_events_is_named():
    model = new_model(schema=schema_of(ColumnSchema("likes", IDS, {"categorical"}, 9)))
    with pytest.raises(
        HeadraceError, match=r"'likes' does not have one value for each item.*tag it 'context'"
    ):
        model.losses(batch_of([[3, 4]], likes=ragged([[5, 6, 7]])))
