"""Column expressions: a tree of operations that is built with Python's operators and saved as JSON."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from numbers import Integral, Real
from typing import Any, TypeAlias
from uuid import UUID

import numpy as np

from headrace.errors import HeadraceError
from headrace.schema import as_dtype, dtype_to_json

Literal: TypeAlias = bool | int | float | str
Operand: TypeAlias = "Expression | Literal | date"


def col(name: str) -> Expression:
    """A column, for use in `ops.Filter` and `ops.Derive`.

    >>> (col("price") * 2 > 5).columns
    ('price',)
    """
    if not isinstance(name, str):
        raise HeadraceError(f"hr.col needs a column's name, not {name!r}.")
    return Expression("col", (), name)


def _operator(symbol: str, *, reflected: bool = False) -> Callable[[Expression, Operand], Expression]:
    def build(self: Expression, other: Operand) -> Expression:
        operand = other if isinstance(other, Expression) else _literal(other)
        return Expression(symbol, (operand, self) if reflected else (self, operand))

    return build


def _method(name: str) -> Callable[[Expression], Expression]:
    return lambda self: Expression(name, (self,))


@dataclass(frozen=True, eq=False)
class Expression:
    """A node of an expression tree: an `operation` on `operands`.

    `setting` is a column's name, a cast's type or the values of `is_in`.
    """

    operation: str
    operands: tuple[Expression | Literal, ...] = ()
    setting: Any = None

    # NumPy's numbers then leave the operator to this class.
    __array_ufunc__ = None

    __add__, __radd__ = _operator("+"), _operator("+", reflected=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", reflected=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", reflected=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("//"), _operator("//", reflected=True)
    __mod__, __rmod__ = _operator("%"), _operator("%", reflected=True)
    __pow__, __rpow__ = _operator("**"), _operator("**", reflected=True)
    __and__, __rand__ = _operator("&"), _operator("&", reflected=True)
    __or__, __ror__ = _operator("|"), _operator("|", reflected=True)
    __lt__, __le__, __gt__, __ge__ = _operator("<"), _operator("<="), _operator(">"), _operator(">=")
    __eq__, __ne__ = _operator("=="), _operator("!=")  # type: ignore[assignment]
    __invert__, __abs__ = _method("not"), _method("abs")

    abs, sin, cos, len = _method("abs"), _method("sin"), _method("cos"), _method("len")
    is_null, fill_null = _method("is_null"), _operator("fill_null")
    year, month, day, day_of_year = _method("year"), _method("month"), _method("day"), _method("day_of_year")
    weekday, hour, minute, second = _method("weekday"), _method("hour"), _method("minute"), _method("second")

    def __neg__(self) -> Expression:
        return 0 - self

    def __bool__(self) -> bool:
        raise HeadraceError(
            f"The expression {self} is not true or false by itself. Use &, | and ~ in place of and, or and "
            "not, with each comparison in brackets: (a > 0) & (a < 9)."
        )

    def is_not_null(self) -> Expression:
        return ~self.is_null()

    def is_in(self, values: Iterable[Literal | date]) -> Expression:
        if isinstance(values, str | Expression) or not isinstance(values, Iterable):
            raise HeadraceError(f"is_in needs a list of values, not {values!r}.")
        literals = [_literal(value) for value in values]
        # A set has another order in every process.
        return Expression("is_in", (self,), sorted(literals, key=repr))

    def cast(self, dtype: Any) -> Expression:
        return Expression("cast", (self,), dtype_to_json(as_dtype(dtype, "An expression's cast")))

    @property
    def columns(self) -> tuple[str, ...]:
        own = [self.setting] if self.operation == "col" else []
        inner = [name for each in self.operands if isinstance(each, Expression) for name in each.columns]
        return tuple(dict.fromkeys(own + inner))

    def __repr__(self) -> str:
        if self.operation == "col":
            return f"col({self.setting!r})"
        first, *others = map(repr, self.operands)
        if self.operation == "not":
            return f"(~{first})"
        if not self.operation.isidentifier():
            return f"({first} {self.operation} {others[0]})"
        return (
            f"{first}.{self.operation}({', '.join(others) if self.setting is None else repr(self.setting)})"
        )

    def to_json(self) -> dict[str, Any]:
        operands = [each.to_json() if isinstance(each, Expression) else each for each in self.operands]
        return {"operation": self.operation, "operands": operands, "setting": self.setting}

    @staticmethod
    def from_json(saved: dict[str, Any]) -> Expression:
        operands = (
            Expression.from_json(each) if isinstance(each, dict) else each for each in saved["operands"]
        )
        return Expression(saved["operation"], tuple(operands), saved["setting"])


def _literal(value: object) -> Literal:
    """A constant as JSON holds it. A time becomes ISO text, which is later read in its column's type."""
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, Integral) and -(2**63) <= int(value) < 2**64:
        return int(value)
    if isinstance(value, Real) and not math.isnan(value):
        return float(value)
    if isinstance(value, Decimal) and value.is_finite():
        # As text, it is read exactly in the type of a decimal column.
        return float(value) if Decimal(repr(float(value))) == value and abs(value) < 2**53 else f"{value:f}"
    if isinstance(value, str | date | UUID):
        return value.isoformat() if isinstance(value, date) else str(value)
    raise HeadraceError(
        f"An expression cannot use {value!r}. Give a number, text, a date or another expression; "
        "for missing values there is .is_null()."
    )
