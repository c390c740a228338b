"""Seeded damage to Parquet files. As a script, it runs with Numba checking every index."""

import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import headrace as hr
from tests.tables import random_table

TYPES = [pa.bool_(), pa.int32(), pa.float64(), pa.string(), pa.list_(pa.int64()), pa.list_(pa.string())]
CODECS = ["none", "snappy", "zstd"]


def fuzz(folder, device, codec, rounds, seed=0):
    """How many damaged files were read and refused. Anything but a HeadraceError propagates."""
    random, outcomes, path = np.random.default_rng(seed), Counter(), folder / "damaged.parquet"
    for version, dictionary in [("1.0", True), ("2.0", True), ("1.0", False), ("2.0", False)]:
        options = {"data_page_version": version, "use_dictionary": dictionary, "write_statistics": False}
        table = random_table(TYPES, 150, seed, distinct=12)
        pq.write_table(table, path, compression=codec, data_page_size=150, write_batch_size=40, **options)
        sound = np.fromfile(path, np.uint8)
        pages_end = len(sound) - 8 - pq.read_metadata(path).serialized_size
        for _ in range(rounds // 4):
            _damage(sound, len(sound) if random.random() < 0.2 else pages_end, random).tofile(path)
            try:
                dataset = hr.Dataset(path, device=device)
                rows = dataset if random.random() < 0.6 else dataset.slice(30, 120)
                assert rows.to_arrow().num_rows == rows.num_rows
                outcomes["read"] += 1
            except hr.HeadraceError as error:
                assert "damaged.parquet" in str(error), error  # noqa: PT017
                outcomes["refused"] += 1
    return outcomes


def _damage(sound, end, random):
    damaged = sound.copy()
    for place in random.integers(0, end, random.choice([1, 1, 2, 6])):
        kind = random.integers(4)
        if kind == 0:
            damaged[place] ^= 1 << random.integers(8)
        elif kind == 1:
            damaged[place] = random.integers(256)
        else:
            damaged[place : place + random.integers(1, 7)] = 0xFF if kind == 2 else 0
    return damaged


if __name__ == "__main__":
    folder, device, rounds, seed = sys.argv[1:]
    for codec in CODECS:
        print(codec, dict(fuzz(Path(folder), device, codec, int(rounds), int(seed))), flush=True)
