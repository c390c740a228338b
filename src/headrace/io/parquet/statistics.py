"""The smallest and largest value of each column chunk, which let other readers skip row groups."""

import pyarrow as pa

from headrace.io.parquet import spec
from headrace.io.parquet.leaves import Leaf
from headrace.io.parquet.page_layout import PIECES_PER_PAGE
from headrace.kernels.cpu.primitives import Array, Bytes, compiled, load32, load64

UNORDERED, SIGNED, UNSIGNED, FLOATING = range(4)

_LOWEST, _HIGHEST = -(1 << 63), (1 << 63) - 1
_INFINITY_32, _INFINITY_64 = 0x7F800000 << 32, 0x7FF << 52


def ordering(leaf: Leaf) -> int:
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
def find_ranges(buffer: Bytes, pages: Array, pieces: Array, chunks: Array) -> None:
    """Fill in each chunk's range from its dictionary or PLAIN pages. A chunk with a NaN gets none."""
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
