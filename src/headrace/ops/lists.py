"""ListSlice, which cuts and pads lists."""

from dataclasses import KW_ONLY, dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from headrace.errors import HeadraceError
from headrace.kernels.gather import offsets_from_lengths, range_positions
from headrace.ops.arguments import integer, one_of, plain_number
from headrace.ops.base import Unit
from headrace.ops.conversion import as_stored, exact_in
from headrace.ops.mixins.numbers import ReadsNumbers
from headrace.schema import ColumnSchema, Schema, Tags, is_list_type
from headrace.table import Column, Flat, Lists, Numbers, Opaque, Table
from headrace.table.arrow import flat_from_arrow, to_arrow
from headrace.table.casts import cast_or_null
from headrace.table.concat import concat
from headrace.table.dtypes import is_bytes, is_fixed_bytes, is_spark_vector, is_time, is_uuid, storage_dtype

_MAX_ELEMENTS = 2**31 - 1


@dataclass(frozen=True)
class ListSlice(ReadsNumbers):
    """Python's `[start:end]` of each list. A lone n is the first n elements, and a lone -n the last n.

    `pad` fills each list with `pad_value`, on `pad_side`, to the most that the slice can hold.
    A null list stays null.

    >>> from headrace import Workflow
    >>> rows = pa.table({"items": [[1, 2, 3], [4]]})
    >>> Workflow(["items"] >> ListSlice(-2, pad=True)).transform(rows).to_pydict()
    {'items': [[2, 3], [4, 0]]}
    """

    start: int
    end: int | None = None
    pad: bool = False
    pad_value: float | str = 0
    _: KW_ONLY
    pad_side: str = "right"

    keeps_values = True

    def __post_init__(self) -> None:
        self._settle("start", integer("ListSlice's start", self.start))
        self._settle("end", None if self.end is None else integer("ListSlice's end", self.end))
        one_of("ListSlice's pad_side", self.pad_side, ("left", "right"))
        if not isinstance(self.pad_value, str):
            self._settle("pad_value", plain_number("ListSlice's pad_value", self.pad_value))
        if self.pad and self.width is None:
            raise HeadraceError(
                f"ListSlice({self.start}, {self.end}) has no length to pad to. Give it a limit."
            )

    def number_columns(self, own: Schema, others: Unit) -> Unit:
        return tuple(column.name for column in own if is_spark_vector(column.dtype))

    def describe(self, inputs: Schema, state: None) -> Schema:
        (column,) = inputs
        if self.pad or not is_list_type(column.value_dtype):
            self._require_readable(column)
        if not column.is_list:
            raise HeadraceError(
                f"ListSlice needs lists, but column {column.name!r} is {column.dtype}. Use Groupby first."
            )
        properties = {name: value for name, value in column.properties.items() if name != "value_count"}
        if self.pad:
            self._check_pad_value(column)
            properties["value_count"] = {"min": self.width, "max": self.width}
        return Schema(
            [replace(column, dtype=pa.list_(column.value_dtype), properties=properties).with_tags(Tags.LIST)]
        )

    def apply(self, inputs: Table, state: None) -> dict[str, Column]:
        ((name, lists),) = inputs.columns.items()
        if isinstance(lists, Opaque):
            return {name: self._of_nested(lists.array)}
        assert isinstance(lists, Lists)
        sliced = self._sliced(lists)
        return {name: self._padded(name, sliced, sliced.offsets.diff()) if self.pad else sliced}

    def _of_nested(self, array: pa.Array) -> Opaque:
        """Lists of lists stay in Arrow, on the host."""
        lengths = torch.tensor(pc.list_value_length(array).fill_null(0).to_numpy(), dtype=torch.int64)
        sliced = self._sliced(Lists(offsets_from_lengths(lengths), Opaque(array.flatten())))
        inner = to_arrow(sliced.elements)
        return Opaque(pa.ListArray.from_arrays(sliced.offsets.int().numpy(), inner, mask=array.is_null()))

    def _sliced(self, lists: Lists) -> Lists:
        lengths, (start, end) = lists.offsets.diff(), self._bounds
        first = _place(start, lengths)
        kept = ((lengths if end is None else _place(end, lengths)) - first).clamp_(min=0)
        offsets = offsets_from_lengths(kept)
        positions = range_positions(first.add_(lists.offsets[:-1]), offsets, int(offsets[-1]))
        return Lists(offsets, lists.elements.take(positions), lists.valid)

    @property
    def _bounds(self) -> tuple[int, int | None]:
        return (0, self.start) if self.end is None and self.start > 0 else (self.start, self.end)

    @property
    def width(self) -> int | None:
        """The most elements that the slice can hold, if there is a limit."""
        start, end = self._bounds
        if start < 0:
            return max(0, -start if end is None else end - start if end < 0 else min(-start, end))
        return None if end is None or end < 0 else max(0, end - start)

    def _check_pad_value(self, column: ColumnSchema) -> None:
        dtype, value = column.value_dtype, self.pad_value
        suits = (
            is_bytes(dtype)
            if isinstance(value, str)
            else exact_in(dtype, value) or (is_time(dtype) and value == 0)
        )
        if is_fixed_bytes(dtype):
            suits = self._fixed_padding(dtype).null_count == 0
        if not suits and not pa.types.is_null(dtype):
            raise HeadraceError(
                f"ListSlice cannot pad column {column.name!r}, which is {column.dtype}, with {value!r}. "
                "Give a pad_value that its type holds."
            )

    def _padded(self, name: str, lists: Lists, lengths: Tensor) -> Lists:
        widths = torch.full_like(lengths, self.width or 0)
        offsets = offsets_from_lengths(widths if lists.valid is None else widths.mul_(lists.valid))
        size, count = int(offsets[-1]), len(lists.elements)
        if size > _MAX_ELEMENTS:
            raise HeadraceError(
                f"Padding column {name!r} to {self.width} gives a chunk over 2^31 values. Lower memory_limit."
            )
        starts = offsets[1:] - lengths if self.pad_side == "left" else offsets[:-1]
        # Every place reads the padding, which follows the elements, until an element claims it.
        sources = torch.full((size,), count, dtype=torch.int32, device=lists.device)
        sources[range_positions(starts, lists.offsets, count)] = torch.arange(
            count, dtype=torch.int32, device=lists.device
        )
        return Lists(
            offsets, concat([lists.elements, self._padding(lists.device)]).take(sources), lists.valid
        )

    def _fixed_padding(self, dtype: pa.DataType) -> pa.Array:
        """Null if the type does not hold `pad_value`. For UUIDs, 0 is the one of all zeros."""
        return cast_or_null(
            pa.array([bytes(16) if is_uuid(dtype) and self.pad_value == 0 else self.pad_value]), dtype
        )

    def _padding(self, device: torch.device) -> Flat:
        (dtype,) = self.binding.dtypes
        if pa.types.is_null(dtype):
            return flat_from_arrow(pa.nulls(1), device)
        if is_fixed_bytes(dtype):
            return flat_from_arrow(self._fixed_padding(dtype), device)
        if isinstance(self.pad_value, str):
            return flat_from_arrow(pa.array([self.pad_value]), device)
        return Numbers(
            dtype,
            torch.full((1,), as_stored(dtype, self.pad_value), dtype=storage_dtype(dtype), device=device),
        )


def _place(index: int, lengths: Tensor) -> Tensor:
    return (lengths + index).clamp_(min=0) if index < 0 else lengths.clamp(max=index)
