"""Columns of tensors, in five forms. They nest as `Lists(Coded(Numbers or Strings))`; `Opaque` stands alone.

Columns are immutable and may share tensors. `valid` is None when nothing is null, and what lies under
a null is unspecified. Most ops need only `map_values` and `weighted_values`, which hide the nesting.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import pyarrow as pa
import torch
from torch import Tensor

from headrace.kernels import hashing
from headrace.kernels.gather import gather_ranges, offsets_from_lengths, range_positions
from headrace.runtime.device import CPU


class Column(ABC):
    """The values of one column for some rows, on one device."""

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def device(self) -> torch.device: ...

    @property
    @abstractmethod
    def nbytes(self) -> int: ...

    @abstractmethod
    def take(self, rows: Tensor) -> Self:
        """The given int32 or int64 rows, in that order."""

    @abstractmethod
    def slice(self, start: int, stop: int) -> Self: ...

    @abstractmethod
    def map_values(self, function: Callable[[Flat], Flat]) -> Column:
        """Apply a function of single values to a list's elements, or once to a dictionary's entries.

        It may be shown entries that no row uses.
        """

    @abstractmethod
    def weighted_values(self) -> tuple[Flat, Tensor | None]:
        """The values, which may repeat, and how often each occurs (int64, maybe 0; None for once)."""

    def expanded(self) -> Column:
        """The same values without a dictionary."""
        return self


class Flat(Column):
    """A column with one stored value for each row."""

    dtype: pa.DataType
    valid: Tensor | None

    def map_values(self, function: Callable[[Flat], Flat]) -> Flat:
        return function(self)

    def weighted_values(self) -> tuple[Flat, None]:
        return self, None

    def present(self) -> Tensor | None:
        """Which values are neither null nor NaN, or None if all are."""
        return self.valid


@dataclass(eq=False)
class Numbers(Flat):
    """A column of booleans, integers, floats or times, stored as `dtypes.storage_dtype` says."""

    dtype: pa.DataType
    values: Tensor
    valid: Tensor | None = None

    def __len__(self) -> int:
        return self.values.shape[0]

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def nbytes(self) -> int:
        return _nbytes(self.values, self.valid)

    def take(self, rows: Tensor) -> Numbers:
        return Numbers(self.dtype, self.values.index_select(0, rows), _take(self.valid, rows))

    def slice(self, start: int, stop: int) -> Numbers:
        return Numbers(self.dtype, self.values[start:stop], _slice(self.valid, start, stop))

    def present(self) -> Tensor | None:
        if not self.values.is_floating_point():
            return self.valid
        is_number = self.values == self.values
        return is_number if self.valid is None else is_number & self.valid

    def as_float64(self) -> Tensor:
        floats = self.values.to(torch.float64)
        return torch.where(floats < 0, floats + 2.0**64, floats) if self.dtype == pa.uint64() else floats


@dataclass(eq=False)
class Strings(Flat):
    """A column of text or bytes. Row i is `data[offsets[i]:offsets[i + 1]]`.

    Offsets are int64 and need not start at 0. Decimals and UUIDs are held so too, in bytes that compare and
    sort as their values do. All their rows, even the null ones, have the same length.
    """

    dtype: pa.DataType
    data: Tensor
    offsets: Tensor
    valid: Tensor | None = None

    def __len__(self) -> int:
        return self.offsets.shape[0] - 1

    @property
    def device(self) -> torch.device:
        return self.offsets.device

    @property
    def nbytes(self) -> int:
        return _nbytes(self.data, self.offsets, self.valid)

    def take(self, rows: Tensor) -> Strings:
        starts, offsets, size = _take_ranges(self.offsets, rows)
        data = gather_ranges(self.data, starts, offsets, size)
        return Strings(self.dtype, data, offsets, _take(self.valid, rows))

    def slice(self, start: int, stop: int) -> Strings:
        return Strings(self.dtype, self.data, self.offsets[start : stop + 1], _slice(self.valid, start, stop))

    def trimmed(self) -> Strings:
        """The same strings with offsets from 0, and no bytes but their own."""
        first, last = torch.stack([self.offsets[0], self.offsets[-1]]).tolist()
        offsets = self.offsets - first if first else self.offsets
        return Strings(self.dtype, self.data[first:last], offsets, self.valid)


@dataclass(eq=False)
class Coded(Column):
    """A dictionary-encoded column. Row i is `entries[codes[i]]`, with int32 codes.

    Entries may be null, repeated or unused. Parquet stores most columns so, and keeping that form lets
    ops work once per entry, not once per row.
    """

    codes: Tensor
    entries: Flat

    def __len__(self) -> int:
        return self.codes.shape[0]

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.entries.nbytes

    def take(self, rows: Tensor) -> Coded:
        return Coded(self.codes.index_select(0, rows), self.entries)

    def slice(self, start: int, stop: int) -> Coded:
        return Coded(self.codes[start:stop], self.entries)

    def map_values(self, function: Callable[[Flat], Flat]) -> Column:
        return Coded(self.codes, function(self.entries))

    def weighted_values(self) -> tuple[Flat, Tensor]:
        return self.entries, hashing.histogram(self.codes, len(self.entries))

    def expanded(self) -> Flat:
        return self.entries.take(self.codes)


@dataclass(eq=False)
class Lists(Column):
    """A column of lists. Row i is `elements[offsets[i]:offsets[i + 1]]`.

    The int64 offsets run from 0 to `len(elements)`, and a null list has no elements.
    """

    offsets: Tensor
    elements: Column
    valid: Tensor | None = None

    def __len__(self) -> int:
        return self.offsets.shape[0] - 1

    @property
    def device(self) -> torch.device:
        return self.offsets.device

    @property
    def nbytes(self) -> int:
        return _nbytes(self.offsets, self.valid) + self.elements.nbytes

    def take(self, rows: Tensor) -> Lists:
        starts, offsets, size = _take_ranges(self.offsets, rows)
        elements = self.elements.take(range_positions(starts, offsets, size))
        return Lists(offsets, elements, _take(self.valid, rows))

    def slice(self, start: int, stop: int) -> Lists:
        first, last = torch.stack([self.offsets[start], self.offsets[stop]]).tolist()
        offsets = self.offsets[start : stop + 1] - first
        return Lists(offsets, self.elements.slice(first, last), _slice(self.valid, start, stop))

    def map_values(self, function: Callable[[Flat], Flat]) -> Lists:
        return Lists(self.offsets, self.elements.map_values(function), self.valid)

    def weighted_values(self) -> tuple[Flat, Tensor | None]:
        return self.elements.weighted_values()

    def expanded(self) -> Lists:
        return Lists(self.offsets, self.elements.expanded(), self.valid)


@dataclass(eq=False)
class Opaque(Column):
    """A column of a type that is not held in tensors, such as a struct. It stays in Arrow, on the host."""

    array: pa.Array

    def __len__(self) -> int:
        return len(self.array)

    @property
    def device(self) -> torch.device:
        return CPU

    @property
    def nbytes(self) -> int:
        return int(self.array.nbytes)

    def take(self, rows: Tensor) -> Opaque:
        return Opaque(self.array.take(rows.cpu().numpy()))

    def slice(self, start: int, stop: int) -> Opaque:
        return Opaque(self.array[start:stop])

    def map_values(self, function: Callable[[Flat], Flat]) -> Column:
        raise TypeError(f"ops cannot read {self.array.type}")

    def weighted_values(self) -> tuple[Flat, Tensor | None]:
        raise TypeError(f"ops cannot read {self.array.type}")


def _take_ranges(offsets: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, int]:
    starts = offsets.index_select(0, rows)
    taken = offsets_from_lengths(offsets[1:].index_select(0, rows).sub_(starts))
    return starts, taken, int(taken[-1])


def _take(valid: Tensor | None, rows: Tensor) -> Tensor | None:
    return None if valid is None else valid.index_select(0, rows)


def _slice(valid: Tensor | None, start: int, stop: int) -> Tensor | None:
    return None if valid is None else valid[start:stop]


def _nbytes(*tensors: Tensor | None) -> int:
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)
