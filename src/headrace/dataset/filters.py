"""Row filters in pyarrow's form: `(column, operator, value)` terms, or lists of them joined by "or".

Nulls and NaN count as in pyarrow: a null meets no comparison, and NaN only `!=`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from functools import reduce
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from headrace.dataset.recounted import RowChange
from headrace.errors import HeadraceError
from headrace.schema import Schema
from headrace.table import Coded, Column, Flat, Table
from headrace.table.arrow import flat_from_arrow
from headrace.table.concat import concat_flat
from headrace.table.dtypes import is_bytes, is_decimal, is_fixed_bytes, is_numeric, is_time, is_uuid
from headrace.table.keys import as_keys, key_type
from headrace.table.lookup import RowIndex
from headrace.table.ordering import ordered_words

Filters = Sequence[tuple[str, str, Any]] | Sequence[Sequence[tuple[str, str, Any]]]

_ORDERINGS: dict[str, Callable[[Any, Any], Any]] = {
    "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge,
}  # fmt: skip
_OPERATORS = ("=", "==", "!=", *_ORDERINGS, "in", "not in")


class Term(NamedTuple):
    """One comparison of a column with a value."""

    column: str
    operation: str
    value: Any


Alternatives = list[list[Term]]


def parse_filters(filters: Filters | None) -> Alternatives:
    if filters is None:
        return []
    if not isinstance(filters, list | tuple):
        raise _malformed(filters)
    is_flat = all(isinstance(each, list | tuple) and each and isinstance(each[0], str) for each in filters)
    alternatives: Any = [filters] if is_flat and filters else filters
    if not all(isinstance(terms, list | tuple) and terms for terms in alternatives):
        raise _malformed(filters)
    return [[_term(term) for term in terms] for terms in alternatives]


def columns_in(alternatives: Alternatives) -> list[str]:
    return list(dict.fromkeys(term.column for terms in alternatives for term in terms))


class RowFilter:
    """Parsed filters, checked against a schema and ready to run on any device."""

    def __init__(self, alternatives: Alternatives, schema: Schema) -> None:
        self._schema, self._columns = schema, columns_in(alternatives)
        self._label = f"filters={alternatives}"
        self._tests = [[_test(term, schema[term.column].dtype) for term in terms] for terms in alternatives]

    def keeps(self, table: Table) -> Tensor:
        everything = torch.ones(table.num_rows, dtype=torch.bool, device=table.device)
        passed = ([test.on(table[test.column]) for test in tests] for tests in self._tests)
        return reduce(torch.logical_or, (reduce(torch.logical_and, each, everything) for each in passed))

    def as_change(self) -> RowChange:
        return RowChange(self._label, self._schema, self._columns, self.keeps, self._needs, self._kept)

    def _needs(self, names: Sequence[str]) -> list[str]:
        return list(dict.fromkeys([*names, *self._columns]))

    def _kept(self, table: Table, names: Sequence[str]) -> Table:
        rows = self.keeps(table).nonzero().view(-1)
        return Table({name: table[name].take(rows) for name in names}, len(rows), table.device)


@dataclass(frozen=True)
class _Test:
    """One term in its column's type: an ordering against one constant, or membership in several."""

    column: str
    operation: str
    constants: pa.Array
    null_passes: bool = False

    def on(self, column: Column) -> Tensor:
        if isinstance(column, Coded):
            return self.on(column.entries).index_select(0, column.codes)
        assert isinstance(column, Flat)
        if column.dtype == pa.null():
            return torch.full((len(column),), self.null_passes, device=column.device)
        constants = flat_from_arrow(self.constants, column.device)
        if self.operation in _ORDERINGS:
            words = ordered_words(concat_flat([as_keys(column, constants.dtype)[0], constants]))
            passed = _ORDERINGS[self.operation](words[:-1], words[-1:])
            passed = passed if (present := column.present()) is None else passed & present
        else:
            passed = torch.zeros(len(column), dtype=torch.bool, device=column.device)
            passed = RowIndex([constants]).find([column]) >= 0 if len(constants) else passed
            passed = passed if self.operation == "in" else ~passed
        result: Tensor = (
            passed if column.valid is None else passed.masked_fill(~column.valid, self.null_passes)
        )
        return result


def _term(term: Any) -> Term:
    if not isinstance(term, list | tuple) or len(term) != 3 or not isinstance(term[0], str):
        raise _malformed(term)
    column, operation, value = term
    if operation not in _OPERATORS:
        raise HeadraceError(f"filters has the operator {operation!r}. Use one of {', '.join(_OPERATORS)}.")
    if not operation.endswith("in"):
        if (value := _plain(value)) is None:
            raise HeadraceError(
                f"Nothing meets the filter {term}. For nulls, use ({column!r}, 'in', [None])."
            )
        return Term(column, operation, value)
    if isinstance(value, str | bytes) or not hasattr(value, "__iter__"):
        raise HeadraceError(f"The filter {term} needs a list of values. Use {[value]}.")
    # The order of a set differs between processes, which compare their filters.
    return Term(column, operation, sorted(map(_plain, value), key=repr))


def _plain(value: Any) -> Any:
    if isinstance(value, np.datetime64 | np.timedelta64):
        value = pa.array(np.array([value]))[0]
    elif getattr(value, "nanosecond", 0):  # Arrow would cut a pandas timestamp to microseconds.
        value = pa.scalar(value, pa.timestamp("ns", pa.scalar(value).type.tz))
    if isinstance(value, pa.Scalar) and not (is_time(value.type) and value.is_valid):
        value = value.as_py()
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float | Decimal) and math.isnan(value):
        raise HeadraceError("filters cannot compare with NaN. Use ops.Dropna or ops.Filter for that.")
    return value


def _test(term: Term, dtype: pa.DataType) -> _Test:
    column, operation, value = term
    if not (is_numeric(dtype) or is_bytes(dtype) or is_time(dtype) or is_fixed_bytes(dtype)):
        raise HeadraceError(f"filters cannot use column {column!r}, which is {dtype}. Use ops.Filter.")
    values = value if operation.endswith("in") else [value]
    null_passes = operation.endswith("in") and any(each is None for each in values) == (operation == "in")
    values = [each for each in values if each is not None and dtype != pa.null()]
    operation = {"=": "in", "==": "in", "!=": "not in"}.get(operation, operation)
    try:
        if pa.types.is_integer(dtype):
            limits = np.iinfo(str(key_type(dtype)))
            operation, values = _among_integers(operation, values, limits.min, limits.max)
        elif is_decimal(dtype):
            operation, values = _among_decimals(operation, values, key_type(dtype))
        return _Test(column, operation, _constants(values, key_type(dtype)), null_passes)
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise HeadraceError(
            f"The filter {tuple(term)} does not suit column {column!r}, which is {dtype}: {error}. "
            "Give a value of the column's type."
        ) from error


def _among_integers(operation: str, values: list[Any], lowest: int, highest: int) -> tuple[str, list[int]]:
    """The same test with constants that the column's type holds."""
    if not all(isinstance(value, int | float | Decimal | Fraction) for value in values):
        raise TypeError("it needs numbers")
    if operation not in _ORDERINGS:
        return operation, [int(each) for each in values if lowest <= each <= highest and each % 1 == 0]
    (value,) = values
    if not lowest <= value <= highest:
        return "<=" if _ORDERINGS[operation](0, value) else ">", [highest]
    return operation, [math.ceil(value) if operation in ("<", ">=") else math.floor(value)]


def _among_decimals(operation: str, values: list[Any], dtype: pa.DataType) -> tuple[str, list[Decimal]]:
    """Likewise, in units of the last digit. A float stands for its shortest text, as 19.99 does."""
    unit, highest = Fraction(10) ** -dtype.scale, 10**dtype.precision - 1
    units = [each if each in (math.inf, -math.inf) else Fraction(str(each)) / unit for each in values]
    operation, units = _among_integers(operation, units, -highest, highest)
    return operation, [Decimal(f"{each}e{-dtype.scale}") for each in units]


def _constants(values: list[Any], dtype: pa.DataType) -> pa.Array:
    if is_uuid(dtype):
        ids = [UUID(bytes=each) if isinstance(each, bytes) else UUID(str(each)) for each in values]
        return pa.array([each.bytes for each in ids], dtype.storage_type).cast(dtype)
    if pa.types.is_integer(dtype) or is_decimal(dtype) or not values:
        return pa.array(values, dtype)
    if pa.types.is_floating(dtype):
        values = [float(each) if isinstance(each, Decimal) else each for each in values]
    given = pa.array(values)
    # A time may be given as text. Any other cast between kinds would hide a mistake.
    kinds = (is_time, is_bytes) if is_time(dtype) else (is_bytes,) if is_bytes(dtype) else (is_numeric,)
    if not any(is_kind(given.type) for is_kind in kinds):
        raise TypeError(f"its value is {given.type}")
    if (
        pa.types.is_timestamp(dtype)
        and is_time(given.type)
        and dtype.tz
        and not getattr(given.type, "tz", None)
    ):
        raise ValueError("its value has no time zone")
    constants = given.cast(dtype)
    if is_time(given.type) and constants.cast(given.type) != given:
        raise ValueError("the column does not hold its value exactly")
    return constants


def _malformed(found: object) -> HeadraceError:
    return HeadraceError(f"filters cannot have {found!r}. Give a list such as [('day', '<', 7)].")
