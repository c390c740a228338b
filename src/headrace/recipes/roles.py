"""What each raw column is for: as the user says, or else judged by its type, name and first values."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

import pyarrow as pa
import pyarrow.compute as pc

from headrace.errors import HeadraceError, unknown_column
from headrace.inference.catalogue import holds_vectors
from headrace.recipes.arguments import option
from headrace.schema import ColumnSchema, Schema
from headrace.table.casts import cast_array
from headrace.table.dtypes import is_bytes, is_decimal, is_fixed_bytes, is_spark_vector

# Integers with no more distinct values are better learnt one by one, whether they are codes or counts.
_FEW_VALUES = 32
# No count is this large, and no time in microseconds, but hashes and generated ids are.
_LARGEST_QUANTITY = 2**53
_ID_WORDS = frozenset(
    {"id", "idx", "key", "code", "hash", "zip", "sku", "uid", "user", "item", "product", "session", "ad"}
    | {"userid", "itemid", "movieid", "productid", "sessionid", "adid", "customer", "category", "brand"}
)


class Role(StrEnum):
    """What a column is used for. Each is also the name of the argument that gives it."""

    LABEL = "label"
    REGRESSION = "regression"
    WEIGHT = "weight"
    CATEGORICAL = "categorical"
    CONTINUOUS = "continuous"
    IGNORE = "ignore"


@dataclass(frozen=True)
class ColumnRole:
    """A raw column, its role, and why it has that role."""

    name: str
    dtype: pa.DataType
    role: Role
    reason: str


def given_roles(
    schema: Schema, named: Mapping[Role, Sequence[str]], origin: str, *, takes_vectors: bool = False
) -> dict[str, Role]:
    """The user's choices by column, once they are known to be possible."""
    roles: dict[str, Role] = {}
    for role, names in named.items():
        for name in names:
            if name not in schema:
                raise unknown_column(name, schema.names, f"{origin}, but {option(role)} names it")
            if roles.setdefault(name, role) != role:
                raise HeadraceError(
                    f"{name!r} is given to both {option(roles[name])} and {option(role)}. Keep one."
                )
            is_vector = takes_vectors and role == Role.CONTINUOUS and holds_vectors(schema[name].dtype)
            if not (is_vector or _can_play(schema[name], role)):
                raise HeadraceError(
                    f"{option(role)} names {name!r}, but its type is {schema[name].dtype}. "
                    f"Leave it out of {option(role)}, or convert the column."
                )
    return roles


def assign_roles(schema: Schema, given: Mapping[str, Role], sample: pa.Table) -> list[ColumnRole]:
    """A role for every column. `sample` is some training rows, with all the columns not in `given`."""
    roles = []
    for column in schema:
        name = column.name
        role, reason = (given[name], "as given") if name in given else _infer(column, sample[name])
        roles.append(ColumnRole(name, column.dtype, role, reason))
    return roles


def with_vectors(
    roles: Sequence[ColumnRole], given: Mapping[str, Role], sample: pa.Table
) -> list[ColumnRole]:
    """For a model that reads vectors: lists of floats that have one length in `sample` become features."""

    def is_vector(column: ColumnRole) -> bool:
        if column.name in given or not holds_vectors(column.dtype):
            return False
        return len(set(pc.list_value_length(sample[column.name]).unique().to_pylist()) - {None, 0}) == 1

    return [
        replace(each, role=Role.CONTINUOUS, reason="pretrained vectors") if is_vector(each) else each
        for each in roles
    ]


def ignored_by_version_1(schema: Schema) -> list[str]:
    """The columns that the first release could not read, and that its checkpoints were trained without."""
    return [each.name for each in schema if is_fixed_bytes(each.value_dtype) or is_spark_vector(each.dtype)]


def check_has_features(roles: Sequence[ColumnRole]) -> None:
    if not any(column.role in (Role.CATEGORICAL, Role.CONTINUOUS) for column in roles):
        raise HeadraceError(
            f"No column is left to learn from. Name some with {option('categorical')} or "
            f"{option('continuous')}, or ignore fewer."
        )


def _can_play(column: ColumnSchema, role: Role) -> bool:
    if role == Role.CONTINUOUS:
        return _is_number(column.dtype) or is_decimal(column.dtype) or pa.types.is_null(column.dtype)
    if role == Role.CATEGORICAL:
        dtype = column.value_dtype
        return _is_number(dtype) or is_bytes(dtype) or is_fixed_bytes(dtype) or pa.types.is_null(dtype)
    return True


def _infer(column: ColumnSchema, values: pa.ChunkedArray) -> tuple[Role, str]:
    dtype = column.value_dtype
    if is_decimal(dtype):
        # Warehouses keep both prices and ids as decimals, so they are judged as the numbers that they hold.
        values = values if column.is_list else cast_array(values, pa.float64())
        is_huge = not column.is_list and (pc.max(pc.abs(values)).as_py() or 0) >= _LARGEST_QUANTITY
        if is_huge:
            return Role.CATEGORICAL, "too large for a quantity"
        dtype = pa.float64() if dtype.scale > 0 else pa.int64()
    elif is_fixed_bytes(dtype):
        return Role.CATEGORICAL, "ids"
    if column.is_list and (is_bytes(dtype) or pa.types.is_integer(dtype)):
        return Role.CATEGORICAL, "lists of ids"
    if pa.types.is_null(dtype):
        return Role.IGNORE, "always empty"
    if column.is_list or not (is_bytes(dtype) or _is_number(dtype)):
        return Role.IGNORE, "the model cannot read this type"
    if is_bytes(dtype):
        return Role.CATEGORICAL, "text"
    if pa.types.is_boolean(dtype):
        return Role.CATEGORICAL, "true or false"
    # pandas stores whole numbers as floats as soon as one is missing.
    if is_named_like_an_id(column.name) and _holds_whole_numbers(values):
        return Role.CATEGORICAL, "named like an id"
    if pa.types.is_floating(dtype):
        return Role.CONTINUOUS, "decimals"
    if pc.count_distinct(values).as_py() <= _FEW_VALUES:
        return Role.CATEGORICAL, "few distinct whole numbers"
    if max(map(abs, pc.min_max(values).as_py().values())) > _LARGEST_QUANTITY:
        return Role.CATEGORICAL, "too large for a quantity"
    return Role.CONTINUOUS, "many distinct whole numbers"


def _is_number(dtype: pa.DataType) -> bool:
    return bool(pa.types.is_integer(dtype) or pa.types.is_floating(dtype) or pa.types.is_boolean(dtype))


def _holds_whole_numbers(values: pa.ChunkedArray) -> bool:
    if pa.types.is_integer(values.type):
        return True
    floats = values.cast(pa.float64())
    return bool(pc.all(pc.or_(pc.equal(pc.floor(floats), floats), pc.is_nan(floats))).as_py())


def is_named_like_an_id(name: str) -> bool:
    """By the last word, so `user_id` and `movieId` are, and `user_age` is not."""
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)
    return bool(words) and words[-1].lower() in _ID_WORDS
