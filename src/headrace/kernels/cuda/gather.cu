// Gathers and the shuffle. kernels/gather.py gives the layouts.

constexpr int LANES_PER_RANGE = 8;
constexpr int ROUNDS = 6;

// `columns` holds the addresses of each column's values and codes. Blocks run column by column, so
// the random reads of one column stay in the L2 cache.
template <typename T>
__device__ void gather_block(T* block, const i64* columns, const i32* rows, i64 count) {
    const i64 index = thread_index();
    if (index >= count) return;
    const T* values = (const T*)columns[2 * blockIdx.y];
    const i32* codes = (const i32*)columns[2 * blockIdx.y + 1];
    block[blockIdx.y * count + index] = values[codes ? codes[rows[index]] : rows[index]];
}

#define GATHER_BLOCK(BYTES, T) \
    KERNEL gather_block_##BYTES(T* block, const i64* columns, const i32* rows, i64 count) { \
        gather_block(block, columns, rows, count); \
    }
GATHER_BLOCK(1, u8)
GATHER_BLOCK(2, u16)
GATHER_BLOCK(4, u32)
GATHER_BLOCK(8, u64)

KERNEL gather_ranges(u8* target, const i64* offsets, const u8* source, const i64* starts, i64 count) {
    const i64 row = thread_index() / LANES_PER_RANGE;
    if (row >= count) return;
    const i64 at = offsets[row], length = offsets[row + 1] - at, start = starts[row];
    for (i64 i = threadIdx.x % LANES_PER_RANGE; i < length; i += LANES_PER_RANGE)
        target[at + i] = source[start + i];
}

KERNEL range_positions(i32* positions, const i64* offsets, const i64* starts, i64 count) {
    const i64 row = thread_index() / LANES_PER_RANGE;
    if (row >= count) return;
    const i64 at = offsets[row], length = offsets[row + 1] - at, start = starts[row];
    for (i64 i = threadIdx.x % LANES_PER_RANGE; i < length; i += LANES_PER_RANGE)
        positions[at + i] = start + i;
}

KERNEL shuffled_positions(i32* positions, i64 count, i64 start, i64 size, i64 bits, u64 key) {
    const i64 index = thread_index();
    if (index >= count) return;
    const int low_bits = bits / 2;
    const u64 low_mask = (1ull << low_bits) - 1, high_mask = (1ull << (bits - low_bits)) - 1;
    u64 position = start + index;
    do {
        u64 low = position & low_mask, high = position >> low_bits;
        for (u64 turn = 0; turn < ROUNDS; turn += 2) {
            high ^= mix(key ^ (turn << 32) ^ low) & high_mask;
            low ^= mix(key ^ ((turn + 1) << 32) ^ high) & low_mask;
        }
        position = (high << low_bits) | low;
    } while (position >= (u64)size);
    positions[index] = position;
}
