"""AsVector, which turns lists of numbers into vectors that a model can read."""

from dataclasses import dataclass, replace

import pyarrow as pa
import torch

from headrace.errors import HeadraceError, whole_number
from headrace.ops.conversion import numbers_of
from headrace.ops.mixins.numbers import ReadsNumbers
from headrace.schema import Schema, Tags
from headrace.table import Column, Lists, Numbers, Table


@dataclass(frozen=True)
class AsVector(ReadsNumbers):
    """Lists of `length` numbers as float32 vectors of that fixed length, tagged "continuous".

    A null or empty list becomes a vector of NaN, which the ranking models read as missing. A list of any
    other length is an error, and so is a number that is infinite in float32.

    >>> from headrace import Workflow
    >>> rows = pa.table({"picture": [[0.5, 2.0], None]})
    >>> Workflow(["picture"] >> AsVector(2)).transform(rows).to_pydict()
    {'picture': [[0.5, 2.0], [nan, nan]]}
    """

    length: int

    def __post_init__(self) -> None:
        self._settle("length", whole_number("AsVector's length", self.length, minimum=1))

    def describe(self, inputs: Schema, state: None) -> Schema:
        (column,) = inputs
        if not pa.types.is_null(column.dtype):
            self._require_numbers(column)
            if not column.is_list:
                raise HeadraceError(
                    f"AsVector needs lists, but column {column.name!r} is {column.dtype}. For single "
                    "numbers, use Normalize."
                )
        properties = {name: value for name, value in column.properties.items() if name != "value_count"}
        vectors = replace(column, dtype=pa.list_(pa.float32(), self.length), properties=properties)
        return Schema([vectors.as_continuous(pa.float32()).with_tags(Tags.EMBEDDING)])

    def apply(self, inputs: Table, state: None) -> dict[str, Column]:
        ((name, lists),) = inputs.columns.items()
        vectors = torch.full((len(lists), self.length), torch.nan, dtype=torch.float32, device=inputs.device)
        if isinstance(lists, Lists):
            lengths, numbers = lists.offsets.diff(), numbers_of(lists.elements)
            values = numbers.as_float64().float()
            values = values if numbers.valid is None else values.where(numbers.valid, torch.nan)
            is_wrong = (lengths != self.length) & (lengths != 0)
            if is_wrong.any() | values.isinf().any():
                found = f"a list of {int(lengths[is_wrong][0])}" if is_wrong.any() else "an infinite number"
                raise HeadraceError(
                    f"Column {name!r} must hold vectors of {self.length} finite numbers, but it has {found}. "
                    "Mend such rows, or make them null."
                )
            vectors.masked_scatter_((lengths != 0).unsqueeze(1), values)
        offsets = torch.arange(len(lists) + 1, device=inputs.device) * self.length
        return {name: Lists(offsets, Numbers(pa.float32(), vectors.flatten()))}
