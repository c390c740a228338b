"""Keys that the user gives, in a joined table or a vocabulary, whose type is not that of the data."""

import warnings

import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from headrace.errors import HeadraceError
from headrace.ops.conversion import numbers_of
from headrace.schema import ColumnSchema
from headrace.table import Column, Numbers

_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def check_precision(column: ColumnSchema, keys: pa.ChunkedArray, holder: str) -> None:
    """Refuse keys that no value of a float column can equal, or warn if that holds only for some of them.

    0.1 is another number in float32 than in float64, and float32 rounds integers above 2^24.
    """
    dtype, is_float = column.value_dtype, pa.types.is_floating(keys.type)
    if (
        not pa.types.is_floating(dtype)
        or dtype == keys.type
        or not (is_float or pa.types.is_integer(keys.type))
    ):
        return
    keys = keys.filter(pc.invert(keys.is_null(nan_is_null=True)))
    is_wider = is_float and dtype.bit_width > keys.type.bit_width
    if is_wider:
        # The column holds the number as it was written, which the narrower key has rounded.
        differs = pc.not_equal(keys.cast(pa.string()).cast(pa.float64()), keys.cast(pa.float64()))
    else:
        rounded = keys.cast(pa.float64(), safe=False).cast(dtype).cast(pa.float64())
        differs = pc.not_equal(rounded.cast(keys.type, safe=False), keys)
    missed = keys.filter(differs)
    if len(missed):
        message = (
            f"Column {column.name!r} is {column.dtype}, but the keys of {holder} are {keys.type}. "
            f"{len(missed):,} of the {len(keys):,} keys, such as {missed[0]}, are rounded differently in the "
            "two types and will not match. Give both one type with Dataset(..., dtypes=...)."
        )
        if len(missed) == len(keys) and not is_wider:
            raise HeadraceError(message)
        warnings.warn(message, stacklevel=2)


def differ_only_in_unit(left: pa.DataType, right: pa.DataType) -> bool:
    """Whether both are durations, or timestamps that both have or both lack a time zone."""
    if left == right or left.id != right.id:
        return False
    return bool(
        pa.types.is_duration(left) or (pa.types.is_timestamp(left) and bool(left.tz) == bool(right.tz))
    )


def in_unit_of(dtype: pa.DataType, column: Column) -> tuple[Numbers, Tensor]:
    """The times in `dtype`, and which of them it holds exactly. A null counts as exact."""
    times = numbers_of(column)
    given, wanted = _PER_SECOND[times.dtype.unit], _PER_SECOND[dtype.unit]
    if given > wanted:
        values, exact = times.values // (given // wanted), times.values % (given // wanted) == 0
    else:
        limit = torch.iinfo(torch.int64).max // (wanted // given)
        values, exact = times.values * (wanted // given), times.values.clamp(-limit, limit) == times.values
    return Numbers(dtype, values, times.valid), exact if times.valid is None else exact | ~times.valid
