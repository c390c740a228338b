// Searching and totalling ranges of sorted events, with one thread for each query.
// kernels/windows.py gives the layouts.

constexpr int FAN_BITS = 3, FAN = 1 << FAN_BITS;
constexpr int SUM = 0, MIN = 1;

KERNEL positions(i32* found, i64 edges, i64 count, const i64* times, const i32* starts, const i32* stops,
                 const i64* targets) {
    const i64 query = thread_index();
    if (query >= count) return;
    const i32 start = starts[query];
    i32 stop = stops[query];
    for (i64 edge = 0; edge < edges; ++edge) {
        const i64 wanted = targets[edge * count + query];
        i32 place = start;
        while (place < stop) {
            const i32 middle = place + ((stop - place) >> 1);
            if (times[middle] < wanted) place = middle + 1;
            else stop = middle;
        }
        found[edge * count + query] = stop;
    }
}

__device__ inline double joined(i64 kind, double total, const double* level, i64 start, i64 stop) {
    for (i64 place = start; place < stop; ++place)
        total = kind == SUM ? total + level[place]
                            : kind == MIN ? fmin(total, level[place]) : fmax(total, level[place]);
    return total;
}

KERNEL totals(double* found, i64 windows, i64 count, const double* tree, i64 size, const i32* edges, i64 kind) {
    const i64 query = thread_index();
    if (query >= count) return;
    const double infinity = __longlong_as_double(0x7ff0000000000000ll);
    double total = kind == SUM ? 0.0 : kind == MIN ? infinity : -infinity;
    for (i64 window = 0; window < windows; ++window) {
        i64 start = edges[(window + 1) * count + query], stop = edges[window * count + query], length = size;
        const double* level = tree;
        while (stop - start > 2 * FAN) {
            const i64 inner_start = (start + FAN - 1) >> FAN_BITS, inner_stop = stop >> FAN_BITS;
            total = joined(kind, total, level, start, inner_start << FAN_BITS);
            total = joined(kind, total, level, inner_stop << FAN_BITS, stop);
            start = inner_start, stop = inner_stop, level += length, length >>= FAN_BITS;
        }
        found[window * count + query] = total = joined(kind, total, level, start, stop);
    }
}
