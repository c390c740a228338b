"""Opening the data that a recipe or a command is given."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields, replace
from typing import Any

import pyarrow as pa

from headrace.dataset import Dataset, dataset_of, lazy_table_of
from headrace.dataset.dataset import dataset_like, with_hidden
from headrace.dataset.listing import list_files
from headrace.distributed.ranks import check_same_on_every_rank
from headrace.errors import HeadraceError, unknown_column
from headrace.execution.dask.cluster import connected
from headrace.inference.provenance import RunRecord
from headrace.io.casting import booleans_of, cast_column
from headrace.io.files import InputFile
from headrace.io.frames import is_frame
from headrace.io.parquet.spec import MAGIC
from headrace.io.remote import StorageOptions, redacted
from headrace.io.text.csv.titles import title_lines
from headrace.io.text.options import TextOptions
from headrace.io.text.settings import VERSION_1_SETTINGS
from headrace.io.text.source import each_warning_once
from headrace.io.text.unpacking import first_text
from headrace.recipes.arguments import check_choice, option, paths_in
from headrace.recipes.roles import Role, given_roles
from headrace.recipes.splits import Split
from headrace.runtime.device import DeviceLike
from headrace.runtime.memory import parse_size
from headrace.schema import Schema, as_dtype
from headrace.table import Table
from headrace.table.arrow import from_arrow, to_arrow
from headrace.table.dtypes import is_decimal, is_numeric, is_text, is_time
from headrace.workflow import Workflow, fitted_graph_of
from headrace.workflow.temporal import time_columns

Data = Any
"""A file, folder, glob or URL, a list of those, an Arrow, pandas or Polars frame, or a Dataset."""

_LABEL_ROWS = 10_000
_CRITEO_LABEL = "label"
_CRITEO_COUNTS = [f"I{number}" for number in range(1, 14)]
_CRITEO_IDS = [f"C{number}" for number in range(1, 27)]


@dataclass(frozen=True)
class Reader:
    """Opens each input of one job with the same text options, and in the same place.

    A Dataset keeps its own device, memory limit and client, apart from those that are given here.
    """

    text_options: Mapping[str, Any] = field(repr=False)
    """Also `dtypes` and `storage_options`."""
    preset: str | None = None
    device: DeviceLike = None
    memory_limit: int | str | None = None
    client: object = None
    named: Sequence[str] = ()
    """The columns that the caller names. A saved pandas index is a column only if it is among them."""
    remembered: Mapping[str, Any] | None = None
    """How the training data's text was read."""
    times: Sequence[str] = ()
    """The columns that are never cast between numbers and times, which would have to guess their unit."""

    def __post_init__(self) -> None:
        check_choice("preset", self.preset, (None, "criteo"))
        known = ["dtypes", "storage_options", *(each.name for each in fields(TextOptions))]
        if unknown := [name for name in self.text_options if name not in known]:
            raise HeadraceError(f"There is no argument {unknown[0]!r}. Check its spelling.")
        if self.text_options.get("names") is not None and self.preset is not None:
            raise HeadraceError(
                f"{option('names')} and {option('preset')} both name the columns. Give only one of them."
            )

    def open(self, data: Data, *, like: Schema | None = None) -> Dataset:
        """With `like`, its columns are read in its types: a few ids may look like numbers by accident."""
        dataset = self._open_like(data, like or Schema())[0]
        self.check_dtypes(dataset.schema.names, _origin_of("data", data))
        return dataset

    def for_fitted(self, workflow: Workflow, made: RunRecord | None = None) -> "Reader":
        """One that reads text and times as the workflow's fit did, in the run `made`."""
        fitted = fitted_graph_of(workflow)
        times = {*time_columns(fitted), *(made.columns("time") if made else ())}
        times -= set(made.arguments.get("dtypes", ()) if made else ())
        return replace(self, remembered=fitted.remembered_text, times=sorted(times))

    def open_for(self, workflow: Workflow, data: Data, made: RunRecord | None = None) -> Dataset:
        """Rows for a fitted workflow."""
        return self.for_fitted(workflow, made).open(data, like=workflow.input_schema)

    def check_dtypes(self, columns: Sequence[str], origin: str) -> None:
        """Each input takes only the `dtypes` of its own columns, so it takes this to find a misspelling."""
        for name in self._dtypes:
            if name not in columns:
                raise unknown_column(name, columns, f"{origin}, but {option('dtypes')} names it")

    def open_split(self, argument: str, data: Data, *, like: Schema | None = None) -> Split:
        """The rows given as `argument`. A value that does not fit `like` is refused before training."""
        dataset, converted = self._open_like(data, like or Schema())
        check_same_on_every_rank(
            "arguments", lambda: {_name_of(argument): lazy_table_of(dataset).source.fingerprint()}
        )
        if converted:
            with lazy_table_of(dataset.select(converted)).scan() as scan:
                list(scan.map("Checking types", lambda table, start: None))
        files = lazy_table_of(dataset).inputs if paths_in(data) else ()
        return Split(dataset, _origin_of(argument, data), files=frozenset(files))

    def open_held_out(self, train: Split, like: Schema, **parts: Data) -> dict[str, Split]:
        """Those of the validation and test data that are given, read as `train` was."""
        text = lazy_table_of(train.dataset).text
        # Version 1 read each input by itself.
        is_version_1 = self.remembered == VERSION_1_SETTINGS
        reader = self if is_version_1 else replace(self, remembered=text and text.settings)
        return {
            name: reader.open_split(name, data, like=like) for name, data in parts.items() if data is not None
        }

    def with_boolean_labels(self, opened: Split, data: Data, labels: Sequence[str]) -> Split:
        """`data`, opened again if some of its labels are words such as yes and no."""
        words = {}
        for label in labels:
            if is_text(opened.dataset.schema[label].dtype):
                with suppress(pa.ArrowInvalid):
                    booleans_of(
                        opened.dataset.select([label]).slice(0, _LABEL_ROWS).to_arrow()[label].drop_null()[:1]
                    )
                    words[label] = pa.bool_()
        return replace(opened, dataset=self._open(data, words)) if words else opened

    def for_side_table(self) -> "Reader":
        """A table of items has its own header and separator, and is read in this process."""
        own = {
            name: each
            for name, each in self.text_options.items()
            if name not in ("names", "sep", "skip_lines")
        }
        return replace(self, text_options=own, preset=None, client=None)

    def _open_like(self, data: Data, like: Schema) -> tuple[Dataset, list[str]]:
        dataset = self._open(data, {})
        converted = {
            column.name: column.dtype
            for column in like
            if column.name in dataset.schema
            and _differ(column.dtype, found := dataset.schema[column.name].dtype)
            and not (column.name in self.times and _are_number_and_time(column.dtype, found))
        }
        return self._open(data, converted) if converted else dataset, list(converted)

    @property
    def _dtypes(self) -> dict[str, pa.DataType]:
        given = self.text_options.get("dtypes") or {}
        return {name: as_dtype(dtype, f"dtypes[{name!r}]") for name, dtype in given.items()}

    def _open(self, data: Data, dtypes: Mapping[str, pa.DataType]) -> Dataset:
        """The caller's own `dtypes` win."""
        own = self._dtypes
        try:
            return self._open_as(data, {**dtypes, **own})
        except HeadraceError:
            if not own:
                raise
            # Some may be meant for another input. The columns are known only once a file is open.
            schema = self._open_as(data, dtypes).schema
            return self._open_as(data, {**dtypes, **{name: own[name] for name in own if name in schema}})

    def _open_as(self, data: Data, dtypes: Mapping[str, pa.DataType]) -> Dataset:
        if isinstance(data, Dataset):
            return _cast(self._placed(self._with_named_index(data)), dtypes)
        paths = paths_in(data)
        text = _for_text(self.text_options) if paths else {}
        options = self.text_options.get("storage_options")
        if self.preset is not None and paths:
            text["names"], ids = _criteo_layout(paths, text.get("encoding"), options)
            dtypes = {**dict.fromkeys(ids, pa.string()), **dtypes}
        dataset = dataset_like(
            self.remembered,
            data,
            dtypes=dtypes,
            device=self.device,
            memory_limit=self.memory_limit,
            client=self.client,
            storage_options=options if paths else None,
            **text,
        )
        return self._with_named_index(dataset)

    def _with_named_index(self, dataset: Dataset) -> Dataset:
        whole = with_hidden(dataset)
        names = [name for name in whole.schema.names if name in dataset.schema or name in self.named]
        return dataset if len(names) == len(dataset.schema) else whole.select(names)

    def _placed(self, dataset: Dataset) -> Dataset:
        limit = None if self.memory_limit is None else parse_size("memory_limit", self.memory_limit)
        chosen: dict[str, Any] = {"device": self.device, "memory_limit": limit, "client": self.client}
        table = lazy_table_of(dataset)
        placement = replace(
            table.placement, **{name: each for name, each in chosen.items() if each is not None}
        )
        if not table.inputs:
            placement.executor().check_reads_frames()
        return dataset_of(replace(table, placement=placement))


@contextmanager
def reader_for(
    inputs: Sequence[Data],
    text_options: Mapping[str, Any],
    *,
    named: Sequence[str],
    preset: str | None = None,
    device: DeviceLike,
    memory_limit: int | str | None,
    scheduler: str | None,
    as_version_1: bool = False,
) -> Iterator[Reader]:
    """A Reader for a job's `inputs`. If the first is a Dataset, its placement is the default.

    `as_version_1` reads text as the first release did, for a run which that began.
    """
    with connected(scheduler) as client, each_warning_once(set()):
        if isinstance(inputs[0], Dataset):
            own = lazy_table_of(inputs[0]).placement
            device = own.device if device is None else device
            memory_limit = own.memory_limit if memory_limit is None else memory_limit
            client = own.client if client is None else client
        remembered = VERSION_1_SETTINGS if as_version_1 else None
        reader = Reader(text_options, preset, device, memory_limit, client, named, remembered)
        if not any(map(paths_in, inputs)):
            TextOptions(**_for_text(text_options)).refuse_for("a frame or a Dataset")
        yield reader


def _for_text(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in ("dtypes", "storage_options")}


def _name_of(argument: str) -> str:
    return "the data" if argument == "data" else option(argument)


def _origin_of(argument: str, data: Data) -> str:
    """What messages and the report call these rows."""
    if paths := paths_in(data):
        return redacted(paths[0]) + (f" and {len(paths) - 1:,} more" if len(paths) > 1 else "")
    return f"the {'frame' if is_frame(data) else 'Dataset'} given as {argument}"


def _cast(dataset: Dataset, dtypes: Mapping[str, pa.DataType]) -> Dataset:
    """What `dtypes` does for files, for a Dataset that is open already."""
    if not dtypes:
        return dataset
    stored = dataset.schema
    schema = Schema(replace(each, dtype=dtypes.get(each.name, each.dtype)) for each in stored)

    def cast(table: Table, names: Sequence[str]) -> Table:
        columns = {name: table[name] for name in names}
        for name in columns.keys() & dtypes.keys():
            values = cast_column(pa.chunked_array([to_arrow(table[name])]), schema[name], "the Dataset")
            columns[name] = from_arrow(values.combine_chunks(), table.device)
        return Table(columns, table.num_rows, table.device)

    raw = lazy_table_of(dataset)
    return dataset_of(raw.derive(schema, list, cast).made_from(raw, f"cast to {dtypes}"))


def criteo_roles(schema: Schema, given: Mapping[str, Role], origin: str) -> dict[str, Role]:
    """The preset's role for every column that the user has given none. Extra columns are ignored."""
    named = {Role.CONTINUOUS: _CRITEO_COUNTS, Role.CATEGORICAL: _CRITEO_IDS}
    if Role.LABEL not in given.values():
        labels = [name for name in schema.names if name.lower() == _CRITEO_LABEL and name not in given]
        if not labels:
            raise HeadraceError(
                f"{origin} has no label to train on. Give the logs that have one, or use {option('label')}."
            )
        named[Role.LABEL] = labels[:1]
    left = {role: [name for name in names if name not in given] for role, names in named.items()}
    return dict.fromkeys(schema.names, Role.IGNORE) | given_roles(schema, left, origin) | dict(given)


def _differ(fitted: pa.DataType, found: pa.DataType) -> bool:
    # Ops take any number for another, whereas a cast would refuse 2.5 in a column fitted on integers.
    are_numbers = all(is_numeric(each) or is_decimal(each) for each in (fitted, found))
    # The workflow brings a time to its fitted unit, where that matters.
    are_times = is_time(fitted) and is_time(found)
    return bool(fitted != found and fitted != pa.null() and not (are_numbers or are_times))


def _are_number_and_time(*dtypes: pa.DataType) -> bool:
    return any(map(is_time, dtypes)) and any(is_numeric(each) or is_decimal(each) for each in dtypes)


def _criteo_layout(
    paths: list[str], encoding: str | None, options: StorageOptions
) -> tuple[list[str] | None, list[str]]:
    """The names to give the columns, if the files have none, and the columns to read as text."""
    file = InputFile.at(list_files(paths, options)[0].path)
    if file.read(0, len(MAGIC)).tobytes() == MAGIC:
        return None, []
    head = first_text(file, encoding)
    line = head.split("\n", title_lines(head, None))[-1].lstrip("\r\n").partition("\n")[0]
    fields = [field.strip('\r" ') for field in re.split("[\t,;|]", line)]
    features = _CRITEO_COUNTS + _CRITEO_IDS
    if set(features) <= set(fields):
        return None, _CRITEO_IDS
    if len(fields) == len(features):
        return features, _CRITEO_IDS
    # The reader has better advice for what is not text at all, such as a zip archive.
    if len(fields) == len(features) + 1 or "\ufffd" in line:
        return [_CRITEO_LABEL, *features], _CRITEO_IDS
    raise HeadraceError(
        f"The first line of {file} has {len(fields)} fields, but Criteo's logs have 40, or 39 without the "
        f"label. Leave out {option('preset')} for other data."
    )
