"""Fitted values in the order of their ids, with a hash index on each device that asks for one."""

import threading
from typing import Any, Self

import pyarrow as pa
import torch
from torch import Tensor

from headrace.kernels.hashing import HashIndex, Keys
from headrace.runtime.device import CPU, synchronize
from headrace.table import Flat
from headrace.table.arrow import flat_from_arrow, to_arrow
from headrace.table.keys import hash_keys, key_type


class Vocabulary:
    def __init__(self, values: Flat, counts: Tensor) -> None:
        self.values, self.counts = values, counts
        self.dtype = key_type(values.dtype)
        self._indexes: dict[torch.device, HashIndex] = {}
        self._building = threading.Lock()

    def __len__(self) -> int:
        return len(self.values)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.from_arrow, (self.to_arrow(),)

    def find(self, keys: Keys) -> Tensor:
        """The place of each key, or -1."""
        device = keys.words.device
        with self._building:
            if device not in self._indexes:
                at_home = device == self.values.device
                values = self.values if at_home else flat_from_arrow(to_arrow(self.values), device)
                index = HashIndex(hash_keys(values))
                synchronize(device)  # Other threads will read it on their own streams.
                self._indexes[device] = index
        return self._indexes[device].find(keys)

    def to_arrow(self) -> pa.Table:
        return pa.table({"value": to_arrow(self.values), "count": self.counts.cpu().numpy()})

    @classmethod
    def from_arrow(cls, table: pa.Table) -> Self:
        values = flat_from_arrow(table["value"].combine_chunks(), CPU)
        return cls(values, torch.tensor(table["count"].to_numpy(), device=CPU))
