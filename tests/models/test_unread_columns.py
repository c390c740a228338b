"""No output of a workflow is left out of a model in silence, and the warning's advice works."""

import datetime
import warnings

import pyarrow as pa
import pytest

import headrace as hr
from headrace import ops
from headrace.models import DCN, DLRM, BinaryHead, NextItem, NextItemHead

RAW = pa.table(
    {
        "shop": ["a", "b", "a"],
        "items": [[1, 2], [2, 3], [3, 1]],
        "price": [1.0, None, 3.0],
        "count": [1, 2, 3],
        "title": ["x", "y", "z"],
        "day": [datetime.datetime(2024, 1, day) for day in (1, 2, 3)],
        "picture": pa.array([[0.1, 0.2]] * 3, pa.list_(pa.float32(), 2)),
        "click": [0, 1, 0],
    }
)
USUAL = (["shop", "items"] >> ops.Categorify()) + (["click"] >> ops.AddTags(["target"]))
every_model = pytest.mark.parametrize("model_class", [DLRM, DCN, NextItem])


def schema_with(outputs):
    return hr.Workflow(USUAL + outputs).fit(hr.Dataset(RAW, device="cpu")).output_schema


def in_silence(build, *arguments, **options):
    with warnings.catch_warnings(action="error"):
        return build(*arguments, **options)


@every_model
@pytest.mark.parametrize(
    ("outputs", "name", "fix"),
    [
        (["price"] >> ops.FillMissing(0), "price", ops.Normalize),
        (["count"] >> ops.Derive(double=hr.col("count") * 2), "double", ops.Normalize),
        (["count"], "count", ops.Categorify),
        (["title"], "title", ops.Categorify),
    ],
)
def test_an_untagged_output_is_named_with_a_fix_that_works(model_class, outputs, name, fix):
    schema = schema_with(outputs)
    with pytest.warns(UserWarning, match=f"does not read '{name}': .*ops.{fix.__name__}") as caught:
        model = model_class(schema, width=8)
    assert [warning.filename for warning in caught] == [__file__]
    assert name not in model.schema
    assert name in in_silence(model_class, schema_with(outputs >> fix()), width=8).schema
    assert in_silence(model_class, schema.excluding_by_name(name), width=8).schema == model.schema


@pytest.mark.parametrize("model_class", [DLRM, DCN])
def test_one_warning_names_vectors_and_times(model_class):
    schema = schema_with((["picture"] >> ops.AddTags(["embedding"])) + ["day"])
    with pytest.warns(UserWarning, match="'picture': to use vectors.*AsVector.*'day': to use a time"):
        model_class(schema)


def test_an_aggregate_of_the_items_is_named_until_it_is_tagged_context():
    first = ["count"] >> ops.Categorify() >> ops.AddTags(["item"])
    with pytest.warns(UserWarning, match="'count': an aggregate.*'context'"):
        NextItem(schema_with(first), width=8)
    assert "count" in in_silence(NextItem, schema_with(first >> ops.AddTags(["context"])), width=8).schema


def test_labels_and_session_ids_need_no_warning():
    schema = schema_with((["title"] >> ops.AddTags(["session_id"])) + ["count"])
    model = in_silence(NextItem, schema, width=8, heads=[NextItemHead(), BinaryHead("count")])
    assert in_silence(NextItem.from_saved, model.schema, model.saved_arguments()).schema == model.schema


def test_an_item_tables_untagged_column_is_named():
    items = hr.Dataset(pa.table({"items": [3, 4], "brand": ["p", "q"], "weight": [1.0, 2.0]}), device="cpu")
    table = hr.Workflow((["brand"] >> ops.Categorify()) + ["items", "weight"]).fit_transform(items)
    with pytest.warns(UserWarning, match="item table's encoder does not read 'weight'"):
        NextItem(schema_with(["count"] >> ops.Normalize()), width=8, item_table=table)
