"""Page decoding on the CPU. `kernels/decode.py` gives the layouts; every output is passed as bytes."""

from typing import Any

import numpy as np

from headrace.kernels.cpu.primitives import (
    Array,
    Bytes,
    bit_length,
    compiled,
    copy_bytes,
    load8,
    load32,
    load64,
    store8,
    store32,
    store64,
    unpack_four,
    varint,
)

# Kinds of page, special widths and statuses. cuda/decode.cu has the same numbers.
PLAIN, INDICES, RLE_BOOLEANS, DICTIONARY, LEVELS_ONLY = range(5)
BOOLEAN, STRING = 0, -1
OK, BAD_LEVELS, BAD_VALUES, BAD_INDEX = range(4)


@compiled
def _expand_runs(buffer: Bytes, at: int, end: int, bits: int, count: int, target: Array) -> bool:
    """Decode `count` values of the RLE and bit-packed hybrid to uint32. Writes up to 7 more."""
    mask, done = (1 << bits) - 1, 0
    while done < count:
        header, at = varint(buffer, at, end, 5)
        if at > end:
            return False
        if header & 1:
            run = min((header >> 1) * 8, count - done)
            if run * bits > (end - at) * 8:
                return False
            for group in range((run + 7) >> 3):
                source, place = at + group * bits, (done + group * 8) * 4
                if bits <= 16:
                    unpack_four(target, place, load64(buffer, source), bits)
                    unpack_four(
                        target, place + 16, load64(buffer, source + (bits >> 1)) >> 4 * (bits & 1), bits
                    )
                    continue
                for lane in range(8):
                    word = load64(buffer, source + (lane * bits >> 3))
                    store32(target, place + lane * 4, (word >> (lane * bits & 7)) & mask)
            at += (header >> 1) * bits
        else:
            run, value_bytes = min(header >> 1, count - done), (bits + 7) >> 3
            if value_bytes > end - at:
                return False
            value = load64(buffer, at) & ((1 << 8 * value_bytes) - 1)
            for pair in range((run + 7) >> 3 << 2):
                store64(target, done * 4 + pair * 8, value << 32 | value)
            at += value_bytes
        done += run
    return True


@compiled
def _largest(values: Array, count: int) -> int:
    largest = np.uint32(0)
    for index in range(count):
        largest = max(largest, values[index])
    return int(np.int64(largest))


@compiled
def _count_equal(values: Array, start: int, stop: int, wanted: int) -> int:
    part, count = values[start:stop], np.uint32(0)
    for index in range(len(part)):
        count = np.uint32(count + np.uint32(part[index] == np.uint32(wanted)))
    return int(np.int64(count))


@compiled
def _read_levels(buffer: Bytes, job: Any, repeats: Array, levels: Array) -> int:
    """Fill both kinds of level. Returns where the values start, or -1."""
    at, end = job["at"], job["at"] + job["size"]
    for is_repeat in (True, False):
        largest = job["max_repeat"] if is_repeat else job["max_level"]
        target = repeats if is_repeat else levels
        if largest == 0:
            continue
        if job["levels_at"] >= 0:
            start = job["levels_at"] + (0 if is_repeat else job["repeat_bytes"])
            stop = start + (job["repeat_bytes"] if is_repeat else job["level_bytes"])
        else:
            if end - at < 4 or load32(buffer, at) > end - at - 4:
                return -1
            start, stop = at + 4, at + 4 + load32(buffer, at)
            at = stop
        if not _expand_runs(buffer, start, stop, bit_length(largest), job["slots"], target):
            return -1
        if _largest(target, job["slots"]) > largest:
            return -1
    return int(at)


@compiled
def _spread_over_slots(
    source: Bytes, at: int, width: int, add: int, levels: Array, max_level: int, target: Bytes, place: int
) -> None:
    """Give each slot at `max_level` the next value plus `add`, and the other slots 0."""
    # The load is not conditional, because a branch on scattered nulls is mispredicted.
    if width == 4:
        for slot in range(len(levels)):
            present = int(levels[slot] == max_level)
            store32(target, place + slot * 4, (load32(source, at) + add) & -present)
            at += 4 * present
    else:
        for slot in range(len(levels)):
            present = int(levels[slot] == max_level)
            store64(target, place + slot * 8, load64(source, at) & -present)
            at += 8 * present


@compiled
def _read_strings(buffer: Bytes, at: int, job: Any, levels: Array, starts: Bytes, lengths: Bytes) -> int:
    """Returns the bytes of the kept strings, or -1."""
    end, total = job["at"] + job["size"], 0
    max_level, keep_from, first_entry = job["max_level"], job["keep_from"], job["first_entry"]
    for slot in range(job["keep_to"]):
        length = 0
        if levels[slot] == max_level:
            if end - at < 4 or load32(buffer, at) > end - at - 4:
                return -1
            length = load32(buffer, at)
            at += 4
        if slot >= keep_from:
            store64(starts, (first_entry + slot - keep_from) * 8, at)
            store32(lengths, (first_entry + slot - keep_from) * 4, length)
            total += length
        at += length
    return total


@compiled
def _read_small_values(buffer: Bytes, at: int, job: Any, count: int, target: Array) -> int:
    """Decode `count` dictionary indices or booleans to uint32, and return a status."""
    end = job["at"] + job["size"]
    if count == 0:
        return OK
    if job["kind"] == PLAIN:
        if count > (end - at) * 8:
            return BAD_VALUES
        for index in range(count):
            target[index] = (load8(buffer, at + (index >> 3)) >> (index & 7)) & 1
        return OK
    if job["kind"] == RLE_BOOLEANS:
        if end - at < 4 or not _expand_runs(buffer, at + 4, end, 1, count, target):
            return BAD_VALUES
        return OK if _largest(target, count) <= 1 else BAD_VALUES
    if at >= end or load8(buffer, at) > 32:
        return BAD_VALUES
    if not _expand_runs(buffer, at + 1, end, load8(buffer, at), count, target):
        return BAD_VALUES
    return OK if _largest(target, count) < job["dictionary_size"] else BAD_INDEX


@compiled
def _read_values(
    buffer: Bytes, at: int, job: Any, result: Any, levels: Array, scratch: Array, outputs: Any
) -> int:
    entries, lengths, codes = outputs
    kind, width, max_level = job["kind"], job["width"], job["max_level"]
    kept = levels[job["keep_from"] : job["keep_to"]]
    skipped = _count_equal(levels, 0, job["keep_from"], max_level)
    present = len(kept) - result["nulls"]
    if kind == INDICES or width == BOOLEAN:
        status = _read_small_values(buffer, at, job, skipped + present, scratch)
        if status != OK:
            return status
        target, place, add = entries, job["first_entry"] * 4, 0
        if kind == INDICES:
            target, place, add = codes, job["first_slot"] * 4, job["first_entry"]
        if result["nulls"]:
            _spread_over_slots(scratch.view(np.uint8), skipped * 4, 4, add, kept, max_level, target, place)
        else:
            for index in range(present):
                store32(target, place + index * 4, load32(scratch, (skipped + index) * 4) + add)
    elif width == STRING:
        result["string_bytes"] = _read_strings(buffer, at, job, levels, entries, lengths)
        if result["string_bytes"] < 0:
            return BAD_VALUES
    elif (skipped + present) * width > job["at"] + job["size"] - at:
        return BAD_VALUES
    elif result["nulls"]:
        place = job["first_entry"] * width
        _spread_over_slots(buffer, at + skipped * width, width, 0, kept, max_level, entries, place)
    else:
        copy_bytes(entries, job["first_entry"] * width, buffer, at + skipped * width, present * width)

    if len(codes):
        entries[: 8 if width in (8, STRING) else 4] = 0
        lengths[:4] = 0
    if len(codes) and kind != INDICES and kind != DICTIONARY:
        place, first_entry = job["first_slot"] * 4, job["first_entry"]
        for slot in range(len(kept)):
            store32(codes, place + slot * 4, first_entry + slot if kept[slot] == max_level else 0)
    return OK


@compiled
def _store_levels(levels: Array, job: Any, target: Bytes) -> None:
    if len(target):
        kept, place = levels[job["keep_from"] : job["keep_to"]], job["first_slot"]
        for slot in range(len(kept)):
            store8(target, place + slot, kept[slot])


@compiled
def decode_pages(
    buffer: Bytes,
    jobs: Array,
    results: Array,
    column: int,
    entries: Bytes,
    lengths: Bytes,
    codes: Bytes,
    all_levels: Bytes,
    all_repeats: Bytes,
) -> None:
    """Run the jobs of one column."""
    max_slots = 0
    for job in jobs:
        max_slots = max(max_slots, job["slots"] if job["column"] == column else 0)
    levels, scratch = np.empty(max_slots + 8, np.uint32), np.empty(max_slots + 8, np.uint32)
    for index in range(len(jobs)):
        job, result = jobs[index], results[index]
        if job["column"] != column:
            continue
        if job["max_level"] == 0:
            levels[: job["slots"]] = 0
        at = _read_levels(buffer, job, scratch, levels)
        if at < 0:
            result["status"] = BAD_LEVELS
            return
        kept = job["keep_to"] - job["keep_from"]
        result["nulls"] = kept - _count_equal(levels, job["keep_from"], job["keep_to"], job["max_level"])
        if job["kind"] != DICTIONARY:
            result["rows"] = kept
            _store_levels(levels, job, all_levels)
        if job["max_repeat"]:
            result["rows"] = _count_equal(scratch, job["keep_from"], job["keep_to"], 0)
            _store_levels(scratch, job, all_repeats)
        if job["kind"] != LEVELS_ONLY:
            result["status"] = _read_values(
                buffer, at, job, result, levels, scratch, (entries, lengths, codes)
            )
            if result["status"] != OK:
                return
