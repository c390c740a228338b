"""The columns that the caller of a ranking run names: its targets, its groups and the given roles."""

from collections.abc import Mapping

import pyarrow as pa

from headrace.errors import HeadraceError, unknown_column
from headrace.models.ranking.mmoe import Targets
from headrace.recipes.arguments import (
    as_spelled,
    option,
)
from headrace.recipes.checks import (
    warn_of_unused,
)
from headrace.recipes.ranking.features import TARGET_ROLES
from headrace.recipes.reading import Data, Reader, criteo_roles
from headrace.recipes.roles import (
    Role,
    given_roles,
)
from headrace.recipes.splits import Split
from headrace.schema import Schema


def open_labelled(
    reader: Reader, data: Data, named: Mapping[Role, list[str]]
) -> tuple[Split, dict[str, Role], Targets]:
    """The rows, the roles that the caller or the preset gives to their columns, and the targets in order."""
    raw = reader.open_split("data", data)
    schema = raw.dataset.schema
    reader.check_dtypes(schema.names, raw.origin)
    named = dict(named)
    for role in (Role.LABEL, Role.REGRESSION):
        named[role] = [each for name in named[role] for each in _targets_in(name, schema)]
    named = {role: as_spelled(names, schema.names) for role, names in named.items()}
    given = given_roles(schema, named, raw.origin)
    if reader.preset is not None:
        chosen, given = given, criteo_roles(schema, given, raw.origin)
        extras = [name for name, role in given.items() if role == Role.IGNORE and name not in chosen]
        warn_of_unused([f"{name!r} (not part of the preset)" for name in extras])
    # The order of the flags decides which target is the first.
    in_order = dict.fromkeys([*named[Role.LABEL], *named[Role.REGRESSION], *given])
    labels, regression, weights = (
        tuple(name for name in in_order if given[name] == role) for role in TARGET_ROLES
    )
    targets = Targets(labels, regression, next(iter(weights), None))
    return reader.with_boolean_labels(raw, data, labels), given, targets


def group_column(group: str, raw: Split, given: Mapping[str, Role]) -> str:
    """It may be a feature or ignored too, but it is no target."""
    schema = raw.dataset.schema
    (name,) = as_spelled([group], schema.names)
    if name not in schema:
        raise unknown_column(name, schema.names, f"{raw.origin}, but {option('group')} names it")
    if given.get(name) in TARGET_ROLES:
        raise HeadraceError(
            f"{name!r} is given to both {option(given[name])} and {option('group')}. Keep one."
        )
    if pa.types.is_nested(schema[name].dtype):
        raise HeadraceError(
            f"{option('group')} names {name!r}, but its type is {schema[name].dtype}. Name a column with one "
            "id in each row."
        )
    return name


def _targets_in(name: str, schema: Schema) -> list[str]:
    """A comma separates several targets, unless it is part of a column's name."""
    parts = [part.strip() for part in name.split(",") if part.strip()]
    return parts if parts and as_spelled([name], schema.names)[0] not in schema else [name]
