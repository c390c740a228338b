"""An index on disk, which finds rows by a 64-bit word without holding more than a few blocks of them."""

from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from torch import Tensor

from headrace.execution.spill import Spilled
from headrace.execution.stores import Counts
from headrace.kernels.buffers import download
from headrace.kernels.cpu.searching import matching_rows
from headrace.kernels.sorting import order_of_integers
from headrace.runtime.device import CPU
from headrace.runtime.mapping import drop_pages
from headrace.runtime.prepared import Prepared
from headrace.runtime.threads import spread

BLOCKS_AT_ONCE = 4


class _MappedBlock(NamedTuple):
    words: Counts
    rows: pa.RecordBatch
    file: pa.Buffer


class WordIndex:
    """An index over a store that is sorted by its column `word`. The files stay mapped, but no pages do."""

    def __init__(self, store: Spilled, word: str, block_rows: int) -> None:
        self._store, self._word, self._block_rows = store, word, block_rows
        self._names, self._prepared = [name for name in store.schema.names if name != word], Prepared()

    def matching(self, words: Tensor) -> pa.Table:
        """Every row that has one of the words. Other keys may share a word, so the caller must compare."""
        wanted = download(words.index_select(0, order_of_integers(words)).unique_consecutive())
        blocks, ends = self._prepared.get("blocks", CPU, self._mapped)
        starts, stops = wanted.searchsorted(ends[:, 0]), wanted.searchsorted(ends[:, 1], "right")

        def search(number: int) -> pa.RecordBatch:
            block = blocks[number]
            rows = block.rows.take(matching_rows(block.words, wanted[starts[number] : stops[number]]))
            drop_pages(block.file)
            return rows

        shares = np.array_split(np.flatnonzero(starts < stops), BLOCKS_AT_ONCE)
        found = list(chain.from_iterable(spread(lambda share: list(map(search, share)), shares)))
        return pa.Table.from_batches(found) if found else self._store.mapped([], self._names)

    def _mapped(self) -> tuple[list[_MappedBlock], Counts]:
        """The blocks, and the first and last word of each."""
        blocks, ends = [], []
        for batch, file in self._store.mapped_blocks():
            for first in range(0, batch.num_rows, self._block_rows):
                rows = batch.slice(first, self._block_rows)
                blocks.append(
                    _MappedBlock(words := rows[self._word].to_numpy(), rows.select(self._names), file)
                )
                ends.append((words[0], words[-1]))
                drop_pages(file)
        return blocks, np.array(ends, np.int64).reshape(-1, 2)
