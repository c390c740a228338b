"""Windows over sorted events: where each one begins and ends, and the total of the values in it.

A total is never the difference of two running sums, in which one large value would swamp all later ones.
It is put together from a tree of partial totals, so only the window's own values go into it.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from headrace.kernels import cuda
from headrace.kernels.buffers import empty
from headrace.kernels.cpu import windows as cpu

_KINDS = {"sum": cpu.SUM, "min": cpu.MIN, "max": cpu.MAX}
_REDUCTIONS: dict[str, Callable[..., Tensor]] = {"sum": torch.sum, "min": torch.amin, "max": torch.amax}
TOTAL_OF_NOTHING = {"sum": 0.0, "min": math.inf, "max": -math.inf}


def positions(
    times: Tensor, starts: Tensor, stops: Tensor, targets: Tensor, *, in_order: bool = False
) -> Tensor:
    """For each target, the first place in its query's range of `times` that is not less than it, as int32.

    `times` (int64) ascend from `starts[i]` to `stops[i]` (int32). `targets` are [edges, queries], and
    descend from one edge to the next. Saying that the queries are `in_order` changes only the speed.

    >>> times, starts, stops = torch.tensor([1, 4, 4, 9]), torch.tensor([0]).int(), torch.tensor([4]).int()
    >>> positions(times, starts, stops, torch.tensor([[5], [4]])).tolist()
    [[3], [1]]
    """
    edges, count = targets.shape
    found = empty((edges, count), torch.int32, targets.device)
    if targets.is_cuda:
        cuda.launch("windows.positions", count, found, edges, count, times, starts, stops, targets)
    else:
        search = cpu.positions_in_order if in_order else cpu.positions
        search(found.numpy(), times.numpy(), starts.numpy(), stops.numpy(), targets.numpy())
    return found


class RangeTotals:
    """The "sum", "min" or "max" of any range of some values, in float64 and in logarithmic time.

    Each level of its tree follows the one below, and has the total of every full run of eight there.

    >>> RangeTotals(torch.tensor([1e30, 1.0, 2.0]), None, "sum").of(torch.tensor([[3], [1]]).int()).item()
    3.0
    """

    def __init__(self, values: Tensor, present: Tensor | None, kind: str) -> None:
        lengths = [len(values)]
        while lengths[-1] >= cpu.FAN:
            lengths.append(lengths[-1] // cpu.FAN)
        self._size, self._kind = len(values), _KINDS[kind]
        self._tree = empty(sum(lengths), torch.float64, values.device)
        below, *levels = self._tree.split(lengths)
        below.copy_(values)
        if present is not None:
            below.masked_fill_(~present, TOTAL_OF_NOTHING[kind])
        for level in levels:
            below = _REDUCTIONS[kind](below[: len(level) * cpu.FAN].view(-1, cpu.FAN), 1, out=level)

    def of(self, edges: Tensor) -> Tensor:
        """Row w has the totals from `edges[w + 1]` up to `edges[0]`, which are as `positions` gives them."""
        windows, count = edges.shape[0] - 1, edges.shape[1]
        found = empty((windows, count), torch.float64, edges.device)
        if edges.is_cuda:
            cuda.launch(
                "windows.totals", count, found, windows, count, self._tree, self._size, edges, self._kind
            )
        else:
            cpu.totals(found.numpy(), self._tree.numpy(), self._size, edges.numpy(), self._kind)
        return found


def decayed_sums(sums: Tensor, factors: Tensor) -> Tensor:
    """Add `factors[i]` times sum i - 1 to sum i, for each i in turn. It overwrites both float64 tensors.

    A factor of 0 starts afresh, even after an infinity.
    """
    if not sums.is_cuda:
        cpu.decayed_sums(sums.numpy(), factors.numpy())
        return sums
    for step in (1 << power for power in range((len(sums) - 1).bit_length())):
        sums[step:] += torch.where(factors[step:] > 0, factors[step:] * sums[:-step], 0.0)
        factors[step:] = factors[step:] * factors[:-step]
    return sums
