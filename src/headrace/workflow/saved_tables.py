"""The Parquet files of a saved workflow, which come back in exactly the types that they had."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from headrace.execution.large_table import LargeTable
from headrace.execution.spill import Spilled, spill_table
from headrace.execution.stores import Provenance
from headrace.runtime.allocators import Sweeper
from headrace.runtime.device import CPU
from headrace.runtime.memory import Budget
from headrace.runtime.scratch import Scratch
from headrace.schema import Schema, dtype_from_json, dtype_to_json
from headrace.table import Table

# Parquet has no timestamps in seconds, among others.
_TYPES = b"headrace.types"
_BATCHES_PER_BUDGET, _MAX_BATCH_BYTES = 16, 64 << 20


def write_table(table: pa.Table, file: Path) -> None:
    types = json.dumps([dtype_to_json(dtype) for dtype in table.schema.types])
    table = table.replace_schema_metadata({**(table.schema.metadata or {}), _TYPES: types})
    pq.write_table(table, file, use_dictionary=False, write_page_checksum=True)


def read_table(file: Path) -> pa.Table:
    with _opened(file) as parquet:
        return parquet.read().cast(_saved_schema(parquet))


def table_bytes(file: Path) -> int:
    with _opened(file) as parquet:
        return _decoded_bytes(parquet)


def read_large_table(file: Path, label: str, budget: Budget) -> tuple[LargeTable, pa.Schema]:
    """The rows in spill files, and the schema that `read_table` would give them."""
    scratch, sweeper, pieces = Scratch(), Sweeper(CPU, budget), []
    with scratch.removed_on_error(), _opened(file) as parquet:
        saved, nbytes = _saved_schema(parquet), min(_MAX_BATCH_BYTES, budget.host // _BATCHES_PER_BUDGET)
        schema, rows = Schema.from_arrow(saved), parquet.metadata.num_rows * nbytes // _decoded_bytes(parquet)
        for batch in parquet.iter_batches(max(1, rows), use_threads=False):
            pieces += spill_table(scratch, schema, Table.from_arrow(pa.table(batch).cast(saved), CPU))
            sweeper.note(batch.nbytes)
    sweeper.finish()
    store = Spilled(schema, Provenance(), pieces, scratch)
    return LargeTable(label, store, range(store.num_rows), CPU, budget), saved


def _opened(file: Path) -> pq.ParquetFile:
    return pq.ParquetFile(file, page_checksum_verification=True, buffer_size=1 << 20, pre_buffer=False)


def _saved_schema(parquet: pq.ParquetFile) -> pa.Schema:
    stored = parquet.schema_arrow
    metadata = dict(stored.metadata or {})
    if _TYPES not in metadata:
        return stored
    types = map(dtype_from_json, json.loads(metadata.pop(_TYPES)))
    return pa.schema(list(zip(stored.names, types, strict=True)), metadata)


def _decoded_bytes(parquet: pq.ParquetFile) -> int:
    return sum(parquet.metadata.row_group(each).total_byte_size for each in range(parquet.num_row_groups))
