"""Rolling in DuckDB, with window functions. Ranges of integers beat ranges of intervals."""

from pathlib import Path

import duckdb

from benchmarks.criteo_shaped import Logs
from benchmarks.machine import CORES
from benchmarks.rolling import HISTORY, WINDOWS


def features(logs: Logs, out: Path) -> None:
    by_user, columns = "PARTITION BY user ORDER BY moment", ["user", "time"]
    for name, length in WINDOWS.items():
        window = f"OVER ({by_user} RANGE BETWEEN {length} PRECEDING AND 1 PRECEDING)"
        columns += [
            f"(count(*) {window})::INTEGER AS user_amount_count_{name}",
            f"coalesce(sum(amount) {window}, 0)::FLOAT AS user_amount_sum_{name}",
            f"user_amount_sum_{name} / nullif(user_amount_count_{name}, 0) AS user_amount_mean_{name}",
        ]
    latest = f"OVER ({by_user} ROWS BETWEEN {HISTORY} PRECEDING AND 1 PRECEDING)"
    columns.append(f"coalesce(list(item) {latest}, []) AS item_history")
    events = f"SELECT *, epoch_ms(time) AS moment FROM read_parquet({logs.files})"
    query = f"SELECT {', '.join(columns)} FROM ({events})"
    with duckdb.connect(config={"threads": CORES, "preserve_insertion_order": False}) as database:
        database.execute("SET enable_progress_bar = false")
        options = "FORMAT parquet, PER_THREAD_OUTPUT, COMPRESSION uncompressed, DICTIONARY_SIZE_LIMIT 0"
        database.execute(f"COPY ({query}) TO $out ({options})", {"out": str(out)})
