"""Merlin's rule of thumb for the embedding dimension of a categorical column."""

import math
from typing import Any

from headrace.errors import HeadraceError
from headrace.schema import ColumnSchema, Schema, Tags

Sizes = dict[str, tuple[int, int]]


def get_embedding_sizes(source: Any) -> Sizes | tuple[Sizes, Sizes]:
    """The cardinality and embedding dimension of each categorical column of a Workflow, Dataset or Schema.

    As in NVTabular, lists of varying length make it a pair of dicts, with those columns in the second.

    >>> import pyarrow as pa
    >>> get_embedding_sizes(Schema([ColumnSchema("item", pa.int32(), {Tags.CATEGORICAL}, cardinality=1000)]))
    {'item': (1000, 77)}
    """
    schema = getattr(source, "output_schema", None) or getattr(source, "schema", source)
    if not isinstance(schema, Schema):
        raise HeadraceError(
            f"get_embedding_sizes needs a Workflow, a Dataset or a Schema, not {type(source).__name__}."
        )
    columns = schema.tagged(Tags.CATEGORICAL)
    ragged = {each.name: _size(each) for each in columns if each.is_list and each.fixed_length is None}
    others = {each.name: _size(each) for each in columns if each.name not in ragged}
    return (others, ragged) if ragged else others


def embedding_size(cardinality: int) -> int:
    return min(512, max(16, round(1.6 * math.pow(cardinality, 0.56))))


def _size(column: ColumnSchema) -> tuple[int, int]:
    if column.cardinality is None:
        raise HeadraceError(
            f"The categorical column {column.name!r} has no cardinality. Use Categorify on it."
        )
    return column.cardinality, embedding_size(column.cardinality)
