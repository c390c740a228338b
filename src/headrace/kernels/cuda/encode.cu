// Dictionaries and bit packing. kernels/encode.py gives the layouts.

struct Dictionary { const void* values; const i32* picks; i64 choices, count, width; u16* codes; void* entries; i64 room; };
struct Piece { i64 target, literal_at, literal_bytes; const u8* source; i64 count, item_bytes, bits, bytes; };

// One block builds one dictionary. A slot of its table holds a row plus one. The row that claims a slot
// takes the next code, and after a barrier every other row copies the code of the row in its slot.
template <typename T>
__device__ u32 build_dictionary(const Dictionary job, u32* table, volatile u32* size) {
    const auto value_of = [&](i64 row) { return ((const T*)job.values)[job.picks ? job.picks[row] : row]; };
    // Threads may overshoot `room` by one entry each, which the table must still hold.
    const int bits = 32 - __clz((u32)(2 * job.room - 1));
    const u32 mask = (1u << bits) - 1;
    for (u32 place = threadIdx.x; place <= mask; place += blockDim.x) table[place] = 0;
    if (threadIdx.x == 0) *size = 0;
    __syncthreads();

    for (i64 row = threadIdx.x; row < job.count && *size <= job.room; row += blockDim.x) {
        const T value = value_of(row);
        for (u32 place = value * 0x9E3779B97F4A7C15ull >> (64 - bits);; place = (place + 1) & mask) {
            u32 slot = table[place];
            if (slot == 0) slot = atomicCAS(table + place, 0u, (u32)row + 1);
            if (slot == 0) {
                const u32 code = atomicAdd((u32*)size, 1u);
                if (code < job.room) ((T*)job.entries)[code] = value, job.codes[row] = code;
            }
            if (slot == 0 || value_of(slot - 1) == value) break;
        }
    }
    __syncthreads();
    const u32 entries = *size;
    for (i64 row = threadIdx.x; row < job.count && entries <= job.room; row += blockDim.x) {
        const T value = value_of(row);
        u32 place = value * 0x9E3779B97F4A7C15ull >> (64 - bits), holder;
        // The atomics went to the L2 cache, so the table is read there.
        while (holder = __ldcg(table + place) - 1, value_of(holder) != value) place = (place + 1) & mask;
        if (holder != row) job.codes[row] = job.codes[holder];
    }
    __syncthreads();
    return entries <= job.room ? entries : 0;
}

KERNEL __launch_bounds__(1024) build_dictionaries(const Dictionary* jobs, i64 count, u32* tables, i64 capacity,
                                                  i64* sizes) {
    __shared__ u32 size;
    u32* table = tables + blockIdx.x * capacity;
    for (i64 index = blockIdx.x; index < count; index += gridDim.x) {
        const Dictionary job = jobs[index];
        const u32 entries = job.count == 0 ? 0
                            : job.width == 8 ? build_dictionary<u64>(job, table, &size)
                                             : build_dictionary<u32>(job, table, &size);
        if (threadIdx.x == 0) sizes[index] = entries;
    }
}

// One block a piece, and one thread a byte.
KERNEL assemble(u8* buffer, const Piece* pieces, const u8* literals) {
    const Piece piece = pieces[blockIdx.x];
    u8* target = buffer + piece.target;
    if (threadIdx.x < piece.literal_bytes) target[threadIdx.x] = literals[piece.literal_at + threadIdx.x];
    target += piece.literal_bytes;
    if (piece.item_bytes == 1 && piece.bits == 8) {
        for (i64 byte = threadIdx.x; byte < piece.bytes; byte += blockDim.x) target[byte] = piece.source[byte];
        return;
    }
    const u32 bits = piece.bits;
    for (u32 byte = threadIdx.x; byte < piece.bytes; byte += blockDim.x) {
        // Eight items fill `bits` bytes, which keeps the arithmetic within 32 bits.
        const u32 bit = byte % bits * 8, skipped = bit % bits;
        i64 item = (i64)(byte / bits) * 8 + bit / bits;
        u32 packed = 0;
        for (u32 held = 0; held < skipped + 8 && item < piece.count; held += bits, ++item)
            packed |= (u32)(piece.item_bytes == 2 ? ((const u16*)piece.source)[item] : piece.source[item]) << held;
        target[byte] = packed >> skipped;
    }
}
