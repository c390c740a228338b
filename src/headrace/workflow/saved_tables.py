"""The Parquet files of a saved workflow, which come back in exactly the types that they had."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from headrace.errors import HeadraceError
from headrace.schema import dtype_from_json, dtype_to_json

# Parquet has no timestamps in seconds, among others.
_TYPES = b"headrace.types"


def write_table(table: pa.Table, file: Path) -> None:
    types = json.dumps([dtype_to_json(dtype) for dtype in table.schema.types])
    table = table.replace_schema_metadata({**(table.schema.metadata or {}), _TYPES: types})
    pq.write_table(table, file, use_dictionary=False, write_page_checksum=True)


def read_table(file: Path) -> pa.Table:
    try:
        with pq.ParquetFile(file, page_checksum_verification=True) as parquet:
            table = parquet.read()
        metadata = dict(table.schema.metadata or {})
        if _TYPES not in metadata:
            return table
        types = map(dtype_from_json, json.loads(metadata.pop(_TYPES)))
        return table.cast(pa.schema(list(zip(table.column_names, types, strict=True)), metadata))
    except (OSError, ValueError, pa.ArrowException) as error:
        raise damaged(file, error) from error


def damaged(file: Path, error: Exception) -> HeadraceError:
    return HeadraceError(f"{file} is missing or damaged ({error!r}). Save the workflow again.")
