"""Events of 32 bytes. A user has about 20, an item about 2, and shop 0 half of them all."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa

from benchmarks.criteo_shaped import ROWS_PER_FILE, SEED, write_whole
from benchmarks.machine import CORES

ROW_BYTES = 32
SHOPS = 1000


def generate(data: Path, rows: int) -> Path:
    """The folder, whose missing files are written first. `time` is the row's number."""
    folder = data / f"memory-{rows}"

    def write_part(start: int) -> None:
        part = start // ROWS_PER_FILE
        if (file := folder / f"part-{part:05}.parquet").exists():
            return
        random, size = np.random.default_rng([SEED, part]), min(ROWS_PER_FILE, rows - start)
        columns = {
            "time": np.arange(start, start + size),
            "user": random.integers(0, rows // 20 + 1, size),
            "item": random.integers(0, rows // 2 + 1, size) * 1_000_003,
            "shop": random.integers(-SHOPS, SHOPS, size, np.int32).clip(0),
            "price": random.lognormal(size=size).astype(np.float32),
        }
        write_whole(pa.table(columns), file)

    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(write_part, range(0, rows, ROWS_PER_FILE)))
    return folder
