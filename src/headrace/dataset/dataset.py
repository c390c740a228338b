"""Dataset, the user's handle on rows that are read only when they are needed."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import pyarrow as pa
import torch

from headrace.dataset.filters import Filters, RowFilter, parse_filters
from headrace.dataset.hive import partition_keys
from headrace.dataset.lazy_table import LazySource, LazyTable, TextOrigin
from headrace.dataset.opening import ReadOptions, open_source
from headrace.dataset.output import Output, destination_of, options_for, write_output
from headrace.errors import HeadraceError, whole_number
from headrace.execution.placement import Placement
from headrace.io.frames import arrow_to_pandas
from headrace.io.lakehouse.snapshot import Version
from headrace.io.remote import StorageOptions, redacted
from headrace.io.source import ReadPath
from headrace.io.text.opening import version_1_fingerprint
from headrace.io.text.options import TextOptions
from headrace.io.text.source import each_warning_once, log_warnings, text_source_of
from headrace.runtime.device import DeviceLike
from headrace.runtime.memory import parse_size
from headrace.runtime.merlin_arguments import takes_tuning
from headrace.schema import Schema, as_dtype


class Dataset:
    """Rows in Parquet, CSV, TSV or JSON Lines files, or in a frame, read in bounded chunks when needed.

    Args:
        source: A file, folder, glob or fsspec URL, a list of those, or an Arrow, pandas or Polars frame.
            A Delta or Iceberg table is given by its folder or metadata file, or as its library's object.
        version: Of a table: a number, a time, or an Iceberg branch or tag. A path may end in it: "events@v3".
        columns: The columns to read. By default, all.
        filters: The rows to read, in pyarrow's form, such as `[("day", "<", 7)]`.
        dtypes: Types by column, in place of those stored or inferred.
        names: Column names for text files that have no header.
        sep: What separates fields, such as "::". This and the next four are by default found from the files.
        encoding: That of text files, by a name that Python knows.
        skip_lines: How many lines come before the header, or before the first row if there is none.
        decimal: "." or ",". The other may then group digits.
        day_first: Whether 01/02/2024 is in February.
        null_words: What is null among text. By default NULL, N/A and the like, but not NA or None.
        quote: The character that encloses a field, or "" if none does. By default the double quote.
        escape: The character that comes before a quote inside a field, such as Spark's backslash.
        device: Where the work runs. By default this rank's GPU if there is one, else the CPU.
        memory_limit: A cap on host and on device memory, such as "2GB". By default, a share of what is free.
        client: A Dask client, whose workers do the work. Each applies `device` and `memory_limit` itself.
        storage_options: What the file system of a URL needs, such as credentials.

    Example:
        >>> import pyarrow as pa
        >>> events = pa.table({"user": [1, 1, 2], "item": ["mug", "pen", "mug"], "day": [6, 7, 5]})
        >>> early = Dataset(events, columns=["user", "item"], filters=[("day", "<", 7)])
        >>> early.num_rows
        2
        >>> early.to_arrow().to_pylist()
        [{'user': 1, 'item': 'mug'}, {'user': 2, 'item': 'mug'}]
    """

    _remembered: Mapping[str, Any] | None = None
    _with_hidden: Schema | None = None
    """The schema with the saved index of a frame, which is a column only for those who name it."""

    @takes_tuning(
        "Dataset",
        ("engine", "npartitions", "part_size", "part_mem_fraction"),
        {"cpu": ("device", lambda on_cpu: "cpu" if on_cpu else "cuda")},
    )
    def __init__(
        self,
        source: Any,
        *,
        version: Version = None,
        columns: Sequence[str] | None = None,
        filters: Filters | None = None,
        dtypes: Mapping[str, Any] | None = None,
        names: Sequence[str] | None = None,
        sep: str | None = None,
        encoding: str | None = None,
        skip_lines: int | None = None,
        decimal: str | None = None,
        day_first: bool | None = None,
        null_words: Sequence[str] | None = None,
        quote: str | None = None,
        escape: str | None = None,
        device: DeviceLike = None,
        memory_limit: int | str | None = None,
        client: Any = None,
        storage_options: StorageOptions = None,
    ) -> None:
        limit = None if memory_limit is None else parse_size("memory_limit", memory_limit)
        placement = Placement(device, limit, client)
        types = {name: as_dtype(dtype, f"dtypes[{name!r}]") for name, dtype in (dtypes or {}).items()}
        text = TextOptions(names, sep, encoding, skip_lines, decimal, day_first, null_words, quote, escape)
        options = ReadOptions(
            types, text, parse_filters(filters), storage_options, placement.executor(), version=version
        )
        table, hidden = _open(source, options, placement, columns, self._remembered)
        self._table = table
        if columns is None and hidden:
            self._table, self._with_hidden = (
                replace(table, schema=table.schema.excluding_by_name(hidden)),
                table.schema,
            )

    @property
    def schema(self) -> Schema:
        return self._table.schema

    @property
    def num_rows(self) -> int:
        """After filters, or a workflow that changes the rows, the first call reads what it must to count."""
        return self._table.num_rows

    @property
    def device(self) -> torch.device:
        """With a client, where this process would read the rows, as a Loader does."""
        return self._table.placement.local_device

    @property
    def memory_limit(self) -> int | None:
        return self._table.placement.memory_limit

    def __repr__(self) -> str:
        rows = f"{self.num_rows:,} rows" if self._table.origin.is_open else "rows not yet counted"
        return f"Dataset({rows}, {len(self.schema)} columns, on {self._table.executor.description})"

    def select(self, columns: Sequence[str]) -> Dataset:
        """Only these columns. The others are neither read nor computed."""
        return dataset_of(lazy_table_of(with_hidden(self)).select(columns), like=self)

    def slice(self, start: int, stop: int | None = None) -> Dataset:
        """The rows `[start:stop]`."""
        return self._with_table(self._table.slice(range(self.num_rows)[start:stop]))

    def with_device(self, device: DeviceLike) -> Dataset:
        return self._with_table(replace(self._table, placement=replace(self._table.placement, device=device)))

    def shuffle_by_keys(self, keys: str | Sequence[str], *tuning: object, **more_tuning: object) -> Dataset:
        """This same dataset, for scripts from Merlin: Groupby and DifferenceLag see all its rows anyway."""
        self._table.select(keys)
        return self

    def read_paths(self) -> dict[str, ReadPath]:
        """For each stored column that is read: its `.decoder` ("gpu", "cpu" or "pyarrow") and `.reason`."""
        return self._table.source.read_paths(self.schema.names, self.device)

    def head(self, n: int = 5) -> pa.Table:
        return self.slice(0, whole_number("n", n, minimum=0)).to_arrow()

    def to_arrow(self) -> pa.Table:
        """All rows, in memory."""
        schema = self.schema
        with self._table.scan() as scan:
            tables = list(scan.map("Reading", lambda table, _: table.to_arrow(schema)))
        return pa.concat_tables(tables) if tables else schema.empty_table()

    def compute(self) -> Any:
        """All rows as a pandas frame."""
        return arrow_to_pandas(self.to_arrow())

    @takes_tuning(
        "to_parquet",
        ("num_threads", "method", "row_group_size"),
        {"output_path": ("path", os.fspath), "out_files_per_proc": ("output_files", lambda count: count)},
    )
    def to_parquet(
        self,
        path: str | os.PathLike[str],
        *,
        output_files: int | None = None,
        file_size: int | str = "256MB",
        shuffle: bool = False,
        seed: int = 0,
        partition_on: str | Sequence[str] | None = None,
        compression: str | None = "auto",
        overwrite: bool = False,
        storage_options: StorageOptions = None,
    ) -> Dataset:
        """Write the rows to a folder, which is marked as unfinished until whole, and return it.

        After a crash, the same call reuses the parts that were finished. Under torchrun every rank must
        call it.

        Args:
            path: The folder, or its fsspec URL.
            output_files: Exactly this many files, within one row of each other, whatever their size.
            file_size: The size at which to start another file.
            shuffle: Put all the rows in a random order, spilling to disk if they do not fit in memory.
            seed: With the number of rows, it fixes that order.
            partition_on: Columns whose values name hive folders, such as `day=7`.
            compression: "none", "snappy" or "zstd". "auto" is snappy for text and none for numbers.
            overwrite: Replace a folder that holds nothing but an earlier output.
            storage_options: For a URL. By default, this dataset's own if it reads that kind of URL.
        """
        file_bytes = parse_size("file_size", file_size)
        file_count = None if output_files is None else whole_number("output_files", output_files, minimum=1)
        if not self.schema:
            raise HeadraceError(f"There are no columns to write to {redacted(path)}. Select at least one.")
        output = Output(
            self.schema, partition_keys(self.schema, partition_on), compression, file_bytes, file_count
        )
        table = self._table
        destination = destination_of(table, path, overwrite, storage_options)
        table.check_same_on_every_rank()
        rows = table.shuffle(whole_number("seed", seed, minimum=0)) if shuffle else table
        write_output(output, destination, rows, lambda: table.num_rows)
        table.origin.kept.release()  # A rank may have had no pass to do that.
        return open_output(table, path, storage_options)

    def _with_table(self, table: LazyTable) -> Dataset:
        other = copy.copy(self)
        other._table = table
        return other


def _open(
    source: Any,
    options: ReadOptions,
    placement: Placement,
    columns: Sequence[str] | None,
    remembered: Mapping[str, Any] | None,
) -> tuple[LazyTable, frozenset[str]]:
    """The table, and those of its columns that are a saved index."""
    opened = open_source(source, replace(options, remembered=remembered))
    origin = LazySource.of(opened.source)
    table = LazyTable(
        opened.source.schema, origin, opened.lineage, placement, opened.paths, options.storage_options
    )
    table = replace(table, table_version=opened.table_version)
    if opened.filters:
        change = RowFilter(opened.filters, table.schema).as_change()
        table = replace(table.select(change.deciding).change_rows(change), lineage=opened.lineage)
    table = table.noting(partial(dict, {"filters": options.filters, **asdict(options.text)}))
    table = table if columns is None else table.select(columns)
    if text := text_source_of(opened.source):
        logged: set[str] = set()
        with each_warning_once(logged):
            log_warnings(text, set(table.schema.names) - (opened.hidden if columns is None else set()))
        reopen = partial(_reopen, logged, source, options, placement, columns)
        in_version_1 = partial(version_1_fingerprint, text, options.text, options.dtypes)
        table = replace(table, text=TextOrigin(text.settings(), remembered, reopen, in_version_1))
    return table, opened.hidden


def _reopen(logged: set[str], *arguments: Any) -> LazyTable:
    with each_warning_once(logged):
        return _open(*arguments)[0]


def dataset_like(remembered: Mapping[str, Any] | None, source: Any, **arguments: Any) -> Dataset:
    """`Dataset(source, **arguments)`, which reads text by the `remembered` settings of earlier files."""
    dataset = Dataset.__new__(Dataset)
    dataset._remembered = remembered
    Dataset.__init__(dataset, source, **arguments)
    return dataset


def lazy_table_of(dataset: Dataset) -> LazyTable:
    """What is behind a Dataset, for the rest of Headrace."""
    return dataset._table


def with_hidden(dataset: Dataset) -> Dataset:
    """The dataset with any saved index among its columns, for a reader that takes columns by name."""
    schema = dataset._with_hidden
    return dataset if schema is None else dataset_of(replace(dataset._table, schema=schema), like=dataset)


def dataset_of(table: LazyTable, like: Dataset | None = None) -> Dataset:
    """The user's handle on a LazyTable. It keeps the class and the user's own attributes of `like`."""
    dataset = Dataset.__new__(Dataset) if like is None else copy.copy(like)
    rebind(dataset, table)
    return dataset


def rebind(dataset: Dataset, table: LazyTable) -> None:
    """Make the handle stand for another table, for a subclass whose interface changes it in place."""
    dataset._table, dataset._with_hidden = table, None


def open_output(written: LazyTable, path: str | os.PathLike[str], options: StorageOptions) -> Dataset:
    """The folder that a table was written to, with that table's placement."""
    placement = written.placement
    return Dataset(
        path,
        device=placement.device,
        memory_limit=placement.memory_limit,
        client=placement.client,
        storage_options=options_for(written, path, options),
    )
