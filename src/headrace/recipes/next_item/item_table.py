"""A table of what is known about each item, encoded for a model."""

import logging
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc

from headrace import ops
from headrace.dataset import Dataset
from headrace.errors import HeadraceError, unknown_column
from headrace.models.catalogue import Catalogue
from headrace.recipes.arguments import as_spelled, option
from headrace.recipes.checks import MAX_FEATURE, warn_of_surprising_roles
from headrace.recipes.features import encoded
from headrace.recipes.reading import Data, Reader
from headrace.recipes.roles import ColumnRole, Role, assign_roles
from headrace.runtime.device import CPU
from headrace.schema import ColumnSchema, Schema, Tags, is_list_type
from headrace.table.casts import cast_array
from headrace.table.dtypes import is_text, is_uuid
from headrace.table.numbers import array_as_numbers, number_schema
from headrace.workflow import Workflow

_log = logging.getLogger(__name__)

_SEPARATORS = r"\s*[|,]\s*"
# A vector is not standardised, and the model squares its values in float32.
_MAX_IN_VECTOR = 1e15


@dataclass(frozen=True)
class RawItemTable:
    """A table with a row of raw features for each item, held in memory. `item` is its key."""

    rows: pa.Table
    item: str
    origin: str
    stored: Schema
    """Its columns in the types of the input."""

    @classmethod
    def open(
        cls, reader: Reader, data: Data, item: ColumnSchema, multi_valued: Sequence[str]
    ) -> "RawItemTable":
        """Its key is read in the type of the events' `item`, and takes that column's name."""
        reader = reader.for_side_table()
        names = reader.open_split("items", data).dataset.schema.names
        (key,) = as_spelled([item.name], names)
        opened = reader.open_split("items", data, like=Schema([replace(item, name=key)]))
        table = cls._read(opened.dataset, key, opened.origin, multi_valued=as_spelled(multi_valued, names))
        return replace(table, rows=table.rows.rename_columns({key: item.name}), item=item.name)

    @classmethod
    def _read(
        cls, dataset: Dataset, item: str, origin: str, *, multi_valued: Sequence[str] = ()
    ) -> "RawItemTable":
        """The text in the columns `multi_valued` is split at `|` and `,`."""
        for name in (item, *multi_valued):
            if name not in dataset.schema:
                flag = option("item" if name == item else "multi_valued")
                raise unknown_column(name, dataset.schema.names, f"{origin}, but {flag} names it")
        if item in multi_valued or dataset.schema[item].is_list:
            raise HeadraceError(f"{item!r} is the key of {origin}, so each row must have one value of it.")
        rows = dataset.to_arrow()
        for place, field in enumerate(rows.schema):
            if _holds_vectors(number_schema(ColumnSchema(field.name, field.type)).dtype):
                rows = rows.set_column(place, field.name, array_as_numbers(rows[field.name], field.name))
        # Arrow cannot count UUIDs.
        keys = cast_array(rows[item], pa.string()) if is_uuid(rows[item].type) else rows[item]
        counts = pc.value_counts(keys.drop_null())
        if len(repeated := counts.filter(pc.greater(counts.field("counts"), 1))):
            raise HeadraceError(
                f"{origin} has several rows for the item {repeated[0]['values'].as_py()!r}. Give each item "
                f"one row, with several values as a list, or as `a|b` in a column that "
                f"{option('multi_valued')} names."
            )
        for name in multi_valued:
            if is_text(rows[name].type):
                lists = pc.split_pattern_regex(rows[name].cast(pa.string()), _SEPARATORS)
                rows = rows.set_column(rows.column_names.index(name), name, lists)
        return cls(rows, item, origin, dataset.schema)

    @property
    def features(self) -> Schema:
        return Schema.from_arrow(self.rows.schema).excluding_by_name(self.item)

    def encoded(self, catalogue: Catalogue, given: Mapping[str, Role]) -> tuple[Dataset, list[ColumnRole]]:
        """The rows of the catalogue's items with their ids and features, and each column's role."""
        ids = catalogue.ids_of(self.rows[self.item])
        is_listed = (ids >= catalogue.first_id).numpy()
        if not is_listed.any():
            raise HeadraceError(
                f"No {self.item!r} of {self.origin} occurs in the events. Give both the same ids."
            )
        if unused := int((~is_listed).sum()):
            _log.info("%s items of %s have no events, and are left out.", f"{unused:,}", self.origin)
        listed = self.rows.filter(is_listed)
        rows = listed.drop_columns(self.item)
        roles = assign_roles(self.features, given, rows)
        vectors = []
        for place, column in enumerate(roles):
            if column.name not in given and _holds_vectors(column.dtype):
                roles[place] = replace(column, role=Role.CONTINUOUS, reason="pretrained vectors")
                vectors.append(column.name)
        for column in roles:
            if column.role == Role.CONTINUOUS:
                self._check_magnitudes(listed, column.name)
        warn_of_surprising_roles(roles, given, Dataset(rows, device=CPU), rows)
        nodes = encoded([each for each in roles if each.name not in vectors], rows, rows.num_rows)
        nodes += [[name] >> ops.AddTags([Tags.EMBEDDING]) for name in vectors]
        if not nodes:
            raise HeadraceError(
                f"{self.origin} has no column to learn from. Add some, or leave out {option('items')}."
            )
        table = Dataset(rows.append_column(self.item, pa.array(ids.numpy()[is_listed])), device=CPU)
        return Workflow(reduce(operator.add, nodes) + self.item).fit_transform(table), roles

    def _check_magnitudes(self, rows: pa.Table, name: str) -> None:
        values = rows[name].combine_chunks()
        is_vector = is_list_type(values.type)
        flat = (pc.list_flatten(values) if is_vector else values).cast(pa.float64(), safe=False)
        is_huge = pc.greater(pc.abs(flat), _MAX_IN_VECTOR if is_vector else MAX_FEATURE)
        if (place := pc.index(is_huge, True).as_py()) >= 0:
            ends = (
                pc.cumulative_sum(pc.list_value_length(values).fill_null(0).cast(pa.int64()))
                if is_vector
                else None
            )
            row = place if ends is None else pc.index(pc.greater(ends, place), True).as_py()
            raise HeadraceError(
                f"The feature {name!r} of {self.origin} has {flat[place].as_py():g} for the item "
                f"{rows[self.item][row].as_py()!r}, which is too large to learn from. Mend or empty such "
                f"values, or name the column in {option('ignore')}."
            )


def _holds_vectors(dtype: pa.DataType) -> bool:
    return is_list_type(dtype) and bool(pa.types.is_floating(dtype.value_type))
