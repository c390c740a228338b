"""Merlin's Dataset. It extends Headrace's, and its frames are those of pandas and Dask."""

from __future__ import annotations

import copy
import enum
import os
import re
import sys
import uuid
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import headrace.dataset as core
import headrace.schema
from headrace.compat.merlin.core import device_mem_size
from headrace.compat.merlin.folders import listed_parts, write_folder
from headrace.compat.merlin.schema import Schema, listed, plain
from headrace.compat.names import Advising, complete
from headrace.dataset import LazyTable, dataset_of, lazy_table_of
from headrace.dataset.dataset import rebind
from headrace.dataset.lazy_table import LazySource
from headrace.errors import HeadraceError, install_hint, unknown_column, whole_number
from headrace.io.casting import cast_column
from headrace.io.fingerprint import UNKNOWN
from headrace.io.frames import arrow_to_pandas, is_frame, is_frame_of
from headrace.ops.conversion import converted, numbers_of
from headrace.runtime.device import DeviceLike
from headrace.runtime.memory import parse_size
from headrace.schema import ColumnSchema, as_dtype
from headrace.table import Column, Table
from headrace.table.arrow import from_arrow, to_arrow
from headrace.table.dtypes import is_numeric, is_text, is_time

__all__ = ["Dataset", "Shuffle"]

_HEX = "hex"
_CSV_ARGUMENTS = {"delimiter": "sep", "usecols": "columns", "skiprows": "skip_lines", "quotechar": "quote"}
_READER_TUNING = (
    "aggregate_files batch_size dataset_kwargs low_memory part_memory_fraction row_groups_per_part"
)

with suppress(ImportError):
    # Dask would otherwise turn lists into text, also in the frames that a script makes for a Dataset.
    import_module("dask").config.set({"dataframe.convert-string": False})


class Shuffle(enum.Enum):
    """Merlin's kinds of shuffle. Here each puts all the rows in a random order."""

    PER_PARTITION = 0
    PER_WORKER = 1
    FULL = 2


class Dataset(core.Dataset, Advising):
    """Rows in files, or in a pandas or Dask frame. A Dask frame is computed at once, into memory.

    Partitions are only what `to_ddf`, `to_iter` and `to_parquet` cut the rows into. No op sees them.

    Args:
        npartitions: By default those of a frame, and for files one for each file or each `part_size`.
        dtypes: Types by column. "hex" reads hexadecimal text as int32.
        client: By default, files are read by the current Dask client if there is one.
        schema: Tags and properties for the columns, and the choice of those that workflows and loaders see.
        parse_dates: The columns of a text file that are times. As in pandas, its other dates stay text.
        options: The arguments of `headrace.Dataset`, or pandas' names for them.
    """

    npartitions = 1
    _narrowed: tuple[LazyTable, headrace.schema.Schema] | None = None
    """The table that an assigned schema gave, with the schema of all its columns."""

    def __init__(
        self,
        path_or_source: Any,
        engine: str | None = None,
        npartitions: int | None = None,
        part_size: int | str | None = None,
        part_mem_fraction: float | None = None,
        storage_options: Any = None,
        dtypes: Mapping[str, Any] | None = None,
        client: Any = "auto",
        cpu: bool | None = None,
        base_dataset: object = None,
        schema: headrace.schema.Schema | None = None,
        *,
        parse_dates: Sequence[str] | None = None,
        **options: Any,
    ) -> None:
        if engine not in (None, "parquet", "csv"):
            raise HeadraceError(
                f"Headrace has no engine {engine!r}. Give it Parquet, CSV or JSON Lines files."
            )
        if isinstance(parse_dates, bool | Mapping) or not isinstance(options.get("dtype", {}), Mapping):
            raise HeadraceError("Give parse_dates as a list of columns, and dtype as a dict by column.")
        if is_frame_of("dask.dataframe", path_or_source):
            npartitions = npartitions or path_or_source.npartitions
        source = _readable(path_or_source)
        times = dict.fromkeys(listed(parse_dates), pa.timestamp("ns"))
        dtypes = {**times, **options.pop("dtype", {}), **(dtypes or {})}
        if client == "auto":
            client = None if is_frame(source) else _current_client()
        in_hex = [name for name, dtype in dtypes.items() if _is_hex(dtype)]
        stored = {name: dtype for name, dtype in dtypes.items() if name not in in_hex}
        options = _ours({**options, "cpu": cpu, "client": client, "storage_options": storage_options})
        super().__init__(source, dtypes=stored | dict.fromkeys(in_hex, "string"), **options)
        if (table := lazy_table_of(self)).text is None:
            if in_hex:  # Numbers that are stored as such are not hexadecimal.
                super().__init__(source, dtypes=stored, **options)
        elif dates := [each.name for each in table.schema if is_time(each.dtype) and each.name not in stored]:
            super().__init__(source, dtypes=stored | dict.fromkeys(in_hex + dates, "string"), **options)
        table = _cast(lazy_table_of(self), dict.fromkeys(in_hex, _HEX))
        if in_hex:
            rebind(self, table)
        self.npartitions = whole_number(
            "npartitions", npartitions or _partition_count(table, part_size, part_mem_fraction), minimum=1
        )
        if schema is not None:
            self.schema = schema

    @property
    def schema(self) -> Schema:
        schema = Schema(super().schema)
        schema.on_change = partial(_reassign, weakref.ref(self))
        return schema

    @schema.setter
    def schema(self, given: headrace.schema.Schema) -> None:
        if not isinstance(given, headrace.schema.Schema):
            raise HeadraceError(f"A Dataset's schema must be a Schema, not {given!r}. Use Schema(names).")
        whole = self._whole()
        # As in Merlin, a schema describes the values and never casts them.
        columns = {each.name: replace(plain(each), dtype=whole.schema[each.name].dtype) for each in given}
        table = replace(whole, schema=headrace.schema.Schema(columns.values()))
        rebind(self, table)
        self._narrowed = table, headrace.schema.Schema(columns.get(each.name, each) for each in whole.schema)

    def infer_schema(self, n: int = 1) -> Schema:
        self.schema = Schema(ColumnSchema(each.name, each.dtype) for each in self._whole().schema)
        return self.schema

    def sample_dtypes(self, n: int = 1) -> Any:
        return self.head(n).dtypes

    @property
    def cpu(self) -> bool:
        return self.device.type == "cpu"

    def to_cpu(self) -> None:
        self._move("cpu")

    def to_gpu(self) -> None:
        self._move("cuda")

    def repartition(self, npartitions: int | None = None, partition_size: int | str | None = None) -> Self:
        if partition_size is not None:
            npartitions = _partitions_of_size(self._whole(), parse_size("partition_size", partition_size))
        other = copy.copy(self)
        other.npartitions = whole_number("npartitions", npartitions, minimum=1)
        return other

    def shuffle_by_keys(self, keys: str | Sequence[str], *tuning: object, **more_tuning: object) -> Self:
        """The same rows in one partition, so that code which works on each frame sees all of a key's rows."""
        super().shuffle_by_keys(keys)
        return self.repartition(1)

    def persist(self) -> Dataset:
        """The same rows, in memory."""
        rows = dataset_of(self._whole()).to_arrow()
        return Dataset(rows, npartitions=self.npartitions, schema=self.schema, device=self.device)

    @classmethod
    def merge(cls, left: Dataset, right: Dataset, **arguments: Any) -> Self:
        """A join in memory, with the arguments of pandas' `merge`."""
        return cls(left.compute().merge(right.compute(), **arguments))

    def head(self, n: int = 5, npartitions: int = 1, compute: bool = True) -> Any:
        return _Frames(self._whole())(range(self.num_rows)[:n])

    def tail(self, n: int = 5) -> Any:
        return _Frames(self._whole())(range(max(0, self.num_rows - n), self.num_rows))

    def compute(self, scheduler: object = None) -> Any:
        return dataset_of(self._whole()).compute()

    def to_ddf(self, columns: Any = None, shuffle: bool = False, seed: int | None = None) -> Any:
        """A lazy Dask frame. `shuffle` changes the order of its partitions."""
        try:
            frames = import_module("dask.dataframe")
        except ImportError as error:
            raise HeadraceError(
                f"to_ddf needs Dask: without it, use compute(). {install_hint('dask')}"
            ) from error
        read, partitions = self._frames(columns), self._partitions(shuffle, seed)
        # With known divisions, the frames of two workflows over one dataset can be put side by side.
        is_in_order = all(partitions) and not shuffle
        divisions = [*(rows.start for rows in partitions), self.num_rows - 1] if is_in_order else None
        return frames.from_map(
            read, partitions, divisions=divisions, meta=read(range(0)), enforce_metadata=False
        )

    def to_iter(
        self,
        columns: Any = None,
        indices: Sequence[int] | None = None,
        shuffle: bool = False,
        seed: int | None = None,
        use_file_metadata: bool | None = None,
        epochs: int = 1,
    ) -> _Partitions:
        partitions = self._partitions(shuffle, seed)
        chosen = partitions if indices is None else [partitions[number] for number in indices]
        return _Partitions(self._frames(columns), chosen * epochs)

    def to_parquet(  # type: ignore[override]
        self,
        output_path: str | os.PathLike[str],
        shuffle: Shuffle | bool | None = None,
        preserve_files: bool = False,
        output_files: int | Sequence[str] | None = None,
        out_files_per_proc: int | None = None,
        row_group_size: object = None,
        num_threads: object = 0,
        dtypes: Mapping[str, Any] | None = None,
        cats: Sequence[str] | None = None,
        conts: Sequence[str] | None = None,
        labels: Sequence[str] | None = None,
        suffix: str | None = ".parquet",
        partition_on: str | Sequence[str] | None = None,
        method: object = "subgraph",
        write_hugectr_keyset: bool = False,
        *,
        seed: int = 0,
        overwrite: bool = False,
        storage_options: Any = None,
    ) -> None:
        """Write `part_0.parquet` and so on, one for each partition, in place of any such files.

        As in Merlin, `cats`, `conts` and `labels` only go into `_metadata.json`. The hive folders of an
        earlier `partition_on` are replaced only with `overwrite`.
        """
        if write_hugectr_keyset:
            raise HeadraceError("Headrace writes no keyset for HugeCTR. Leave out write_hugectr_keyset.")
        if not isinstance(shuffle, Shuffle | bool | None):
            raise HeadraceError(f"shuffle is {shuffle!r}. Use Shuffle.PER_PARTITION, or False.")
        if partition_on and (preserve_files or output_files or out_files_per_proc):
            raise HeadraceError("partition_on decides the files. Leave out the other arguments that do.")
        write_folder(
            _cast(self._whole(), dtypes or {}),
            output_path,
            files=None if preserve_files else output_files or out_files_per_proc or self.npartitions,
            suffix=suffix or "",
            partition_on=partition_on,
            seed=whole_number("seed", seed, minimum=0) if shuffle else None,
            roles={"cats": listed(cats), "conts": listed(conts), "labels": listed(labels)},
            overwrite=overwrite,
            storage_options=storage_options,
        )

    def _whole(self) -> LazyTable:
        """The table with the columns that an assigned schema leaves out. A derived dataset has none."""
        table = lazy_table_of(self)
        if self._narrowed and self._narrowed[0] is table:
            return replace(table, schema=self._narrowed[1])
        return table

    def _move(self, device: DeviceLike) -> None:
        whole, table = self._whole().schema, lazy_table_of(self.with_device(device))
        rebind(self, table)
        self._narrowed = table, whole

    def _frames(self, columns: Any) -> _Frames:
        table = self._whole() if columns is None else self._whole().select(listed(columns))
        # Dask sends the frames' reader to its workers, so nothing in it may refer to the client.
        origin, placement = LazySource.of(table.source), replace(table.placement, client=None)
        return _Frames(LazyTable(table.schema, origin, UNKNOWN, placement))

    def _partitions(self, shuffle: bool, seed: int | None) -> list[range]:
        rows, count = self.num_rows, self.npartitions
        ranges = [range(*ends) for ends in pairwise(rows * number // count for number in range(count + 1))]
        return (
            [ranges[each] for each in np.random.default_rng(seed).permutation(count)] if shuffle else ranges
        )


class _Frames:
    """Reads a range of a table's rows as a pandas frame, whose index numbers them."""

    def __init__(self, table: LazyTable) -> None:
        self._rows, self._token = table, uuid.uuid4().hex

    def __call__(self, rows: range) -> Any:
        table = dataset_of(self._rows.slice(rows)).to_arrow() if rows else self._rows.schema.empty_table()
        return arrow_to_pandas(table).set_axis(rows)

    def __dask_tokenize__(self) -> str:
        """Without it, Dask would pickle all the data to name the task."""
        return self._token


class _Partitions:
    """Frames that can be iterated again and again. As in Merlin, the length is that of their rows."""

    def __init__(self, read: _Frames, ranges: Sequence[range]) -> None:
        self._read_frame, self._ranges = read, ranges

    def __iter__(self) -> Iterator[Any]:
        return map(self._read_frame, self._ranges)

    def __len__(self) -> int:
        return sum(map(len, self._ranges))


def with_client(dataset: core.Dataset, client: Any) -> core.Dataset:
    """The dataset on this client's workers, if it is in files, where they can read it."""
    table = lazy_table_of(dataset)
    if client is None or not table.inputs or table.placement.client is client:
        return dataset
    return dataset_of(replace(table, placement=replace(table.placement, client=client)), like=dataset)


def _reassign(reference: weakref.ref[Dataset], before: Schema, after: Schema) -> None:
    """A model keeps its schema, which must not keep the rows. The dataset may have another schema by now."""
    if (dataset := reference()) is not None and dataset.schema == before:
        dataset.schema = after


def _readable(source: Any) -> Any:
    if is_frame_of("dask.dataframe", source):
        source = source.compute()
    if is_frame_of("cudf", source):
        return source.to_arrow(preserve_index=False)
    if isinstance(source, str | os.PathLike):
        with suppress(OSError):  # Opening it says what is wrong.
            return listed_parts(Path(source)) or source
    if isinstance(source, list | tuple) and all(isinstance(each, str | os.PathLike) for each in source):
        # Merlin reads a list of files in the order of their names.
        return sorted(source, key=lambda path: re.sub(r"\d+", lambda run: run[0].zfill(32), os.fspath(path)))
    return source


def _current_client() -> Any:
    """Workers that are threads of this process would add nothing, and Headrace refuses them."""
    try:
        client = sys.modules["distributed"].default_client()
    except (KeyError, ValueError):
        return None
    return None if client.scheduler.address.startswith("inproc") else client


def _ours(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options without those that only tune Merlin's reader, and with our names for pandas'."""
    ours = {_CSV_ARGUMENTS.get(name, name): value for name, value in options.items()}
    for tuning in _READER_TUNING.split():
        ours.pop(tuning, None)
    header = ours.pop("header", "infer")
    if header == 0 and ours.get("names"):
        ours["skip_lines"] = ours.get("skip_lines", 0) + 1
    elif header not in (0, "infer") and not (header is None and ours.get("names")):
        raise HeadraceError(f"Headrace has no header={header}. Give the columns' names, or skip_lines.")
    return ours


def _partition_count(table: LazyTable, size: int | str | None, fraction: float | None) -> int:
    if not table.inputs:
        return 1
    is_cpu = table.placement.client is not None or table.placement.local_device.type == "cpu"
    nbytes = int(device_mem_size(cpu=is_cpu) * (fraction or 1 / 8)) if size is None else size
    nbytes = parse_size("part_size", nbytes if isinstance(nbytes, str) else int(nbytes))
    return max(len(table.inputs), _partitions_of_size(table, nbytes))


def _partitions_of_size(table: LazyTable, nbytes: int) -> int:
    return max(1, -(-table.columns().estimated_bytes(range(table.num_rows)) // nbytes))


def _is_hex(dtype: object) -> bool:
    return isinstance(dtype, str) and dtype.startswith(_HEX)


def _cast(table: LazyTable, dtypes: Mapping[str, Any]) -> LazyTable:
    """As pandas' `astype`, it cuts off fractions. Lists are cast by element, and an overflow is an error."""
    changed = {}
    for name, dtype in dtypes.items():
        if name not in table.schema:
            raise unknown_column(name, table.schema.names, "the data, for dtypes")
        wanted = pa.int32() if _is_hex(dtype) else as_dtype(dtype, f"dtypes[{name!r}]")
        if wanted != table.schema[name].value_dtype:
            changed[name] = table.schema[name].with_value_dtype(wanted)
    if not changed:
        return table
    schema = headrace.schema.Schema(changed.get(each.name, each) for each in table.schema)
    in_hex = {name for name in changed if _is_hex(dtypes[name])}
    return table.derive(schema, list, partial(_cast_chunk, table.schema, changed, in_hex))


def _cast_chunk(
    stored: headrace.schema.Schema,
    changed: Mapping[str, ColumnSchema],
    in_hex: set[str],
    chunk: Table,
    names: Sequence[str],
) -> Table:
    def cast(name: str) -> Column:
        if (wanted := changed.get(name)) is None:
            return chunk[name]
        if is_numeric(stored[name].value_dtype) and is_numeric(dtype := wanted.value_dtype):
            refusal = f"Column {name!r} has a value that {dtype} cannot hold. Give it a wider type in dtypes."
            return chunk[name].expanded().map_values(lambda each: converted(numbers_of(each), dtype, refusal))
        array = to_arrow(chunk[name])
        if name in in_hex and is_text(array.type):
            array = pc.binary_replace_slice(array, 0, 0, "0x")  # After this, Arrow reads hexadecimal.
        return from_arrow(cast_column(pa.chunked_array([array]), wanted, "the data"), chunk.device)

    return Table({name: cast(name) for name in names}, chunk.num_rows, chunk.device)


complete(__name__)
