"""Bringing raw rows to the types that a workflow was fitted on, so that it reads a row as its fit did.

The same values arrive in other types all the time: pandas turns integers into floats beside a null, JSON
has ids as text, and each tool has its own unit of time. Files and frames pass through the same conversions.
A column is converted only where its type could change a result, so one that is just copied stays as it is.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.dataset import LazyTable
from headrace.errors import HeadraceError
from headrace.io.casting import booleans_of
from headrace.io.text.column_types import text_columns
from headrace.io.text.conversion import cast_text
from headrace.io.text.options import TextOptions
from headrace.io.text.settings import TextSettings
from headrace.io.text.value_kinds import kinds_of_all
from headrace.ops import Groupby, HashBucket, HashedCross, LambdaOp, ListSlice
from headrace.ops.base import RowOp
from headrace.ops.expressions import Expression
from headrace.schema import ColumnSchema, Schema
from headrace.table import Table
from headrace.table.arrow import from_arrow, to_arrow
from headrace.table.casts import CAST_ERRORS, cast_array
from headrace.table.dtypes import is_bytes, is_numeric, is_text, is_time
from headrace.table.keys import key_type
from headrace.workflow.plan import Plan, Step, Value, values_behind

# Up to these, a float of so many bits holds every whole number.
_EXACT_UP_TO = {16: 2**11, 32: 2**24, 64: 2**53}


@dataclass(frozen=True)
class Conversion:
    """How one column becomes `target`. `convert` takes its values, outside any list or dictionary."""

    target: ColumnSchema
    fitted_type: pa.DataType
    convert: Callable[[pa.Array, pa.DataType], pa.Array]

    is_kept_converted: bool
    """Whether a prediction's `keep` gives the converted values: only integers for ids that were text."""

    def __call__(self, array: pa.Array) -> pa.Array:
        if isinstance(array, pa.NullArray):
            return pa.nulls(len(array), self.target.dtype)
        if not self.target.is_list:
            return self._values(array)
        lengths = pc.list_value_length(array).fill_null(0).to_numpy()
        offsets = np.concatenate([[0], lengths.cumsum(dtype=np.int64)])
        values = self._values(pc.list_flatten(array))
        return pa.LargeListArray.from_arrays(offsets, values, mask=array.is_null()).cast(self.target.dtype)

    def _values(self, values: pa.Array) -> pa.Array:
        values = values.dictionary_decode() if isinstance(values, pa.DictionaryArray) else values
        try:
            return self.convert(values, self.target.value_dtype)
        except (*CAST_ERRORS, ValueError) as error:
            raise HeadraceError(
                f"Column {self.target.name!r} was {self.fitted_type} when the workflow was fitted, and its "
                f"{values.type} values cannot be read so: {str(error).rstrip('.')}. Give it as "
                f"{self.fitted_type}, with nulls where there is no value."
            ) from error


def conversions_for(
    given: Schema, fitted: Schema, plan_for: Callable[[Schema], Plan], text: TextSettings
) -> dict[str, Conversion]:
    """Those that the `given` columns need.

    `plan_for` gives the workflow's plan for some types, and `text` is how the fit's rows were read.
    """
    found = {}
    for column in given:
        if column.name not in fitted:
            continue
        own, wanted = column.value_dtype, fitted[column.name].value_dtype
        if column.is_list != fitted[column.name].is_list:
            if column.dtype == pa.null():  # Nothing shows that these nulls stand for lists.
                found[column.name] = Conversion(fitted[column.name], wanted, cast_array, False)
            continue
        if own == wanted or wanted == pa.null() or (is_text(own) and is_text(wanted)):
            continue
        if chosen := _choose(own, wanted, _Uses(column, fitted, plan_for)):
            dtype, convert = chosen
            if convert is _parsed and column.name in text.columns:
                convert = partial(_parsed_as_remembered, text, column.name)
            found[column.name] = Conversion(
                column.with_value_dtype(dtype), wanted, convert, is_text(wanted) and pa.types.is_integer(own)
            )
    return found


def types_after_partial_fit(earlier: Schema, plan: Plan) -> Schema:
    """The plan's inputs, in their `earlier` types if the new rows had none, or another kind of id."""

    def keeps_type(column: ColumnSchema) -> bool:
        new, old = column.value_dtype, earlier[column.name].value_dtype
        is_other_id = column.name in plan.id_inputs and key_type(new) != key_type(old)
        return bool(old != pa.null() and (new == pa.null() or is_other_id))

    return Schema(
        replace(each, dtype=earlier[each.name].dtype) if each.name in earlier and keeps_type(each) else each
        for each in plan.selected_inputs
    )


def converted_schema(given: Schema, conversions: Mapping[str, Conversion]) -> Schema:
    return Schema(conversions[each.name].target if each.name in conversions else each for each in given)


def converted_table(table: LazyTable, conversions: Mapping[str, Conversion]) -> LazyTable:
    conversions = {name: each for name, each in conversions.items() if name in table.schema}
    if not conversions:
        return table
    schema = converted_schema(table.schema, conversions)
    # Unfinished jobs hold a digest of this text.
    as_text = all(is_text(each.target.value_dtype) for each in conversions.values())
    how = f"as text: {list(conversions)}" if as_text else f"as {[schema[name].dtype for name in conversions]}"
    return table.derive(schema, list, partial(converted_chunk, conversions)).made_from(table, how)


def converted_arrays(
    arrays: Mapping[str, pa.Array], conversions: Mapping[str, Conversion]
) -> Mapping[str, pa.Array]:
    return (
        {**arrays, **{name: convert(arrays[name]) for name, convert in conversions.items()}}
        if conversions
        else arrays
    )


def converted_chunk(conversions: Mapping[str, Conversion], chunk: Table, names: Sequence[str]) -> Table:
    columns = {
        name: from_arrow(conversions[name](to_arrow(chunk[name])), chunk.device)
        if name in conversions
        else chunk[name]
        for name in names
    }
    return Table(columns, chunk.num_rows, chunk.device)


def in_type(values: pa.Array, dtype: pa.DataType) -> pa.Array:
    """The same values in a fitted type. One that it cannot hold raises ValueError, or one of CAST_ERRORS."""
    values = values.dictionary_decode() if isinstance(values, pa.DictionaryArray) else values
    own = values.type
    if own == dtype or values.null_count == len(values):
        return values if own == dtype else pa.nulls(len(values), dtype)
    if pa.types.is_nested(own) or pa.types.is_nested(dtype) or (is_bytes(own) and is_bytes(dtype)):
        return cast_array(values, dtype)
    if is_text(own):
        return _parsed(values, dtype)
    if is_text(dtype):
        return _as_text(values, dtype)
    if is_time(own) or is_time(dtype):
        return _as_time(values, dtype)
    return _rounded(values, dtype) if pa.types.is_floating(dtype) else _as_id(values, dtype)


def ids_in_type(ids: pa.Array, dtype: pa.DataType) -> pa.Array:
    """Likewise, with null for what cannot be such an id. A float that may have lost digits still raises."""
    if pa.types.is_floating(ids.type) and not pa.types.is_floating(dtype):
        _unless_rounded(ids, ids.type)
    try:
        return in_type(ids, dtype)
    except (*CAST_ERRORS, ValueError):
        if (half := len(ids) // 2) == 0:
            return pa.nulls(len(ids), dtype)
        return pa.concat_arrays([ids_in_type(ids[:half], dtype), ids_in_type(ids[half:], dtype)])


class _Uses:
    """What a workflow does with one of its input columns."""

    def __init__(self, column: ColumnSchema, fitted: Schema, plan_for: Callable[[Schema], Plan]) -> None:
        self._column, self._fitted, self._plan_for = column, fitted, plan_for
        self._plan = plan_for(fitted)

    @property
    def is_id(self) -> bool:
        return self._column.name in self._plan.id_inputs

    @property
    def is_only_copied(self) -> bool:
        return self._goes_only_through(
            lambda step, value: bool(step.origin_of(value)) and not step.ends_stage
        )

    @property
    def is_only_compared(self) -> bool:
        """Whether its values are at most put in order, or tested by a filter."""
        return not self.is_id and self._goes_only_through(
            lambda step, value: (
                bool(step.origin_of(value)) or isinstance(step.op, RowOp | Groupby | ListSlice)
            )
        )

    @property
    def changes_a_hash(self) -> bool:
        """Whether its present type would reach an op that hashes, where 5 and 5.0 are different values."""
        hashed = _hashed_values(self._plan)
        if not any(self._is_raw(value) for value in values_behind(hashed)):
            return False
        other = _hashed_values(self._plan_for(Schema([self._column])))
        return [key_type(each.schema.value_dtype) for each in hashed] != [
            key_type(each.schema.value_dtype) for each in other
        ]

    @property
    def reaches_a_function(self) -> bool:
        """Whether a Python function gets it, which cannot tell the type of a column of nothing but nulls."""
        return any(
            self._is_raw(value)
            for step in self._plan.steps
            if callable(function := getattr(step.op, "f", None)) and not isinstance(function, Expression)
            for value in values_behind(step.inputs)
        )

    @property
    def changes_a_spelling(self) -> bool:
        """Whether a function would make other text of it in its present type, such as 5.0 for 5."""
        return any(
            step.op.tells_apart(step.input_schema, value.name, self._column.dtype)
            for step in self._plan.steps
            if isinstance(step.op, LambdaOp)
            for value in step.inputs
            if self._is_raw(value.origin)
        )

    def _is_raw(self, value: Value) -> bool:
        return value.step is None and value.name == self._column.name

    def _goes_only_through(self, is_harmless: Callable[[Step, Value], bool]) -> bool:
        dtype, carriers = self._fitted[self._column.name].value_dtype, set[Value]()
        for value in self._plan.values:
            if value.step and carriers.intersection(value.sources) and not is_harmless(value.step, value):
                return False
            if self._is_raw(value) or (
                carriers.intersection(value.sources) and value.schema.value_dtype == dtype
            ):
                carriers.add(value)
        return True


def _hashed_values(plan: Plan) -> list[Value]:
    return [
        value for step in plan.steps if isinstance(step.op, HashBucket | HashedCross) for value in step.inputs
    ]


def _choose(
    own: pa.DataType, wanted: pa.DataType, uses: _Uses
) -> tuple[pa.DataType, Callable[[pa.Array, pa.DataType], pa.Array]] | None:
    """The type to convert to and the function that does it, or None if the values can stay as they are."""
    if own == pa.null():
        return (wanted, in_type) if uses.reaches_a_function else None
    if is_text(wanted) and pa.types.is_integer(own):
        return pa.string(), cast_array
    if is_numeric(own) and is_numeric(wanted):
        return _choose_for_numbers(own, wanted, uses)
    if uses.is_only_copied or (is_bytes(own) and is_bytes(wanted) and key_type(own) == key_type(wanted)):
        return None
    if is_text(own):
        if not is_numeric(wanted):
            return wanted, _parsed
        # A quantity that happened to be whole may now have decimals.
        is_whole = pa.types.is_boolean(wanted) or (
            pa.types.is_integer(wanted) and (uses.is_id or uses.is_only_compared)
        )
        as_float = wanted if pa.types.is_floating(wanted) else pa.float64()
        return key_type(wanted) if is_whole else as_float, _parsed
    if uses.is_only_compared:
        return None
    if is_text(wanted):
        return pa.string(), _as_text
    if is_time(own) or is_time(wanted):
        return wanted, _as_time
    return (wanted, _as_id) if uses.is_id else None


def _choose_for_numbers(
    own: pa.DataType, wanted: pa.DataType, uses: _Uses
) -> tuple[pa.DataType, Callable[[pa.Array, pa.DataType], pa.Array]] | None:
    """Ops take any number for another, unless they hash or spell it. Floats may have lost an id's digits."""
    if pa.types.is_floating(wanted):
        is_rounded = pa.types.is_floating(own) and uses.is_id
        return (wanted, _rounded) if is_rounded or uses.changes_a_hash or uses.changes_a_spelling else None
    if not pa.types.is_floating(own):
        return None
    if uses.changes_a_hash or uses.changes_a_spelling:
        return pa.int64() if pa.types.is_boolean(wanted) else key_type(wanted), _as_id
    return (own, _unless_rounded) if uses.is_id else None


def _rounded(values: pa.Array, dtype: pa.DataType) -> pa.Array:
    return values.cast(dtype, safe=False)


def _unless_rounded(floats: pa.Array, dtype: pa.DataType) -> pa.Array:
    """The same floats, if none is so large that it may stand for another id than was meant."""
    numbers = np.abs(floats.to_numpy(zero_copy_only=False), dtype=np.float64)
    if (is_large := (numbers >= _EXACT_UP_TO[floats.type.bit_width]) & (numbers <= 2.0**64)).any():
        raise ValueError(
            f"an id as large as {numbers[is_large][0]:.0f} loses its last digits as a float. In pandas, "
            "the types 'Int64' and 'UInt64' hold integers and nulls"
        )
    return floats


def _as_id(values: pa.Array, dtype: pa.DataType) -> pa.Array:
    if pa.types.is_floating(values.type) and not pa.types.is_decimal(dtype):
        values = _unless_rounded(values, values.type).cast(pa.float64())
        values = pc.if_else(pc.is_nan(values), None, values)
    return cast_array(values, dtype)


def _as_text(values: pa.Array, dtype: pa.DataType) -> pa.Array:
    if pa.types.is_floating(values.type):
        return _as_id(values, pa.int64()).cast(dtype)
    if is_time(values.type) or pa.types.is_boolean(values.type):
        raise ValueError("they can be spelled in several ways")
    return cast_array(values, dtype)


def _as_time(values: pa.Array, dtype: pa.DataType) -> pa.Array:
    """What is finer than the fitted unit is dropped, as it was from the rows of the fit."""
    if not (is_time(values.type) and is_time(dtype)):
        raise ValueError("a number says nothing of its unit")
    if bool(getattr(values.type, "tz", None)) != bool(getattr(dtype, "tz", None)):
        raise ValueError("only one of the two has a time zone")
    if pa.types.is_timestamp(values.type) and pa.types.is_timestamp(dtype):
        unit = {"s": "second", "ms": "millisecond", "us": "microsecond", "ns": "nanosecond"}[dtype.unit]
        values = pc.floor_temporal(values.cast(pa.timestamp(values.type.unit)), unit=unit).cast(values.type)
    return values.cast(options=pc.CastOptions(dtype, allow_time_truncate=True))


def _parsed_as_remembered(settings: TextSettings, name: str, text: pa.Array, dtype: pa.DataType) -> pa.Array:
    """Text from a frame or from Parquet, read as the same text in a CSV file would be."""
    text = pc.utf8_trim_whitespace(text.cast(pa.string()))
    text = pc.if_else(pc.is_in(text, pa.array(["", *(settings.null_words or ())])), None, text)
    column = text_columns({name: kinds_of_all(text)}, {name: dtype}, TextOptions(), settings)[name]
    if not column.is_localised:
        return _parsed(text, dtype)
    try:
        return cast_text(text, column, str)
    except HeadraceError:  # Its advice is for files.
        raise ValueError(
            f"they are not all written as in the fit, or in one clear way: {text.drop_null()[:3].to_pylist()}"
        ) from None


def _parsed(text: pa.Array, dtype: pa.DataType) -> pa.Array:
    text = pc.utf8_trim_whitespace(text.cast(pa.large_string()))
    text = pc.if_else(pc.equal(text, ""), None, text)
    if pa.types.is_boolean(dtype):
        return booleans_of(text)
    if pa.types.is_integer(dtype):
        # pandas writes the integers of a column with nulls as 50.0.
        text = pc.replace_substring_regex(text, r"^\+?(-?[0-9]+)(\.0*)?$", r"\1")
    if pa.types.is_timestamp(dtype) and dtype.unit != "ns":
        # Nanoseconds reach only from 1677 to 2262.
        to_microseconds = pc.replace_substring_regex(text, r"(\.[0-9]{6})[0-9]+", r"\1")
        return _as_time(to_microseconds.cast(pa.timestamp("us", dtype.tz)), dtype)
    return cast_array(text, dtype)
