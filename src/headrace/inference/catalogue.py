"""The catalogue: a raw row for each item, and the encoder that turns such rows into a model's features.

It is saved in a folder of its own, whose `catalogue.json` carries the checksums of all else in it.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypedDict

import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from headrace.dataset import Dataset
from headrace.errors import HeadraceError, unknown_column
from headrace.io.commit.records import (
    check_type,
    checksum_of,
    file_checksum,
    parse_record,
    reading,
    record_bytes,
)
from headrace.io.remote import AnyPath
from headrace.models.features import MAX_MAGNITUDE
from headrace.models.text_encoder import EncoderSettings, TextEncoder
from headrace.runtime.device import CPU
from headrace.schema import ColumnSchema, Schema, is_list_type
from headrace.table.casts import CAST_ERRORS, cast_array
from headrace.table.dtypes import is_numeric, is_text, is_uuid
from headrace.table.numbers import array_as_numbers, number_schema
from headrace.workflow import Workflow, fitted_graph_of
from headrace.workflow.input_types import in_type
from headrace.workflow.storage import workflow_checksum, write_workflow

_log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_RECORD, _ROWS, _WORKFLOW, _TEXT_MODEL = "catalogue.json", "items.arrow", "workflow", "text-model"
_SEPARATORS = r"\s*[|,]\s*"


@dataclass(frozen=True)
class ItemEncoder:
    """Turns raw rows of items into the features that a model reads.

    Attributes:
        workflow: It is fitted on the columns that `prepared` gives, and passes on the ids in `item`.
        item: The column of ids.
        multi_valued: Columns whose text is split at `|` and `,`.
        text: Columns of free text, which `text_encoder` turns into vectors.
    """

    workflow: Workflow
    item: str
    multi_valued: Sequence[str] = ()
    text: Sequence[str] = ()
    text_encoder: TextEncoder | None = None

    @property
    def names(self) -> list[str]:
        """The raw columns that it reads."""
        return [name for name in self.workflow.input_schema.names if name != self.item]

    def inputs(self, rows: pa.Table, device: torch.device, origin: str) -> pa.Table:
        """What the workflow reads, but for the ids. Text is encoded on `device`."""
        rows = prepared(rows.select([self.item, *self.names]), self.multi_valued)
        for column in self.workflow.output_schema.excluding_by_name([self.item, *self.text]):
            if column.cardinality is None:
                check_magnitudes(rows, self.item, column.name, origin)
        for name in self.text:
            assert self.text_encoder is not None
            rows = with_column(rows, name, self.text_encoder.encode(rows[name], device))
        return rows.drop_columns(self.item)

    def encode(self, inputs: pa.Table, ids: Tensor) -> Dataset:
        """A model's `item_table`, for the items with these ids."""
        encoded: Dataset = self.workflow.transform(with_ids(inputs, self.item, ids))
        return encoded


@dataclass(frozen=True)
class Catalogue:
    """The raw `rows` of an item table, whose key is `item`. It never changes, so threads may share it.

    Filters test these columns. Without an `encoder`, the model reads none of them.
    """

    rows: pa.Table
    item: str
    encoder: ItemEncoder | None = None

    def with_rows(self, given: pa.Table, origin: str) -> tuple[Catalogue, pa.Table]:
        """A catalogue with these `checked_rows` added or replaced, and those rows as it has them.

        In a column that they lack, an item keeps its value. A new item gets null, unless the model reads it.
        """
        held, count = self.rows, given.num_rows
        places = pc.index_in(_comparable(given[self.item]), _comparable(held[self.item]).combine_chunks())
        lacking = [
            name for name in (self.encoder.names if self.encoder else ()) if name not in given.schema.names
        ]
        if lacking and places.null_count:
            new = given[self.item].filter(places.is_null())[0].as_py()
            raise unknown_column(
                lacking[0],
                given.column_names,
                f"{origin}, and the model needs it for the new item {new!r} (give null if it has no value)",
            )
        if held.num_rows and (
            added := [name for name in given.column_names if name not in held.schema.names]
        ):
            _log.warning("The catalogue gains %s, which only filters read.", ", ".join(map(repr, added)))
        old, new = {}, {}
        for name in dict.fromkeys([*held.column_names, *given.column_names]):
            if name not in given.schema.names:
                old[name], new[name] = held[name], held[name].take(places)
            elif name not in held.schema.names:
                old[name], new[name] = pa.nulls(held.num_rows, given[name].type), given[name]
            else:
                is_split = self.encoder is not None and name in self.encoder.multi_valued
                old[name], new[name] = _in_one_type(held[name], given[name], name, origin, is_split=is_split)
        order = torch.arange(held.num_rows + count)
        known = torch.tensor(places.fill_null(-1).to_numpy()).long()
        order[known[known >= 0]] = order[held.num_rows :][known >= 0]
        order = torch.cat([order[: held.num_rows], order[held.num_rows :][known < 0]])
        rows = pa.concat_tables([pa.table(old), pa.table(new)]).take(order.numpy())
        return replace(self, rows=rows), pa.table(new)


def checked_rows(rows: pa.Table, item: str, dtype: pa.DataType, origin: str, noun: str = "item") -> pa.Table:
    """A table's rows in plain types, once each is known to have an `item` of its own, of the type `dtype`."""
    schema = Schema.from_arrow(rows.schema)
    if item not in schema:
        raise unknown_column(item, schema.names, f"{origin}, which needs it as its key")
    if schema[item].is_list:
        raise HeadraceError(f"{item!r} is the key of {origin}, so each row must have one value of it.")
    rows = rows.cast(schema.to_arrow()).replace_schema_metadata()
    try:
        rows = with_column(rows, item, keys := in_type(rows[item].combine_chunks(), dtype))
    except (*CAST_ERRORS, ValueError) as error:
        raise HeadraceError(
            f"The events have {item!r} as {dtype}, and the {rows[item].type} values of {origin} cannot be "
            f"read so: {str(error).rstrip('.')}. Give both the same ids."
        ) from error
    if missing := pc.sum(keys.is_null(nan_is_null=True)).as_py():
        raise HeadraceError(f"{origin} has no {item!r} in {missing:,} of its rows. Leave those out.")
    counts = pc.value_counts(_comparable(keys))
    if len(repeated := counts.filter(pc.greater(counts.field("counts"), 1))):
        raise HeadraceError(
            f"{origin} has several rows for the {noun} {repeated[0]['values'].as_py()!r}. Give each {noun} "
            "one row, with several values as a list, or as `a|b` in a column that multi_valued "
            "(--multi-valued) names."
        )
    return rows


def prepared(rows: pa.Table, multi_valued: Sequence[str]) -> pa.Table:
    """Raw rows with their vectors as lists of floats, and the text of `multi_valued` as lists."""
    for field in rows.schema:
        name, values = field.name, rows[field.name]
        if holds_vectors(number_schema(ColumnSchema(name, field.type)).dtype):
            rows = with_column(rows, name, array_as_numbers(values, name))
        elif name in multi_valued and is_text(field.type):
            rows = with_column(rows, name, pc.split_pattern_regex(values.cast(pa.string()), _SEPARATORS))
    return rows


def holds_vectors(dtype: pa.DataType) -> bool:
    return is_list_type(dtype) and bool(pa.types.is_floating(dtype.value_type))


def with_column(rows: pa.Table, name: str, values: Any) -> pa.Table:
    return rows.set_column(rows.column_names.index(name), name, values)


def with_ids(inputs: pa.Table, item: str, ids: Tensor) -> Dataset:
    return Dataset(inputs.append_column(item, pa.array(ids.numpy())), device=CPU)


def check_magnitudes(rows: pa.Table, item: str, name: str, origin: str, other_fix: str = "") -> None:
    """Refuse a continuous feature or a vector with a value that would overflow in the model."""
    values = rows[name].combine_chunks()
    is_vector = is_list_type(values.type)
    flat = (pc.list_flatten(values) if is_vector else values).cast(pa.float64(), safe=False)
    # A vector is not standardised, and the model squares its values in float32.
    is_huge = pc.greater(pc.abs(flat), MAX_MAGNITUDE if is_vector else torch.finfo(torch.float32).max)
    if (place := pc.index(is_huge, True).as_py()) >= 0:
        row = place
        if is_vector:
            ends = pc.cumulative_sum(pc.list_value_length(values).fill_null(0).cast(pa.int64()))
            row = pc.index(pc.greater(ends, place), True).as_py()
        raise HeadraceError(
            f"The feature {name!r} of {origin} has {flat[place].as_py():g} for the item "
            f"{rows[item][row].as_py()!r}, which is too large to learn from. Mend or empty such "
            f"values{other_fix}."
        )


def _comparable(keys: Any) -> Any:
    """Arrow cannot count or look up UUIDs."""
    return cast_array(keys, pa.string()) if is_uuid(keys.type) else keys


def _in_one_type(
    held: pa.ChunkedArray, given: pa.ChunkedArray, name: str, origin: str, *, is_split: bool
) -> tuple[Any, Any]:
    """Both in the catalogue's type. A column of quantities that happened to be whole may gain decimals."""
    if held.type == pa.null():
        return pa.nulls(len(held), given.type), given
    if is_list_type(held.type) and held.type.value_type == pa.null() and is_list_type(given.type):
        return held.cast(given.type), given
    try:
        if is_split and is_text(held.type) and is_list_type(given.type):
            given = pc.binary_join(given.cast(pa.list_(pa.string())), "|")
        try:
            return held, in_type(given.combine_chunks(), held.type)
        except (*CAST_ERRORS, ValueError):
            if not (pa.types.is_integer(held.type) and is_numeric(given.type)):
                raise
            wider = pa.int64() if pa.types.is_integer(given.type) else pa.float64()
            return held.cast(wider), given.cast(wider)
    except (*CAST_ERRORS, ValueError) as error:
        raise HeadraceError(
            f"The catalogue has {name!r} as {held.type}, and the {given.type} values of {origin} cannot be "
            f"read so: {str(error).rstrip('.')}. Give it as {held.type}."
        ) from error


class _SavedEncoder(TypedDict):
    multi_valued: list[str]
    text: list[str]
    text_model: EncoderSettings | None


class _Record(TypedDict):
    item: str
    encoder: _SavedEncoder | None


def is_catalogue(folder: AnyPath) -> bool:
    return (folder / _RECORD).is_file() or (folder / _ROWS).is_file()


def write_catalogue(folder: Path, catalogue: Catalogue) -> str:
    """Make the folder, and return the checksum of all that it then holds."""
    folder.mkdir()
    # Arrow's own format keeps every type exactly, which Parquet does not.
    options = pa.ipc.IpcWriteOptions(compression="zstd")
    with pa.ipc.new_file(str(folder / _ROWS), catalogue.rows.schema, options=options) as writer:
        writer.write_table(catalogue.rows)
    files, saved = {_ROWS: file_checksum(folder / _ROWS)}, None
    if (encoder := catalogue.encoder) is not None:
        (folder / _WORKFLOW).mkdir()
        files[_WORKFLOW] = write_workflow(folder / _WORKFLOW, fitted_graph_of(encoder.workflow))
        saved = {"multi_valued": list(encoder.multi_valued), "text": list(encoder.text), "text_model": None}
        if encoder.text_encoder is not None:
            saved |= {"text_model": encoder.text_encoder.settings}  # type: ignore[dict-item]
            for file in encoder.text_encoder.write(folder / _TEXT_MODEL):
                files[file.relative_to(folder).as_posix()] = file_checksum(file)
    record = record_bytes({"format": FORMAT_VERSION, "item": catalogue.item, "encoder": saved}, files)
    (folder / _RECORD).write_bytes(record)
    return str(checksum_of(parse_record(record, _RECORD, FORMAT_VERSION)))


def read_catalogue(folder: Path, checksum: str | None, fix: str) -> Catalogue:
    """With a `checksum`, it must be the one that `write_catalogue` gave. It needs no transformers."""
    with reading(folder / _RECORD, fix):
        record = parse_record((folder / _RECORD).read_bytes(), folder / _RECORD, FORMAT_VERSION)
        check_type(record, _Record, "catalogue")
        if checksum not in (None, checksum_of(record)):
            raise ValueError("it is not the one that was saved with the model")
        item, saved = record["item"], record["encoder"]
        files = record["checksums"]["files"] if checksum_of(record) else {}
    for name, expected in files.items():
        with reading(folder / name, fix):
            if (workflow_checksum if name == _WORKFLOW else file_checksum)(folder / name) != expected:
                raise ValueError("it does not match its checksum, so it has changed or is from another save")
    with reading(folder / _ROWS, fix), pa.OSFile(str(folder / _ROWS)) as file:
        rows = pa.ipc.open_file(file).read_all()
    if saved is None:
        return Catalogue(rows, item)
    text_encoder = None
    if saved["text_model"] is not None:
        with reading(folder / _TEXT_MODEL, fix):
            text_encoder = TextEncoder.read(saved["text_model"], folder / _TEXT_MODEL)
    workflow = Workflow.load(folder / _WORKFLOW)
    return Catalogue(
        rows, item, ItemEncoder(workflow, item, saved["multi_valued"], saved["text"], text_encoder)
    )
