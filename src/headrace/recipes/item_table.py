"""The item table of a recipe: reading it, giving its items ids, and encoding it for a model.

A table of users is read in the same way.
"""

import logging
import operator
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import torch

from headrace import ops
from headrace.dataset import Dataset
from headrace.distributed.ranks import from_first_rank, on_every_rank
from headrace.distributed.world import current_world
from headrace.errors import HeadraceError, unknown_column
from headrace.inference.catalogue import (
    Catalogue,
    ItemEncoder,
    check_magnitudes,
    checked_rows,
    holds_vectors,
    prepared,
    with_column,
    with_ids,
)
from headrace.models.item_ids import ItemIds
from headrace.models.text_encoder import DEFAULT_TEXT_MODEL, TextEncoder
from headrace.recipes.arguments import Columns, as_spelled, column_names, option
from headrace.recipes.checks import warn_of_surprising_roles
from headrace.recipes.features import encoded
from headrace.recipes.reading import Data, Reader
from headrace.recipes.roles import ColumnRole, Role, assign_roles
from headrace.runtime.device import CPU
from headrace.schema import ColumnSchema, Schema, Tags
from headrace.table.dtypes import is_numeric, is_text
from headrace.workflow import Workflow
from headrace.workflow.input_types import ids_in_type

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ItemTableOptions:
    """A recipe's arguments about its item table. `data` is None if it has none."""

    data: Data
    multi_valued: Sequence[str]
    text: Sequence[str]
    text_model: str = DEFAULT_TEXT_MODEL
    of_each: str = "item"
    """What a row describes, which is also the argument that names the key: "item" or "user"."""

    @classmethod
    def of(
        cls, items: Data, multi_valued: Columns, text: Columns, text_model: str | os.PathLike[str] | None
    ) -> "ItemTableOptions":
        named = {
            "multi_valued": column_names("multi_valued", multi_valued),
            "text": column_names("text", text),
        }
        for argument, names in named.items():
            if names and items is None:
                raise HeadraceError(
                    f"{option(argument)} names columns of an item table. Give it with {option('items')}."
                )
        if text_model is not None and not (named["text"] and isinstance(text_model, str | os.PathLike)):
            raise HeadraceError(
                f"{option('text_model')} is the name or folder of the model that encodes {option('text')}. "
                "Give both, or leave it out."
            )
        return cls(items, named["multi_valued"], named["text"], os.fspath(text_model or DEFAULT_TEXT_MODEL))

    @property
    def names(self) -> list[str]:
        """The columns that they name."""
        return [*self.multi_valued, *self.text]

    def open(self, reader: Reader, item: ColumnSchema) -> "RawItemTable | None":
        """The table's key is read in the type of the events' `item`, and takes that column's name."""
        if self.data is None:
            return None
        reader = reader.for_side_table()
        names = reader.open_split(f"{self.of_each}s", self.data).dataset.schema.names
        (key,), multi_valued, text = (
            as_spelled(each, names) for each in ([item.name], self.multi_valued, self.text)
        )
        opened = reader.open_split(f"{self.of_each}s", self.data, like=Schema([replace(item, name=key)]))
        schema, origin = opened.dataset.schema, opened.origin
        arguments: dict[str, str] = {}
        for argument, own in {self.of_each: [key], "multi_valued": multi_valued, "text": text}.items():
            for name in own:
                if name not in schema:
                    raise unknown_column(name, schema.names, f"{origin}, but {option(argument)} names it")
                if name == key and argument != self.of_each:
                    raise HeadraceError(
                        f"{key!r} is the key of {origin}. Leave it out of {option(argument)}."
                    )
                if arguments.setdefault(name, argument) != argument:
                    raise HeadraceError(
                        f"{name!r} is given to both {option(arguments[name])} and {option(argument)}. "
                        "Keep one."
                    )
        for name in text:
            if not is_text(schema[name].dtype):
                raise HeadraceError(
                    f"{option('text')} names {name!r}, which is {schema[name].dtype} in {origin}. "
                    "Give a column of text."
                )
        rows = opened.dataset.to_arrow().rename_columns({key: item.name})
        rows = checked_rows(_with_keys(rows, item, origin), item.name, item.dtype, origin, self.of_each)
        # One download gives all ranks one revision, and transformers writes files only on the first.
        text_encoder = from_first_rank(lambda: TextEncoder.fetch(self.text_model)) if text else None
        return RawItemTable(rows, item.name, origin, schema, multi_valued, text, text_encoder)


def _with_keys(rows: pa.Table, item: ColumnSchema, origin: str) -> pa.Table:
    """The rows whose key could be an event's item: it is not null, and the events' type holds it."""
    keys = rows[item.name].combine_chunks()
    if is_numeric(keys.type):
        with suppress(ValueError):  # Floats that have lost digits are refused later, by name.
            keys = ids_in_type(keys, item.dtype)
    if lacking := pc.sum(is_keyless := keys.is_null(nan_is_null=True)).as_py():
        _log.warning(
            "%s rows of %s have no %r that an event could have, and are left out.",
            f"{lacking:,}",
            origin,
            item.name,
        )
        return rows.filter(pc.invert(is_keyless))
    return rows


class EncodedItems(NamedTuple):
    """A model's `item_table`, if any column is a feature; each column's role; and what to save beside it."""

    item_table: Dataset | None
    roles: list[ColumnRole]
    catalogue: Catalogue


@dataclass(frozen=True)
class RawItemTable:
    """A table with a raw row for each item, held in memory. `item` is its key."""

    rows: pa.Table
    item: str
    origin: str
    stored: Schema
    """Its columns in the types of the input."""
    multi_valued: Sequence[str]
    text: Sequence[str]
    text_encoder: TextEncoder | None

    @property
    def features(self) -> Schema:
        """The columns that can be given a role."""
        schema = prepared(self.rows.slice(0, 1), self.multi_valued).schema
        return Schema.from_arrow(schema).excluding_by_name(self.item)

    def with_ids(self, workflow: Workflow, item: str) -> Workflow:
        """A copy of a workflow that was fitted on events, in which the items without any have ids too."""
        ids, keys = ItemIds(workflow, item), self.rows[self.item]
        if not (has_events := ids.ids_of(keys) >= ids.first_id).any():
            raise self.no_events()
        if cold := int((~has_events).sum()):
            _log.info("%s items of %s have no events, and can be recommended too.", f"{cold:,}", self.origin)
        return ids.workflow_with(keys)

    def catalogue_for_filters(self) -> Catalogue:
        """For a model that reads no features of items."""
        return Catalogue(self.rows, self.item)

    def encode(
        self, workflow: Workflow, item: str, given: Mapping[str, Role], device: torch.device
    ) -> EncodedItems:
        """For the items that have ids. Under torchrun every rank calls it, and encodes a share of the text.

        Only items with events are fitted on: a value that none of them has could never be learnt.
        """
        vocabulary = ItemIds(workflow, item)
        ids = vocabulary.ids_of(self.rows[self.item])
        is_listed = ids >= vocabulary.first_id
        rows, ids = prepared(self.rows.filter(is_listed.numpy()), self.multi_valued), ids[is_listed]
        if not (has_events := vocabulary.has_events(ids)).any():
            raise self.no_events()
        sample = rows.filter(has_events.numpy()).drop_columns(self.item)
        roles, vectors = self.roles(given, sample)
        for column in roles:
            if column.role == Role.CONTINUOUS and column.name not in self.text:
                fix = f", or name the column in {option('ignore')}"
                check_magnitudes(rows, self.item, column.name, self.origin, fix)
        warn_of_surprising_roles(roles, given, Dataset(sample, device=CPU), sample)
        nodes = encoded([each for each in roles if each.name not in vectors], sample, sample.num_rows)
        nodes += [[name] >> ops.AddTags([Tags.EMBEDDING]) for name in vectors]
        if not nodes:
            _log.info("%s has no column to learn from, so only filters read it.", self.origin)
            return EncodedItems(None, roles, self.catalogue_for_filters())
        inputs = rows.drop_columns(self.item)
        for name in self.text:
            inputs = with_column(inputs, name, self.text_vectors(name, rows[name], device))
        fitted = Workflow(reduce(operator.add, nodes) + self.item).fit(
            with_ids(inputs.filter(has_events.numpy()), self.item, ids[has_events])
        )
        encoder = ItemEncoder(fitted, self.item, self.multi_valued, self.text, self.text_encoder)
        return EncodedItems(encoder.encode(inputs, ids), roles, Catalogue(self.rows, self.item, encoder))

    def roles(self, given: Mapping[str, Role], sample: pa.Table) -> tuple[list[ColumnRole], list[str]]:
        """Each column's role, and the columns that reach the model as vectors."""
        roles, vectors = assign_roles(self.features, given, sample), []
        for place, column in enumerate(roles):
            if column.name in self.text and column.name in given:
                raise HeadraceError(
                    f"{column.name!r} is given to both {option('text')} and {option(given[column.name])}. "
                    "Keep one."
                )
            if column.name in self.text or (column.name not in given and holds_vectors(column.dtype)):
                reason = "free text, as vectors" if column.name in self.text else "pretrained vectors"
                roles[place] = replace(column, role=Role.CONTINUOUS, reason=reason)
                vectors.append(column.name)
        return roles, vectors

    def text_vectors(self, name: str, texts: pa.ChunkedArray, device: torch.device) -> pa.ChunkedArray:
        encoder, share = self.text_encoder, current_world().share_of(len(texts))
        assert encoder is not None
        _log.info("Encoding %r of %s items with %s.", name, f"{len(texts):,}", encoder.settings["name"])
        vectors = pa.chunked_array(
            on_every_rank(lambda: encoder.encode(texts[share.start : share.stop], device))
        )
        encoder.release()
        if vectors.null_count == len(vectors):
            raise HeadraceError(
                f"{option('text')} names {name!r}, which is empty in every row of {self.origin}. "
                "Leave it out."
            )
        return vectors

    def no_events(self) -> HeadraceError:
        return HeadraceError(
            f"No {self.item!r} of {self.origin} occurs in the events. Give both the same ids."
        )
