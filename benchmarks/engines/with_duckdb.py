"""Preprocess in DuckDB. It may reorder the rows, which lets every thread write a file of its own."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import duckdb

from benchmarks.criteo_shaped import CATEGORICAL, COLUMNS, CONTINUOUS, LABEL, Logs
from benchmarks.engines import FIRST_ID, NULL_ID, UNSEEN_ID
from benchmarks.machine import CORES


def preprocess(logs: Logs, out: Path) -> None:
    with duckdb.connect(config={"threads": CORES, "preserve_insertion_order": False}) as database:

        def run(query: str) -> list[tuple]:
            with database.cursor() as cursor:
                return cursor.execute(query).fetchall()

        run(_source(logs))
        # Queries side by side keep the cores busy through each one's serial stretches.
        with ThreadPoolExecutor(CORES) as pool:
            vocabularies = pool.map(run, map(vocabulary_of, CATEGORICAL))
            moments = [rows[0] for rows in pool.map(run, map(_moments, CONTINUOUS))]
            list(vocabularies)
        # The joins are already in their best order, with the vocabularies as the hash tables.
        database.execute("SET disabled_optimizers = 'join_order,build_side_probe_side'")
        database.execute(
            f"COPY ({_transform(moments)}) TO $out "
            "(FORMAT parquet, PER_THREAD_OUTPUT, COMPRESSION uncompressed, DICTIONARY_SIZE_LIMIT 0)",
            {"out": str(out)},
        )


def _source(logs: Logs) -> str:
    # Scanning Parquet twice beat loading it into a table. Text is worth parsing only once.
    if logs.form != "tsv":
        return f"CREATE VIEW raw AS FROM read_parquet({logs.files})"
    types = {name: "VARCHAR" if name in CATEGORICAL else "INTEGER" for name in COLUMNS}
    options = f"delim = '\t', header = false, quote = '', auto_detect = false, columns = {types}"
    return f"CREATE TABLE raw AS FROM read_csv({logs.files}, {options})"


def vocabulary_of(name: str) -> str:
    rank = f"row_number() OVER (ORDER BY count(*) DESC, {name})"
    return (
        f"CREATE TABLE ids_{name} AS SELECT {name} AS key, ({rank} + {FIRST_ID - 1})::INTEGER AS id "
        f"FROM raw WHERE {name} IS NOT NULL GROUP BY {name}"
    )


def _logged(name: str) -> str:
    return f"ln(greatest(coalesce({name}, 0), 0) + 1)"


def _moments(name: str) -> str:
    return f"SELECT avg(x), stddev_samp(x) FROM (SELECT {_logged(name)} AS x FROM raw)"


def _transform(moments: list[tuple[float, float]]) -> str:
    counts = [
        f"(({_logged(name)} - {mean}::DOUBLE) / {std}::DOUBLE)::FLOAT AS {name}"
        for name, (mean, std) in zip(CONTINUOUS, moments, strict=True)
    ]
    # Joins beat casts to ENUM, on strings too.
    ids = [
        f"if(raw.{name} IS NULL, {NULL_ID}, coalesce(ids_{name}.id, {UNSEEN_ID})) AS {name}"
        for name in CATEGORICAL
    ]
    joins = [f"LEFT JOIN ids_{name} ON raw.{name} = ids_{name}.key" for name in CATEGORICAL]
    return f"SELECT {', '.join([LABEL, *counts, *ids])} FROM raw {' '.join(joins)}"
