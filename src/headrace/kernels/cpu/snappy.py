"""Snappy's raw format, checked at every step.

It inflates pages on the CPU, where a call to pyarrow for each would hold the GIL between pages.
Without a target it only checks a page, which nvCOMP does not do.
"""

from headrace.kernels.cpu.primitives import Array, Bytes, compiled, copy_bytes, load8, load64, store8, store64


@compiled
def inflate(buffer: Bytes, at: int, end: int, size: int, target: int) -> bool:
    """Whether `buffer[at:end]` inflates to exactly `size` bytes, written at `target` unless that is -1.

    The buffer must go on for 8 bytes after `end`.
    """
    declared, shift = 0, 0
    while True:
        if at >= end or shift > 28:
            return False
        byte = load8(buffer, at)
        declared |= (byte & 0x7F) << shift
        at, shift = at + 1, shift + 7
        if byte < 0x80:
            break
    if declared != size:
        return False

    done = 0
    while at < end:
        tag, following = load8(buffer, at), load64(buffer, at + 1)
        length = (tag >> 2) + 1
        if tag & 3 == 0:
            extra = max(length - 60, 0)
            if extra:
                length = (following & ((1 << 8 * extra) - 1)) + 1
            at += 1 + extra
            if length > end - at or length > size - done:
                return False
            if target >= 0 and length <= 8 <= size - done:
                store64(buffer, target + done, following if extra == 0 else load64(buffer, at))
            elif target >= 0:
                copy_bytes(buffer, target + done, buffer, at, length)
            at += length
        else:
            extra = 1 << ((tag & 3) - 1)
            distance = following & ((1 << 8 * extra) - 1)
            if extra == 1:
                length, distance = ((tag >> 2) & 7) + 4, distance | (tag >> 5 << 8)
            at += 1 + extra
            if at > end or distance == 0 or distance > done or length > size - done:
                return False
            if target >= 0:
                _repeat(buffer, target + done, distance, length, size - done)
        done += length
    return done == size


@compiled
def _repeat(buffer: Bytes, at: int, distance: int, length: int, room: int) -> None:
    if distance >= 8 and length + 8 <= room:
        for word in range((length + 7) >> 3):
            store64(buffer, at + 8 * word, load64(buffer, at + 8 * word - distance))
    else:
        for byte in range(length):
            store8(buffer, at + byte, load8(buffer, at + byte - distance))


@compiled
def inflate_all(buffer: Bytes, blocks: Array, write: bool) -> int:
    """The first block that is damaged, or -1."""
    for index in range(len(blocks)):
        block = blocks[index]
        at, target = block["at"], block["target"] if write else -1
        if not inflate(buffer, at, at + block["stored"], block["size"], target):
            return index
    return -1
