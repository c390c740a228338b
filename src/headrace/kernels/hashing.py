"""Exact counting and lookup of integers and strings.

The hash table is open-addressed. A slot holds 32 bits of a key's hash above the key's row plus one,
and 0 when empty. The keys stay where they are, and every match is confirmed against the key itself,
so a collision costs time and never merges two values.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from headrace.kernels import cuda
from headrace.kernels.buffers import empty
from headrace.kernels.cpu import hashing as cpu
from headrace.kernels.cpu.primitives import Array

_HISTOGRAM_CODES_PER_THREAD = 64
# For so few, NumPy allocates more quickly than PyTorch.
_FEW_KEYS = 4096


class Keys(NamedTuple):
    """The keys of a hash table: integers, or strings with their hashes.

    `words` (int64) are the integers themselves, or the hashes of the strings in `data` and `offsets`.
    """

    words: Tensor
    data: Tensor | None = None
    offsets: Tensor | None = None


def string_keys(data: Tensor, offsets: Tensor) -> Keys:
    count = offsets.shape[0] - 1
    is_few = count <= _FEW_KEYS and offsets.is_cpu
    words = (
        torch.from_numpy(np.empty(count, np.int64)) if is_few else empty(count, torch.int64, offsets.device)
    )
    if offsets.is_cuda:
        cuda.launch("hashing.hash_strings", len(words), words, len(words), data, offsets)
    else:
        cpu.hash_strings(words.numpy(), data.numpy(), offsets.numpy())
    return Keys(words, data, offsets)


class HashIndex:
    """A hash table from a key to its row, for fewer than 2^31 keys.

    `representatives[i]` is one row whose key equals that of row i, the same for all such rows. It is
    missing if the `slots` of another index of these keys are given.

    >>> index = HashIndex(Keys(torch.tensor([30, 10, 20])))
    >>> index.find(Keys(torch.tensor([20, 99]))).tolist()
    [2, -1]
    """

    def __init__(self, keys: Keys, slots: Tensor | None = None) -> None:
        count, device = len(keys.words), keys.words.device
        assert count < 2**31
        self._keys = keys
        if slots is not None:
            self.slots = slots
            return
        self.slots = empty(1 << (count + count // 2).bit_length(), torch.int64, device).zero_()
        self.representatives = empty(count, torch.int32, device)
        if device.type == "cuda":
            slots = self.slots
            cuda.launch("hashing.insert", count, slots, len(slots), *keys, count, self.representatives)
        else:
            cpu.probe(self.slots.numpy(), *_arrays(keys), *_arrays(keys), self.representatives.numpy(), True)

    def find(self, queries: Keys) -> Tensor:
        """Each query's row among the keys, or -1."""
        slots, count = self.slots, queries.words.shape[0]
        if count <= _FEW_KEYS and slots.is_cpu:
            found = np.empty(count, np.int32)
            cpu.probe(*self._host_arrays, *_arrays(queries), found, False)
            return torch.from_numpy(found)
        rows = empty(count, torch.int32, slots.device)
        if slots.is_cuda:
            cuda.launch("hashing.find", count, slots, len(slots), *self._keys, *queries, count, rows)
        else:
            cpu.probe(slots.numpy(), *_arrays(self._keys), *_arrays(queries), rows.numpy(), False)
        return rows

    @cached_property
    def _host_arrays(self) -> tuple[Array, Array, Array, Array]:
        return self.slots.numpy(), *_arrays(self._keys)


class IndexStack:
    """Several hash tables that are searched in one call, for when the calls cost more than the search."""

    def __init__(self, indexes: Sequence[Any]) -> None:
        """An index is a HashIndex, or anything else with its `find`."""
        self._indexes = indexes
        on_host = all(type(index) is HashIndex and not index.slots.is_cuda for index in indexes)
        # The arrays are kept for as long as their addresses are.
        self._host_arrays = [
            [np.ascontiguousarray(each) for each in (index.slots.numpy(), *_arrays(index._keys))]
            for index in indexes
            if on_host
        ]
        self._addresses = np.array(
            [[n for each in arrays for n in (each.ctypes.data, each.nbytes)] for arrays in self._host_arrays],
            np.int64,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return IndexStack, (self._indexes,)

    def find(self, queries: Keys) -> Tensor:
        """Like `HashIndex.find`, where each index in turn gets an equal share of the queries."""
        total = queries.words.shape[0]
        if self._host_arrays:
            rows = np.empty(total, np.int32)
            cpu.probe_each(self._addresses, *_arrays(queries), rows)
            return torch.from_numpy(rows)
        share = total // len(self._indexes)
        parts = (_part(queries, start, start + share) for start in range(0, total, share))
        return torch.cat([index.find(part) for index, part in zip(self._indexes, parts, strict=True)])


def histogram(codes: Tensor, size: int, weights: Tensor | None = None) -> Tensor:
    """The total weight (int64, by default 1 each) of every int32 code below `size`."""
    totals = empty(size, torch.int64, codes.device).zero_()
    if codes.is_cuda:
        threads = -(-len(codes) // _HISTOGRAM_CODES_PER_THREAD)
        cuda.launch("hashing.histogram", threads, totals, codes, len(codes), weights)
    else:
        cpu.histogram(totals.numpy(), codes.numpy(), _NO_INTEGERS if weights is None else weights.numpy())
    return totals


_NO_BYTES, _NO_INTEGERS = np.empty(0, np.uint8), np.empty(0, np.int64)


def _arrays(keys: Keys) -> tuple[Array, Array, Array]:
    if keys.data is None or keys.offsets is None:
        return keys.words.numpy(), _NO_BYTES, _NO_INTEGERS
    return keys.words.numpy(), keys.data.numpy(), keys.offsets.numpy()


def _part(keys: Keys, start: int, stop: int) -> Keys:
    offsets = None if keys.offsets is None else keys.offsets[start : stop + 1]
    return Keys(keys.words[start:stop], keys.data, offsets)
