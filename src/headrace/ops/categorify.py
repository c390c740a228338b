"""Turning values into consecutive ids."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from headrace.errors import HeadraceError, unknown_column, whole_number
from headrace.kernels.sorting import order_of_integers
from headrace.ops.base import FittedOp, Unit
from headrace.ops.scalars import integer_range
from headrace.ops.vocabulary import Vocabulary
from headrace.schema import Schema, as_dtype
from headrace.table import Column, Flat, Numbers, Table
from headrace.table.arrow import to_arrow
from headrace.table.dtypes import is_opaque, storage_dtype
from headrace.table.keys import as_keys, ascending_order, buckets, comparable, distinct, hash_keys, key_type

NULL_ID, FIRST_BUCKET_ID = 1, 2

_BY_COLUMN = {"freq_threshold": 0, "max_size": 0, "num_buckets": 1}


@dataclass(frozen=True)
class Categorify(FittedOp[Vocabulary]):
    """Give each distinct value an id. Lists are encoded by element, and a nested list shares its ids.

    Id 0 is padding, 1 is null or NaN, and the next `num_buckets` are for unseen and pruned values. The
    vocabulary follows by falling count, with ties in ascending order of value.

    Args:
        freq_threshold: Keep only values that occur this often.
        max_size: The most ids, reserved ones included. 0 is no limit.
        num_buckets: Unseen values are hashed over this many ids. By default, one.
        dtype: The type of the ids. By default, int32.

    The first three may also be dicts by column.
    """

    freq_threshold: int | Mapping[str, int] = 0
    max_size: int | Mapping[str, int] = 0
    num_buckets: int | Mapping[str, int] | None = None
    _: KW_ONLY
    dtype: Any = "int32"

    def __post_init__(self) -> None:
        for argument, minimum in _BY_COLUMN.items():
            given, check = (
                getattr(self, argument),
                partial(whole_number, f"Categorify's {argument}", minimum=minimum),
            )
            if isinstance(given, Mapping):
                object.__setattr__(self, argument, {name: check(value) for name, value in given.items()})
            elif given is not None:
                object.__setattr__(self, argument, check(given))
        dtype = as_dtype("int32" if self.dtype is None else self.dtype, "Categorify's dtype")
        if not pa.types.is_integer(dtype):
            raise HeadraceError(f"Categorify's dtype is {dtype}. Use an integer type, such as 'int64'.")
        object.__setattr__(self, "dtype", dtype)

    def units(self, groups: Sequence[Unit]) -> list[Unit]:
        known = [name for group in groups for name in dict.fromkeys((*group, "_".join(group)))]
        for argument in _BY_COLUMN:
            given = getattr(self, argument)
            for name in given if isinstance(given, dict) else ():
                if name not in known:
                    raise unknown_column(name, known, f"the input of Categorify, for its {argument}")
        return list(groups)

    def describe(self, inputs: Schema, state: Vocabulary | None) -> Schema:
        _check_types(inputs, state)
        reserved, limit = self._first_id(inputs.names), self._setting("max_size", inputs.names)
        if 0 < limit < reserved:
            raise HeadraceError(
                f"Categorify's max_size for {inputs.names[0]!r} is {limit}, but {reserved} ids "
                "are reserved for padding, nulls and unseen values. Raise it."
            )
        cardinality = None if state is None else reserved + len(state)
        if (cardinality or reserved) - 1 > integer_range(self.dtype)[1]:
            raise HeadraceError(
                f"Column {inputs.names[0]!r} needs {cardinality or reserved} ids, which {self.dtype} "
                "cannot hold. Give Categorify a wider dtype, or a max_size."
            )
        return Schema(column.as_categorical(self.dtype, cardinality) for column in inputs)

    def summarise(self, inputs: Table) -> Table:
        summaries = [_count(column) for column in inputs.columns.values()]
        return Table.concat([each for each in summaries if _values(each).dtype != pa.null()] or summaries)

    def merge(self, summaries: Table) -> Table:
        return _summary(*distinct(_values(summaries), summaries.tensor("count")))

    def finish(self, summary: Table, inputs: Schema) -> Vocabulary:
        values, counts = _values(summary), summary.tensor("count")
        if (threshold := self._setting("freq_threshold", inputs.names)) > 1:
            frequent = (counts >= threshold).nonzero().view(-1)
            values, counts = values.take(frequent), counts.index_select(0, frequent)
        by_value = ascending_order(values)
        order = by_value.index_select(0, order_of_integers(counts.index_select(0, by_value).neg_()))
        if limit := self._setting("max_size", inputs.names):
            order = order[: limit - self._first_id(inputs.names)]
        return Vocabulary(values.take(order), counts.index_select(0, order))

    def apply(self, inputs: Table, state: Vocabulary) -> dict[str, Column]:
        encode = partial(self._encode, state, self._first_id(list(inputs.columns)))
        return {name: column.map_values(encode) for name, column in inputs.columns.items()}

    def decode(self, unit: Unit, state: Vocabulary, ids: NDArray[np.int64]) -> list[Any]:
        """The value behind each id, or None for a reserved one."""
        places = ids - self._first_id(unit)
        if (outside := (ids < 0) | (places >= len(state))).any():
            raise HeadraceError(
                f"{ids[outside][0]} is not an id of column {unit[0]!r}, whose ids run from 0 to "
                f"{self._first_id(unit) + len(state) - 1}."
            )
        rows = torch.from_numpy(places[places >= 0]).to(state.values.device)
        known = iter(to_arrow(state.values.take(rows)).to_pylist())
        return [next(known) if place >= 0 else None for place in places.tolist()]

    def save_state(self, state: Vocabulary) -> pa.Table:
        return state.to_arrow()

    def load_state(self, saved: pa.Table) -> Vocabulary:
        return Vocabulary.from_arrow(saved)

    def _encode(self, vocabulary: Vocabulary, first_id: int, values: Flat) -> Flat:
        is_untyped = pa.null() in (vocabulary.dtype, values.dtype)
        converted, exact = as_keys(values, key_type(values.dtype) if is_untyped else vocabulary.dtype)
        keys = hash_keys(converted)
        places = torch.full_like(keys.words, -1) if is_untyped else vocabulary.find(keys)
        if exact is not None:
            places.masked_fill_(~exact, -1)
        # With one bucket, the -1 of an unseen value lands on it.
        ids = places + first_id
        if first_id > FIRST_BUCKET_ID + 1:
            ids = torch.where(places < 0, FIRST_BUCKET_ID + buckets(keys, first_id - FIRST_BUCKET_ID), ids)
        if (present := values.present()) is not None:
            ids = torch.where(present, ids, NULL_ID)
        return Numbers(self.dtype, ids.to(storage_dtype(self.dtype)))

    def _first_id(self, unit: Sequence[str]) -> int:
        return FIRST_BUCKET_ID + self._setting("num_buckets", unit)

    def _setting(self, argument: str, unit: Sequence[str]) -> int:
        """A group is named by its members joined with "_", or by any one of them."""
        given = getattr(self, argument)
        if isinstance(given, dict):
            given = next((given[name] for name in ("_".join(unit), *unit) if name in given), None)
        return int(given or _BY_COLUMN[argument])


def _check_types(inputs: Schema, state: Vocabulary | None) -> None:
    typed = [column for column in inputs if column.value_dtype != pa.null()]
    for column in typed:
        if is_opaque(column.dtype):
            raise HeadraceError(
                f"Categorify cannot read column {column.name!r}, which is {column.dtype}. "
                "Give it numbers, text, times or lists of those, for instance with Dataset(..., dtypes=...)."
            )
        if state is None and key_type(column.value_dtype) != key_type(typed[0].value_dtype):
            raise HeadraceError(
                f"Columns {typed[0].name!r} ({typed[0].dtype}) and {column.name!r} ({column.dtype}) "
                "cannot share a vocabulary. Give them one type with Dataset(..., dtypes=...)."
            )
        if state is not None and not comparable(column.value_dtype, state.dtype):
            raise HeadraceError(
                f"Column {column.name!r} is {column.dtype}, but its vocabulary was fitted on {state.dtype}. "
                f"Read it with Dataset(..., dtypes={{{column.name!r}: '{state.dtype}'}})."
            )


def _count(column: Column) -> Table:
    values, counts = column.weighted_values()
    keys, present = as_keys(values, key_type(values.dtype))[0], values.present()
    if counts is None:
        return _summary(*distinct(keys, None if present is None else present.long()))
    # A dictionary is nearly distinct already, so it is hashed only once, in `merge`.
    return _summary(keys, counts if present is None else counts.mul_(present))


def _summary(values: Flat, counts: torch.Tensor) -> Table:
    return Table({"value": values, "count": Numbers(pa.int64(), counts)}, len(values), values.device)


def _values(summary: Table) -> Flat:
    values = summary["value"]
    assert isinstance(values, Flat)
    return values
