"""Preprocess in Polars. Reading once into memory beat scanning the files for the fit and again after it."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import polars as pl

from benchmarks.criteo_shaped import CATEGORICAL, COLUMNS, CONTINUOUS, LABEL, Logs
from benchmarks.engines import FIRST_ID, NULL_ID, UNSEEN_ID
from benchmarks.machine import CORES
from benchmarks.outputs import parquet_files


def preprocess(logs: Logs, out: Path) -> None:
    raw = _read(logs)
    # The streaming engine splits one column's rows over the cores, which five huge vocabularies need.
    vocabularies = pl.collect_all([vocabulary_of(raw, name) for name in CATEGORICAL], engine="streaming")
    ids = _ids_by_join(raw, vocabularies) if logs.form == "int32" else _ids_by_enum(raw, vocabularies)
    logged = raw.select(LABEL, pl.col(CONTINUOUS).fill_null(0).clip(0).cast(pl.Float32).log1p())
    counts = pl.col(CONTINUOUS)
    result = logged.with_columns((counts - counts.mean()) / counts.std()).hstack(ids)

    def write(part: int, rows: pl.DataFrame) -> None:
        rows.write_parquet(out / f"part-{part:05}.parquet", compression="uncompressed", statistics=False)

    # A file has one writer thread, so many cores need many files.
    out.mkdir()
    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(write, range(CORES), result.iter_slices(-(-len(result) // CORES))))


def snappy_size(out: Path) -> int:
    """The size of Polars' output when it compresses with snappy: the yardstick for bytes written."""
    copy = out.with_suffix(".snappy")
    pl.read_parquet(parquet_files(out)).write_parquet(copy, compression="snappy")
    size = copy.stat().st_size
    copy.unlink()
    return size


def _read(logs: Logs) -> pl.DataFrame:
    if logs.form != "tsv":
        return pl.read_parquet(logs.files)
    schema = {name: pl.String if name in CATEGORICAL else pl.Int32 for name in COLUMNS}
    return pl.scan_csv(logs.files, separator="\t", has_header=False, schema=schema, quote_char=None).collect()


def vocabulary_of(raw: pl.DataFrame, name: str) -> pl.LazyFrame:
    counted = raw.lazy().select(name).drop_nulls().group_by(name).len()
    ranked = counted.sort("len", name, descending=[True, False])
    return ranked.select(name, id=pl.int_range(FIRST_ID, FIRST_ID + pl.len(), dtype=pl.Int32))


def _ids_by_join(raw: pl.DataFrame, vocabularies: list[pl.DataFrame]) -> list[pl.Series]:
    # One narrow join a column beat both a chain of 26 joins and replace_strict.
    joins = [
        raw.lazy()
        .select(name)
        .join(vocabulary.lazy(), on=name, how="left", maintain_order="left")
        .select(_with_reserved_ids(name, pl.col("id")))
        for name, vocabulary in zip(CATEGORICAL, vocabularies, strict=True)
    ]
    return [frame.to_series() for frame in pl.collect_all(joins, engine="streaming")]


def _ids_by_enum(raw: pl.DataFrame, vocabularies: list[pl.DataFrame]) -> list[pl.Series]:
    # On strings, a cast to Enum beat joins and replace_strict. Threads build the Enums side by side.
    def encode(name: str, vocabulary: pl.DataFrame) -> pl.Series:
        codes = pl.col(name).cast(pl.Enum(vocabulary[name]), strict=False).to_physical().cast(pl.Int32)
        return raw.select(_with_reserved_ids(name, codes + FIRST_ID)).to_series()

    with ThreadPoolExecutor(CORES) as pool:
        return list(pool.map(encode, CATEGORICAL, vocabularies))


def _with_reserved_ids(name: str, ids: pl.Expr) -> pl.Expr:
    return pl.when(pl.col(name).is_null()).then(NULL_ID).otherwise(ids.fill_null(UNSEEN_ID)).alias(name)
