"""Where each page of a column chunk lies and which rows it holds, for reading a row group in pieces.

Few writers store an offset index, so this one is made by walking the headers, once for each chunk.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from headrace.io.parquet import pages as page_tables
from headrace.io.parquet.footer import ParquetFile
from headrace.io.parquet.leaves import Leaf
from headrace.io.parquet.pages import PAGE, PART, HeaderRoom, header_room, read_header
from headrace.io.parquet.staging import ColumnRequest, stage
from headrace.kernels.cpu import decode
from headrace.kernels.cpu.primitives import Array, Bytes, compiled
from headrace.kernels.decode import Outputs, decode_pages
from headrace.runtime.device import CPU

_BLOCK_BYTES = 4 << 20
_PAGES_PER_WALK = 512


@dataclass(frozen=True)
class PageIndex:
    """The data pages of one column chunk, as running totals at the start of each and the end of the last."""

    dictionary_at: int
    dictionary_bytes: int
    dictionary_inflated: int
    at: Array
    slots: Array
    inflated: Array
    rows: Array
    """The rows that begin before the page. A list may go on into the next page."""

    def pages_of(self, start: int, stop: int, is_list: bool) -> tuple[int, int]:
        first = int(self.rows.searchsorted(start, "right")) - 1
        last = int(self.rows.searchsorted(stop, "right" if is_list else "left"))
        return first, min(last, len(self.rows) - 1)


def whole_parts(parquet: ParquetFile, group: int, indices: Array, templates: Array) -> Array:
    """`templates`, filled in to read all of the leaves `indices` in one row group."""
    parts, chunks = templates.copy(), parquet.chunks[group, indices]
    parts["at"], parts["bytes"], parts["codec"] = chunks["at"], chunks["stored"], chunks["codec"]
    parts["slots"], parts["keep_to"], parts["inflated"] = chunks["slots"], chunks["slots"], chunks["inflated"]
    return parts


def part_templates(leaves: list[Leaf]) -> Array:
    parts = np.zeros(len(leaves), PART)
    parts["column"] = np.arange(len(leaves))
    parts["max_repeat"] = [leaf.is_list for leaf in leaves]
    parts["max_level"] = [leaf.max_level for leaf in leaves]
    parts["width"] = [leaf.width for leaf in leaves]
    return parts


def page_index(parquet: ParquetFile, group: int, name: str) -> PageIndex:
    placement = parquet.layout.columns[name]
    key = (group, placement.indices.start)
    if key not in parquet.page_indexes:
        assert placement.leaf is not None
        whole = whole_parts(parquet, group, np.array([key[1]]), part_templates([placement.leaf]))
        parquet.page_indexes[key] = _build(
            ColumnRequest(whole, [parquet.file], [name]), parquet.group_rows[group]
        )
    index: PageIndex = parquet.page_indexes[key]
    return index


def _build(request: ColumnRequest, group_rows: int) -> PageIndex:
    whole, pages = request.parts[0], _walk_chunk(request)
    dictionary = pages[:1][pages[:1]["kind"] == decode.DICTIONARY]
    data = pages[(pages["kind"] != decode.DICTIONARY) & (pages["slots"] > 0)]
    if data["slots"].sum() != whole["slots"]:
        raise request.refusal(0, page_tables.BAD_COUNT)

    def totals(sizes: Array) -> Array:
        return np.concatenate([[0], np.cumsum(sizes)])

    at, slots = np.append(data["header_at"], data["end"][-1]), totals(data["slots"])
    index = PageIndex(
        int(whole["at"]),
        int(dictionary["end"][0] - whole["at"]) if len(dictionary) else 0,
        int(dictionary["size"].sum()),
        at,
        slots,
        totals(data["size"]),
        slots.copy(),
    )
    if whole["max_repeat"]:
        index.rows[:] = totals(_count_rows(request, index))
    if index.rows[-1] != group_rows:
        raise request.refusal(0, page_tables.BAD_COUNT)
    return index


def _walk_chunk(request: ColumnRequest) -> Array:
    """The chunk's pages, with positions in the file."""
    part, file = request.parts[0], request.files[0]
    at, end, slots, found = int(part["at"]), int(part["at"] + part["bytes"]), 0, []
    while at < end and slots < part["slots"]:
        block, pages = file.read(at, min(end - at, _BLOCK_BYTES)), np.empty(_PAGES_PER_WALK, PAGE)
        status, count = _walk_block(block, part, pages, header_room())
        if count == 0:
            raise request.refusal(0, status)
        pages = pages[:count]
        pages["header_at"] += at
        pages["end"] += at
        found.append(pages.view(np.int64))
        at, slots = (
            int(pages["end"][-1]),
            slots + int(pages["slots"][pages["kind"] != decode.DICTIONARY].sum()),
        )
    if at > end:
        raise request.refusal(0, page_tables.BAD_SIZE)
    return np.concatenate(found).view(PAGE)


@compiled
def _walk_block(block: Bytes, part: Any, pages: Array, room: HeaderRoom) -> tuple[int, int]:
    """Stops at a header that cannot be read, which may only be cut short by the block's end."""
    at, count, status = 0, 0, page_tables.OK
    while at < len(block) and count < len(pages):
        status = read_header(block, at, len(block), part, pages[count], room)
        if status != page_tables.OK:
            break
        at, count = pages[count]["end"], count + 1
    return status, count


def _count_rows(request: ColumnRequest, index: PageIndex) -> Array:
    """The rows that begin in each page of a list, which only its levels can tell."""
    counts, first, pages = [], 0, len(index.at) - 1
    while first < pages:
        last = int(index.inflated.searchsorted(index.inflated[first] + _BLOCK_BYTES))
        last = min(max(last, first + 1), pages)
        parts = request.parts.copy()
        narrow(parts[0], index, first, last)
        parts["keep_to"] = parts["slots"]
        buffer, staged = stage(ColumnRequest(parts, request.files, request.names), CPU)
        staged = staged[staged["kind"] != decode.DICTIONARY]
        staged["kind"] = decode.LEVELS_ONLY
        jobs = page_tables.plan_jobs(parts, staged, np.zeros(1, page_tables.TOTALS))
        results = decode_pages(buffer, jobs, [Outputs(torch.empty(0), None, None, None, None)])
        if results["status"].any():
            raise request.fault(0, "a page's levels cannot be decoded")
        counts.append(results["rows"])
        first = last
    return np.concatenate(counts)


def narrow(part: Any, index: PageIndex, first: int, last: int) -> None:
    """Make a PART cover only the dictionary and the data pages `first` to `last`."""
    part["dictionary_at"], part["dictionary_bytes"] = index.dictionary_at, index.dictionary_bytes
    part["at"], part["bytes"] = index.at[first], index.at[last] - index.at[first]
    part["slots"] = index.slots[last] - index.slots[first]
