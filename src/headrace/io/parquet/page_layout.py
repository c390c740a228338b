"""Lays out version 1 pages as pieces for the encoder: headers as literals, and the rest as packed items.

Every page is four pieces, some of them empty: its header, repetition levels, definition levels and values.
"""

from typing import Any

import numpy as np

from headrace.io.parquet import spec
from headrace.io.parquet.thrift import I32, STRUCT, put_byte, put_field, put_integer, put_varint
from headrace.kernels.cpu.primitives import Array, Bytes, bit_length, compiled, record, store32
from headrace.kernels.encode import PIECE

PIECES_PER_PAGE = 4
MAX_HEADER_BYTES = 48
_MAX_LITERAL_BYTES = MAX_HEADER_BYTES + 32

NEW_PAGE = record(
    "chunk",
    "type",
    "encoding",
    "slots",
    "max_level",
    "repeats",  # the address of its repetition levels, or 0 for a flat column
    "levels",  # the address of its definition levels, or 0 if all are `max_level`
    "source",  # the address of its uint16 codes, or of its PLAIN bytes or booleans
    "count",
    "bits",
)


@compiled
def put_page_header(buffer: Bytes, at: int, page: Any, size: int, stored: int, checksum: int) -> int:
    """`checksum` is -1 for none."""
    at = put_integer(buffer, at, 1, I32, page["type"])
    at = put_integer(buffer, put_integer(buffer, at, 1, I32, size), 1, I32, stored)
    last_field = 3
    if checksum >= 0:
        at, last_field = put_integer(buffer, at, 1, I32, checksum - (checksum >> 31 << 32)), 4
    is_data = page["type"] == spec.DATA_PAGE
    at = put_field(buffer, at, (5 if is_data else 7) - last_field, STRUCT)
    at = put_integer(buffer, put_integer(buffer, at, 1, I32, page["slots"]), 1, I32, page["encoding"])
    if is_data:
        at = put_integer(buffer, put_integer(buffer, at, 1, I32, spec.RLE), 1, I32, spec.RLE)
    return put_byte(buffer, put_byte(buffer, at, 0), 0)


@compiled
def _packed_run(
    literals: Bytes, at: int, piece: Any, source: int, count: int, item_bytes: int, bits: int
) -> int:
    groups = (count + 7) >> 3
    piece["source"], piece["count"], piece["item_bytes"], piece["bits"] = source, count, item_bytes, bits
    piece["bytes"] = groups * bits
    return put_varint(literals, at, groups << 1 | 1)


@compiled
def _levels(literals: Bytes, at: int, piece: Any, source: int, slots: int, largest: int) -> int:
    if source:
        end = _packed_run(literals, at + 4, piece, source, slots, 1, bit_length(largest))
    else:
        end = put_byte(literals, put_varint(literals, at + 4, slots << 1), largest)
    store32(literals, at, end - at - 4 + piece["bytes"])
    piece["literal_at"], piece["literal_bytes"] = at, end - at
    return end


def lay_out(pages: Array) -> tuple[Array, Bytes]:
    """The pieces, with their targets end to end from 0, and the literals that they refer to."""
    pieces = np.zeros(len(pages) * PIECES_PER_PAGE, PIECE)
    literals = np.empty(len(pages) * _MAX_LITERAL_BYTES, np.uint8)
    return pieces, literals[: fill_pieces(pages, pieces, literals)]


@compiled
def fill_pieces(pages: Array, pieces: Array, literals: Bytes) -> int:
    """Returns the end of the literals."""
    at = target = 0
    for index in range(len(pages)):
        page, own = pages[index], pieces[index * PIECES_PER_PAGE : (index + 1) * PIECES_PER_PAGE]
        header, values = own[0], own[3]
        if page["repeats"]:
            at = _levels(literals, at, own[1], page["repeats"], page["slots"], 1)
        if page["type"] == spec.DATA_PAGE:
            at = _levels(literals, at, own[2], page["levels"], page["slots"], page["max_level"])

        values["literal_at"] = at
        if page["encoding"] == spec.RLE_DICTIONARY:
            at = put_byte(literals, at, page["bits"])
            if page["count"]:
                at = _packed_run(literals, at, values, page["source"], page["count"], 2, page["bits"])
        else:
            values["source"], values["count"], values["item_bytes"] = page["source"], page["count"], 1
            values["bits"], values["bytes"] = page["bits"], (page["count"] * page["bits"] + 7) >> 3
        values["literal_bytes"] = at - values["literal_at"]

        size = 0
        for piece in own:
            size += piece["literal_bytes"] + piece["bytes"]
        header["literal_at"], at = at, put_page_header(literals, at, page, size, size, -1)
        header["literal_bytes"] = at - header["literal_at"]
        for piece in own:
            piece["target"], target = target, target + piece["literal_bytes"] + piece["bytes"]
    return at
