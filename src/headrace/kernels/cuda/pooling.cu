// The sum or mean of a table's rows for each bag of ids. A thread has one value of a bag's result, or a quad.
// `ids` holds the flat columns one after another, and then the lists. `bounds` is [lists, examples + 1].

constexpr int AHEAD = 4;

__device__ inline void put(Quad* at, Quad value) { *at = value; }
__device__ inline void put(Rounded* at, Quad value) { *at = rounded(value); }
__device__ inline Quad operator*(Quad a, float factor) { return a * Quad{{factor, factor, factor, factor}}; }

// If there are `rows`, each id that counts gets its row of the table there, and its bag in `bags`.
// If there are `scales`, they get what makes a mean of each sum.
template <typename Result, typename Value>
__device__ void pool(Result* pooled, i32* rows, i32* bags, float* scales, const Value* table, const i32* ids,
                     const i64* bounds, const i64* first_rows, i64 table_rows, u32 width, u32 examples, u32 flat,
                     u32 columns) {
    const i64 thread = thread_index();
    if (thread >= (i64)examples * columns * width) return;
    const u32 bag = thread >> 32 ? thread / width : (u32)thread / width, part = thread - (i64)bag * width;
    const u32 example = bag / columns, column = bag % columns;
    const bool is_list = column >= flat;
    const i64* bound = bounds + (i64)(column - flat) * (examples + 1) + example;
    const i64 begin = is_list ? bound[0] : (i64)column * examples + example, end = is_list ? bound[1] : begin + 1;
    const i64 first_row = first_rows[column];
    // In a list, 0 is padding.
    const auto row_at = [&](i64 place) -> i64 {
        if (place >= end || (is_list && ids[place] == 0)) return -1;
        const i64 row = first_row + ids[place];
        if (row < 0 || row >= table_rows) __trap();
        return row;
    };
    Value sum = {};
    int counted = 0;
    for (i64 place = begin; place < end; place += AHEAD) {
        i64 found[AHEAD];
        Value loaded[AHEAD];
        EACH(i, AHEAD) found[i] = row_at(place + i);
        EACH(i, AHEAD) loaded[i] = found[i] < 0 ? Value{} : table[found[i] * width + part];
        EACH(i, AHEAD) sum = sum + loaded[i], counted += found[i] >= 0;
    }
    const float scale = scales ? 1.0f / max(counted, 1) : 1;
    put(pooled + thread, sum * scale);
    if (scales && part == 0) scales[bag] = scale;
    if (rows)
        for (i64 place = begin + part; place < end; place += width) rows[place] = row_at(place), bags[place] = bag;
}

#define POOL(NAME, Result, Value) \
    KERNEL NAME(Result* pooled, i32* rows, i32* bags, float* scales, const Value* table, const i32* ids, \
                const i64* bounds, const i64* first_rows, i64 table_rows, i64 width, i64 examples, i64 flat, \
                i64 columns) { \
        pool(pooled, rows, bags, scales, table, ids, bounds, first_rows, table_rows, width, examples, flat, columns); \
    }
POOL(values_4, float, float)
POOL(values_2, u16, float)
POOL(quads_4, Quad, Quad)
POOL(quads_2, Rounded, Quad)
