"""A record batch of many columns and few rows, which is read without a Python object for each column."""

import ctypes
from collections.abc import Container, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from headrace.kernels.cpu.c_data import stack_numbers, stack_strings
from headrace.table.column import Flat, Numbers, Strings

_NUMBERS = {pa.type_for_alias(name).id: np.dtype(name) for name in ("int32", "int64", "float32", "float64")}
_OFFSET_WIDTHS = {pa.string().id: 4, pa.large_string().id: 8}


class _ArrowArray(ctypes.Structure):
    """The struct of Arrow's C data interface. Whoever has one filled must call its `release`."""

    _fields_ = (
        ("contents", ctypes.c_int64 * 8),
        ("release", ctypes.PYFUNCTYPE(None, ctypes.c_void_p)),
        ("private_data", ctypes.c_void_p),
    )

    def __del__(self) -> None:
        if self.release:
            self.release(ctypes.addressof(self))


class BatchLayout:
    """Where the `wanted` columns lie in the batches of one schema."""

    def __init__(self, schema: pa.Schema, wanted: Container[str]) -> None:
        self.schema = schema
        self.places = {name: place for place, name in enumerate(schema.names) if name in wanted}
        self.names = tuple(self.places)
        self.types = tuple(schema.field(place).type for place in self.places.values())
        self._stacks: dict[tuple[str, ...], tuple[NDArray[np.int64], pa.DataType | None]] = {}

    def stack_of(self, names: tuple[str, ...]) -> tuple[NDArray[np.int64], pa.DataType | None]:
        """The places of these columns, and their type if they have one in common."""
        if names not in self._stacks:
            places = [self.places[name] for name in names]
            first, *others = (self.schema.field(place).type for place in places)
            is_shared = all(each == first for each in others)
            self._stacks[names] = np.array(places, np.int64), first if is_shared else None
        return self._stacks[names]


class WideBatch(Mapping[str, pa.Array]):
    """The columns that `layout` wants of a batch, which has its schema and at least one row."""

    def __init__(self, batch: pa.RecordBatch, layout: BatchLayout) -> None:
        self._batch, self._layout = batch, layout
        self._exported = _ArrowArray()
        self._address = ctypes.addressof(self._exported)
        # `__arrow_c_array__` would export the schema too, which takes longer than the rest.
        batch._export_to_c(self._address)

    def __getitem__(self, name: str) -> pa.Array:
        return self._batch.column(self._layout.places[name])

    def __contains__(self, name: object) -> bool:
        return name in self._layout.places

    def __iter__(self) -> Iterator[str]:
        return iter(self._layout.names)

    def __len__(self) -> int:
        return len(self._layout.names)

    def stacked(self, names: Sequence[str]) -> Flat | None:
        """These columns end to end, on the CPU. None unless all are plain numbers or text of one type."""
        places, dtype = self._layout.stack_of(tuple(names))
        if dtype is None:
            return None
        rows = self._batch.num_rows
        valid = np.empty(rows * len(names), np.bool_)
        read = valid, self._address, places, rows
        if (stored := _NUMBERS.get(dtype.id)) is not None:
            values = np.empty(len(valid), stored)
            has_nulls = stack_numbers(values.view(np.uint8), *read, stored.itemsize)
            return Numbers(dtype, torch.from_numpy(values), torch.from_numpy(valid) if has_nulls else None)
        if dtype.id not in _OFFSET_WIDTHS:
            return None
        offsets = np.empty(len(valid) + 1, np.int64)
        data, has_nulls = stack_strings(offsets, *read, _OFFSET_WIDTHS[dtype.id])
        mask = torch.from_numpy(valid) if has_nulls else None
        return Strings(dtype, torch.from_numpy(data), torch.from_numpy(offsets), mask)
