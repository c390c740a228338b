"""Parses page headers, and turns pages into jobs for the decoder. Nothing in a header is trusted.

A part is a run of whole pages of one column chunk, after its dictionary page if it has one.
A slot is an entry of a page: a value, a null or an empty list.
"""

from typing import Any

import numpy as np

from headrace.io.parquet import spec
from headrace.io.parquet.thrift import MISSING, ROOT, new_stack, path, read_records
from headrace.io.text.limits import MAX_PAGE_BYTES
from headrace.kernels.cpu import decode
from headrace.kernels.cpu.primitives import Array, Bytes, compiled, record
from headrace.kernels.decode import JOB

PART = record(
    "span",
    "column",
    "dictionary_at",  # in the file; unused when the dictionary is the first of the pages
    "dictionary_bytes",
    "at",  # in the file
    "bytes",
    "staged_at",  # in the buffer: the dictionary, then the pages
    "codec",
    "slots",
    "inflated",  # the most that its pages may inflate to
    "keep_from",
    "keep_to",
    "max_repeat",
    "max_level",
    "width",
)

PAGE = record(
    "part",
    "kind",
    "header_at",
    "body_at",
    "end",
    "values_at",  # after the levels of a version 2 page, which are never compressed
    "size",  # of the bytes from `values_at` on, inflated
    "codec",
    "checksum",  # -1 if there is none
    "slots",
    "repeat_bytes",  # -1 unless it is a version 2 page
    "level_bytes",
    "inflated_at",
)

TOTALS = record("slots", "entries", "coded")

OK, TABLE_FULL, BAD_HEADER, BAD_SIZE, BAD_COUNT, BAD_DICTIONARY, UNSUPPORTED, TOO_LARGE = range(8)
FAULTS = {
    BAD_HEADER: "a page header cannot be read",
    BAD_SIZE: "a page's size is impossible",
    BAD_COUNT: "its pages do not hold the number of values that the footer gives",
    BAD_DICTIONARY: "its dictionary page is missing or misplaced",
}

_HEADER = np.array(
    [
        *(path(number) for number in (1, 2, 3, 4)),
        *(path(5, number) for number in (1, 2, 3, 4)),
        *(path(7, number) for number in (1, 2)),
        *(path(8, number) for number in (1, 4, 5, 6, 7)),
    ]
)
_TYPE, _INFLATED, _STORED, _CHECKSUM = range(4)
_V1_SLOTS, _V1_ENCODING, _V1_LEVEL_ENCODING, _V1_REPEAT_ENCODING = range(4, 8)
_DICTIONARY_SLOTS, _DICTIONARY_ENCODING = range(8, 10)
_V2_SLOTS, _V2_ENCODING, _V2_LEVEL_BYTES, _V2_REPEAT_BYTES, _V2_COMPRESSED = range(10, 15)

HeaderRoom = tuple[Array, Array, Array]

_INT32_LIMIT = 1 << 31
# A three-byte copy makes at most 64 bytes.
_SNAPPY_MAX_GROWTH = 22


def header_room() -> HeaderRoom:
    """What `read_header` works in. As a constant, the fields would compile `read_records` a second time."""
    return _HEADER, np.empty((1, len(_HEADER)), np.int64), new_stack()


@compiled
def read_header(buffer: Bytes, at: int, end: int, part: Any, page: Any, room: HeaderRoom) -> int:
    """Describe the page at `at`, whose body may go on past `end`. Pages of other types get the kind -1."""
    fields, table, stack = room
    body_at, _ = read_records(buffer, at, end, ROOT, fields, table, stack)
    return BAD_HEADER if body_at < 0 else describe_page(table[0], at, body_at, part, page)


@compiled
def describe_page(header: Array, at: int, body_at: int, part: Any, page: Any) -> int:
    stored, size = header[_STORED], header[_INFLATED]
    if not (0 <= stored < _INT32_LIMIT and 0 <= size < _INT32_LIMIT):
        return BAD_SIZE
    page["header_at"], page["body_at"], page["values_at"], page["end"] = (
        at,
        body_at,
        body_at,
        body_at + stored,
    )
    page["checksum"] = -1 if header[_CHECKSUM] == MISSING else header[_CHECKSUM] & 0xFFFFFFFF
    page["codec"], page["repeat_bytes"], page["level_bytes"] = part["codec"], -1, -1

    if header[_TYPE] == spec.DICTIONARY_PAGE:
        slots, encoding = header[_DICTIONARY_SLOTS], header[_DICTIONARY_ENCODING]
        if encoding not in (spec.PLAIN, spec.PLAIN_DICTIONARY) or part["width"] == decode.BOOLEAN:
            return UNSUPPORTED
        if slots > size // max(part["width"], 4):
            return BAD_SIZE
        page["kind"] = decode.DICTIONARY
    elif header[_TYPE] == spec.DATA_PAGE:
        slots, page["kind"] = header[_V1_SLOTS], _data_kind(header[_V1_ENCODING], part["width"])
        if page["kind"] < 0 or (part["max_level"] and header[_V1_LEVEL_ENCODING] != spec.RLE):
            return UNSUPPORTED
        if part["max_repeat"] and header[_V1_REPEAT_ENCODING] != spec.RLE:
            return UNSUPPORTED
    elif header[_TYPE] == spec.DATA_PAGE_V2:
        slots, page["kind"] = header[_V2_SLOTS], _data_kind(header[_V2_ENCODING], part["width"])
        if page["kind"] < 0:
            return UNSUPPORTED
        repeat_bytes, level_bytes = header[_V2_REPEAT_BYTES], header[_V2_LEVEL_BYTES]
        room = min(stored, size)
        if not (0 <= repeat_bytes <= room and 0 <= level_bytes <= room - repeat_bytes):
            return BAD_SIZE
        page["repeat_bytes"], page["level_bytes"] = repeat_bytes, level_bytes
        page["values_at"] += repeat_bytes + level_bytes
        size -= repeat_bytes + level_bytes
        if header[_V2_COMPRESSED] == 0:
            page["codec"] = spec.UNCOMPRESSED
    else:
        slots, size, page["kind"] = 0, 0, -1

    stored = page["end"] - page["values_at"]
    if page["codec"] == spec.UNCOMPRESSED or size == 0:
        page["codec"], size = spec.UNCOMPRESSED, stored if size else 0
    elif stored == 0 or (page["codec"] == spec.SNAPPY and size > stored * _SNAPPY_MAX_GROWTH):
        return BAD_SIZE
    if size > MAX_PAGE_BYTES:
        return TOO_LARGE
    page["slots"], page["size"], page["inflated_at"] = slots, size, page["values_at"]
    return OK if 0 <= slots < _INT32_LIMIT else BAD_COUNT


@compiled
def _data_kind(encoding: int, width: int) -> int:
    if encoding == spec.PLAIN:
        return decode.PLAIN
    if width == decode.BOOLEAN:
        return decode.RLE_BOOLEANS if encoding == spec.RLE else -1
    return decode.INDICES if encoding in (spec.PLAIN_DICTIONARY, spec.RLE_DICTIONARY) else -1


@compiled
def scan_parts(
    buffer: Bytes, parts: Array, first: int, last: int, pages: Array, room: HeaderRoom
) -> tuple[int, int]:
    """List the pages of parts `first` to `last`. Returns OK and their number, or a fault and its part."""
    count = 0
    for index in range(first, last):
        part = parts[index]
        at, end = part["staged_at"], part["staged_at"] + part["dictionary_bytes"] + part["bytes"]
        slots, inflated, has_dictionary = 0, 0, False
        while slots < part["slots"]:
            if count == len(pages):
                return TABLE_FULL, index
            page = pages[count]
            status = read_header(buffer, at, end, part, page, room) if at < end else BAD_COUNT
            if status != OK:
                return status, index
            at, page["part"] = page["end"], index
            inflated += page["size"] if page["codec"] == spec.ZSTD else 0
            if at > end or inflated > part["inflated"]:
                return BAD_SIZE, index
            if page["kind"] == decode.DICTIONARY:
                if has_dictionary or slots:
                    return BAD_DICTIONARY, index
                has_dictionary = True
            elif page["slots"] == 0:
                continue
            else:
                slots += page["slots"]
            if page["kind"] == decode.INDICES and not has_dictionary:
                return BAD_DICTIONARY, index
            count += 1
        if slots != part["slots"]:
            return BAD_COUNT, index
    return OK, count


def plan_jobs(parts: Array, pages: Array, totals: Array) -> Array:
    """A decoder job for each page, in order. Fills the TOTALS of each column."""
    fill_jobs(parts, pages, totals, jobs := np.zeros(len(pages), JOB))
    return jobs


@compiled
def fill_jobs(parts: Array, pages: Array, totals: Array, jobs: Array) -> None:
    for page in pages:
        part = parts[page["part"]]
        if page["kind"] == decode.DICTIONARY or part["width"] == decode.STRING:
            totals[part["column"]]["coded"] = totals[part["column"]]["entries"] = 1

    current, slot, dictionary_start, dictionary_size = -1, 0, 0, 0
    for index in range(len(pages)):
        page, job = pages[index], jobs[index]
        part = parts[page["part"]]
        total = totals[part["column"]]
        if page["part"] != current:
            current, slot = page["part"], 0
        job["column"], job["kind"], job["width"] = part["column"], page["kind"], part["width"]
        job["at"], job["size"], job["slots"] = page["inflated_at"], page["size"], page["slots"]
        job["levels_at"] = page["body_at"] if page["repeat_bytes"] >= 0 else -1
        job["repeat_bytes"], job["level_bytes"] = page["repeat_bytes"], page["level_bytes"]
        job["first_slot"], job["first_entry"] = total["slots"], total["entries"]
        if page["kind"] == decode.DICTIONARY:
            dictionary_start, dictionary_size, job["keep_to"] = total["entries"], page["slots"], page["slots"]
            total["entries"] += dictionary_size
            continue
        job["max_repeat"], job["max_level"] = part["max_repeat"], part["max_level"]
        job["keep_to"] = min(max(part["keep_to"] - slot, 0), page["slots"])
        job["keep_from"] = min(max(part["keep_from"] - slot, 0), job["keep_to"])
        slot += page["slots"]
        total["slots"] += job["keep_to"] - job["keep_from"]
        if page["kind"] == decode.INDICES:
            job["first_entry"], job["dictionary_size"] = dictionary_start, dictionary_size
        else:
            total["entries"] += job["keep_to"] - job["keep_from"]
