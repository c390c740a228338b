"""The lazy table that workflows and loaders read."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa
import torch

from headrace.dataset.destination import Destination
from headrace.dataset.filters import Filters, RowFilter, parse_filters
from headrace.dataset.hive import partition_keys
from headrace.dataset.lineage import UNKNOWN, Step
from headrace.dataset.on_workers import write_on_workers
from headrace.dataset.opening import Options, open_source
from headrace.dataset.origin import Origin
from headrace.dataset.output import Output, write_output
from headrace.dataset.recounted import Recounted, RowChange
from headrace.dataset.views import Beside, Compute, Derived, Needs, RowRange
from headrace.errors import HeadraceError, whole_number
from headrace.execution.cluster.exchange import exchanged_on_cluster
from headrace.execution.cluster.handle import Cluster, ClusterPass
from headrace.execution.cluster.tasks import Columns
from headrace.execution.passes import Pass
from headrace.execution.shuffle import shuffled, shuffling
from headrace.formats.frames import arrow_to_pandas
from headrace.formats.remote import StorageOptions, as_path, same_protocol
from headrace.formats.source import ReadPath, Source
from headrace.formats.text_options import TextOptions
from headrace.runtime.device import DeviceLike, resolve_device
from headrace.runtime.memory import budget_for, parse_size
from headrace.runtime.ranks import check_same_on_every_rank
from headrace.runtime.tuning import takes_tuning
from headrace.schema import Schema, as_dtype


class Dataset:
    """Rows in Parquet, CSV, TSV or JSON Lines files, or in a frame, read in bounded chunks when needed.

    Args:
        source: A file, folder, glob or fsspec URL, a list of those, or an Arrow, pandas or Polars frame.
        columns: The columns to read. By default, all.
        filters: The rows to read, in pyarrow's form, such as `[("day", "<", 7)]`.
        dtypes: Types by column, in place of those stored or inferred.
        names: Column names for text files that have no header.
        sep: Their separator. This and the next four are by default found from the files.
        encoding: That of text files, by a name that Python knows.
        skip_lines: How many lines come before the header, or before the first row if there is none.
        decimal: "." or ",". The other may then group digits.
        day_first: Whether 01/02/2024 is in February.
        null_words: What is null among text. By default NULL, N/A and the like, but not NA or None.
        device: Where the work runs. By default this rank's GPU if there is one, else the CPU.
        memory_limit: A cap on host and on device memory, such as "2GB". By default, a share of what is free.
        client: A Dask client, whose workers do the work. Each applies `device` and `memory_limit` itself.
        storage_options: What the file system of a URL needs, such as credentials.
    """

    @takes_tuning(
        "Dataset",
        ("engine", "npartitions", "part_size", "part_mem_fraction"),
        {"cpu": ("device", lambda on_cpu: "cpu" if on_cpu else "cuda")},
    )
    def __init__(
        self,
        source: Any,
        *,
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
        device: DeviceLike = None,
        memory_limit: int | str | None = None,
        client: Any = None,
        storage_options: StorageOptions = None,
    ) -> None:
        self._device = resolve_device(device) if client is None else None
        self._memory_limit = None if memory_limit is None else parse_size("memory_limit", memory_limit)
        self._cluster = None if client is None else Cluster(client, device, self._memory_limit)
        types = {name: as_dtype(dtype, f"dtypes[{name!r}]") for name, dtype in (dtypes or {}).items()}
        text = TextOptions(names, sep, encoding, skip_lines, decimal, day_first, null_words)
        options = Options(types, text, parse_filters(filters), storage_options, self._cluster)
        opened = open_source(source, options)
        self._inputs, self._lineage, self._storage_options = opened.paths, opened.lineage, storage_options
        self._origin, self._schema = Origin.of(opened.source), opened.source.schema
        if opened.filters:
            change = RowFilter(opened.filters, self._schema).as_change()
            self._origin = Origin(partial(self.select(change.deciding)._recounted, change))
        if columns is not None:
            self._schema = _selected(self._schema, columns)

    @property
    def schema(self) -> Schema:
        return self._schema

    @property
    def num_rows(self) -> int:
        """After filters, or a workflow that changes the rows, the first call reads what it must to count."""
        return self._source.num_rows

    @property
    def device(self) -> torch.device:
        """With a client, where this process would read the rows, as a Loader does."""
        return self._device or resolve_device(self._cluster.device if self._cluster else None)

    @property
    def memory_limit(self) -> int | None:
        return self._memory_limit

    def __repr__(self) -> str:
        rows = f"{self.num_rows:,} rows" if self._origin.is_open else "rows not yet counted"
        return f"Dataset({rows}, {len(self.schema)} columns, on {self._whereabouts})"

    def select(self, columns: Sequence[str]) -> Dataset:
        """Only these columns. The others are neither read nor computed."""
        selected = copy.copy(self)
        selected._schema = _selected(self.schema, columns)
        return selected

    def slice(self, start: int, stop: int | None = None) -> Dataset:
        """The rows `[start:stop]`."""
        sliced, rows = copy.copy(self), range(self.num_rows)[start:stop]
        sliced._origin = Origin.of(RowRange(self._source, rows))
        sliced._lineage = self._lineage.then(repr(rows))
        return sliced

    def with_device(self, device: DeviceLike) -> Dataset:
        moved = copy.copy(self)
        if self._cluster:
            moved._cluster = replace(self._cluster, device=device)
        else:
            moved._device = resolve_device(device)
        return moved

    def shuffle_by_keys(self, keys: str | Sequence[str], *tuning: object, **more_tuning: object) -> Dataset:
        """This same dataset, for scripts from Merlin: Groupby and DifferenceLag see all its rows anyway."""
        _selected(self.schema, keys)
        return self

    def read_paths(self) -> dict[str, ReadPath]:
        """For each stored column that is read: its `.decoder` ("gpu", "cpu" or "pyarrow") and `.reason`."""
        return self._source.read_paths(self.schema.names, self.device)

    def head(self, n: int = 5) -> pa.Table:
        return self.slice(0, whole_number("n", n, minimum=0)).to_arrow()

    def to_arrow(self) -> pa.Table:
        """All rows, in memory."""
        schema = self.schema
        with self._scan() as scan:
            tables = list(scan.map("Reading", lambda table, _: table.to_arrow(schema)))
        return pa.concat_tables(tables) if tables else schema.to_arrow().empty_table()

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
            raise HeadraceError(f"There are no columns to write to {path}. Select at least one.")
        output = Output(
            self.schema, partition_keys(self.schema, partition_on), compression, file_bytes, file_count
        )
        destination = self._destination(path, overwrite, storage_options)
        self._check_same_on_every_rank()
        rows = self._shuffled(whole_number("seed", seed, minimum=0)) if shuffle else self
        if self._cluster:
            write_on_workers(self._cluster, output, destination, rows._lineage, rows._for_workers)
        else:
            write_output(output, destination, rows._lineage, self.num_rows, rows._start_pass)
        self._origin.kept.release()  # A rank may have had no pass to do that.
        return self._written_to(path, storage_options)

    # The other parts of Headrace call these too. The underscore keeps them out of the public API.

    def _destination(
        self, path: str | os.PathLike[str], overwrite: bool, options: StorageOptions, *, resume: bool = False
    ) -> Destination:
        folder = as_path(path, self._options_for(path, options))
        return Destination(folder, overwrite, self._inputs, resume=resume)

    def _written_to(self, path: str | os.PathLike[str], options: StorageOptions) -> Dataset:
        """An output, opened with this dataset's settings."""
        client, device = (
            (self._cluster.client, self._cluster.device) if self._cluster else (None, self.device)
        )
        return Dataset(
            path,
            device=device,
            memory_limit=self.memory_limit,
            client=client,
            storage_options=self._options_for(path, options),
        )

    def _digest(self) -> str | None:
        """Of all that the values depend on, if that is known."""
        return self._lineage.digest()

    def _derive(self, schema: Schema, needs: Needs, compute: Compute) -> Dataset:
        """A lazy dataset with the same rows and the columns of `schema`.

        To read some of its columns, `needs(names)` says which of this dataset's to read, and
        `compute(table, names)` makes exactly `names` from them. It runs in several threads at once,
        each bound to `table.device` and its own stream, and must not change its input.
        """
        derived = copy.copy(self)
        derived._origin = self._origin.viewed(partial(Derived, schema=schema, needs=needs, compute=compute))
        derived._schema, derived._lineage = schema, UNKNOWN
        return derived

    def _with_other_rows(self, schema: Schema, make: Callable[[], Source]) -> Dataset:
        """A dataset with these settings, whose source is made when its rows are first asked for."""
        other = copy.copy(self)
        other._origin, other._schema, other._lineage = Origin(make), schema, UNKNOWN
        return other

    def _with_more_columns(self, schema: Schema, make: Callable[[], Source]) -> Dataset:
        """Like `_with_other_rows` for a source with this dataset's segments, whose columns are added."""
        wider = copy.copy(self)
        wider._origin = Origin(partial(_beside, self._origin, make), self._origin)
        wider._schema, wider._lineage = Schema([*self.schema, *schema]), UNKNOWN
        return wider

    def _made_from(self, parent: Dataset, how: Step) -> Dataset:
        """This dataset, known to depend on nothing but `parent` and what `how` describes."""
        known = copy.copy(self)
        known._lineage = parent._lineage.then(how)
        return known

    def _recounted(self, change: RowChange) -> Source:
        with self._scan() as scan:
            return Recounted(self._source, change, scan)

    @property
    def _whereabouts(self) -> str:
        return "the client's workers" if self._cluster else str(self.device)

    @property
    def _source(self) -> Source:
        return self._origin.open()

    def _start_pass(self, rows: range, *, keep: bool = False, most_rows: int | None = None) -> Pass:
        """A pass in this process, even if there is a client."""
        budget = budget_for(self.device, self.memory_limit)
        return Pass(
            self._source,
            self._origin.kept,
            self.schema.names,
            rows,
            self.device,
            budget,
            keep=keep,
            most_rows=most_rows,
        )

    def _scan(self) -> AbstractContextManager[Pass | ClusterPass]:
        """A pass over all the rows, on the workers if there are any."""
        rows = range(self.num_rows)
        if self._cluster:
            return nullcontext(ClusterPass(self._cluster, self._for_workers(), rows))
        return self._start_pass(rows)

    def _for_workers(self) -> Columns:
        return Columns(self._source, self.schema.names)

    def _for_random_access(self) -> Source:
        """The source, for a reader that plans its own spans and has no use for kept chunks."""
        self._origin.kept.release()
        return self._source

    def _check_same_on_every_rank(self) -> None:
        check_same_on_every_rank("datasets", lambda: (self.schema.names, self._source.fingerprint()))

    def _options_for(self, path: str | os.PathLike[str], given: StorageOptions) -> StorageOptions:
        is_like_input = given is None and any(same_protocol(path, each) for each in self._inputs)
        return self._storage_options if is_like_input else given

    def _shuffled(self, seed: int) -> Dataset:
        rows = self._with_other_rows(self.schema, partial(_shuffled, self, seed))
        return rows._made_from(self, f"shuffle(seed={seed})")


def _shuffled(dataset: Dataset, seed: int) -> Source:
    if dataset._cluster:
        exchange, drawn = shuffling(dataset._source, dataset.schema, seed)
        return exchanged_on_cluster(dataset._cluster, exchange, drawn, drawn.schema)
    return shuffled(dataset._source, dataset._start_pass(range(dataset.num_rows)), seed)


def _beside(origin: Origin, make: Callable[[], Source]) -> Source:
    return Beside(origin.open(), make())


def _selected(schema: Schema, columns: Sequence[str]) -> Schema:
    return schema.select([columns] if isinstance(columns, str) else columns)
