"""Sessions in DuckDB. `max_by` with a count beat ordered lists, and sorting lists of structs."""

from pathlib import Path

import duckdb

from benchmarks.criteo_shaped import Logs
from benchmarks.engines.with_duckdb import vocabulary_of
from benchmarks.machine import CORES
from benchmarks.sessions import ENCODED, KEPT_EVENTS, LISTED


def sessions(logs: Logs, out: Path) -> None:
    values = {name: f"ids_{name}.id" if name in ENCODED else name for name in LISTED}
    lists = [
        f"list_reverse(max_by({value}, time, {KEPT_EVENTS})) AS {name}_list" for name, value in values.items()
    ]
    joins = [f"JOIN ids_{name} ON raw.{name} = ids_{name}.key" for name in ENCODED]
    columns = ["session", "count(*)::INTEGER AS item_count", *lists]
    query = f"SELECT {', '.join(columns)} FROM raw {' '.join(joins)} GROUP BY session"
    with duckdb.connect(config={"threads": CORES, "preserve_insertion_order": False}) as database:
        database.execute("SET enable_progress_bar = false")
        database.execute(f"CREATE VIEW raw AS FROM read_parquet({logs.files})")
        for name in ENCODED:
            database.execute(vocabulary_of(name))
        options = "FORMAT parquet, PER_THREAD_OUTPUT, COMPRESSION uncompressed, DICTIONARY_SIZE_LIMIT 0"
        database.execute(f"COPY ({query}) TO $out ({options})", {"out": str(out)})
