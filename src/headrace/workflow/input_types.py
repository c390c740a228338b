"""Ids that were text when a workflow was fitted, and come as integers because none of them has a letter."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import pyarrow as pa

from headrace.dataset import Dataset, dataset_of, lazy_table_of
from headrace.dataset.dataset import with_hidden
from headrace.schema import ColumnSchema, Schema
from headrace.table import Table
from headrace.table.arrow import from_arrow, to_arrow
from headrace.table.dtypes import is_text


def dataset_as_fitted(dataset: Dataset, fitted: Schema | None) -> Dataset:
    dataset = with_hidden(dataset)
    types = {
        each.name: dtype for each in dataset.schema if (dtype := _text_type(each.name, each.dtype, fitted))
    }
    if not types:
        return dataset

    def with_text(table: Table, names: Sequence[str]) -> Table:
        cast = {name: to_arrow(table[name]).cast(types[name]) for name in names if name in types}
        columns = table.columns | {name: from_arrow(array, table.device) for name, array in cast.items()}
        return Table(columns, table.num_rows, table.device).select(names)

    schema = Schema(replace(each, dtype=types.get(each.name, each.dtype)) for each in dataset.schema)
    raw = lazy_table_of(dataset)
    return dataset_of(raw.derive(schema, list, with_text).made_from(raw, f"as text: {list(types)}"))


def arrays_as_fitted(arrays: Mapping[str, pa.Array], fitted: Schema | None) -> dict[str, pa.Array]:
    return {
        name: array.cast(dtype) if (dtype := _text_type(name, array.type, fitted)) else array
        for name, array in arrays.items()
    }


def _text_type(name: str, given: pa.DataType, fitted: Schema | None) -> pa.DataType | None:
    if is_text(given) or fitted is None or name not in fitted or not is_text(fitted[name].value_dtype):
        return None
    column = ColumnSchema(name, given)
    return column.with_value_dtype(pa.string()).dtype if pa.types.is_integer(column.value_dtype) else None
