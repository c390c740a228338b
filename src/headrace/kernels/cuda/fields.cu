// Lines and fields of delimited text. kernels/fields.py gives the layouts.

constexpr int BYTES_PER_WARP = 2048;

// `text` is padded, so the byte after its last may be read.
__device__ inline bool starts_line(const u8* text, i64 size, i64 at, bool keep_blank) {
    if (at >= size || (at > 0 && text[at - 1] != '\n')) return false;
    return keep_blank || text[at + (text[at] == '\r')] != '\n';
}

// A warp takes one stretch of the text, so its lanes leave together or not at all.
KERNEL count_lines(i64* counts, const u8* text, i64 size, i64 keep_blank) {
    const i64 stretch = thread_index() / 32, begin = stretch * BYTES_PER_WARP;
    if (begin >= size) return;
    const int lane = threadIdx.x % 32;
    int count = 0;
    for (int step = lane; step < BYTES_PER_WARP; step += 32)
        count += __popc(__ballot_sync(ALL_LANES, starts_line(text, size, begin + step, keep_blank)));
    if (lane == 0) counts[stretch] = count;
}

KERNEL line_starts(i64* starts, const i64* lines_before, const u8* text, i64 size, i64 keep_blank) {
    const i64 stretch = thread_index() / 32, begin = stretch * BYTES_PER_WARP;
    if (begin >= size) return;
    const int lane = threadIdx.x % 32;
    i64 line = lines_before[stretch];
    for (int step = lane; step < BYTES_PER_WARP; step += 32) {
        const bool found = starts_line(text, size, begin + step, keep_blank);
        const u32 finders = __ballot_sync(ALL_LANES, found);
        if (found) starts[line + __popc(finders & ((1u << lane) - 1))] = begin + step;
        line += __popc(finders);
    }
}

// A thread walks one line. It never passes the line's end, so fields that are missing come out null.
KERNEL split_fields(
    const i64* targets, i64 width, const u8* text, i64 size, const i64* starts, i64 count, i64 separator
) {
    const i64 line = thread_index();
    if (line >= count) return;
    i64 at = starts[line];
    for (i64 field = 0; field < width; ++field) {
        const i64 start = at;
        u64 magnitude = 0;
        bool ends_in_digit = false;
        for (; at < size; ++at) {
            const u8 byte = text[at];
            if (byte == separator || byte == '\n' || byte == '\r') break;
            ends_in_digit = byte >= '0' && byte <= '9';
            if (ends_in_digit) magnitude = magnitude * 10 + (byte - '0');
        }
        const i64 length = at - start;
        if (at < size && text[at] == separator) ++at;

        i64* values = (i64*)targets[3 * field];
        i64* lengths = (i64*)targets[3 * field + 1];
        u8* valid = (u8*)targets[3 * field + 2];
        if (!values) continue;
        if (lengths) {
            values[line] = start;
            lengths[line] = length;
        } else {
            values[line] = !ends_in_digit ? 0 : text[start] == '-' ? 0 - magnitude : magnitude;
        }
        if (valid) valid[line] = lengths ? length > 0 : ends_in_digit;
    }
}
