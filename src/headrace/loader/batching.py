"""The Batcher, which turns a Table into a Batch with one gather for each block of columns."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.errors import HeadraceError
from headrace.kernels.buffers import download, empty
from headrace.kernels.gather import Values, gather_block, host_gather
from headrace.loader.batch import Batch, BlockLayout
from headrace.loader.ragged import Ragged
from headrace.runtime.threads import spread
from headrace.schema import ColumnSchema, Schema, Tags
from headrace.table import Coded, Column, Flat, Lists, Numbers, Table
from headrace.table.dtypes import is_bytes, is_fixed_bytes, is_opaque, storage_dtype
from headrace.table.numbers import as_numbers, number_schema

_VALUES_IN_CACHE = 1 << 22


class Batcher:
    """Makes batches with the columns of `schema`, and refuses a schema that tensors cannot hold.

    A GPU's batch has its lists' offsets on the host too. If it `is_brief`, they are in pinned memory, whose
    pool stays at one size, while malloc's swings by several chunks' worth.
    """

    def __init__(self, schema: Schema, *, is_brief: bool = False) -> None:
        self._converted = {each.name for each in schema if number_schema(each) is not each}
        schema = Schema(map(number_schema, schema))
        blocks: dict[Any, list[str]] = {}
        for column in schema:
            _check_type(column)
            if not column.is_list:
                # Labels get a block of their own, so that keeping them does not keep the features.
                role = (storage_dtype(column.dtype), column.dtype == pa.uint64(), column.tags & set(Tags))
                blocks.setdefault(role, []).append(column.name)
        self._schema, self._blocks, self._is_brief = schema, list(blocks.values()), is_brief
        places = {
            name: (block, row) for block, names in enumerate(self._blocks) for row, name in enumerate(names)
        }
        self._layout = BlockLayout(schema, {name: places.get(name) for name in schema.names})

    def batch(self, table: Table, rows: Tensor | None = None) -> Batch:
        """The int32 `rows`, or all. The batch shares no memory with the table."""
        table = self._with_numbers(table) if self._converted else table
        if rows is None:
            rows = torch.arange(table.num_rows, dtype=torch.int32, device=table.device)
        blocks = [
            gather_block([_values(name, table[name]) for name in names], rows) for names in self._blocks
        ]
        lists = {
            each.name: _list_column(each, table[each.name].take(rows))
            for each in self._schema
            if each.is_list
        }
        return self._assembled(blocks, lists, len(rows))

    def batch_by_columns(self, read: Callable[[Sequence[str]], Table], rows: Tensor, size: int) -> Batch:
        """The same on the CPU, reading a few columns of `size` rows at a time, so they stay in the cache."""
        at_once = max(1, _VALUES_IN_CACHE // size)
        gather = host_gather(rows, size, sum(map(len, self._blocks)))
        blocks = [
            empty((len(names), len(rows)), self._storage_of(names), rows.device) for names in self._blocks
        ]
        lists: dict[str, Tensor | Ragged] = {}

        def fill(names: Sequence[str]) -> None:
            table = self._with_numbers(read(names)) if self._converted else read(names)
            for name in names:
                if place := self._layout.places[name]:
                    gather(blocks[place[0]][place[1]], _values(name, table[name]))
                else:
                    lists[name] = _list_column(self._schema[name], table[name].take(rows))

        names = self._schema.names
        spread(fill, [names[first : first + at_once] for first in range(0, len(names), at_once)])
        return self._assembled(blocks, lists, len(rows))

    def empty(self, device: torch.device) -> Batch:
        return self.batch(Table.from_arrow(self._schema.to_arrow().empty_table(), device))

    def _with_numbers(self, table: Table) -> Table:
        names = self._converted.intersection(table.columns)
        numbers = {name: as_numbers(table[name], name, table.device) for name in names}
        return Table(table.columns | numbers, table.num_rows, table.device)

    def _storage_of(self, block: list[str]) -> torch.dtype:
        dtype = storage_dtype(self._schema[block[0]].dtype)
        assert dtype is not None
        return dtype

    def _assembled(self, blocks: list[Tensor], lists: dict[str, Tensor | Ragged], rows: int) -> Batch:
        blocks = [
            _as_declared(block, self._schema[names[0]])
            for block, names in zip(blocks, self._blocks, strict=True)
        ]
        host_offsets = {
            name: self._on_host(each.offsets) for name, each in lists.items() if isinstance(each, Ragged)
        }
        return Batch._of_blocks(self._layout, blocks, lists, range(rows), host_offsets)

    def _on_host(self, offsets: Tensor) -> NDArray[Any]:
        if not offsets.is_cuda:
            return offsets.numpy()
        # Positions within a column are int32.
        return download(offsets.int()) if self._is_brief else offsets.int().cpu().numpy()


class StackBatcher:
    """A Batcher for a few rows on the CPU, whose columns lie end to end in stacks that it moves whole.

    `places` gives each column its stack, its number there, and how many columns that stack has.
    """

    def __init__(self, batcher: Batcher, places: Mapping[str, tuple[int, int, int]]) -> None:
        self._batcher = batcher
        self._lists = [(each, places[each.name][0]) for each in batcher._schema if each.is_list]
        self._blocks: list[tuple[list[int], NDArray[Any] | None]] = []
        for names in batcher._blocks:
            sizes = {places[name][0]: places[name][2] for name in names}
            starts = dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False))
            order = [starts[places[name][0]] + places[name][1] for name in names]
            is_in_order = order == list(range(sum(sizes.values())))
            self._blocks.append((list(sizes), None if is_in_order else np.array(order)))

    def batch(self, stacks: Mapping[int, Column], rows: int) -> Batch | None:
        """None if a column must be converted or refused, which is left to the Batcher."""
        if self._batcher._converted or not rows:
            return None
        blocks = []
        for numbers, order in self._blocks:
            parts = []
            for number in numbers:
                stack = stacks[number].expanded()
                assert isinstance(stack, Numbers)
                if stack.valid is None:
                    parts.append(stack.values.numpy())
                elif stack.values.is_floating_point():
                    parts.append(np.where(stack.valid.numpy(), stack.values.numpy(), np.nan))
                else:
                    return None
            block = np.concatenate(parts).reshape(-1, rows)
            blocks.append(torch.from_numpy(block if order is None else block.take(order, 0)))
        lists = {each.name: _copied(_list_column(each, stacks[stack])) for each, stack in self._lists}
        return self._batcher._assembled(blocks, lists, rows)


def _copied(column: Tensor | Ragged) -> Tensor | Ragged:
    """A model may write to its batch, and these may be the caller's own memory."""
    return (
        column.clone()
        if isinstance(column, Tensor)
        else Ragged(column.values.clone(), column.offsets.clone())
    )


def without_nulls(name: str, column: Column) -> Column:
    """Float nulls become NaN. Others have no such value, and are refused."""
    inner = column.elements if isinstance(column, Lists) else column
    stored = inner.entries if isinstance(inner, Coded) else inner
    assert isinstance(stored, Numbers)
    if stored.valid is None:
        return column
    if stored.values.is_floating_point():
        filled: Flat = Numbers(stored.dtype, torch.where(stored.valid, stored.values, torch.nan))
    elif (stored.valid.index_select(0, inner.codes) if isinstance(inner, Coded) else stored.valid).all():
        filled = Numbers(stored.dtype, stored.values)
    else:
        raise HeadraceError(
            f"Column {name!r} has nulls, which a tensor of {stored.dtype} cannot hold. "
            "Apply ops.FillMissing or ops.Categorify to it, or leave it out of `columns`."
        )
    return column.map_values(lambda _: filled)


def _check_type(column: ColumnSchema) -> None:
    if is_bytes(column.value_dtype):
        raise HeadraceError(
            f"Column {column.name!r} is text, which a tensor cannot hold. "
            "Apply ops.Categorify to it, or leave it out of `columns`."
        )
    if is_fixed_bytes(column.value_dtype):
        raise HeadraceError(
            f"Column {column.name!r} is {column.dtype}, which a tensor cannot hold. "
            "Apply ops.Categorify to it, or leave it out of `columns`."
        )
    if is_opaque(column.dtype):
        raise HeadraceError(
            f"Column {column.name!r} is {column.dtype}, which a tensor cannot hold. "
            "Cast it with Dataset(..., dtypes=...), or leave it out of `columns`."
        )


def _values(name: str, column: Column) -> Values:
    column = without_nulls(name, column)
    stored, codes = (column.entries, column.codes) if isinstance(column, Coded) else (column, None)
    assert isinstance(stored, Numbers)
    return Values(stored.values, codes)


def _list_column(schema: ColumnSchema, lists: Column) -> Tensor | Ragged:
    assert isinstance(lists, Lists)
    values = _as_declared(_values(schema.name, lists.elements.expanded()).values, schema)
    if not isinstance(schema.dtype, pa.FixedSizeListType):
        return Ragged(values, lists.offsets)
    if len(values) != len(lists) * schema.dtype.list_size:
        raise HeadraceError(
            f"Column {schema.name!r} is a list of fixed length with null rows, which a tensor cannot hold. "
            "Read it as a plain list with Dataset(..., dtypes=...)."
        )
    return values.view(len(lists), schema.dtype.list_size)


def _as_declared(tensor: Tensor, column: ColumnSchema) -> Tensor:
    return tensor.view(torch.uint64) if column.value_dtype == pa.uint64() else tensor
