// Put before every .cu file. NVRTC has no standard headers, so the integer types are named here.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef int i32;
typedef long long i64;

#define KERNEL extern "C" __global__ void
#define ALL_LANES 0xffffffffu
#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < count; ++i)

__device__ inline i64 thread_index() { return (i64)blockIdx.x * blockDim.x + threadIdx.x; }

// The same function as `mix` in cpu/primitives.py.
__device__ inline u64 mix(u64 bits) {
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ull;
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBull;
    return bits ^ (bits >> 31);
}

// Up to eight little-endian bytes, at any alignment.
__device__ inline u64 load_bytes(const u8* at, int count) {
    u64 value = 0;
    for (int i = 0; i < count; ++i) value |= (u64)at[i] << (8 * i);
    return value;
}

// 32 bits from any bit of a buffer that is aligned and padded.
__device__ inline u32 bits_at(const u8* buffer, i64 bit) {
    const u32* word = (const u32*)buffer + (bit >> 5);
    return __funnelshift_r(__ldg(word), __ldg(word + 1), (u32)bit & 31);
}

__device__ inline u32 word_at(const u8* buffer, i64 at) { return bits_at(buffer, at * 8); }

__device__ inline i64 warp_sum(i64 value) {
    for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

// A bfloat16 is held as a u16.
__device__ inline u32 bfloat(float value) {
    const u32 bits = __float_as_uint(value);
    return value == value ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 : 0x7FC0;
}

// Four neighbouring values of float32, and of bfloat16.
struct alignas(16) Quad {
    float at[4];
};

struct alignas(8) Rounded {
    u16 at[4];
};

__device__ inline double widened(double value) { return value; }
__device__ inline float widened(float value) { return value; }
__device__ inline float widened(u16 bits) { return __uint_as_float((u32)bits << 16); }

__device__ inline Quad widened(Rounded rounded) {
    Quad quad;
    EACH(i, 4) quad.at[i] = widened(rounded.at[i]);
    return quad;
}

__device__ inline Rounded rounded(Quad quad) {
    Rounded result;
    EACH(i, 4) result.at[i] = bfloat(quad.at[i]);
    return result;
}

__device__ inline void put(float* at, float value) { *at = value; }
__device__ inline void put(u16* at, float value) { *at = bfloat(value); }

__device__ inline Quad operator+(Quad a, Quad b) {
    EACH(i, 4) a.at[i] += b.at[i];
    return a;
}

__device__ inline Quad operator*(Quad a, Quad b) {
    EACH(i, 4) a.at[i] *= b.at[i];
    return a;
}
