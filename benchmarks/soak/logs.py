"""The soak's input. Its column `request` numbers the rows of all the distinct blocks."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.criteo_shaped import scramble, zipf_ranks
from benchmarks.machine import CORES

ID_SPACES = {"user": 5_000_000, "item": 1_000_000, "site": 20_000, "category": 500, "device": 10}
COUNTS = ["price", "age", "visits"]
HISTORY = "history"
BLOCKS_IN_LARGE_FILE = 50

# One for each distinct block. The mean length is about twice this.
_LENGTH_SCALES = (1, 1, 2, 2, 3, 3, 4, 8)
_LONGEST_LIST = 10_000


@dataclass(frozen=True)
class Logs:
    folder: Path
    rows: int
    block_rows: int

    @property
    def blocks(self) -> list[Path]:
        return [self.folder / f"block-{number}.parquet" for number in range(len(_LENGTH_SCALES))]

    @property
    def files(self) -> Path:
        return self.folder / "files"

    @property
    def order(self) -> np.ndarray:
        """Which block lies at each place in the whole input. There are at least `rows` rows."""
        count = max(BLOCKS_IN_LARGE_FILE + 2, -(-self.rows // self.block_rows))
        return np.random.default_rng(0).integers(len(_LENGTH_SCALES), size=count)

    def generate(self) -> None:
        self.files.mkdir(parents=True)
        order = self.order
        first = (len(order) - BLOCKS_IN_LARGE_FILE) // 2
        large = range(first, first + BLOCKS_IN_LARGE_FILE)
        with ThreadPoolExecutor(CORES) as pool:
            tables = list(pool.map(self._draw, range(len(self.blocks))))
            rows = pa.concat_tables(tables[order[place]] for place in large)
            writing = pool.submit(pq.write_table, rows, self._file_at(first))
            list(pool.map(pq.write_table, tables, self.blocks))
            for place, block in enumerate(order):
                if place not in large:
                    self._file_at(place).hardlink_to(self.blocks[block])
            writing.result()

    def _file_at(self, place: int) -> Path:
        return self.files / f"{place:08}.parquet"

    def _draw(self, block: int) -> pa.Table:
        random, rows = np.random.default_rng([1, block]), self.block_rows
        columns = {"request": np.arange(block * rows, (block + 1) * rows, dtype=np.int32)}
        for salt, (name, id_space) in enumerate(ID_SPACES.items()):
            columns[name] = scramble(zipf_ranks(random, id_space, rows), salt)
        for name in COUNTS:
            counts = random.lognormal(2.0, 1.5, rows).astype(np.int32)
            columns[name] = pa.array(counts, mask=random.random(rows) < 0.2)
        lengths = (random.pareto(1.5, rows) * _LENGTH_SCALES[block]).clip(0, _LONGEST_LIST).astype(np.int32)
        offsets = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
        items = scramble(zipf_ranks(random, ID_SPACES["site"], offsets[-1]), 0)
        return pa.table(columns | {HISTORY: pa.ListArray.from_arrays(offsets, items)})
