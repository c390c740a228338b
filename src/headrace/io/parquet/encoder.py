"""Encodes a table into row groups on its device. Only the finished bytes reach the host."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa

from headrace.errors import HeadraceError
from headrace.io.parquet import spec
from headrace.io.parquet.leaves import Leaf
from headrace.io.parquet.new_footer import NEW_CHUNK
from headrace.io.parquet.page_layout import MAX_HEADER_BYTES, PIECES_PER_PAGE, lay_out, put_page_header
from headrace.io.parquet.page_plan import plan_pages
from headrace.io.parquet.statistics import find_ranges, ordering
from headrace.io.parquet.streams import Streams, streams_of
from headrace.kernels.buffers import download
from headrace.kernels.cpu.primitives import Array, Bytes
from headrace.kernels.encode import assemble
from headrace.runtime.threads import spread, spread_on
from headrace.table import Table

# The GPU decodes a page with one warp, so pages are kept short.
_PAGE_ROWS = 1 << 14
_PAGE_BYTES = 1 << 20
_GROUPS_PER_TASK = 8
_CODEC_NAMES = {spec.SNAPPY: "snappy", spec.ZSTD: "zstd"}


@dataclass(frozen=True)
class EncodedGroup:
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
    chunks["ordering"], chunks["codec"], chunks["nulls"] = list(map(ordering, leaves)), codecs, plan.nulls
    group_rows = np.diff(row_bounds[:: page_count // groups]).tolist()
    first_pages = plan.pages["chunk"].searchsorted(np.arange(groups + 1) * len(leaves)).tolist()

    def pages_of(first_group: int, last_group: int) -> tuple[Array, Array, Array]:
        first, last = first_pages[first_group], first_pages[last_group]
        own_pieces = pieces[first * PIECES_PER_PAGE : last * PIECES_PER_PAGE]
        return plan.pages[first:last], own_pieces, page_bounds[first : last + 1]

    def ranges(first: int) -> None:
        last = min(first + _GROUPS_PER_TASK, groups)
        find_ranges(buffer, *pages_of(first, last)[:2], chunks[first:last].reshape(-1))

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
