"""Brings parts of files to a device as uncompressed pages: reads, verifies, copies and decompresses them.

The buffer holds the bytes as stored, then the pages that the host decompressed, then those that nvCOMP did.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from headrace.errors import HeadraceError
from headrace.io.files import InputFile
from headrace.io.parquet import pages as page_tables
from headrace.io.parquet import spec
from headrace.io.parquet.footer import damaged
from headrace.io.text.limits import MAX_PAGE_BYTES
from headrace.kernels import inflate
from headrace.kernels.buffers import empty, send, staging
from headrace.kernels.cpu.primitives import Array, Bytes
from headrace.kernels.decode import PADDING
from headrace.runtime.device import CPU
from headrace.runtime.memory import format_size
from headrace.runtime.threads import spread

# Large enough to hide Python's overhead, and small enough that a chunk keeps many cores reading.
_BYTES_PER_READ = 16 << 20
_USUAL_GROWTH = 3
_CODECS: dict[int, inflate.Codec] = {spec.SNAPPY: "snappy", spec.ZSTD: "zstd"}
_NOT_INFLATED = "a page cannot be decompressed"


class UnsupportedPageError(Exception):
    """A page uses an encoding that its footer did not announce."""

    def __init__(self, file: InputFile, column: str) -> None:
        self.file, self.column = file, column


@dataclass(frozen=True)
class ColumnRequest:
    """The pages to read, as PART records. `files` has an item for each span, and `names` for each column."""

    parts: Array
    files: Sequence[InputFile]
    names: Sequence[str]

    def origin(self, part: int) -> tuple[InputFile, str]:
        return self.files[self.parts[part]["span"]], self.names[self.parts[part]["column"]]

    def fault(self, part: int, fault: str) -> HeadraceError:
        return damaged(*self.origin(part), fault)

    def refusal(self, part: int, status: int) -> Exception:
        if status == page_tables.UNSUPPORTED:
            return UnsupportedPageError(*self.origin(part))
        if status == page_tables.TOO_LARGE:
            file, column = self.origin(part)
            return HeadraceError(
                f"{file} has a page of over {format_size(MAX_PAGE_BYTES)} in column {column!r}, which is "
                "the limit. Write the file again with smaller pages."
            )
        return self.fault(part, page_tables.FAULTS[status])


def stage(request: ColumnRequest, device: torch.device) -> tuple[Tensor, Array]:
    """The buffer on `device`, and its PAGE table."""
    parts = request.parts
    sizes = parts["dictionary_bytes"] + parts["bytes"]
    ends = np.cumsum(sizes)
    parts["staged_at"] = ends - sizes
    size = int(ends[-1]) + PADDING
    # On the CPU, leaving room for the inflated pages saves moving these bytes to a larger buffer.
    announced = parts["inflated"].clip(0, _USUAL_GROWTH * sizes)[parts["codec"] != spec.UNCOMPRESSED].sum()
    buffer = staging(size + (int(announced) + PADDING if device == CPU else 0), device)
    stored_bytes = buffer.numpy()
    file_of_span = np.cumsum([0, *(file is not before for before, file in pairwise(request.files))])

    def load(bounds: tuple[int, int]) -> Array:
        first, last = bounds
        for start, stop in _runs(file_of_span[parts["span"][first:last]]):
            _read(request, first + start, first + stop, stored_bytes)
        return _scan(request, *bounds, stored_bytes).view(np.int64)

    pages = np.concatenate(spread(load, _runs(parts["staged_at"] // _BYTES_PER_READ)))
    return _inflate(request, buffer, size, pages.view(page_tables.PAGE), device)


def _runs(keys: Array) -> list[tuple[int, int]]:
    """The bounds of each run of equal keys."""
    return list(pairwise([0, *(np.flatnonzero(keys[1:] != keys[:-1]) + 1).tolist(), len(keys)]))


def _read(request: ColumnRequest, first: int, last: int, buffer: Bytes) -> None:
    parts = request.parts[first:last]
    ranges: list[list[int]] = []
    for part in parts[["dictionary_at", "dictionary_bytes", "at", "bytes"]].tolist():
        for at, size in (part[:2], part[2:]):
            if ranges and at == ranges[-1][0] + ranges[-1][1]:
                ranges[-1][1] += size
            elif size:
                ranges.append([at, size])
    file, place = request.files[parts[0]["span"]], int(parts[0]["staged_at"])
    targets = []
    for at, size in ranges:
        targets.append((at, buffer[place : place + size]))
        place += size
    file.read_ranges(targets)


def _scan(request: ColumnRequest, first: int, last: int, buffer: Bytes) -> Array:
    capacity, status = 128 * (last - first), page_tables.TABLE_FULL
    while status == page_tables.TABLE_FULL:
        pages, capacity = np.empty(capacity, page_tables.PAGE), capacity * 8
        status, count = page_tables.scan_parts(
            buffer, request.parts, first, last, pages, page_tables.header_room()
        )
    if status != page_tables.OK:
        raise request.refusal(count, status)
    pages = pages[:count]
    for part, start, end, checksum in pages[["part", "body_at", "end", "checksum"]][
        pages["checksum"] >= 0
    ].tolist():
        if zlib.crc32(buffer[start:end].data) != checksum:
            raise request.fault(part, "a page does not match its checksum")
    return pages


def _inflate(
    request: ColumnRequest, stored: Tensor, size: int, pages: Array, device: torch.device
) -> tuple[Tensor, Array]:
    compressed = pages["codec"] != spec.UNCOMPRESSED
    if not compressed.any():
        return stored if device == CPU else send(stored, empty(len(stored), torch.uint8, device)), pages
    known_sound = (pages["codec"] == spec.SNAPPY) | (pages["checksum"] >= 0)
    by_gpu = compressed & known_sound & inflate.has_nvcomp(device)
    on_host, on_gpu = np.flatnonzero(compressed & ~by_gpu), np.flatnonzero(by_gpu)
    host_end = _place(pages, on_host, size, alignment=1)
    end = _place(pages, on_gpu, host_end, alignment=16)

    if len(on_host):
        if len(stored) < host_end + PADDING:
            stored = _moved(stored.numpy()[:size], staging(host_end + PADDING, device))
        _inflate_on_host(request, stored.numpy(), pages, on_host)
    if device == CPU:
        return stored, pages
    buffer = empty(end + PADDING, torch.uint8, device)
    send(stored, buffer[: len(stored)])
    for number, codec in _CODECS.items():
        if len(chosen := on_gpu[pages["codec"][on_gpu] == number]):
            failed = inflate.inflate_on_gpu(codec, buffer, _blocks(pages, chosen))
            if failed.any():
                raise request.fault(pages["part"][chosen[failed.argmax()]], _NOT_INFLATED)
    return buffer, pages


def _place(pages: Array, chosen: Array, start: int, alignment: int) -> int:
    """Give the chosen pages room from `start` on, and return where it ends."""
    sizes = -(-pages["size"][chosen] // alignment) * alignment
    start = -(-start // alignment) * alignment
    pages["inflated_at"][chosen] = start + np.cumsum(sizes) - sizes
    return start + int(sizes.sum())


def _moved(source: Bytes, target: Tensor) -> Tensor:
    def copy(start: int) -> None:
        piece = source[start : start + _BYTES_PER_READ]
        target.numpy()[start : start + len(piece)] = piece

    spread(copy, range(0, len(source), _BYTES_PER_READ))
    return target


def _inflate_on_host(request: ColumnRequest, buffer: Bytes, pages: Array, chosen: Array) -> None:
    blocks = _blocks(pages, chosen)

    def inflate_part(bounds: tuple[int, int]) -> None:
        page = pages[chosen[bounds[0]]]
        if not inflate.inflate_on_host(_CODECS[page["codec"]], buffer, blocks[slice(*bounds)]):
            raise request.fault(page["part"], _NOT_INFLATED)

    spread(inflate_part, _runs(pages["part"][chosen]))


def _blocks(pages: Array, chosen: Array) -> Array:
    blocks = np.empty(len(chosen), inflate.BLOCK)
    blocks["at"], blocks["target"] = pages["values_at"][chosen], pages["inflated_at"][chosen]
    blocks["stored"], blocks["size"] = pages["end"][chosen] - blocks["at"], pages["size"][chosen]
    return blocks
