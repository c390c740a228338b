"""Generate 30 days of events, out of time order, with one user for every 100 of them.

An event is a user, a time in milliseconds, an item and an amount. Users are skewed, and no two events share
a time, so every engine must give the same lists.
"""

import math
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import numpy as np
import pyarrow as pa

from benchmarks.criteo_shaped import ROWS_PER_FILE, SEED, Logs, write_whole, zipf_ranks
from benchmarks.machine import CORES

EVENTS_PER_USER, ITEMS = 100, 1_000_000
FIRST_TIME, MONTH = 1_700_000_000_000, 30 * 86_400_000


def generate(data: Path, rows: int, rows_per_file: int = ROWS_PER_FILE) -> Logs:
    """Write the files under `data`, unless they are all there."""
    starts = range(0, rows, rows_per_file)
    files = [data / f"rolling-{rows}" / f"part-{part:05}.parquet" for part in range(len(starts))]
    # Steps of the golden ratio visit every moment once, and send neighbours to files far apart.
    stride = next(step for step in count(int(rows * 0.618) + 1) if math.gcd(step, rows) == 1)

    def write_part(part: int) -> None:
        if files[part].exists():
            return
        random, size = np.random.default_rng([SEED, part]), min(rows_per_file, rows - starts[part])
        moments, gap = (starts[part] + random.permutation(size)) * stride % rows, MONTH // rows
        columns = {
            "user": (random.random(size) ** 2 * max(1, rows // EVENTS_PER_USER)).astype(np.int64),
            "time": pa.array(FIRST_TIME + moments * gap + random.integers(0, gap, size), pa.timestamp("ms")),
            "item": zipf_ranks(random, ITEMS, size).astype(np.int32),
            "amount": random.lognormal(size=size).astype(np.float32),
        }
        write_whole(pa.table(columns), files[part])

    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(write_part, range(len(files))))
    return Logs("events", list(map(str, files)))
