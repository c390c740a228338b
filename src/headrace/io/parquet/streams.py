"""Splits a column into Parquet's levels and values. A slot is a value, a null or an empty list."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from headrace.io.parquet.leaves import Leaf
from headrace.kernels.buffers import empty, upload
from headrace.kernels.cpu import decode
from headrace.kernels.cpu.primitives import Array
from headrace.kernels.gather import compacted, gather_ranges, offsets_from_lengths, range_positions
from headrace.kernels.hashing import HashIndex, string_keys
from headrace.table import Coded, Column, Lists, Numbers, Strings

_LENGTH_BYTES = 4


@dataclass(frozen=True)
class Streams:
    """A column as Parquet stores it: definition and repetition levels, and the values that are not null."""

    values: Tensor
    """Numbers at their Parquet width, booleans, or for strings an int32 row of `strings` for each."""
    picks: Tensor | None
    """The column's codes, if it has them: each stands for one of `values`."""
    strings: Strings | None
    levels: Tensor | None
    """None if every slot holds a value."""
    repeats: Tensor | None
    slot_bounds: Array
    value_bounds: Array
    """The slots and values before each page, and in all."""

    def expanded(self) -> Streams:
        if self.picks is None:
            return self
        return replace(self, values=self.values.index_select(0, self.picks), picks=None)


def streams_of(column: Column, leaf: Leaf, row_bounds: Array) -> Streams:
    flat = column.elements if isinstance(column, Lists) else column
    values, valid, strings = _values(flat.entries if isinstance(flat, Coded) else flat, leaf)
    picks = flat.codes if isinstance(flat, Coded) else None
    if picks is not None and valid is not None:
        valid = valid.index_select(0, picks)
    levels, repeats, slot_bounds = valid, None, row_bounds
    if isinstance(column, Lists):
        levels, repeats, slot_offsets = _list_levels(column, valid, leaf)
        slot_bounds = _at(slot_offsets, row_bounds)
    value_bounds = slot_bounds
    if isinstance(column, Lists) and valid is None:
        value_bounds = _at(column.offsets, row_bounds)
    elif levels is not None:
        levels = levels.view(torch.uint8)
        value_bounds = _at(offsets_from_lengths(levels == leaf.max_level), slot_bounds)
    if valid is not None:
        values, picks = (
            (compacted(values, valid), None) if picks is None else (values, compacted(picks, valid))
        )
    if value_bounds[-1] == slot_bounds[-1]:
        levels = None
    return Streams(values, picks, strings, levels, repeats, slot_bounds, value_bounds)


def plain_strings(strings: Strings, rows: Tensor, bounds: Array) -> tuple[Tensor, Array]:
    """The rows as PLAIN bytes, each after its length, and the bytes before each of the rows `bounds`."""
    starts = strings.offsets.index_select(0, rows)
    lengths = strings.offsets[1:].index_select(0, rows) - starts
    offsets = offsets_from_lengths(lengths + _LENGTH_BYTES)
    byte_bounds = _at(offsets, np.append(bounds, len(rows)))
    # Each string is copied with the four bytes before it, which its length then overwrites.
    padded = torch.cat([strings.data.new_zeros(_LENGTH_BYTES), strings.data])
    encoded = gather_ranges(padded, starts, offsets, int(byte_bounds[-1]))
    for byte in range(_LENGTH_BYTES):
        encoded[offsets[:-1] + byte] = (lengths >> 8 * byte).to(torch.uint8)
    return encoded, byte_bounds[:-1]


def _values(column: Column, leaf: Leaf) -> tuple[Tensor, Tensor | None, Strings | None]:
    if isinstance(column, Strings):
        return HashIndex(string_keys(column.data, column.offsets)).representatives, column.valid, column
    assert isinstance(column, Numbers)
    is_narrow = leaf.width != decode.BOOLEAN and column.values.itemsize != leaf.width
    return column.values.to(torch.int32) if is_narrow else column.values, column.valid, None


def _list_levels(lists: Lists, element_valid: Tensor | None, leaf: Leaf) -> tuple[Tensor, Tensor, Tensor]:
    """An empty or null list takes one slot, whose level says which it is."""
    lengths = lists.offsets.diff()
    slot_offsets = offsets_from_lengths(lengths.clamp(min=1))
    first_slots, slots = slot_offsets[:-1], int(slot_offsets[-1])
    repeats = empty(slots, torch.uint8, lists.device).fill_(1).index_fill_(0, first_slots, 0)
    first_levels = torch.full_like(lengths, leaf.element_level - 1, dtype=torch.uint8)
    first_levels = first_levels if lists.valid is None else lists.valid.to(torch.uint8)
    levels = empty(slots, torch.uint8, lists.device).fill_(leaf.max_level)
    levels.index_copy_(0, first_slots, first_levels.masked_fill_(lengths > 0, leaf.max_level))
    if element_valid is not None:
        element_slots = range_positions(first_slots, lists.offsets, len(lists.elements)).long()
        levels[element_slots] = element_valid.to(torch.uint8) + leaf.element_level
    return levels, repeats, slot_offsets


def _at(offsets: Tensor, places: Array) -> Array:
    found: Array = offsets[upload(places, offsets.device)].cpu().numpy()
    return found
