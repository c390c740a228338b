"""What ops say about infinite and huge values: an error from a fit, and a warning from a transform.

A transform only warns, because a later op such as Clip or FillMissing may deal with the result.
"""

import math
import shlex
import warnings

import pyarrow as pa
import torch

from headrace.errors import HeadraceError
from headrace.ops.base import Op
from headrace.ops.conversion import both
from headrace.ops.mixins.fusion import Fusable
from headrace.table import Column, Lists, Numbers
from headrace.table.column import Coded


def cannot_fit(op: Op, name: str) -> HeadraceError:
    return HeadraceError(
        f"{type(op).__name__} found an infinite value in column {name!r}, or one too large to compute with. "
        f"Correct or drop those rows, leave the column out (--ignore {shlex.quote(name)} on the command "
        "line), or bound it with ops.Clip first. Before LogOp, that takes Clip(min_value=0)."
    )


def stored_numbers(column: Column) -> Numbers:
    """The numbers inside any list or dictionary, with those that no row uses."""
    while isinstance(column, Lists | Coded):
        column = column.elements if isinstance(column, Lists) else column.entries
    assert isinstance(column, Numbers)
    return column


def may_hold_infinity(column: Column) -> bool:
    """A quick test in one pass. It may be true without cause, as for a value under a null."""
    values = stored_numbers(column).values
    return not math.isfinite(values.nansum(dtype=torch.float32 if values.itemsize < 4 else None))


def may_overflow(given: pa.DataType, result: pa.DataType) -> bool:
    """Whether scaling by fitted statistics can give an infinity. Integers cannot, but in float16."""
    return bool(pa.types.is_floating(given) or result == pa.float16())


def warn_of_non_finite(op: Op, name: str, result: Column, given: Column | None = None) -> None:
    """Warn if `result` is infinite or NaN anywhere but at its nulls, and at the NaN of `given`."""
    numbers = stored_numbers(result.expanded())
    counted = numbers.valid if given is None else stored_numbers(given.expanded()).present()
    wrong = both(~numbers.values.isfinite(), counted)
    assert wrong is not None
    names = op.fused_columns if isinstance(op, Fusable) and op.fused_columns else (name,)
    for each, is_wrong in zip(
        names, wrong.view(len(names), len(wrong) // len(names)).any(1).tolist(), strict=True
    ):
        if is_wrong:
            warnings.warn(
                f"{type(op).__name__} gives infinite or NaN values for column {each!r}, because its input is "
                "infinite, too large or outside the op's domain. Correct or drop those rows, or bound the "
                "input with ops.Clip first. Before LogOp, that takes Clip(min_value=0).",
                stacklevel=2,
            )
