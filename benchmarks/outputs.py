"""Read back what an engine wrote, and find where two outputs differ."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.criteo_shaped import CATEGORICAL, COLUMNS, CONTINUOUS, LABEL
from benchmarks.machine import CORES

RTOL, ATOL = 1e-5, 1e-6
TYPES = {name: pa.float32() if name in CONTINUOUS else pa.int32() for name in COLUMNS}


def parquet_files(folder: Path) -> list[str]:
    return sorted(str(file) for file in folder.glob("*.parquet"))


def bytes_in(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def read_output(folder: Path) -> pa.Table:
    with ThreadPoolExecutor(CORES) as pool:
        return pa.concat_tables(pool.map(lambda file: pq.ParquetFile(file).read(), parquet_files(folder)))


def differences(actual: pa.Table, expected: pa.Table, *, ordered: bool) -> list[str]:
    """What keeps two outputs from being equal: in the same row order, or else in any."""
    for table in (actual, expected):
        types = {field.name: field.type for field in table.schema}
        if wrong := sorted(name for name in types | TYPES if types.get(name) != TYPES.get(name)):
            return [f"missing, extra or mistyped columns {', '.join(wrong)}"]
        if with_nulls := [name for name in COLUMNS if table[name].null_count]:
            return [f"nulls in {', '.join(with_nulls)}"]
    if len(actual) != len(expected):
        return [f"{len(actual):,} rows against {len(expected):,}"]
    partners = slice(None) if ordered else _partner_rows(actual, expected)

    def count_unequal(name: str) -> int:
        ours, theirs = actual[name].to_numpy(), expected[name].to_numpy()[partners]
        equal = np.isclose(ours, theirs, RTOL, ATOL) if name in CONTINUOUS else ours == theirs
        return len(equal) - np.count_nonzero(equal)

    with ThreadPoolExecutor(CORES) as pool:
        counts = zip(COLUMNS, pool.map(count_unequal, COLUMNS), strict=True)
        return [f"{name} in {count:,} rows" for name, count in counts if count]


def _partner_rows(actual: pa.Table, expected: pa.Table) -> np.ndarray:
    """For each actual row, the expected row that has the same rank by a hash of its integers.

    The hash only pairs rows up. Every value is compared afterwards, so a collision cannot hide an error.
    """
    with ThreadPoolExecutor(2) as pool:
        actual_order, expected_order = pool.map(_order_by_hash, (actual, expected))
    partners = np.empty_like(expected_order)
    partners[actual_order] = expected_order
    return partners


def _order_by_hash(table: pa.Table) -> np.ndarray:
    def hash_rows(batch: pa.RecordBatch) -> np.ndarray:
        hashes = np.zeros(len(batch), np.int64)
        for column in batch.columns:
            hashes += column.to_numpy()
            hashes *= 0x2545F4914F6CDD1D
        return hashes

    with ThreadPoolExecutor(CORES) as pool:
        batches = table.select([LABEL, *CATEGORICAL]).to_batches(250_000)
        return np.concatenate(list(pool.map(hash_rows, batches))).argsort()
