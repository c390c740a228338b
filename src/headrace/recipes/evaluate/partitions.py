"""Datasets in partitions that each fit in memory, and that hold all the rows of their keys, in order."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from headrace.dataset import Dataset, lazy_table_of
from headrace.errors import HeadraceError
from headrace.runtime.device import CPU
from headrace.runtime.memory import budget_for
from headrace.runtime.scratch import Scratch, spill_errors
from headrace.schema import Schema
from headrace.table import Flat, Table
from headrace.table.arrow import flat_from_arrow
from headrace.table.casts import CAST_ERRORS
from headrace.table.dtypes import is_uuid
from headrace.table.keys import buckets, hash_keys, key_type
from headrace.workflow.input_types import in_type

# A row is sorted, copied and encoded several times, and may come with a list of recommendations.
_COPIES, _EXTRA_ROW_BYTES = 8, 200
_MAX_BYTES, _MIN_BYTES = 2 << 30, 4 << 20
_SAMPLED_ROWS = 1024


def keys_of(table: pa.Table, name: str, dtype: pa.DataType) -> pa.Array:
    """A column of ids in a form in which equal ids are equal, whatever their type is beside `dtype`."""
    values = table[name].combine_chunks()
    try:
        keys = in_type(values, key_type(dtype))
    except (*CAST_ERRORS, ValueError) as error:
        raise HeadraceError(
            f"{name!r} was {dtype} in training, and its {values.type} values cannot be read so: "
            f"{str(error).rstrip('.')}. Give it as {dtype}."
        ) from error
    return keys.storage if is_uuid(keys.type) else keys


def rows_at_once(rows: Dataset) -> int:
    """How many of them can be worked on in the host's memory."""
    budget = max(_MIN_BYTES, min(_MAX_BYTES, budget_for(rows.device, rows.memory_limit).smallest // 2))
    sample = rows.slice(0, _SAMPLED_ROWS).to_arrow()
    return max(1, int(budget / (_COPIES * sample.nbytes / max(1, len(sample)) + _EXTRA_ROW_BYTES)))


def partitions(datasets: Sequence[Dataset], key: str, dtype: pa.DataType) -> Iterator[list[pa.Table]]:
    """For each partition, its rows of each dataset. With more than one, they go through spill files."""
    count = math.ceil(sum(each.num_rows / rows_at_once(each) for each in datasets))
    if count <= 1:
        yield [each.to_arrow() for each in datasets]
        return
    scratch = Scratch()
    try:
        files = [scratch.new_file() for _ in datasets]
        with spill_errors(scratch.path):
            for rows, file in zip(datasets, files, strict=True):
                _spill(rows, key, dtype, count, file)
        for number in range(count):
            yield [_read(file, number, count) for file in files]
    finally:
        scratch.remove()


def _spill(rows: Dataset, key: str, dtype: pa.DataType, count: int, file: Path) -> None:
    """Each chunk becomes `count` batches of the file, one for each partition."""
    with (
        lazy_table_of(rows).scan() as scan,
        pa.ipc.new_file(str(file), rows.schema.empty_table().schema) as writer,
    ):
        for batches in scan.map("Partitioning", partial(_divided, rows.schema, key, dtype, count)):
            for batch in batches:
                writer.write_batch(batch)


def _divided(
    schema: Schema, key: str, dtype: pa.DataType, count: int, chunk: Table, first_row: int
) -> list[pa.RecordBatch]:
    if not chunk.num_rows:
        return []
    rows = chunk.to_arrow(schema)
    keys = keys_of(rows, key, dtype)
    flat = flat_from_arrow(keys, CPU).expanded()
    assert isinstance(flat, Flat)
    numbers = buckets(hash_keys(flat), count).numpy()
    numbers[keys.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)] = 0
    (batch,) = rows.take(numbers.argsort(kind="stable")).combine_chunks().to_batches()
    sizes = np.bincount(numbers, minlength=count)
    return [batch.slice(start, size) for start, size in zip(sizes.cumsum() - sizes, sizes, strict=True)]


def _read(file: Path, number: int, count: int) -> pa.Table:
    with pa.OSFile(str(file)) as stream:
        reader = pa.ipc.open_file(stream)
        batches = map(reader.get_batch, range(number, reader.num_record_batches, count))
        return pa.Table.from_batches(list(batches), reader.schema).combine_chunks()
