"""Looking up a few keys in each of many hash indexes, where the calls cost more than the search."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headrace.kernels.cpu import hashing as cpu
from headrace.kernels.hashing import HashIndex, Keys, _arrays


class IndexStack:
    def __init__(self, indexes: Sequence[Any]) -> None:
        """An index is a HashIndex, or anything else with its `find`."""
        self._indexes = indexes
        on_host = all(type(index) is HashIndex and not index._slots.is_cuda for index in indexes)
        self._host_arrays = [(index._slots.numpy(), *_arrays(index._keys)) for index in indexes if on_host]

    def find(self, queries: Keys) -> Tensor:
        """Like `HashIndex.find`, where each index in turn gets an equal share of the queries."""
        total = queries.words.shape[0]
        share = total // len(self._indexes)
        starts = range(0, total, share)
        if not self._host_arrays:
            parts = (_part(queries, start, start + share) for start in starts)
            return torch.cat([index.find(part) for index, part in zip(self._indexes, parts, strict=True)])
        rows, (words, data, offsets) = np.empty(total, np.int32), _arrays(queries)
        for index, start in zip(self._host_arrays, starts, strict=True):
            stop = start + share
            cpu.probe(*index, words[start:stop], data, offsets[start : stop + 1], rows[start:stop], False)
        return torch.from_numpy(rows)


def _part(keys: Keys, start: int, stop: int) -> Keys:
    offsets = None if keys.offsets is None else keys.offsets[start : stop + 1]
    return Keys(keys.words[start:stop], keys.data, offsets)
