"""The columns that the caller of a ranking run names: its targets, its keys and the given roles."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace

import pyarrow as pa

from headrace.errors import HeadraceError, unknown_column
from headrace.models.ranking.mmoe import Targets
from headrace.recipes.arguments import as_spelled, column_name, option
from headrace.recipes.checks import warn_of_unused
from headrace.recipes.ranking.features import TARGET_ROLES
from headrace.recipes.reading import criteo_roles
from headrace.recipes.roles import Role, given_roles
from headrace.recipes.splits import Split
from headrace.schema import Schema
from headrace.table.dtypes import is_opaque

# Any other role contradicts a key's own. An id that is ignored is no feature, but is still a key.
_FURTHER_ROLES = {
    "user": (Role.CATEGORICAL, Role.IGNORE),
    "item": (Role.CATEGORICAL, Role.IGNORE),
    "time": (Role.IGNORE,),
    "group": (Role.CATEGORICAL, Role.CONTINUOUS, Role.IGNORE),
}


@dataclass(frozen=True)
class RankingKeys:
    """The columns that say whose each row is, about which item, when, and among which rows it is ranked."""

    user: str | None = None
    item: str | None = None
    time: str | None = None
    group: str | None = None

    @classmethod
    def of(cls, **given: str | None) -> "RankingKeys":
        return cls(**{key: column_name(key, name) for key, name in given.items() if name is not None})

    @property
    def by_argument(self) -> dict[str, str]:
        return {argument: name for argument, name in asdict(self).items() if name is not None}

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(self.by_argument.values()))

    def found_in(self, raw: Split) -> "RankingKeys":
        """As `raw` spells them, once each is known to be a column of its own with one value in a row."""
        schema, arguments = raw.dataset.schema, dict[str, str]()
        spelled = dict(
            zip(self.by_argument, as_spelled(self.by_argument.values(), schema.names), strict=True)
        )
        for argument, name in spelled.items():
            if name not in schema:
                raise unknown_column(name, schema.names, f"{raw.origin}, but {option(argument)} names it")
            if pa.types.is_nested(schema[name].dtype) or is_opaque(schema[name].dtype):
                raise HeadraceError(
                    f"{option(argument)} names {name!r}, but its type is {schema[name].dtype}. Name a column "
                    f"with one {'time' if argument == 'time' else 'id'} in each row."
                )
            if argument != "group" and arguments.setdefault(name, argument) != argument:
                raise _in_two_roles(name, arguments[name], argument)
        return RankingKeys(**spelled)


@dataclass(frozen=True)
class RankingColumns:
    """What is settled about the columns before their values are judged.

    `given` has the roles that need no inferring, and `reasons` says why for those that no argument names.
    """

    keys: RankingKeys
    targets: Targets
    given: Mapping[str, Role]
    reasons: Mapping[str, str]

    @classmethod
    def of(
        cls,
        raw: Split,
        keys: RankingKeys,
        named: Mapping[Role, Sequence[str]],
        joined: Schema,
        *,
        is_criteo: bool,
    ) -> "RankingColumns":
        """`joined` are the features in the tables of items and users, which cannot be targets."""
        schema = raw.dataset.schema
        whole, named = Schema([*schema, *joined]), dict(named)
        for role in (Role.LABEL, Role.REGRESSION):
            named[role] = [each for name in named[role] for each in targets_in(name, schema)]
        named = {role: as_spelled(names, whole.names) for role, names in named.items()}
        given_roles(schema, {role: named[role] for role in TARGET_ROLES}, raw.origin)
        where = f"{raw.origin} or its tables" if joined else raw.origin
        given, reasons = given_roles(whole, named, where, takes_vectors=True), {}
        for argument, name in keys.by_argument.items():
            if name in given and given[name] not in _FURTHER_ROLES[argument]:
                raise _in_two_roles(name, given[name], argument)
            if name not in given and argument != "group":
                given[name], reasons[name] = _FURTHER_ROLES[argument][0], f"the {argument}"
        if is_criteo:
            chosen, given = given, criteo_roles(schema, given, raw.origin)
            extras = [name for name, role in given.items() if role == Role.IGNORE and name not in chosen]
            warn_of_unused([f"{name!r} (not part of the preset)" for name in extras])
        # The order of the flags decides which target is the first.
        in_order = dict.fromkeys([*named[Role.LABEL], *named[Role.REGRESSION], *given])
        labels, regression, weights = (
            tuple(name for name in in_order if given[name] == role) for role in TARGET_ROLES
        )
        return cls(keys, Targets(labels, regression, next(iter(weights), None)), given, reasons)

    def deciding(self, role: Role, reasons: Mapping[str, str]) -> "RankingColumns":
        """A copy in which these columns have `role`, each for its reason."""
        given = {**self.given, **dict.fromkeys(reasons, role)}
        return replace(self, given=given, reasons={**self.reasons, **reasons})

    def in_use(self, schema: Schema) -> Schema:
        """All but the columns that are known to be ignored."""
        keys = self.keys.names
        return Schema(
            each for each in schema if self.given.get(each.name) != Role.IGNORE or each.name in keys
        )


def _in_two_roles(name: str, first: str, second: str) -> HeadraceError:
    return HeadraceError(f"{name!r} is given to both {option(first)} and {option(second)}. Keep one.")


def targets_in(name: str, schema: Schema) -> list[str]:
    """A comma separates several targets, unless it is part of a column's name."""
    parts = [part.strip() for part in name.split(",") if part.strip()]
    return parts if parts and as_spelled([name], schema.names)[0] not in schema else [name]
