"""Stable sorts of integers, and of strings by their bytes."""

import numpy as np
import torch
from torch import Tensor

from headrace.kernels import cuda
from headrace.kernels.buffers import empty
from headrace.kernels.cpu import sorting as cpu

_BYTES_PER_WORD = 7


def order_of_integers(values: Tensor) -> Tensor:
    """The rows (int64) in ascending order of their int64 `values`; equal values keep their order."""
    if values.is_cuda:
        return torch.argsort(values, stable=True)
    items, spare = (empty(len(values), torch.int64, values.device).numpy() for _ in range(2))
    return torch.from_numpy(cpu.radix_order(values.numpy(), items, spare))


def order_by_bounds(values: Tensor, bounds: Tensor) -> tuple[Tensor, list[int]]:
    """The rows (int32) cut at some ascending `bounds`, and where each bound's own rows start and end.

    Between two cuts the rows keep their order. It runs on the CPU, where it is far quicker than a sort.
    """
    order, parts = (empty(len(values), torch.int32, values.device) for _ in range(2))
    ends = np.zeros(2 * len(bounds) + 1, np.int64)
    cpu.order_by_bounds(order.numpy(), ends, parts.numpy(), values.numpy(), bounds.numpy())
    return order, ends[:-1].tolist()


def order_of_strings(data: Tensor, offsets: Tensor) -> Tensor:
    """Sorts by the first bytes, then sorts only the rows that still tie by the next bytes, and so on."""
    rows = torch.arange(len(offsets) - 1, device=offsets.device)
    order, tied_places, tie_groups, depth = rows, rows, None, 0
    while len(rows) > 1:
        words = _words_at(depth, data, offsets, rows)
        by_word = order_of_integers(words)
        if tie_groups is None:
            order = by_word
        else:
            by_word = by_word[order_of_integers(tie_groups[by_word])]
            order[tied_places] = rows[by_word]
        words = words.index_select(0, by_word)

        ties_previous = torch.zeros(len(words) + 1, dtype=torch.bool, device=words.device)
        ties_previous[1:-1] = (words[1:] == words[:-1]) & (words[1:] & 0xFF > _BYTES_PER_WORD)
        if tie_groups is not None:
            ties_previous[1:-1] &= tie_groups[1:] == tie_groups[:-1]
        still_tied = (ties_previous[:-1] | ties_previous[1:]).nonzero().view(-1)
        tie_groups = (~ties_previous[still_tied]).cumsum(0)
        tied_places = tied_places[still_tied]
        rows, depth = order[tied_places], depth + _BYTES_PER_WORD
    return order


def _words_at(depth: int, data: Tensor, offsets: Tensor, rows: Tensor) -> Tensor:
    """Seven bytes from `depth` on, then how many bytes are left (at most 8), as an int64 that sorts."""
    words = empty(len(rows), torch.int64, rows.device)
    if rows.is_cuda:
        cuda.launch("sorting.words_at", len(rows), words, len(rows), depth, data, offsets, rows)
    else:
        cpu.words_at(words.numpy(), depth, data.numpy(), offsets.numpy(), rows.numpy())
    return words
