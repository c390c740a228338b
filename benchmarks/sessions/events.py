"""Generate events in sessions of 2 to 50, each of which is spread over the files and out of time order.

An event is a session, a time in milliseconds, a Zipf-distributed item and that item's category.
No two events of a session share a time, so every engine must give the same lists.
"""

import math
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import numpy as np
import pyarrow as pa

from benchmarks.criteo_shaped import ROWS_PER_FILE, SEED, Logs, scramble, write_whole, zipf_ranks
from benchmarks.machine import CORES

SHORTEST, LONGEST = 2, 50
ITEMS, CATEGORIES = 1_000_000, 1_000
FIRST_TIME, MINUTE, MONTH = 1_700_000_000_000, 60_000, 30 * 86_400_000


def generate(data: Path, rows: int, rows_per_file: int = ROWS_PER_FILE) -> Logs:
    """Write the files under `data`, unless they are all there."""
    starts = range(0, rows, rows_per_file)
    files = [data / f"sessions-{rows}" / f"part-{part:05}.parquet" for part in range(len(starts))]
    logs = Logs("events", list(map(str, files)))
    if all(file.exists() for file in files):
        return logs
    random = np.random.default_rng(SEED)
    lengths = _session_lengths(random, rows)
    session_of = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
    # Counted through all the sessions, event e falls in minute e after its session's origin.
    origins = FIRST_TIME + random.integers(0, MONTH, len(lengths)) - (lengths.cumsum() - lengths) * MINUTE
    # Steps of the golden ratio visit every event once, and send neighbours to files far apart.
    stride = next(step for step in count(int(rows * 0.618) + 1) if math.gcd(step, rows) == 1)

    def write_part(part: int) -> None:
        random, size = np.random.default_rng([SEED, part]), min(rows_per_file, rows - starts[part])
        events = (starts[part] + random.permutation(size)) * stride % rows
        sessions, items = session_of[events], zipf_ranks(random, ITEMS, size)
        columns = {
            "session": sessions.astype(np.int64),
            "time": origins[sessions] + events * MINUTE + random.integers(0, MINUTE, size),
            "item": scramble(items, 0),
            "category": scramble(items % CATEGORIES, 1),
        }
        write_whole(pa.table(columns), files[part])

    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(write_part, range(len(files))))
    return logs


def _session_lengths(random: np.random.Generator, rows: int) -> np.ndarray:
    """They add up to `rows`, for which the last session is cut short."""
    ends = random.integers(SHORTEST, LONGEST, rows // 20 + LONGEST, endpoint=True).cumsum()
    return np.diff(ends[ends < rows], prepend=0, append=rows)
