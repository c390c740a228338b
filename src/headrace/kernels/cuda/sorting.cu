// The sort key of each string at `depth`. kernels/sorting.py gives its layout.

KERNEL words_at(u64* words, i64 count, i64 depth, const u8* data, const i64* offsets, const i64* rows) {
    const i64 index = thread_index();
    if (index >= count) return;
    const i64 at = offsets[rows[index]] + depth, left = offsets[rows[index] + 1] - at;
    u64 word = min(left, 8ll);
    for (int byte = 0; byte < min(left, 7ll); ++byte) word |= (u64)data[at + byte] << (56 - 8 * byte);
    words[index] = word ^ (1ull << 63);
}
