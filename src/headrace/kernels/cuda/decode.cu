// Page decoding, one warp a page and 32 slots a step. kernels/decode.py gives the layouts, and
// cpu/decode.py the numbers below. All lanes of a warp hold the same reader state and branch together.

enum Kind { PLAIN, INDICES, RLE_BOOLEANS, DICTIONARY, LEVELS_ONLY };
enum Width { BOOLEAN = 0, STRING = -1 };
enum Status { OK, BAD_LEVELS, BAD_VALUES, BAD_INDEX };

struct Job {
    i64 column, kind, at, size, levels_at, repeat_bytes, level_bytes, max_repeat, max_level, width, slots,
        keep_from, keep_to, first_slot, first_entry, dictionary_size;
};
struct Result { i64 status, nulls, rows, string_bytes; };
struct Outputs { u8* entries; i32* lengths; i32* codes; u8* levels; u8* repeats; };

// A reader of the RLE and bit-packed hybrid.
struct Runs {
    i64 at = 0, end = 0, bit = -1, left = 0;  // `bit` is the next packed value, or -1 in a repeated run
    int bits = 0;
    u32 repeated = 0;

    __device__ void open(i64 start, i64 stop, int width) { at = start, end = stop, bits = width; }

    __device__ bool start_run(const u8* buffer) {
        u64 header = 0;
        for (int shift = 0;; shift += 7) {
            if (at >= end || shift > 28) return false;
            const u32 byte = __ldg(buffer + at++);
            header |= (u64)(byte & 0x7f) << shift;
            if (byte < 0x80) break;
        }
        if (header & 1) {
            const i64 size = (header >> 1) * bits;
            left = size <= end - at ? (header >> 1) * 8 : (end - at) * 8 / bits;
            bit = at * 8, at += size;
        } else {
            const int size = (bits + 7) >> 3;
            if (size > end - at) return false;
            repeated = word_at(buffer, at) & (u32)((1ull << 8 * size) - 1);
            left = header >> 1, bit = -1, at += size;
        }
        return true;
    }

    // Consumes `count` values, and gives this lane the one numbered `rank` if there is such a one.
    __device__ bool next(const u8* buffer, int count, int rank, u32& value) {
        for (int done = 0; done < count;) {
            if (left == 0 && !start_run(buffer)) return false;
            const int run = min(left, (i64)(count - done));
            if (rank >= done && rank < done + run)
                value = bit < 0 ? repeated : bits_at(buffer, bit + (rank - done) * bits) & (u32)((1ull << bits) - 1);
            if (bit >= 0) bit += run * bits;
            left -= run, done += run;
        }
        return true;
    }
};

// Finding a string takes the length of the one before. Ids tend to be of one length, so each lane
// guesses that its string is like the first, and the warp moves past all the correct guesses at once.
__device__ bool next_strings(const u8* buffer, i64& at, i64 end, int count, int rank, i64& start, u32& length) {
    const int lane = threadIdx.x % 32;
    for (int done = 0; done < count;) {
        if (end - at < 4) return false;
        const u32 first = word_at(buffer, at);
        const i64 stride = 4 + (i64)first, guess = at + lane * stride;
        const bool correct = lane < count - done && guess + stride <= end && word_at(buffer, guess) == first;
        const u32 wrong = ~__ballot_sync(ALL_LANES, correct);
        const int run = wrong ? __ffs(wrong) - 1 : 32;
        if (run == 0) return false;
        if (rank >= done && rank < done + run) start = at + (rank - done) * stride + 4, length = first;
        at += run * stride, done += run;
    }
    return true;
}

__device__ bool open_levels(const u8* buffer, const Job& job, bool is_repeat, i64& at, Runs& runs) {
    const int largest = is_repeat ? job.max_repeat : job.max_level, bits = 32 - __clz(largest);
    const i64 end = job.at + job.size;
    if (largest == 0) return true;
    if (job.levels_at >= 0) {
        const i64 start = job.levels_at + (is_repeat ? 0 : job.repeat_bytes);
        runs.open(start, start + (is_repeat ? job.repeat_bytes : job.level_bytes), bits);
        return true;
    }
    if (end - at < 4 || word_at(buffer, at) > end - at - 4) return false;
    runs.open(at + 4, at + 4 + word_at(buffer, at), bits);
    at = runs.end;
    return true;
}

// A dictionary of numbers can be long, so it is copied with many loads in flight.
__device__ Status copy_dictionary(const u8* buffer, const Job& job, u8* entries) {
    constexpr int BATCH = 8;
    if (job.slots * job.width > job.size) return BAD_VALUES;
    u32* target = (u32*)(entries + job.first_entry * job.width);
    const i64 count = job.slots * job.width / 4, at = job.at;
    for (i64 first = threadIdx.x % 32; first < count; first += 32 * BATCH) {
        u32 words[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; ++i) words[i] = word_at(buffer, at + 4 * min(first + 32 * i, count - 1));
#pragma unroll
        for (int i = 0; i < BATCH; ++i)
            if (first + 32 * i < count) target[first + 32 * i] = words[i];
    }
    return OK;
}

__device__ Status decode_page(const u8* buffer, const Job& job, const Outputs& out, Result& result) {
    const int lane = threadIdx.x % 32, kind = job.kind, width = job.width;
    const u32 max_level = job.max_level, max_repeat = job.max_repeat;
    const int keep_from = job.keep_from, keep_to = job.keep_to;
    const bool wide = width == 8 || width == STRING;
    if (out.codes && lane == 0) {
        if (wide) *(i64*)out.entries = 0; else *(i32*)out.entries = 0;
        if (out.lengths) out.lengths[0] = 0;
    }
    if (kind == DICTIONARY && width != STRING) return copy_dictionary(buffer, job, out.entries);

    i64 at = job.at, seen = 0;
    const i64 end = job.at + job.size;
    Runs repeats, levels, values;
    if (!open_levels(buffer, job, true, at, repeats) || !open_levels(buffer, job, false, at, levels))
        return BAD_LEVELS;
    // A reader that is left unopened fails on its first value. A page of nulls never asks for one.
    if (kind == INDICES && at < end && buffer[at] <= 32) values.open(at + 1, end, buffer[at]);
    if (kind == RLE_BOOLEANS && end - at >= 4) values.open(at + 4, end, 1);

    for (i64 first = 0; first < keep_to; first += 32) {
        const int count = min(32ll, keep_to - first);
        u32 level = 0, repeat = 0;
        if (max_repeat && !repeats.next(buffer, count, lane, repeat)) return BAD_LEVELS;
        if (max_level && !levels.next(buffer, count, lane, level)) return BAD_LEVELS;
        if (__any_sync(ALL_LANES, level > max_level || repeat > max_repeat)) return BAD_LEVELS;

        const bool present = lane < count && level == max_level;
        const u32 present_lanes = __ballot_sync(ALL_LANES, present);
        const int wanted = __popc(present_lanes), rank = present ? __popc(present_lanes & ((1u << lane) - 1)) : -1;
        i64 value = 0;
        u32 small = 0, length = 0;
        if (kind == LEVELS_ONLY) {
        } else if (kind == INDICES || kind == RLE_BOOLEANS) {
            if (!values.next(buffer, wanted, rank, small)) return BAD_VALUES;
            if (__any_sync(ALL_LANES, present && small >= (kind == INDICES ? job.dictionary_size : 2)))
                return kind == INDICES ? BAD_INDEX : BAD_VALUES;
            value = small;
        } else if (width == STRING) {
            if (!next_strings(buffer, at, end, wanted, rank, value, length)) return BAD_VALUES;
        } else {
            const i64 bits = width == BOOLEAN ? 1 : 8 * width, bit = at * 8 + (seen + rank) * bits;
            if ((seen + wanted) * bits > (end - at) * 8) return BAD_VALUES;
            if (present) value = bits_at(buffer, bit) & (width == BOOLEAN ? 1u : ~0u);
            if (present && width == 8) value |= (u64)bits_at(buffer, bit + 32) << 32;
        }
        seen += wanted;

        const i64 kept = first + lane - keep_from;
        if (lane >= count || kept < 0) continue;
        result.nulls += !present, result.string_bytes += length;
        const i64 slot = job.first_slot + kept, entry = job.first_entry + (kind == INDICES ? value : kept);
        if (kind != DICTIONARY) {
            result.rows += repeat == 0;
            if (out.levels) out.levels[slot] = level;
            if (out.repeats) out.repeats[slot] = repeat;
            if (out.codes) out.codes[slot] = present ? entry : 0;
        }
        if (kind == INDICES || kind == LEVELS_ONLY) continue;
        if (wide) ((i64*)out.entries)[entry] = value; else ((u32*)out.entries)[entry] = value;
        if (out.lengths) out.lengths[entry] = length;
    }
    return OK;
}

KERNEL decode_pages(const u8* buffer, const Job* jobs, i64 count, const Outputs* outputs, Result* results) {
    const i64 page = thread_index() / 32;
    if (page >= count) return;
    const Job job = jobs[page];
    const Outputs out = outputs[job.column];
    Result mine{};
    const Status status = decode_page(buffer, job, out, mine);
    const Result total{status, warp_sum(mine.nulls), warp_sum(mine.rows), warp_sum(mine.string_bytes)};
    if (threadIdx.x % 32 == 0) results[page] = total;
}
