"""Decodes spans of Parquet row groups into columns on a device, with one kernel launch for all pages."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from headrace.errors import HeadraceError
from headrace.io.parquet import pages as page_tables
from headrace.io.parquet.footer import ParquetFile
from headrace.io.parquet.leaves import Leaf
from headrace.io.parquet.page_index import narrow, page_index, part_templates, whole_parts
from headrace.io.parquet.staging import ColumnRequest, stage
from headrace.kernels.buffers import empty, upload
from headrace.kernels.cpu import decode
from headrace.kernels.cpu.primitives import Array
from headrace.kernels.decode import Outputs, decode_pages
from headrace.kernels.gather import gather_ranges, offsets_from_lengths, range_positions
from headrace.runtime.threads import spread, spread_on
from headrace.table import Coded, Column, Flat, Lists, Numbers, Strings
from headrace.table.dtypes import storage_dtype

_FAULTS = {
    decode.BAD_LEVELS: "a page's levels cannot be decoded",
    decode.BAD_VALUES: "a page's values cannot be decoded",
    decode.BAD_INDEX: "a page points past the end of its dictionary",
}


class GroupSpan(NamedTuple):
    """Rows `start` to `stop` of one row group."""

    parquet: ParquetFile
    group: int
    start: int
    stop: int

    @property
    def is_whole(self) -> bool:
        return self.stop - self.start == self.parquet.group_rows[self.group]


def decode_columns(
    spans: Sequence[GroupSpan], names: Sequence[str], device: torch.device
) -> dict[str, Column]:
    """The columns `names` of some spans, whose files must share a layout."""
    if not names:
        return {}
    placements = spans[0].parquet.layout.columns
    # In the file's order, neighbouring chunks are read in one call.
    names = sorted(names, key=lambda name: placements[name].indices.start)
    leaves = [_leaf(spans[0], name) for name in names]
    request = ColumnRequest(_parts(spans, names, leaves), [span.parquet.file for span in spans], names)
    buffer, pages = stage(request, device)
    totals = np.zeros(len(names), page_tables.TOTALS)
    jobs = page_tables.plan_jobs(request.parts, pages, totals)
    if max(totals["slots"].max(), totals["entries"].max()) >= 2**31:
        raise HeadraceError(
            f"{request.files[0]} has over 2^31 values in one chunk. Set a lower memory_limit."
        )

    sizes = totals.tolist()
    outputs = spread_on(
        device, lambda index: _allocate(leaves[index], sizes[index], device), range(len(names))
    )
    results = decode_pages(buffer, jobs, outputs)
    if len(failed := np.flatnonzero(results["status"])):
        raise request.fault(pages["part"][failed[0]], _FAULTS[results["status"][failed[0]]])
    part_rows, part_slots = (
        np.bincount(pages["part"], counts, len(request.parts)).astype(np.int64)
        for counts in (results["rows"], pages["slots"] * (pages["kind"] != decode.DICTIONARY))
    )
    _check_rows(request, spans, part_rows)
    nulls, string_bytes = (np.bincount(jobs["column"], results[field]) for field in ("nulls", "string_bytes"))

    def column(index: int) -> Column:
        leaf = leaves[index]
        slots = _slots(leaf, outputs[index], buffer, bool(nulls[index]), int(string_bytes[index]))
        if not leaf.is_list:
            return slots
        own = slice(index, None, len(names))
        lists, part_ends = _lists(leaf, outputs[index], slots, part_slots[own], is_full=not nulls[index])
        return _rows_of_spans(lists, part_rows[own], part_ends, spans, names[index])

    return dict(zip(names, spread_on(device, column, range(len(names))), strict=True))


def _leaf(span: GroupSpan, name: str) -> Leaf:
    leaf = span.parquet.layout.columns[name].leaf
    assert leaf is not None
    return leaf


def _parts(spans: Sequence[GroupSpan], names: Sequence[str], leaves: list[Leaf]) -> Array:
    templates = part_templates(leaves)
    indices = np.array([spans[0].parquet.layout.columns[name].indices.start for name in names])

    def parts_of(span: GroupSpan) -> Array:
        parts = whole_parts(span.parquet, span.group, indices, templates)
        for part, name in zip(parts, [] if span.is_whole else names, strict=False):
            _narrow_to_span(part, span, name)
        return parts.view(np.int64)

    # Only a piece of a row group may have to read the file here.
    each = map(parts_of, spans) if all(span.is_whole for span in spans) else spread(parts_of, spans)
    parts = np.concatenate(list(each)).view(page_tables.PART)
    parts["span"] = np.arange(len(spans)).repeat(len(names))
    return parts


def _narrow_to_span(part: Any, span: GroupSpan, name: str) -> None:
    index, is_list = page_index(span.parquet, span.group, name), bool(part["max_repeat"])
    first, last = index.pages_of(span.start, span.stop, is_list)
    narrow(part, index, first, last)
    if is_list:
        part["keep_to"] = part["slots"]
    else:
        part["keep_from"], part["keep_to"] = span.start - index.rows[first], span.stop - index.rows[first]


def _check_rows(request: ColumnRequest, spans: Sequence[GroupSpan], found: Array) -> None:
    # The page index has already counted the rows of a row group that is read in pieces.
    expected = np.array([span.stop - span.start if span.is_whole else -1 for span in spans])
    expected = expected[request.parts["span"]]
    if len(wrong := np.flatnonzero((expected >= 0) & (found != expected))):
        raise request.refusal(int(wrong[0]), page_tables.BAD_COUNT)


def _allocate(leaf: Leaf, totals: tuple[int, int, int], device: torch.device) -> Outputs:
    slots, entries, coded = totals
    needs_levels = leaf.is_list or (leaf.max_level > 0 and not coded)
    dtype = torch.int64 if leaf.width in (8, decode.STRING) else torch.int32
    storage = storage_dtype(leaf.dtype)
    return Outputs(
        entries=empty(entries, storage if storage and storage.is_floating_point else dtype, device),
        lengths=empty(entries, torch.int32, device) if leaf.width == decode.STRING else None,
        codes=empty(slots, torch.int32, device) if coded else None,
        levels=empty(slots, torch.uint8, device) if needs_levels else None,
        repeats=empty(slots, torch.uint8, device) if leaf.is_list else None,
    )


def _slots(leaf: Leaf, outputs: Outputs, buffer: Tensor, has_nulls: bool, string_bytes: int) -> Column:
    """A column with a row for each slot."""
    valid = None
    if has_nulls and outputs.codes is not None:
        valid = torch.ones(len(outputs.entries), dtype=torch.bool, device=buffer.device)
        valid[:1].zero_()
    elif has_nulls and outputs.levels is not None:
        valid = outputs.levels == leaf.max_level if leaf.is_list else outputs.levels.view(torch.bool)

    entries: Flat
    if outputs.lengths is None:
        entries = Numbers(leaf.dtype, _in_storage_type(outputs.entries, leaf.dtype), valid)
    else:
        offsets = offsets_from_lengths(outputs.lengths)
        entries = Strings(
            leaf.dtype, gather_ranges(buffer, outputs.entries, offsets, string_bytes), offsets, valid
        )
    if outputs.codes is None:
        return entries
    coded = Coded(outputs.codes, entries)
    return coded.expanded() if isinstance(entries, Numbers) and 2 * len(entries) > len(coded) else coded


def _in_storage_type(values: Tensor, dtype: pa.DataType) -> Tensor:
    storage = storage_dtype(dtype)
    if values.dtype == storage:
        return values & 0xFFFF if dtype == pa.uint16() else values
    return values.to(storage) & 0xFFFFFFFF if dtype == pa.uint32() else values.to(storage)


def _lists(
    leaf: Leaf, outputs: Outputs, slots: Column, part_slots: Array, *, is_full: bool
) -> tuple[Lists, Tensor]:
    """The rows that begin in the decoded pages, and the element at which each span's pages end.

    A column `is_full` if every slot holds a value.
    """
    assert outputs.levels is not None
    assert outputs.repeats is not None
    part_ends = upload(part_slots.cumsum(), slots.device)
    starts = torch.cat([(outputs.repeats == 0).nonzero().view(-1), part_ends[-1:]])
    if is_full:
        return Lists(starts, slots), part_ends
    # An empty or null list takes a slot without being an element.
    is_element = outputs.levels >= leaf.element_level
    elements_before = offsets_from_lengths(is_element)
    offsets = elements_before[starts]
    elements = slots if int(offsets[-1]) == len(slots) else slots.take(is_element.nonzero().view(-1))
    valid = outputs.levels[starts[:-1]] >= leaf.element_level - 1
    return Lists(offsets, elements, None if valid.all() else valid), elements_before[part_ends]


def _rows_of_spans(
    lists: Lists, part_rows: Array, part_ends: Tensor, spans: Sequence[GroupSpan], name: str
) -> Lists:
    """The pages of a list hold rows beyond its span, which can be cut off only once they are decoded."""
    counts = np.array([span.stop - span.start for span in spans])
    firsts = part_rows.cumsum() - part_rows + [_rows_to_skip(span, name) for span in spans]
    if len(spans) == 1 or all(span.is_whole for span in spans):
        return lists.slice(int(firsts[0]), int(firsts[0] + counts.sum()))
    ends = counts.cumsum()
    rows = torch.arange(int(ends[-1]), device=lists.device)
    owners = torch.searchsorted(upload(ends, lists.device), rows, right=True)
    rows += upload(firsts - ends + counts, lists.device)[owners]
    starts, stops = lists.offsets.index_select(0, rows), lists.offsets[1:].index_select(0, rows)
    # The next span's pages may begin with the end of a row, which is no part of this span's last.
    offsets = offsets_from_lengths(stops.minimum(part_ends[owners]).sub_(starts))
    elements = lists.elements.take(range_positions(starts, offsets, int(offsets[-1])))
    return Lists(offsets, elements, None if lists.valid is None else lists.valid.index_select(0, rows))


def _rows_to_skip(span: GroupSpan, name: str) -> int:
    if span.is_whole:
        return 0
    index = page_index(span.parquet, span.group, name)
    return span.start - int(index.rows[index.pages_of(span.start, span.stop, is_list=True)[0]])
