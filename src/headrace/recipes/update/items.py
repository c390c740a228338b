"""New rows of an item table, in an update."""

from dataclasses import replace

import pyarrow as pa
import torch

from headrace.errors import HeadraceError
from headrace.inference import Recommender
from headrace.inference.catalogue import Catalogue, prepared, with_column, with_ids
from headrace.inference.joined_items import joins_items
from headrace.inference.recommender import items_of
from headrace.models.next_item.items import ItemTable, ItemVectors
from headrace.recipes.arguments import option
from headrace.recipes.distinct_keys import rows_with_keys
from headrace.recipes.item_table import ItemTableOptions
from headrace.recipes.update.step import Update
from headrace.schema import ColumnSchema, Schema
from headrace.tasks.registry import family_of
from headrace.workflow.advancing import with_new_ids


def with_joined_rows(old: Recommender, new: Update) -> Recommender:
    """A ranking model with the update's rows in the item table that its workflow joins."""
    if new.items is None:
        return old
    if old.catalogue is None or not joins_items(old.workflow, old.catalogue):
        raise HeadraceError(
            f"The model was trained without a table of items, so it cannot read one. Leave out "
            f"{option('items')}, or train again with it."
        )
    key = old.catalogue.rows.schema.field(old.catalogue.item)
    return old.with_items(_rows(new, ColumnSchema(key.name, key.type)))


def with_listed_rows(grown: Recommender, new: Update) -> Recommender:
    """A model that recommends items, with the update's rows in its catalogue. `grown` may be changed."""
    if new.items is None:
        return grown
    ids, recommends = items_of(grown, "update").ids, family_of(grown.model).recommends
    rows = _rows(new, ColumnSchema(ids.name, ids.dtype))
    features = recommends and recommends.features_of(grown.model)
    if grown.catalogue is not None and isinstance(features, ItemVectors):
        grown.catalogue = _with_new_values(grown.catalogue, features, rows)
    return grown.with_items(rows)


def _rows(new: Update, key: ColumnSchema) -> pa.Table:
    table = ItemTableOptions(new.items, (), (), "").open(new.reader, key)
    assert table is not None
    return table.rows


@torch.no_grad()
def _with_new_values(catalogue: Catalogue, features: ItemVectors, rows: pa.Table) -> Catalogue:
    """Give ids to the new items' new categories, such as brands, and grow `features` by a zero for each.

    Items that the catalogue has are not counted again, so the whole table may be given each day.
    """
    encoder, item = catalogue.encoder, catalogue.item
    if encoder is None:
        return catalogue
    rows = catalogue.with_rows(rows, f"the table of {option('items')}")[1]
    fresh = rows.filter(rows_with_keys(rows[item], catalogue.rows[item]).numpy() < 0)
    if not len(fresh):
        return catalogue
    inputs = prepared(fresh.select(encoder.names), encoder.multi_valued)
    for name in encoder.text:
        inputs = with_column(inputs, name, pa.nulls(len(inputs), encoder.workflow.input_schema[name].dtype))
    workflow = with_new_ids(encoder.workflow, with_ids(inputs, item, torch.zeros(len(inputs)).int()))
    sizes = {name: len(weight) for name, weight in features.named_parameters()}
    schema = Schema(
        replace(column, cardinality=workflow.output_schema[column.name].cardinality)
        for column in features.table_schema
    )
    features.grow(len(features.ids.weight), ItemTable(schema, list(features.columns().values())))
    for name, weight in features.named_parameters():
        weight[sizes[name] :] = 0
    return replace(catalogue, encoder=replace(encoder, workflow=workflow))
