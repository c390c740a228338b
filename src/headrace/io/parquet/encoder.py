"""Encodes a table into row groups on its device. Only the finished bytes reach the host."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa

from headrace.errors import HeadraceError
from headrace.io.parquet import spec
from headrace.io.parquet.footer_template import NEW_CHUNK
from headrace.io.parquet.leaves import Leaf
from headrace.io.parquet.page_layout import MAX_HEADER_BYTES, PIECES_PER_PAGE, lay_out, put_page_header
from headrace.io.parquet.page_plan import plan_pages
from headrace.io.parquet.streams import Streams, streams_of
from headrace.kernels.buffers import download
from headrace.kernels.cpu.primitives import Array, Bytes, compiled, load32, load64
from headrace.kernels.encode import assemble
from headrace.runtime.threads import spread, spread_on
from headrace.table import Table

# The GPU decodes a page with one warp, so pages are kept short.
_PAGE_ROWS = 1 << 14
_PAGE_BYTES = 1 << 20
_GROUPS_PER_TASK = 8
_CODEC_NAMES = {spec.SNAPPY: "snappy", spec.ZSTD: "zstd"}
UNORDERED, SIGNED, UNSIGNED, FLOATING = range(4)

_LOWEST, _HIGHEST = -(1 << 63), (1 << 63) - 1
_INFINITY_32, _INFINITY_64 = 0x7F800000 << 32, 0x7FF << 52


@dataclass(frozen=True)
class EncodedGroup:
    """The bytes of one row group, and what the footer must say about them."""

    num_rows: int
    data: Bytes
    chunks: Array
    """A NEW_CHUNK for each column, with positions in `data`."""

    @property
    def nbytes(self) -> int:
        return len(self.data)


def encode_groups(
    table: Table, leaves: Sequence[Leaf], codecs: Sequence[int], groups: int
) -> list[EncodedGroup]:
    """The table as `groups` row groups of nearly equal length."""
    columns, rows = list(table.columns.values()), table.num_rows
    widest = max(column.nbytes for column in columns)
    pages_per_group = -(-max(rows // _PAGE_ROWS + 1, widest // _PAGE_BYTES + 1) // groups)
    page_count = groups * min(pages_per_group, rows // groups)
    row_bounds = np.arange(page_count + 1) * rows // page_count

    def take_apart(index: int) -> Streams:
        return streams_of(columns[index], leaves[index], row_bounds)

    streams = spread_on(table.device, take_apart, range(len(columns)))
    plan = plan_pages(streams, leaves, groups, table.device)
    pieces, literals = lay_out(plan.pages)
    page_ends = (pieces["target"] + pieces["literal_bytes"] + pieces["bytes"])[
        PIECES_PER_PAGE - 1 :: PIECES_PER_PAGE
    ]
    page_bounds = np.concatenate([[0], page_ends])
    if (too_long := np.diff(page_bounds) >= 2**31).any():
        name = list(table.columns)[plan.pages["chunk"][too_long.argmax()] % len(columns)]
        raise HeadraceError(
            f"Column {name!r} needs a page of over 2GB, which Parquet forbids. Shorten its values."
        )
    buffer = download(assemble(pieces, literals, int(page_bounds[-1]), table.device))

    chunks = np.zeros((groups, len(leaves)), NEW_CHUNK)
    chunks["physical_type"], chunks["width"] = zip(
        *((leaf.physical_type, leaf.width) for leaf in leaves), strict=True
    )
    chunks["ordering"], chunks["codec"], chunks["nulls"] = list(map(_ordering, leaves)), codecs, plan.nulls
    group_rows = np.diff(row_bounds[:: page_count // groups]).tolist()
    first_pages = plan.pages["chunk"].searchsorted(np.arange(groups + 1) * len(leaves)).tolist()

    def pages_of(first_group: int, last_group: int) -> tuple[Array, Array, Array]:
        first, last = first_pages[first_group], first_pages[last_group]
        own_pieces = pieces[first * PIECES_PER_PAGE : last * PIECES_PER_PAGE]
        return plan.pages[first:last], own_pieces, page_bounds[first : last + 1]

    def ranges(first: int) -> None:
        last = min(first + _GROUPS_PER_TASK, groups)
        _find_min_max(buffer, *pages_of(first, last)[:2], chunks[first:last].reshape(-1))

    spread(ranges, range(0, groups, _GROUPS_PER_TASK))
    if any(codecs):
        data, *sizes = zip(
            *spread(lambda group: _compressed(buffer, *pages_of(group, group + 1), codecs), range(groups)),
            strict=True,
        )
        _place_chunks(chunks, plan.pages, *map(np.concatenate, sizes))
    else:
        data = tuple(np.split(buffer, page_bounds[first_pages[1:-1]]))
        _place_chunks(chunks, plan.pages, np.diff(page_bounds), np.diff(page_bounds))
    return [EncodedGroup(*group) for group in zip(group_rows, data, chunks, strict=True)]


def _place_chunks(chunks: Array, pages: Array, stored: Array, inflated: Array) -> None:
    def total(of_pages: Array) -> Array:
        return np.bincount(pages["chunk"], of_pages).reshape(chunks.shape)

    is_data = pages["type"] == spec.DATA_PAGE
    chunks["stored"], chunks["inflated"] = total(stored), total(inflated)
    chunks["slots"] = total(pages["slots"] * is_data)
    chunks["at"] = chunks["stored"].cumsum(1) - chunks["stored"]
    chunks["data_at"] = chunks["at"] + total(stored * ~is_data)


def _compressed(
    buffer: Bytes, pages: Array, pieces: Array, bounds: Array, codecs: Sequence[int]
) -> tuple[Bytes, Array, Array]:
    """One row group's bytes, and the stored and inflated size of each page with its header."""
    header_bytes, parts = pieces["literal_bytes"][::PIECES_PER_PAGE], []
    stored, inflated = np.diff(bounds), np.diff(bounds)
    for index, (start, end) in enumerate(pairwise(bounds.tolist())):
        codec = codecs[pages[index]["chunk"] % len(codecs)]
        if codec == spec.UNCOMPRESSED:
            parts.append(buffer[start:end])
            continue
        body = buffer[start + header_bytes[index] : end]
        header, compressed = _compressed_page(pages[index], body, codec)
        parts += [header, compressed]
        stored[index], inflated[index] = len(header) + len(compressed), len(header) + len(body)
    return np.concatenate(parts), stored, inflated


def _compressed_page(page: np.void, body: Bytes, codec: int) -> tuple[Bytes, Bytes]:
    compressed = pa.compress(body, _CODEC_NAMES[codec])
    # A checksum is what lets the reader hand a zstd page to nvCOMP.
    checksum = zlib.crc32(compressed) if codec == spec.ZSTD else -1
    header = np.empty(MAX_HEADER_BYTES, np.uint8)
    end = put_page_header(header, 0, page, len(body), len(compressed), checksum)
    return header[:end], np.frombuffer(compressed, np.uint8)


def _ordering(leaf: Leaf) -> int:
    if leaf.width < 4:
        return UNORDERED
    if pa.types.is_floating(leaf.dtype):
        return FLOATING
    return UNSIGNED if pa.types.is_unsigned_integer(leaf.dtype) else SIGNED


@compiled
def _sortable(bits: int, order: int) -> int:
    """Maps a value in the high bits of an int64 to one that compares as a signed integer, and back."""
    if order == FLOATING:
        return bits ^ ((bits >> 63) & _HIGHEST)
    return bits ^ _LOWEST if order == UNSIGNED else bits


@compiled
def _find_min_max(buffer: Bytes, pages: Array, pieces: Array, chunks: Array) -> None:
    """Fill in each chunk's statistics, by which readers skip row groups. A chunk with a NaN gets none."""
    for chunk in chunks:
        chunk["lowest"], chunk["highest"] = _HIGHEST, _LOWEST
    for index in range(len(pages)):
        chunk, piece = (
            chunks[pages[index]["chunk"] - pages[0]["chunk"]],
            pieces[(index + 1) * PIECES_PER_PAGE - 1],
        )
        order, width, at = chunk["ordering"], chunk["width"], piece["target"]
        if order == UNORDERED or pages[index]["encoding"] != spec.PLAIN:
            continue
        lowest, highest = chunk["lowest"], chunk["highest"]
        for value in range(piece["bytes"] // width):
            bits = load64(buffer, at + 8 * value) if width == 8 else load32(buffer, at + 4 * value) << 32
            lowest, highest = min(lowest, _sortable(bits, order)), max(highest, _sortable(bits, order))
        chunk["lowest"], chunk["highest"] = lowest, highest

    for chunk in chunks:
        order, width = chunk["ordering"], chunk["width"]
        lowest, highest = _sortable(chunk["lowest"], order), _sortable(chunk["highest"], order)
        chunk["has_range"] = chunk["lowest"] <= chunk["highest"]
        if order == FLOATING:
            if max(lowest & _HIGHEST, highest & _HIGHEST) > (_INFINITY_64 if width == 8 else _INFINITY_32):
                chunk["has_range"] = 0
            # The two zeros compare equal, so a range must take in both.
            lowest, highest = lowest if lowest else _LOWEST, 0 if highest == _LOWEST else highest
        unused_bits = 32 if width == 4 else 0
        chunk["lowest"], chunk["highest"] = lowest >> unused_bits, highest >> unused_bits
