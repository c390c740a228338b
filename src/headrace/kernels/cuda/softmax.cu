// The softmax of each row of bfloat16 logits, in place. A block has a row, whose length is a multiple of 8,
// so that the second reading of it comes from the cache.

struct alignas(16) Octet {
    u32 pairs[4];
};

__device__ inline float logit(const Octet& octet, int i) {
    return __uint_as_float(i % 2 ? octet.pairs[i / 2] & 0xFFFF0000u : octet.pairs[i / 2] << 16);
}

// The sum of some exponentials is `sum` times that of `highest`. Afterwards each lane has the warp's.
__device__ inline void merge_lanes(float& highest, float& sum) {
    const float own = highest;
    for (int distance = 16; distance; distance /= 2)
        highest = fmaxf(highest, __shfl_xor_sync(ALL_LANES, highest, distance));
    sum *= __expf(own - highest);
    for (int distance = 16; distance; distance /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
}

KERNEL __launch_bounds__(1024) in_place(Octet* logits, i64 octets) {
    __shared__ float highests[32], sums[32];
    constexpr float LOWEST = -3e38f;
    Octet* row = logits + blockIdx.x * octets;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32;
    float highest = LOWEST, sum = 0;
    for (int at = threadIdx.x; at < octets; at += blockDim.x) {
        const Octet octet = row[at];
        const float earlier = highest;
#pragma unroll
        for (int i = 0; i < 8; ++i) highest = fmaxf(highest, logit(octet, i));
        sum *= __expf(earlier - highest);
#pragma unroll
        for (int i = 0; i < 8; ++i) sum += __expf(logit(octet, i) - highest);
    }
    merge_lanes(highest, sum);
    if (lane == 0) {
        highests[warp] = highest;
        sums[warp] = sum;
    }
    __syncthreads();
    highest = lane < warps ? highests[lane] : LOWEST;
    sum = lane < warps ? sums[lane] : 0;
    merge_lanes(highest, sum);
    const float log_sum = highest + logf(sum);
    for (int at = threadIdx.x; at < octets; at += blockDim.x) {
        const Octet octet = row[at];
        Octet result;
#pragma unroll
        for (int i = 0; i < 4; ++i)
            result.pairs[i] = bfloat(__expf(logit(octet, 2 * i) - log_sum)) |
                              bfloat(__expf(logit(octet, 2 * i + 1) - log_sum)) << 16;
        row[at] = result;
    }
}
