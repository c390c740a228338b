"""Which raw columns make a session, and what the others are for."""

import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

import pyarrow as pa

from headrace.errors import HeadraceError, unknown_column
from headrace.ops.expressions import Expression, col
from headrace.recipes.roles import ColumnRole, Role, assign_roles, given_roles
from headrace.schema import Schema
from headrace.table.dtypes import is_bytes, is_opaque

_SORTS_AS_TEXT = re.compile(r"\d{4}[-/]\d\d[-/]\d\d([T ]\d\d\b.*)?")


@dataclass(frozen=True)
class EventColumns:
    """`features` differ from event to event, and `context` is taken from a session's first.

    `roles` says which of them, or of an item table's columns, are categorical or continuous. The rest
    are inferred.
    """

    session: str
    item: str
    time: Sequence[str] = ()
    features: Sequence[str] = ()
    context: Sequence[str] = ()
    roles: Mapping[str, Role] = field(default_factory=dict)

    def __post_init__(self) -> None:
        flags: dict[str, str] = {}
        for flag, name in self._by_flag():
            if name in flags:
                raise HeadraceError(f"{name!r} is given to both --{flags[name]} and --{flag}. Keep one.")
            flags[name] = flag

    @property
    def names(self) -> list[str]:
        return [name for _, name in self._by_flag()]

    @property
    def lists(self) -> list[str]:
        """The columns that a session has for each of its events."""
        return [self.item, *self.time, *self.features]

    @property
    def inputs(self) -> list[str]:
        """The columns that a model reads."""
        return [self.item, *self.features, *self.context]

    @property
    def required(self) -> list[str]:
        """An event without one of these has no place in a session."""
        return [self.session, self.item, *self.time]

    def with_roles(
        self, named: Mapping[Role, Sequence[str]], events: Schema, of_items: Schema
    ) -> "EventColumns":
        """`named` has the user's roles for the features of events, and for those of an item table."""
        own = events.select([*self.features, *self.context])
        features = Schema([*own, *(column for column in of_items if column.name not in own)])
        return replace(self, roles=given_roles(features, named, "--features, --context or --items"))

    def are_present(self) -> Expression:
        return reduce(operator.and_, (col(name).is_not_null() for name in self.required))

    def check(self, schema: Schema, origin: str) -> None:
        for flag, name in self._by_flag():
            if name not in schema:
                raise unknown_column(name, schema.names, f"{origin}, but --{flag} names it")
            column = schema[name]
            if is_opaque(column.dtype) or (column.is_list and flag != "context"):
                instead = ", or put it in the table of --items" if flag == "features" else ""
                raise HeadraceError(
                    f"--{flag} names {name!r}, which is {column.dtype} in {origin}. "
                    f"Give a column with one number, date or text for each event{instead}."
                )

    def check_times(self, sample: pa.Table, origin: str) -> None:
        """Text is sorted by its bytes, which would silently scramble dates such as 5/9/2016."""
        for name in self.time:
            texts = sample[name].drop_null().to_pylist() if is_bytes(sample[name].type) else []
            if odd := [text for text in texts if not _SORTS_AS_TEXT.fullmatch(str(text))]:
                raise HeadraceError(
                    f"--time names {name!r}, but {odd[0]!r} in {origin} is neither a number nor a date such "
                    "as 2024-05-09 13:00:00. Convert it, or leave out --time if the rows are in order."
                )

    def _by_flag(self) -> list[tuple[str, str]]:
        named = {"session": [self.session], "item": [self.item], "time": self.time}
        named |= {"features": self.features, "context": self.context}
        return [(flag, name) for flag, names in named.items() for name in names]


def roles_of(schema: Schema, given: Mapping[str, Role], sample: pa.Table) -> list[ColumnRole]:
    """A role for each column, which is to be ignored only if no model can read it."""
    # assign_roles refuses columns that are all ignored, so the item stands in for one that is not.
    stand_in = Schema.from_arrow(pa.schema([("", pa.int64())]))
    return assign_roles(Schema([*schema, *stand_in]), {**given, "": Role.CATEGORICAL}, sample)[:-1]
