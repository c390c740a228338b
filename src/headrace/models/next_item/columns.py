"""The part that each column of a schema plays in a session."""

from dataclasses import dataclass

import pyarrow as pa

from headrace.errors import HeadraceError
from headrace.models.features import fix_for_untagged
from headrace.schema import ColumnSchema, Schema, Tags, is_list_type, with_compounds
from headrace.table.numbers import number_schema

_FEATURE_TAGS: set[str] = {Tags.CATEGORICAL, Tags.CONTINUOUS, Tags.EMBEDDING}
# After padding, null and one id for unseen values.
_USUAL_FIRST_ID = 3


@dataclass(frozen=True)
class Roles:
    """The columns that a NextItem reads, by their role.

    `events` have a value for each item of a session, and `context` one for the whole session.
    """

    item: ColumnSchema
    events: Schema
    context: Schema

    @classmethod
    def of(cls, schema: Schema, item: str | None, labels: list[str]) -> "Roles":
        schema = checked_schema(schema)
        items = _item_column(schema, item)
        for label in labels:
            _check_label(schema[label])
        events, context = [], []
        for column in features_of(schema.excluding_by_name([items.name, *labels])):
            tags = with_compounds(column.tags)
            if _follows_events(column):
                events.append(column)
            # A session's id says nothing of other sessions, and its first or last item may be the answer.
            elif Tags.CONTEXT in tags or not tags & {Tags.SESSION_ID, Tags.ITEM}:
                context.append(column)
        return cls(items, Schema(events), Schema(context))

    @property
    def schema(self) -> Schema:
        return Schema([self.item, *self.events, *self.context])


def checked_schema(schema: object) -> Schema:
    if not isinstance(schema, Schema):
        raise HeadraceError(
            f"A model is built from a Schema, not a {type(schema).__name__}. Pass workflow.output_schema."
        )
    return Schema(map(number_schema, schema))


def features_of(schema: Schema) -> Schema:
    features = Schema(each for each in schema if each.tags & _FEATURE_TAGS and Tags.TARGET not in each.tags)
    for column in features:
        _check_values(column)
    return features


def fix_for_unread(column: ColumnSchema) -> str:
    """How a column that a NextItem leaves out becomes a feature."""
    if column.tags & _FEATURE_TAGS:
        return (
            "an aggregate of a session's items may give the answer away, so it needs ops.AddTags(['context'])"
        )
    if column.is_list and pa.types.is_floating(column.value_dtype):
        return (
            "to use an untagged list of numbers, pass it through ops.Normalize, "
            "or ops.AddTags(['embedding']) if it is one vector"
        )
    return fix_for_untagged(column)


def first_item(column: ColumnSchema) -> int:
    """The lowest id that stands for an item."""
    return int(column.properties.get("first_id", _USUAL_FIRST_ID))


def vector_length(column: ColumnSchema, *, per_event: bool) -> int | None:
    """The length of a column's vectors, or None if it has single numbers."""
    if not is_list_type(column.value_dtype if per_event else column.dtype):
        return None
    length = getattr(column.value_dtype, "list_size", None) if per_event else column.fixed_length
    if length is None:
        raise HeadraceError(
            f"Column {column.name!r} holds vectors of unknown length. Give them a type of fixed length, "
            "such as pyarrow.list_(pyarrow.float32(), 64)."
        )
    return int(length)


def check_grown(old: Schema, new: Schema, where: str) -> None:
    for column in old:
        if column.name not in new or number_schema(new[column.name]).is_list != column.is_list:
            raise HeadraceError(
                f"The model reads {column.name!r} as {column.dtype}, but {where} has no such column. "
                "Use the workflow that the model was built from."
            )
        if (new[column.name].cardinality or 0) < (column.cardinality or 0):
            raise HeadraceError(
                f"{column.name!r} has {column.cardinality} ids in the model, but fewer in {where}. "
                "Extend the model's own workflow with partial_fit, which keeps the old ids."
            )


def _check_label(column: ColumnSchema) -> None:
    if not _is_number(column.dtype):
        raise HeadraceError(
            f"A head needs one number for each session, but {column.name!r} is {column.dtype}. "
            "Aggregate it in ops.Groupby, for instance with 'max' or 'last'."
        )


def _item_column(schema: Schema, name: str | None) -> ColumnSchema:
    if name is None:
        lists = [column for column in schema if column.is_list and Tags.TARGET not in column.tags]
        found = [column.name for column in lists if Tags.ITEM_ID in with_compounds(column.tags)]
        found = found or [column.name for column in lists if Tags.CATEGORICAL in column.tags]
        if len(found) != 1:
            choice = f"could be any of {', '.join(map(repr, found))}" if found else "is not in the schema"
            raise HeadraceError(
                f"The list of a session's items {choice}. Make it with ops.Categorify and ops.Groupby, "
                "and tag it with ops.TagAsItemID or name it with item=."
            )
        (name,) = found
    column = schema[name]
    if not column.is_list or is_list_type(column.value_dtype):
        raise HeadraceError(
            f"The item column {name!r} is {column.dtype}, not a list of ids. "
            "Make one row of each session with ops.Groupby."
        )
    _check_values(column.with_tags(Tags.CATEGORICAL))
    if (column.cardinality or 0) <= first_item(column):
        raise HeadraceError(f"The vocabulary of {name!r} has no items. Fit the workflow on some events.")
    return column.with_tags(Tags.CATEGORICAL)


def _follows_events(column: ColumnSchema) -> bool:
    is_one_vector = Tags.EMBEDDING in column.tags and not is_list_type(column.value_dtype)
    return column.is_list and Tags.CONTEXT not in column.tags and not is_one_vector


def _check_values(column: ColumnSchema) -> None:
    dtype = column.value_dtype.value_type if is_list_type(column.value_dtype) else column.value_dtype
    if Tags.CATEGORICAL in column.tags:
        if column.cardinality is None or not pa.types.is_integer(dtype):
            raise HeadraceError(
                f"Column {column.name!r} is not encoded as ids of a known cardinality. Pass it "
                "through ops.Categorify, and fit the workflow before taking its output_schema."
            )
    elif not _is_number(dtype):
        raise HeadraceError(
            f"Column {column.name!r} is {column.dtype}, but the model needs numbers. "
            "Leave it out with schema.excluding_by_name."
        )


def _is_number(dtype: pa.DataType) -> bool:
    return bool(pa.types.is_floating(dtype) or pa.types.is_integer(dtype) or pa.types.is_boolean(dtype))
