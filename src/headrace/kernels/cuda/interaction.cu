// The dot product of each pair of an example's vectors, and its gradient. A warp takes an example.
// The vectors pass through shared memory in tiles of 32 vectors by 16 columns, and a lane owns one of them.

constexpr int VECTORS = 32, COLUMNS = 16, WARPS = 8;
// Four spare columns keep the lanes' rows in different banks.
typedef float Tile[VECTORS][COLUMNS + 4];

// One example's `count` vectors: `leads` (0 or 1) from `lead`, and the rest from its rows.
struct Vectors {
    float *lead, *rows;
    int leads, count, width, length;

    __device__ Vectors(float* all_leads, float* all_rows, i64 example, int leads, int row_count, int width, int length)
        : lead(all_leads + example * width), rows(all_rows + example * row_count * length),
          leads(leads), count(leads + row_count), width(width), length(length) {}

    __device__ float* at(int vector, int column) const {
        if (vector >= count || column >= width) return nullptr;
        return vector < leads ? lead + column : rows + (vector - leads) * length + column;
    }

    // Where the product of two vectors is among the features, if `earlier` < `later`.
    __device__ int place(int earlier, int later) const {
        return width + earlier * (2 * count - earlier - 1) / 2 + later - earlier - 1;
    }

    __device__ void load(Tile tile, int vector, int column, int lane) const {
        __syncwarp();
#pragma unroll
        for (int i = lane; i < VECTORS * COLUMNS; i += 32) {
            const float* source = at(vector + i / COLUMNS, column + i % COLUMNS);
            tile[i / COLUMNS][i % COLUMNS] = source ? *source : 0;
        }
        __syncwarp();
    }

    __device__ void store(Tile tile, int vector, int column, int lane) const {
        __syncwarp();
#pragma unroll
        for (int i = lane; i < VECTORS * COLUMNS; i += 32)
            if (float* target = at(vector + i / COLUMNS, column + i % COLUMNS)) *target = tile[i / COLUMNS][i % COLUMNS];
    }
};

template <typename T>
__device__ void multiply(T* features, float* weight, int size, Vectors in, Tile tile, int lane) {
    for (int later = 0; later < in.count; later += VECTORS)
        for (int earlier = 0; earlier <= later; earlier += VECTORS) {
            float products[VECTORS] = {};
            for (int column = 0; column < in.width; column += COLUMNS) {
                float own[COLUMNS];
                in.load(tile, later, column, lane);
#pragma unroll
                for (int k = 0; k < COLUMNS; ++k) own[k] = tile[lane][k];
                if (earlier != later) in.load(tile, earlier, column, lane);
#pragma unroll
                for (int j = 0; j < VECTORS; ++j)
#pragma unroll
                    for (int k = 0; k < COLUMNS; ++k) products[j] += own[k] * tile[j][k];
            }
#pragma unroll
            for (int j = 0; j < VECTORS; ++j)
                if (earlier + j < later + lane && later + lane < in.count)
                    put(features + in.place(earlier + j, later + lane), products[j]);
        }
    for (int i = lane; i < in.width; i += 32) put(features + i, in.lead[i]);
    for (int i = in.width + in.count * (in.count - 1) / 2 + lane; i < size; i += 32) features[i] = 0;

    float sum = 0;
    if (in.length > in.width)
        for (int row = lane; row < in.count - in.leads; row += 32) sum += in.rows[row * in.length + in.width];
    for (int distance = 16; distance; distance /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
    if (lane == 0) *weight = sum;
}

// `out` gets the gradients of `in`, from those of the features and the weight.
template <typename T>
__device__ void differentiate(const T* features, float weight, Vectors in, Vectors out, Tile tile, int lane) {
    for (int first = 0; first < in.count; first += VECTORS)
        for (int column = 0; column < in.width; column += COLUMNS) {
            const int own = first + lane;
            float sums[COLUMNS] = {};
            for (int others = 0; others < in.count; others += VECTORS) {
                in.load(tile, others, column, lane);
#pragma unroll 4
                for (int j = 0; j < min(VECTORS, in.count - others); ++j) {
                    const int earlier = min(own, others + j), later = max(own, others + j);
                    const float factor = earlier < later && later < in.count ? widened(features[in.place(earlier, later)]) : 0;
#pragma unroll
                    for (int k = 0; k < COLUMNS; ++k) sums[k] += factor * tile[j][k];
                }
            }
            __syncwarp();
#pragma unroll
            for (int k = 0; k < COLUMNS; ++k) tile[lane][k] = sums[k];
            out.store(tile, first, column, lane);
        }
    __syncwarp();
    for (int i = lane; i < in.width; i += 32) out.lead[i] = widened(features[i]) + (in.leads ? out.lead[i] : 0);
    if (in.length > in.width)
        for (int row = lane; row < in.count - in.leads; row += 32) out.rows[row * in.length + in.width] = weight;
}

#define SHAPE i64 examples, i64 size, i64 leads, i64 row_count, i64 width, i64 length
#define OWN_EXAMPLE \
    __shared__ __align__(16) Tile tiles[WARPS]; \
    const i64 example = thread_index() / 32; \
    if (example >= examples) return; \
    const Vectors in(lead, rows, example, leads, row_count, width, length);

#define INTERACTION(BYTES, T) \
    KERNEL __launch_bounds__(32 * WARPS, 2) forward_##BYTES(T* features, float* weights, float* lead, float* rows, SHAPE) { \
        OWN_EXAMPLE \
        multiply(features + example * size, weights + example, size, in, tiles[threadIdx.x / 32], threadIdx.x % 32); \
    } \
    KERNEL __launch_bounds__(32 * WARPS, 3) backward_##BYTES(float* of_lead, float* of_rows, const T* features, const float* weights, float* lead, float* rows, SHAPE) { \
        OWN_EXAMPLE \
        const Vectors out(of_lead, of_rows, example, leads, row_count, width, length); \
        differentiate(features + example * size, weights[example], in, out, tiles[threadIdx.x / 32], threadIdx.x % 32); \
    }
INTERACTION(2, u16)
INTERACTION(4, float)
