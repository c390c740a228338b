"""Preprocess by hand in pyarrow and NumPy: all in memory, with a thread for each file and each column."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from benchmarks.criteo_shaped import CATEGORICAL, COLUMNS, CONTINUOUS, LABEL, Logs
from benchmarks.engines import FIRST_ID, NULL_ID
from benchmarks.machine import CORES
from benchmarks.outputs import TYPES

# Declaring that there are no nulls halves the time to write.
SCHEMA = pa.schema(pa.field(name, TYPES[name], nullable=False) for name in COLUMNS)


def preprocess(logs: Logs, out: Path) -> None:
    with ThreadPoolExecutor(CORES) as pool:
        raw = pa.concat_tables(pool.map(_read_tsv if logs.form == "tsv" else _read_parquet, logs.files))
        # The columns with the most distinct keys take longest, so they start first.
        by_cost = sorted(CATEGORICAL, key=lambda name: -len(raw[name][:10_000].unique()))
        ids = {name: pool.submit(_categorify, raw[name]) for name in by_cost}
        counts = pool.map(_normalize, [raw[name] for name in CONTINUOUS])
        result = pa.table([raw[LABEL], *counts, *(ids[name].result() for name in CATEGORICAL)], schema=SCHEMA)
        rows_per_file = -(-len(result) // CORES)

        def write(part: int) -> None:
            rows, file = result.slice(part * rows_per_file, rows_per_file), out / f"part-{part:05}.parquet"
            pq.write_table(rows, file, compression="none", use_dictionary=False, write_statistics=False)

        out.mkdir()
        list(pool.map(write, range(CORES)))


def _read_parquet(file: str) -> pa.Table:
    # Plain strings beat read_dictionary, because unifying the files' dictionaries costs more than it saves.
    return pq.ParquetFile(file, memory_map=True).read()


def _read_tsv(file: str) -> pa.Table:
    types = {name: pa.string() if name in CATEGORICAL else pa.int32() for name in COLUMNS}
    return pyarrow.csv.read_csv(
        file,
        pyarrow.csv.ReadOptions(column_names=COLUMNS, block_size=8 << 20),
        pyarrow.csv.ParseOptions(delimiter="\t", quote_char=False),
        pyarrow.csv.ConvertOptions(
            column_types=types, null_values=[""], strings_can_be_null=True, check_utf8=False
        ),
    )


def _categorify(keys: pa.ChunkedArray) -> np.ndarray:
    # This hashes each row once, where value_counts and index_in hash it twice. No key can be unseen.
    encoded = keys.dictionary_encode()
    values = encoded.chunk(0).dictionary
    null_code = len(values)
    codes = [chunk.indices.fill_null(null_code).to_numpy() for chunk in encoded.chunks]
    codes = np.concatenate(codes, dtype=np.intp)
    counted = pa.table({"value": values, "count": np.bincount(codes)[:null_code]})
    ranking = pc.sort_indices(counted, [("count", "descending"), ("value", "ascending")]).to_numpy()
    id_of_code = np.full(null_code + 1, NULL_ID, np.int32)
    id_of_code[ranking] = np.arange(FIRST_ID, FIRST_ID + len(values))
    return id_of_code.take(codes)


def _normalize(counts: pa.ChunkedArray) -> np.ndarray:
    values = np.concatenate([chunk.fill_null(0).to_numpy() for chunk in counts.chunks], dtype=np.float32)
    np.log1p(np.maximum(values, 0, out=values), out=values)
    # NumPy sums pairwise, so float32 is accurate enough even over many millions of rows.
    values -= values.mean()
    values /= np.sqrt(np.square(values).sum() / (len(values) - 1))
    return values
