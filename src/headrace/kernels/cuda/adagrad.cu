// Adagrad for the rows of a table. `rows` is sorted, and `uses[i]` is the row of `gradients` that
// belongs to `rows[i]`. Equal rows form a run, and a tile is 32 places. There are no atomics, so that a
// popular row causes no contention, and every sum has a fixed order.

constexpr int TILE = 32;

// A thread for each tile and column. The sum of a run's part in a tile goes to that part's first place.
template <typename T>
__device__ void sum_tiles(T* sums, const i32* rows, const i64* uses, const T* gradients, i64 count, i64 length) {
    const i64 first = thread_index() / length * TILE, column = thread_index() % length;
    if (first >= count) return;
    T values[TILE], sum = 0;
#pragma unroll
    for (int i = 0; i < TILE; ++i) values[i] = first + i < count ? gradients[uses[first + i] * length + column] : 0;
#pragma unroll
    for (int i = TILE - 1; i >= 0; --i) {
        const i64 place = first + i;
        sum += values[i];
        if (place < count && (i == 0 || rows[place] != rows[place - 1])) {
            sums[place * length + column] = sum;
            sum = 0;
        }
    }
}

// The first tile from `tile` on that does not begin with `row`.
__device__ i64 end_of_run(const i32* rows, i64 count, i32 row, i64 tile) {
    if (tile * TILE >= count || rows[tile * TILE] != row) return tile;
    i64 end = (count + TILE - 1) / TILE;
    while (tile < end) {
        const i64 middle = (tile + end) / 2;
        if (rows[middle * TILE] == row) tile = middle + 1;
        else end = middle;
    }
    return end;
}

// A warp for each `span` places of a tile, which updates the rows whose runs begin there.
template <typename T>
__device__ void update_rows(T* table, T* squares, const T* rate, T* sums, const i32* rows, i64 count, i64 length,
                            i64 span) {
    const int lane = thread_index() % TILE;
    const i64 first = thread_index() / TILE * span, own = first + lane, tile = first / TILE;
    const bool begins_run = lane < span && own < count && (own == 0 || rows[own] != rows[own - 1]);
    for (u32 runs = __ballot_sync(ALL_LANES, begins_run); runs; runs &= runs - 1) {
        const i64 place = first + __ffs(runs) - 1, row = rows[place];
        const i64 end = end_of_run(rows, count, row, tile + 1);
        const T earlier = lane == 0 ? squares[row] : 0;
        T* sum = sums + place * length;
        T square = 0;
        for (i64 column = lane; column < length; column += TILE) {
            T total = sum[column];
#pragma unroll 16
            for (i64 later = tile + 1; later < end; ++later) total += sums[later * TILE * length + column];
            sum[column] = total;
            square += total * total;
        }
        square += earlier;
        for (int distance = 16; distance; distance /= 2) square += __shfl_xor_sync(ALL_LANES, square, distance);
        if (lane == 0) squares[row] = square;
        const T scale = *rate / sqrt(square);
        for (i64 column = lane; column < length; column += TILE) table[row * length + column] -= scale * sum[column];
    }
}

#define ADAGRAD(BYTES, T) \
    KERNEL sum_tiles_##BYTES(T* sums, const i32* rows, const i64* uses, const T* gradients, i64 count, i64 length) { \
        sum_tiles(sums, rows, uses, gradients, count, length); \
    } \
    KERNEL update_rows_##BYTES(T* table, T* squares, const T* rate, T* sums, const i32* rows, i64 count, i64 length, \
                               i64 span) { \
        update_rows(table, squares, rate, sums, rows, count, length, span); \
    }
ADAGRAD(4, float)
ADAGRAD(8, double)
