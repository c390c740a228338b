// Hash tables, one thread a key. kernels/hashing.py gives the layout; integer keys have null offsets.

constexpr u64 ROW_BITS = 0xffffffffull;

struct Keys {
    const i64* words;
    const u8* data;
    const i64* offsets;
};

__device__ bool same_key(Keys keys, i64 row, Keys others, i64 other) {
    if (keys.words[row] != others.words[other]) return false;
    if (!keys.offsets) return true;
    const i64 length = keys.offsets[row + 1] - keys.offsets[row];
    if (length != others.offsets[other + 1] - others.offsets[other]) return false;
    const u8* left = keys.data + keys.offsets[row];
    const u8* right = others.data + others.offsets[other];
    u32 difference = 0;
    for (i64 i = 0; i < length; ++i) difference |= left[i] ^ right[i];
    return difference == 0;
}

KERNEL hash_strings(i64* words, i64 count, const u8* data, const i64* offsets) {
    const i64 row = thread_index();
    if (row >= count) return;
    i64 at = offsets[row];
    const i64 end = offsets[row + 1];
    u64 word = mix(end - at);
    for (; at + 8 <= end; at += 8) word = mix(word ^ load_bytes(data + at, 8));
    words[row] = word ^ load_bytes(data + at, end - at);
}

KERNEL insert(u64* slots, i64 capacity, const i64* words, const u8* data, const i64* offsets, i64 count,
              i32* representatives) {
    const i64 row = thread_index();
    if (row >= count) return;
    const Keys keys{words, data, offsets};
    const u64 hashed = mix(words[row]), tag = hashed & ~ROW_BITS;
    for (u64 place = hashed & (capacity - 1);; place = (place + 1) & (capacity - 1)) {
        // Reading first keeps frequent keys off the atomics. A slot never changes once it is filled.
        u64 slot = *(volatile u64*)(slots + place);
        if (slot == 0) slot = atomicCAS(slots + place, 0ull, tag | (row + 1));
        const i64 held = slot == 0 ? row : (i64)(slot & ROW_BITS) - 1;
        if (slot == 0 || ((slot & ~ROW_BITS) == tag && same_key(keys, row, keys, held))) {
            representatives[row] = held;
            return;
        }
    }
}

KERNEL find(const u64* slots, i64 capacity, const i64* words, const u8* data, const i64* offsets,
            const i64* query_words, const u8* query_data, const i64* query_offsets, i64 count, i32* rows) {
    const i64 query = thread_index();
    if (query >= count) return;
    const Keys keys{words, data, offsets}, queries{query_words, query_data, query_offsets};
    const u64 hashed = mix(query_words[query]), tag = hashed & ~ROW_BITS;
    for (u64 place = hashed & (capacity - 1);; place = (place + 1) & (capacity - 1)) {
        const u64 slot = slots[place];
        const i64 held = (i64)(slot & ROW_BITS) - 1;
        if (slot == 0 || ((slot & ~ROW_BITS) == tag && same_key(queries, query, keys, held))) {
            rows[query] = held;
            return;
        }
    }
}

// Ids are skewed, and atomics on one address run one at a time. So each block counts in shared memory
// the first code to claim each bin, which the frequent codes usually are, and sends the rest to `totals`.
KERNEL histogram(u64* totals, const i32* codes, i64 count, const i64* weights) {
    constexpr int BINS = 2048;
    __shared__ i32 owners[BINS];
    __shared__ u32 sums[BINS];
    for (int bin = threadIdx.x; bin < BINS; bin += blockDim.x) owners[bin] = -1, sums[bin] = 0;
    __syncthreads();

    const i64 share = (count + gridDim.x - 1) / gridDim.x;
    const i64 end = min(count, (blockIdx.x + 1) * share);
    const u64 heaviest_in_shared = 0xffffffffull / share;
    for (i64 row = blockIdx.x * share + threadIdx.x; row < end; row += blockDim.x) {
        const i32 code = codes[row], bin = code % BINS;
        const u64 weight = weights ? weights[row] : 1;
        i32 owner = *(volatile i32*)(owners + bin);
        if (owner < 0) owner = atomicCAS(owners + bin, -1, code);
        if ((owner < 0 || owner == code) && weight <= heaviest_in_shared) atomicAdd(sums + bin, (u32)weight);
        else atomicAdd(totals + code, weight);
    }
    __syncthreads();
    for (int bin = threadIdx.x; bin < BINS; bin += blockDim.x)
        if (sums[bin]) atomicAdd(totals + owners[bin], (u64)sums[bin]);
}
