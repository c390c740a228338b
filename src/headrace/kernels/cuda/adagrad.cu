// Adagrad for the rows of a table, in one pass over the gradients. `rows` is sorted, and `uses[i]` is the row of
// `gradients` that belongs to `rows[i]`. Equal rows form a run, a tile is 32 places, and a warp takes a tile.
// Every sum has a fixed order, and each row of the table is written by one warp.

#ifndef COLUMNS_PER_LANE
#define COLUMNS_PER_LANE 4
#define VALUE float
#define GRADIENT u16
#endif

constexpr int TILE = 32;
// Rows that are loaded before the first of them is needed.
constexpr int AHEAD = COLUMNS_PER_LANE <= 4 ? 8 : COLUMNS_PER_LANE <= 16 ? 2 : 1;

// A lane's share of a row: every 32nd column.
struct Share {
    VALUE at[COLUMNS_PER_LANE];

    __device__ void add(const Share& other) { EACH(i, COLUMNS_PER_LANE) at[i] += other.at[i]; }

    __device__ void store(VALUE* row, int lane, int length) const {
        EACH(i, COLUMNS_PER_LANE) if (lane + TILE * i < length) row[lane + TILE * i] = at[i];
    }
};

template <typename T>
__device__ inline Share share_of(const T* row, int lane, int length, bool exists) {
    Share share;
    EACH(i, COLUMNS_PER_LANE) share.at[i] = widened(exists && lane + TILE * i < length ? row[lane + TILE * i] : T(0));
    return share;
}

// The whole warp calls it. `earlier` is the row's accumulator.
__device__ inline void update(VALUE* row, VALUE* accumulator, VALUE earlier, VALUE rate, const Share& sum, int lane,
                              int length) {
    VALUE square = 0;
    EACH(i, COLUMNS_PER_LANE) square += sum.at[i] * sum.at[i];
    EACH(i, 5) square += __shfl_xor_sync(ALL_LANES, square, 16 >> i);
    square += earlier;
    if (lane == 0) *accumulator = square;
    const VALUE scale = -rate * rsqrt(square);
    // Nothing contends for the row. An atomic only spares the warp the wait for its old values.
    EACH(i, COLUMNS_PER_LANE) if (lane + TILE * i < length) atomicAdd(row + lane + TILE * i, scale * sum.at[i]);
}

// Updates the rows whose runs lie within a tile. Of the other runs, the part at the start of a tile is summed into
// `edges[tile][0]`, and the part of one that begins in the tile into `edges[tile][1]`. A row of -1 is skipped.
KERNEL within_tiles(VALUE* table, VALUE* squares, const VALUE* rate, VALUE* edges, const i32* rows, i64 count,
                    i64 length, const i64* places, const i32* sources, const GRADIENT* gradients) {
    const i64 own = thread_index(), tile = own / TILE, first = tile * TILE;
    const int lane = own % TILE;
    if (first >= count) return;
    const i32 row = own < count ? rows[own] : -1;
    const i32 use = row < 0 ? -1 : sources ? sources[places[own]] : (i32)places[own];
    const bool ends_run = row >= 0 && (own + 1 == count || rows[own + 1] != row);
    const VALUE earlier = ends_run ? squares[row] : 0, step = *rate;
    const u32 ends = __ballot_sync(ALL_LANES, ends_run);
    bool began_before = tile > 0 && rows[first] >= 0 && rows[first - 1] == rows[first];
    Share sum = {};
#pragma unroll 1
    for (int base = 0; base < TILE; base += AHEAD) {
        Share loaded[AHEAD];
        EACH(i, AHEAD) {
            const i32 source = __shfl_sync(ALL_LANES, use, base + i);
            loaded[i] = share_of(gradients + source * length, lane, length, source >= 0);
        }
        EACH(i, AHEAD) {
            sum.add(loaded[i]);
            if (ends >> (base + i) & 1) {
                const i64 ended = __shfl_sync(ALL_LANES, row, base + i);
                const VALUE accumulated = __shfl_sync(ALL_LANES, earlier, base + i);
                if (began_before) sum.store(edges + 2 * tile * length, lane, length);
                else update(table + ended * length, squares + ended, accumulated, step, sum, lane, length);
                sum = {};
                began_before = false;
            }
        }
    }
    if (!(ends >> (TILE - 1))) sum.store(edges + (2 * tile + !began_before) * length, lane, length);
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

// Updates the row, if any, whose run begins in a tile and goes on in the next.
KERNEL across_tiles(VALUE* table, VALUE* squares, const VALUE* rate, const VALUE* edges, const i32* rows, i64 count,
                    i64 length) {
    const i64 tile = thread_index() / TILE, next = (tile + 1) * TILE;
    const int lane = thread_index() % TILE;
    if (next >= count) return;
    const i64 row = rows[next];
    if (row < 0 || rows[next - 1] != row || (tile > 0 && rows[tile * TILE - 1] == row)) return;
    const VALUE earlier = __shfl_sync(ALL_LANES, lane == 0 ? squares[row] : 0, 0);
    const i64 end = end_of_run(rows, count, row, tile + 2);
    Share sum = share_of(edges + (2 * tile + 1) * length, lane, length, true);
    for (i64 later = tile + 1; later < end; later += 2 * AHEAD) {
        Share loaded[2 * AHEAD];
        EACH(i, 2 * AHEAD) loaded[i] = share_of(edges + 2 * (later + i) * length, lane, length, later + i < end);
        EACH(i, 2 * AHEAD) sum.add(loaded[i]);
    }
    update(table + row * length, squares + row, earlier, *rate, sum, lane, length);
}
