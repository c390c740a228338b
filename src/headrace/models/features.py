"""Which columns a model reads, and whether a dataset can supply them."""

import warnings
from collections.abc import Callable, Iterable

import pyarrow as pa
from torch import nn

from headrace.errors import HeadraceError
from headrace.schema import ColumnSchema, Schema, Tags, with_compounds
from headrace.table.dtypes import is_numeric
from headrace.table.numbers import number_schema

MAX_MAGNITUDE = 1e15
"""A larger value soon overflows float32, in which the square of 2e19 is infinite."""

_NAMES_SHOWN = 20


def tagged_features(schema: Schema) -> Schema:
    """The categorical and continuous columns. A target is never a feature, whatever its other tags."""
    if not isinstance(schema, Schema):
        raise HeadraceError(
            f"A model is built from a Schema, not a {type(schema).__name__}. Pass workflow.output_schema."
        )
    features = Schema(
        number_schema(column)
        for column in schema
        if column.tags & {Tags.CATEGORICAL, Tags.CONTINUOUS} and Tags.TARGET not in column.tags
    )
    if not features:
        raise HeadraceError(
            "The schema has no column tagged 'categorical' or 'continuous'. Encode features with "
            "ops.Categorify or ops.Normalize, and pass the fitted workflow's output_schema."
        )
    for column in features:
        _check_feature(column)
    return features


def warn_of_unread(
    reader: str, unread: Iterable[ColumnSchema], fix: Callable[[ColumnSchema], str], *, stacklevel: int
) -> None:
    """Name the columns that a model was offered and does not read, each with the `fix` that would use it.

    Targets and session ids are tagged as something else, and need no mention.
    """
    by_fix: dict[str, list[str]] = {}
    for column in unread:
        if not with_compounds(column.tags) & {Tags.TARGET, Tags.SESSION_ID}:
            by_fix.setdefault(fix(number_schema(column)), []).append(repr(column.name))
    sentences = []
    for advice, names in by_fix.items():
        more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
        sentences.append(f"{reader} does not read {', '.join(names[:_NAMES_SHOWN])}{more}: {advice}.")
    if sentences:
        sentences.append(
            "If that is intended, leave them out with schema.excluding_by_name or Dataset.select."
        )
        warnings.warn(" ".join(sentences), stacklevel=stacklevel + 1)


def fix_for_untagged(column: ColumnSchema) -> str:
    """How a column without a feature's tag becomes a feature."""
    if pa.types.is_temporal(column.value_dtype):
        return "to use a time, compute a number from it and pass that through ops.Normalize"
    if is_numeric(column.value_dtype):
        return "to use an untagged number, pass it through ops.Normalize, or ops.Categorify if it is an id"
    return "to use an untagged column, pass it through ops.Categorify"


def declared_features(model: nn.Module) -> Schema | None:
    """The columns that a model says it reads, in its `schema` attribute. A user's module need not say."""
    schema = getattr(model, "schema", None)
    return schema if isinstance(schema, Schema) else None


def check_supplies(schema: Schema, features: Schema, where: str) -> None:
    """Refuse columns that are not the model's: an id out of range would read another column's vectors."""
    for feature in features:
        if feature.name not in schema:
            raise HeadraceError(
                f"The model reads {feature.name!r}, which is not in {where}. "
                "Use the workflow that the model was built from."
            )
        column = number_schema(schema[feature.name])
        if column.is_list != feature.is_list or (
            Tags.CATEGORICAL in feature.tags and column.cardinality != feature.cardinality
        ):
            raise HeadraceError(
                f"The model reads {feature.name!r} as {_describe(feature)}, but in {where} it is "
                f"{_describe(column)}. Transform the data with the workflow that the model was built from."
            )


def grown_features(features: Schema, schema: Schema) -> Schema:
    """The same columns as `features`, with the cardinalities that they have in `schema`."""
    offered = tagged_features(schema)
    for feature in features:
        if feature.name not in offered or _role(offered[feature.name]) != _role(feature):
            raise HeadraceError(
                f"The model reads {feature.name!r} as {_describe(feature)}, which is not among the schema's "
                "features. Pass the output_schema of the model's own workflow, after partial_fit."
            )
    return Schema(offered[name] for name in features.names)


def _check_feature(column: ColumnSchema) -> None:
    name, dtype = column.name, column.dtype
    if column.tags >= {Tags.CATEGORICAL, Tags.CONTINUOUS}:
        raise HeadraceError(f"{name!r} is tagged both 'categorical' and 'continuous'. Keep one of the tags.")
    if Tags.CATEGORICAL in column.tags:
        if column.cardinality is None or not pa.types.is_integer(column.value_dtype):
            raise HeadraceError(
                f"The categorical column {name!r} is not encoded as ids of a known cardinality. Pass it "
                "through ops.Categorify, and fit the workflow before taking its output_schema."
            )
    elif pa.types.is_fixed_size_list(dtype) and pa.types.is_floating(dtype.value_type):
        return  # A pretrained vector.
    elif column.is_list:
        raise HeadraceError(
            f"The continuous column {name!r} is {dtype}, but the model needs one number per row, or vectors "
            "of a fixed length. Pass it through ops.AsVector, or leave it out with schema.select."
        )
    elif not (pa.types.is_floating(dtype) or pa.types.is_integer(dtype) or pa.types.is_boolean(dtype)):
        raise HeadraceError(
            f"The continuous column {name!r} is {dtype}, but the model needs one number per row. "
            "Leave it out with schema.select."
        )


def _role(column: ColumnSchema) -> tuple[bool, bool]:
    return Tags.CATEGORICAL in column.tags, column.is_list


def _describe(column: ColumnSchema) -> str:
    return f"{column.dtype}" + ("" if column.cardinality is None else f" with {column.cardinality} ids")
