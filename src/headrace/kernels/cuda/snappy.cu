// Checks snappy blocks before nvCOMP reads them, one warp a block. kernels/inflate.py gives the layout.

constexpr int PREFETCH_BYTES = 512;

struct Block { i64 at, stored, target, size; };

// A literal or a copy: the bytes that it takes up, the bytes that it makes, and how far back it reads.
struct Element { u64 stored; u32 length, distance; bool is_copy; };

__device__ inline Element element_at(const u8* buffer, i64 at) {
    const u32 tag = __ldg(buffer + at), following = word_at(buffer, at + 1), kind = tag & 3, length = (tag >> 2) + 1;
    const u32 extra = kind ? 1 << (kind - 1) : max(length, 60u) - 60;
    const u32 operand = following & (u32)((1ull << 8 * extra) - 1);
    if (kind == 1) return {2, (tag >> 2 & 7) + 4, operand | tag >> 5 << 8, true};
    if (kind) return {1 + extra, length, operand, true};
    const u64 literal = extra ? operand + 1ull : length;
    return {1 + extra + literal, (u32)literal, 0, false};
}

__device__ inline u32 sum_before(u32 own) {
    u32 sum = own;
    for (int distance = 1; distance < 32; distance *= 2) {
        const u32 before = __shfl_up_sync(ALL_LANES, sum, distance);
        if (threadIdx.x % 32 >= distance) sum += before;
    }
    return sum - own;
}

// Only the element before says where one starts. So each lane reads one at each of the next 32 bytes,
// and the warp then follows their chain from lane 0, doubling its stride.
__device__ bool is_sound(const u8* buffer, const Block block) {
    const u32 lane = threadIdx.x % 32;
    const i64 end = block.at + block.stored;
    i64 at = block.at, declared = 0, done = 0;
    for (int shift = 0;; shift += 7) {
        if (at >= end || shift > 28) return false;
        const u32 byte = __ldg(buffer + at++);
        declared |= (i64)(byte & 0x7f) << shift;
        if (byte < 0x80) break;
    }
    // `done` lags behind by the sum of all lanes' `made`. That is only added up when a copy may reach too far.
    u64 made = 0;
    bool overruns = false;
    while (at < end) {
        if (at + PREFETCH_BYTES < end) asm("prefetch.global.L1 [%0];" ::"l"(buffer + at + PREFETCH_BYTES));
        const Element element = element_at(buffer, at + lane);
        const i64 left = end - at - lane;
        const bool fits = (i64)element.stored <= left;
        u32 next = fits ? lane + element.stored : 32, chain = 1u << lane;
        for (int stride = 1; stride < 16; stride *= 2) {  // An element takes two bytes or more.
            const u32 further = __shfl_sync(ALL_LANES, next, next), more = __shfl_sync(ALL_LANES, chain, next);
            if (next < 32) next = further, chain |= more;
        }
        const bool is_real = (__shfl_sync(ALL_LANES, chain, 0) >> lane & 1) && left > 0;
        const bool is_copy = is_real && element.is_copy;
        const u32 length = is_real ? element.length : 0;
        at += __shfl_sync(ALL_LANES, next, 0);
        overruns |= (is_real && !fits) || (is_copy && element.distance == 0);
        if (__any_sync(ALL_LANES, is_copy && element.distance > done)) {
            done += warp_sum(made), made = 0;
            overruns |= (done + sum_before(length) < element.distance) & is_copy;
        }
        made += length;
    }
    return (done + warp_sum(made) == block.size) & (declared == block.size) & !__any_sync(ALL_LANES, overruns);
}

KERNEL check_blocks(const u8* buffer, const Block* blocks, i64 count, bool* damaged) {
    const i64 index = thread_index() / 32;
    if (index >= count) return;
    const bool sound = is_sound(buffer, blocks[index]);
    if (threadIdx.x % 32 == 0) damaged[index] = !sound;
}
