"""Searching and totalling ranges of sorted events on the CPU. `kernels/windows.py` gives the layouts."""

import numpy as np

from headrace.kernels.cpu.primitives import Array, compiled, prefetch

FAN_BITS = 3
FAN = 1 << FAN_BITS
SUM, MIN, MAX = range(3)

_QUERIES_AT_ONCE = 32
_AHEAD, _NEAR = 16, 4


@compiled
def positions(found: Array, times: Array, starts: Array, stops: Array, targets: Array) -> None:
    """Several searches take their steps in turn, so that their cache misses overlap."""
    count = len(starts)
    places, lefts = np.empty(_QUERIES_AT_ONCE, np.int64), np.empty(_QUERIES_AT_ONCE, np.int64)
    for first in range(0, count, _QUERIES_AT_ONCE):
        size = min(_QUERIES_AT_ONCE, count - first)
        places[:size] = stops[first : first + size]
        for edge in range(len(targets)):
            wanted, longest = targets[edge, first:], 0
            for query in range(size):
                lefts[query] = places[query] - starts[first + query]
                places[query] = starts[first + query]
                longest = max(longest, lefts[query])
            while longest:
                for query in range(size):
                    half = (lefts[query] + 1) >> 1
                    if half:
                        places[query] += half * (times[np.uint64(places[query] + half - 1)] < wanted[query])
                        lefts[query] -= half
                longest >>= 1
            for query in range(size):
                found[edge, first + query] = places[query]


@compiled
def positions_in_order(found: Array, times: Array, starts: Array, stops: Array, targets: Array) -> None:
    """Each search goes on from where the one before it ended, which is mostly a step or two away."""
    for query in range(len(starts)):
        start, stop = np.int64(starts[query]), np.int64(stops[query])
        goes_on = query > 0 and starts[query - 1] == start and stops[query - 1] == stop
        for edge in range(len(targets)):
            place, wanted, end = start, targets[edge, query], stop
            if goes_on and targets[edge, query - 1] <= wanted:
                place = np.int64(found[edge, query - 1])
            if place + _NEAR < stop:
                steps = 0
                for step in range(_NEAR):
                    steps += times[np.uint64(place + step)] < wanted
                place, end = place + steps, place + steps if steps < _NEAR else stop
            while place < end:
                middle = (place + end) >> 1
                is_before = times[np.uint64(middle)] < wanted
                place, end = (middle + 1, end) if is_before else (place, middle)
            found[edge, query] = place


@compiled
def _joined(kind: int, left: float, right: float) -> float:
    return left + right if kind == SUM else min(left, right) if kind == MIN else max(left, right)


@compiled
def totals(found: Array, tree: Array, size: int, edges: Array, kind: int) -> None:
    count = edges.shape[1]
    for query in range(count):
        if query + _AHEAD < count:
            for edge in range(len(edges)):
                prefetch(tree, edges[edge, query + _AHEAD])
        total = 0.0 if kind == SUM else np.inf if kind == MIN else -np.inf
        for window in range(len(found)):
            start, stop = np.int64(edges[window + 1, query]), np.int64(edges[window, query])
            base, length = 0, size
            while stop - start > 2 * FAN:
                inner_start, inner_stop = (start + FAN - 1) >> FAN_BITS, stop >> FAN_BITS
                for place in range(base + start, base + (inner_start << FAN_BITS)):
                    total = _joined(kind, total, tree[np.uint64(place)])
                for place in range(base + (inner_stop << FAN_BITS), base + stop):
                    total = _joined(kind, total, tree[np.uint64(place)])
                start, stop, base, length = inner_start, inner_stop, base + length, length >> FAN_BITS
            for place in range(base + start, base + stop):
                total = _joined(kind, total, tree[np.uint64(place)])
            found[window, query] = total


@compiled
def decayed_sums(sums: Array, factors: Array) -> None:
    for row in range(1, len(sums)):
        if factors[row] > 0:
            sums[row] += factors[row] * sums[row - 1]
