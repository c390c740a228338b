"""The Batch: the named tensors of one training step.

Cutting a batch as forty tensors costs more than the GPU takes to make it. So flat columns of one type
and role lie side by side in a block, a batch is a range of the blocks, and a column's view is made
only when it is asked for.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.errors import HeadraceError, unknown_column
from headrace.loader.conversions import to_cupy, to_jax, to_merlin, to_numpy, to_torchrec
from headrace.loader.ragged import Ragged, concat_ragged
from headrace.schema import Schema


@dataclass(frozen=True, eq=False)
class BlockLayout:
    """Where each column of a batch is stored.

    `places` gives each name its block and its row there, or None if it is not in a block.
    """

    schema: Schema
    places: dict[str, tuple[int, int] | None]
    _runs: dict[tuple[str, ...], tuple[int, int] | None] = field(default_factory=dict)

    def run_of(self, names: tuple[str, ...]) -> tuple[int, int] | None:
        """The place of the first name, if the others follow it in one block."""
        if names not in self._runs:
            first = self.places.get(names[0]) if names else None
            follow = first and all(
                self.places.get(name) == (first[0], first[1] + index) for index, name in enumerate(names)
            )
            self._runs[names] = first if follow else None
        return self._runs[names]


class Batch(Mapping[str, Any]):
    """The rows of one step, as a mapping from a column's name to a tensor, or for a list to a `Ragged`.

    The tensors are views of the loader's window, which lives as long as any of them. Clone what you keep.

    >>> batch = Batch({"age": torch.tensor([31.0, 45.0]), "price": torch.tensor([9.5, 2.0])})
    >>> batch
    Batch(2 rows: age, price)
    >>> batch.stack(["age", "price"]).tolist()
    [[31.0, 9.5], [45.0, 2.0]]
    >>> batch.slice(1, 2)["price"]
    tensor([2.])
    """

    __slots__ = ("_blocks", "_host_offsets", "_layout", "_loose", "_start", "num_rows")

    _blocks: Sequence[Tensor]
    _host_offsets: Mapping[str, NDArray[np.integer]]
    _layout: BlockLayout
    _loose: Mapping[str, Tensor | Ragged]
    _start: int
    num_rows: int

    def __init__(self, columns: Mapping[str, Tensor | Ragged], *, schema: Schema | None = None) -> None:
        self._blocks, self._start, self._host_offsets = (), 0, {}
        self._layout, self._loose = BlockLayout(schema or Schema(), dict.fromkeys(columns)), dict(columns)
        self.num_rows = _rows_of(next(iter(columns.values()), ()))
        _check_lengths(columns, self.num_rows)

    @classmethod
    def _of_blocks(
        cls,
        layout: BlockLayout,
        blocks: Sequence[Tensor],
        loose: Mapping[str, Tensor | Ragged],
        rows: range,
        host_offsets: Mapping[str, NDArray[np.integer]],
    ) -> Batch:
        """Blocks are contiguous [columns, rows]; `host_offsets` let `slice` cut lists at once."""
        batch = cls.__new__(cls)
        batch._layout, batch._blocks, batch._loose, batch._host_offsets = layout, blocks, loose, host_offsets
        batch._start, batch.num_rows = rows.start, len(rows)
        return batch

    @property
    def schema(self) -> Schema:
        """The loaded columns with their tags. It does not list those that a transform added."""
        return self._layout.schema

    def __getitem__(self, name: str) -> Any:
        place = self._layout.places.get(name)
        if place is not None:
            block = self._blocks[place[0]]
            return block.as_strided((self.num_rows,), (1,), place[1] * block.shape[1] + self._start)
        if name not in self._loose:
            raise _MissingColumnError(str(unknown_column(name, self, "the batch")))
        return self._loose[name]

    def __contains__(self, name: object) -> bool:
        return name in self._layout.places

    def __iter__(self) -> Iterator[str]:
        return iter(self._layout.places)

    def __len__(self) -> int:
        return len(self._layout.places)

    def __repr__(self) -> str:
        return f"Batch({self.num_rows} rows: {', '.join(self)})"

    def stack(self, names: Sequence[str]) -> Tensor:
        """Flat columns as [rows, len(names)].

        Neighbouring columns of one type and role cost nothing: the result is a view, and not contiguous.
        """
        if run := self._layout.run_of(tuple(names)):
            block = self._blocks[run[0]]
            length = block.shape[1]
            return block.as_strided((self.num_rows, len(names)), (1, length), run[1] * length + self._start)
        columns = [self[name] for name in names]
        for name, column in zip(names, columns, strict=True):
            if not isinstance(column, Tensor) or column.dim() != 1:
                raise HeadraceError(
                    f"Column {name!r} is a list, so it cannot be stacked. Use batch[{name!r}]."
                )
        if not columns:
            return torch.empty(
                (self.num_rows, 0), device=next((each.device for each in self._tensors()), None)
            )
        return torch.stack(columns, 1)

    def slice(self, start: int, stop: int) -> Batch:
        rows = range(self._start, self._start + self.num_rows)[start:stop]
        if not self._loose:
            return Batch._of_blocks(self._layout, self._blocks, self._loose, rows, self._host_offsets)
        start, stop = rows.start - self._start, rows.start - self._start + len(rows)
        loose = {name: self._sliced(name, start, stop) for name in self._loose}
        return Batch._of_blocks(self._layout, self._blocks, loose, rows, {})

    def with_columns(self, columns: Mapping[str, Tensor | Ragged], *, schema: Schema | None = None) -> Batch:
        """A batch in which these columns are added or replaced."""
        _check_lengths(columns, self.num_rows)
        layout = BlockLayout(schema or self.schema, self._layout.places | dict.fromkeys(columns))
        rows = range(self._start, self._start + self.num_rows)
        return Batch._of_blocks(layout, self._blocks, {**self._loose, **columns}, rows, {})

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Batch:
        is_settled = isinstance(device, torch.device) and device.type == "cuda" and device.index is not None
        target = device if is_settled else torch.empty(0, device=device).device
        if all(tensor.device == target for tensor in self._tensors()):
            return self
        # A block must start its storage, even one that is on the device already.
        blocks = [
            block.contiguous().to(device, non_blocking=non_blocking, copy=True)
            for block in self._own_blocks()
        ]
        loose = {name: column.to(device, non_blocking=non_blocking) for name, column in self._loose.items()}
        return Batch._of_blocks(self._layout, blocks, loose, range(self.num_rows), {})

    def record_stream(self, stream: torch.Stream) -> None:
        """Keep the batch's memory from being reused until `stream` has done what is queued on it."""
        for tensor in self._tensors():
            if tensor.is_cuda:
                tensor.record_stream(stream)

    def to_merlin(self) -> tuple[dict[str, Tensor], Any]:
        """Merlin's `(features, labels)`. A ragged column is `<name>__values` and `<name>__offsets`."""
        return to_merlin(self, self.schema)

    def to_torchrec(self) -> Any:
        """TorchRec's Batch, from the columns tagged continuous, categorical and target."""
        return to_torchrec(self)

    def to_numpy(self) -> dict[str, Any]:
        """Arrays by name. A ragged column is a named tuple of `values` and `offsets`."""
        return to_numpy(self.to("cpu"))

    def to_cupy(self) -> dict[str, Any]:
        """Like `to_numpy`, sharing the batch's GPU memory."""
        return to_cupy(self)

    def to_jax(self) -> dict[str, Any]:
        """Like `to_numpy`, on the batch's device."""
        return to_jax(self)

    def __reduce__(self) -> tuple[Any, ...]:
        # Without this, pickling or copying a batch would take its whole window along.
        blocks = [block.clone(memory_format=torch.contiguous_format) for block in self._own_blocks()]
        loose = {
            name: Ragged(each.values.clone(), each.offsets) if isinstance(each, Ragged) else each.clone()
            for name, each in self._loose.items()
        }
        return Batch._of_blocks, (self._layout, blocks, loose, range(self.num_rows), {})

    @classmethod
    def _concat(cls, parts: Sequence[Batch]) -> Batch:
        """The parts must come from one loader."""
        blocks = [
            torch.cat(pieces, 1) for pieces in zip(*(part._own_blocks() for part in parts), strict=True)
        ]
        loose: dict[str, Tensor | Ragged] = {}
        for name, first in parts[0]._loose.items():
            pieces = [part[name] for part in parts]
            loose[name] = concat_ragged(pieces) if isinstance(first, Ragged) else torch.cat(pieces)
        return cls._of_blocks(
            parts[0]._layout, blocks, loose, range(sum(part.num_rows for part in parts)), {}
        )

    def _pieces(self) -> tuple[BlockLayout, list[Tensor], Mapping[str, Tensor | Ragged]]:
        """The layout, this batch's rows of each block, and the columns that are in no block."""
        return self._layout, self._own_blocks(), self._loose

    def _own_blocks(self) -> list[Tensor]:
        return [block.narrow(1, self._start, self.num_rows) for block in self._blocks]

    def _tensors(self) -> Iterator[Tensor]:
        yield from self._blocks
        for column in self._loose.values():
            yield from (column.values, column.offsets) if isinstance(column, Ragged) else (column,)

    def _sliced(self, name: str, start: int, stop: int) -> Tensor | Ragged:
        column = self._loose[name]
        if isinstance(column, Tensor):
            return column[start:stop]
        offsets = self._host_offsets.get(name, column.offsets)
        first, last = int(offsets[start]), int(offsets[stop])
        return Ragged(column.values[first:last], column.offsets[start : stop + 1] - first)


class _MissingColumnError(HeadraceError, KeyError):
    """Also a KeyError, which `Mapping.get` relies on."""

    __str__ = Exception.__str__


def _rows_of(column: Sized) -> int:
    """`len` of a tensor would fix the number of rows in an exported model."""
    return column.shape[0] if isinstance(column, Tensor) else len(column)


def _check_lengths(columns: Mapping[str, Tensor | Ragged], rows: int) -> None:
    for name, column in columns.items():
        if _rows_of(column) != rows:
            raise HeadraceError(f"Column {name!r} has {len(column)} rows, but the batch has {rows}.")
