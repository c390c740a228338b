"""Snappy's raw format, checked at every step. Calling pyarrow for each page would take the GIL as often."""

import numpy as np

from headrace.kernels.cpu.primitives import (
    Array,
    Bytes,
    compiled,
    copy_bytes,
    load8,
    load32,
    load64,
    store8,
    store64,
    varint,
)

# An element this short is copied as two whole words, whichever kind it is.
_SHORT = 16


def _tag_table() -> Array:
    """For each tag: its operand's bytes, its length, the top bits of its distance, and its operand's mask."""
    tag = np.arange(256)
    kind, length = tag & 3, (tag >> 2) + 1
    operand_bytes = np.where(kind == 0, np.maximum(length - 60, 0), 1 << kind >> 1)
    lengths = np.where(kind == 1, (tag >> 2 & 7) + 4, length)
    return np.stack(
        [operand_bytes, lengths, np.where(kind == 1, tag >> 5 << 8, 0), (1 << 8 * operand_bytes) - 1], 1
    )


_TAGS = _tag_table()


@compiled
def _inflate(buffer: Bytes, at: int, end: int, size: int, target: int) -> bool:
    """Whether `buffer[at:end]` inflates to exactly `size` bytes at `target`. Loads overrun `end` by 16."""
    declared, at = varint(buffer, at, end, 5)
    if at > end or declared != size:
        return False

    to, limit = target, target + size
    while at < end:
        tag = load8(buffer, at)
        row = np.uint64(tag)
        length, operand = _TAGS[row, 1], load32(buffer, at + 1) & _TAGS[row, 3]
        # All ones for a literal. Literals and copies alternate at random, so a branch would be mispredicted.
        literal = -int(tag & 3 == 0)
        distance = operand | _TAGS[row, 2]
        following = at + (((tag >> 2) + 2) if tag & 3 == 0 else (tag & 3) + 1)
        is_plain = (literal != 0) | ((distance >= 8) & (distance <= to - target) & (tag & 3 != 3))
        if is_plain & (length <= _SHORT) & (to + _SHORT <= limit):
            source = ((at + 1) & literal) | ((to - distance) & ~literal)
            store64(buffer, to, load64(buffer, source))
            store64(buffer, to + 8, load64(buffer, source + 8))
            at, to = following, to + length
            continue

        at += 1 + _TAGS[row, 0]
        if literal:
            length = operand + 1 if _TAGS[row, 0] else length
            if length > end - at or length > limit - to:
                return False
            copy_bytes(buffer, to, buffer, at, length)
            at += length
        else:
            if distance == 0 or distance > to - target or length > limit - to:
                return False
            _repeat(buffer, to, distance, length, limit - to)
        to += length
    return at == end and to == limit


@compiled
def _repeat(buffer: Bytes, at: int, distance: int, length: int, room: int) -> None:
    if distance >= 8 and length + 8 <= room:
        for word in range((length + 7) >> 3):
            store64(buffer, at + 8 * word, load64(buffer, at + 8 * word - distance))
    else:
        for byte in range(length):
            store8(buffer, at + byte, load8(buffer, at + byte - distance))


@compiled
def inflate_all(buffer: Bytes, blocks: Array) -> bool:
    """Whether all the blocks were sound."""
    for block in blocks:
        if not _inflate(buffer, block["at"], block["at"] + block["stored"], block["size"], block["target"]):
            return False
    return True
