"""Which raw columns make a session, and what the others are for."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

from headrace.errors import HeadraceError, unknown_column
from headrace.ops.expressions import Expression, col
from headrace.recipes.arguments import as_spelled, option
from headrace.recipes.roles import Role, given_roles
from headrace.schema import Schema
from headrace.table.dtypes import is_opaque


@dataclass(frozen=True)
class EventColumns:
    """The raw columns of a log of events that a next-item recipe uses.

    `features` differ from event to event, and `context` is taken from a session's first event.
    `roles` says which of them, or of an item table's columns, are categorical or continuous.
    `user` is the key of a table of users, if that is not `session`.
    """

    session: str
    item: str
    time: Sequence[str] = ()
    features: Sequence[str] = ()
    context: Sequence[str] = ()
    roles: Mapping[str, Role] = field(default_factory=dict)
    user: str | None = None

    def __post_init__(self) -> None:
        arguments: dict[str, str] = {}
        for argument, name in self._by_argument():
            if name in arguments:
                raise HeadraceError(
                    f"{name!r} is given to both {option(arguments[name])} and {option(argument)}. Keep one."
                )
            arguments[name] = argument

    @property
    def names(self) -> list[str]:
        return [name for _, name in self._by_argument()]

    @property
    def lists(self) -> list[str]:
        """The columns that a session has for each of its events."""
        return [self.item, *self.time, *self.features]

    @property
    def inputs(self) -> list[str]:
        """The columns that a model reads."""
        return [self.item, *self.features, *self.context]

    @property
    def of_user(self) -> list[str]:
        """The column that says whose each session is, unless that is the session's own."""
        return [] if self.user is None or self.user == self.session else [self.user]

    @property
    def required(self) -> list[str]:
        """An event without one of these has no place in a session."""
        return [self.session, self.item, *self.time]

    def spelled_as_in(self, schema: Schema) -> "EventColumns":
        session, item = as_spelled([self.session, self.item], schema.names)
        time, features, context = (
            as_spelled(each, schema.names) for each in (self.time, self.features, self.context)
        )
        user = self.user and as_spelled([self.user], schema.names)[0]
        return EventColumns(session, item, time, features, context, self.roles, user)

    def with_roles(
        self, named: Mapping[Role, Sequence[str]], events: Schema, of_items: Schema
    ) -> "EventColumns":
        """`named` has the user's roles for the features of events, and for those of an item table."""
        own = events.select([*self.features, *self.context])
        features = Schema([*own, *(column for column in of_items if column.name not in own)])
        spelled = {role: as_spelled(names, features.names) for role, names in named.items()}
        where = f"{option('features')}, {option('context')}, {option('items')} or {option('users')}"
        return replace(self, roles=given_roles(features, spelled, where))

    def are_present(self) -> Expression:
        return reduce(operator.and_, (col(name).is_not_null() for name in self.required))

    def check(self, schema: Schema, origin: str) -> None:
        for argument, name in self._by_argument():
            if name not in schema:
                raise unknown_column(name, schema.names, f"{origin}, but {option(argument)} names it")
            column = schema[name]
            if is_opaque(column.dtype) or (column.is_list and argument != "context"):
                instead = f", or put it in the table of {option('items')}" if argument == "features" else ""
                raise HeadraceError(
                    f"{option(argument)} names {name!r}, which is {column.dtype} in {origin}. "
                    f"Give a column with one number, date or text for each event{instead}."
                )

    def _by_argument(self) -> list[tuple[str, str]]:
        named = {"session": [self.session], "item": [self.item], "time": self.time}
        named |= {"features": self.features, "context": self.context, "user": self.of_user}
        return [(argument, name) for argument, names in named.items() for name in names]
