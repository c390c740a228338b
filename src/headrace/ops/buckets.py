"""Ops that give ids without a fit: by boundaries, or by a hash."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from headrace.errors import HeadraceError, whole_number
from headrace.kernels.buffers import upload
from headrace.kernels.hashing import Keys
from headrace.ops.arguments import by_column, plain_number, require_each_column, setting_for
from headrace.ops.base import Unit
from headrace.ops.conversion import integer_range, numbers_of
from headrace.ops.mixins.fusion import Fusable
from headrace.ops.mixins.ids import ReadsIds
from headrace.ops.mixins.numbers import ReadsNumbers
from headrace.schema import ColumnSchema, Schema
from headrace.table import Column, Flat, Numbers, Table
from headrace.table.keys import SIGN_BIT, as_keys, buckets, hash_keys, key_type
from headrace.table.ordering import ordered_words

# Stored models rely on these two, so they must never change.
_NULL_WORD = SIGN_BIT
_CROSS_BUCKETS = (1 << 63) - 1


@dataclass(frozen=True)
class Bucketize(ReadsNumbers):
    """The number of `boundaries` that are at most x: a list, or a dict of them by column. NaN gives null.

    >>> from headrace import Workflow
    >>> rows = pa.table({"age": [17, 18, 70]})
    >>> Workflow(["age"] >> Bucketize([18, 65])).transform(rows).to_pydict()
    {'age': [0, 1, 2]}
    """

    boundaries: Sequence[float] | Mapping[str, Sequence[float]]

    def __post_init__(self) -> None:
        self._settle("boundaries", by_column(self.boundaries, _checked_boundaries))

    def units(self, groups: Sequence[Unit]) -> list[Unit]:
        units = super().units(groups)
        require_each_column("Bucketize's boundaries", self.boundaries, (name for (name,) in units))
        return units

    def describe(self, inputs: Schema, state: None) -> Schema:
        (column,) = inputs
        self._require_numbers(column)
        return Schema([column.as_categorical(pa.int32(), len(setting_for(self.boundaries, column.name)) + 1)])

    def apply(self, inputs: Table, state: None) -> dict[str, Column]:
        ((name, column),) = inputs.columns.items()
        return {name: column.map_values(partial(_count_at_most, setting_for(self.boundaries, name)))}


def _checked_boundaries(given: Any) -> list[float]:
    if not isinstance(given, list | tuple | range | np.ndarray):
        raise HeadraceError(f"Bucketize's boundaries must be a list of numbers, not {given!r}.")
    boundaries = [
        float(each)
        if isinstance(each, Real) and each in (math.inf, -math.inf)
        else plain_number("Each of Bucketize's boundaries", each)
        for each in given
    ]
    if any(earlier > later for earlier, later in pairwise(boundaries)):
        raise HeadraceError(f"Bucketize's boundaries {boundaries} are out of order. Put the smaller first.")
    return boundaries


def _count_at_most(boundaries: Sequence[float], values: Flat) -> Flat:
    numbers = numbers_of(values)
    if pa.types.is_integer(numbers.dtype):
        lowest, highest = integer_range(numbers.dtype)
        shift = SIGN_BIT if numbers.dtype == pa.uint64() else 0
        whole = [math.ceil(max(each, lowest)) + shift for each in boundaries if each <= highest]
        edges, points = np.array(whole, np.int64), ordered_words(numbers)
    else:
        edges, points = np.array(boundaries, np.float64), numbers.as_float64()
    ids = torch.bucketize(points, upload(edges, numbers.device), right=True, out_int32=True)
    return Numbers(pa.int32(), ids, numbers.present())


@dataclass(frozen=True)
class HashBucket(Fusable, ReadsIds):
    """Hash each value to an id below `num_buckets`, a number or a dict by column. Nulls get one too.

    >>> from headrace import Workflow
    >>> rows = pa.table({"item": [5, 100, 5]})
    >>> Workflow(["item"] >> HashBucket(1000)).transform(rows).to_pydict()
    {'item': [566, 626, 566]}
    """

    num_buckets: int | Mapping[str, int]

    hashes_stored_bits = True

    def __post_init__(self) -> None:
        self._settle("num_buckets", by_column(self.num_buckets, partial(_bucket_count, "HashBucket")))

    def units(self, groups: Sequence[Unit]) -> list[Unit]:
        units = super().units(groups)
        require_each_column("HashBucket's num_buckets", self.num_buckets, (name for (name,) in units))
        return units

    def describe(self, inputs: Schema, state: None) -> Schema:
        (column,) = inputs
        self._require_readable(column)
        count = setting_for(self.num_buckets, column.name)
        return Schema([column.as_categorical(_id_type(count), count)])

    def fusion_key(self, state: None) -> Hashable | None:
        return int(setting_for(self.num_buckets, self.binding.columns[0]))

    def apply(self, inputs: Table, state: None) -> dict[str, Column]:
        ((name, column),) = inputs.columns.items()
        count = setting_for(self.num_buckets, name)
        return {name: column.map_values(lambda values: _ids(_words(values).values, count))}


@dataclass(frozen=True)
class HashedCross(ReadsIds):
    """Hash several columns together into `a_X_b`: each nested list, and all the columns outside of one.

    `num_buckets` is a number, or a dict by output name or tuple of columns.
    """

    num_buckets: int | Mapping[Any, int]

    hashes_stored_bits = True

    def __post_init__(self) -> None:
        given = self.num_buckets
        if isinstance(given, Mapping):
            given = {_cross_name(key) if isinstance(key, tuple) else key: each for key, each in given.items()}
        self._settle("num_buckets", by_column(given, partial(_bucket_count, "HashedCross")))

    def units(self, groups: Sequence[Unit]) -> list[Unit]:
        single = tuple(dict.fromkeys(group[0] for group in groups if len(group) == 1))
        if len(single) == 1:
            raise HeadraceError(
                f"HashedCross has no column to cross {single[0]!r} with. Add one, or use HashBucket."
            )
        units = [group for group in (*groups, single) if len(group) > 1]
        require_each_column("HashedCross's num_buckets", self.num_buckets, map(_cross_name, units))
        return units

    def describe(self, inputs: Schema, state: None) -> Schema:
        for column in inputs:
            self._require_readable(column, lists=False)
        name = _cross_name(inputs.names)
        count = setting_for(self.num_buckets, name)
        return Schema([ColumnSchema(name, pa.int64()).as_categorical(_id_type(count), count)])

    def apply(self, inputs: Table, state: None) -> dict[str, Column]:
        name = _cross_name(self.binding.columns)
        return {name: _ids(crossed_words(list(inputs.columns.values())), setting_for(self.num_buckets, name))}


def crossed_words(columns: Sequence[Column]) -> Tensor:
    """One 64-bit hash for each row of several columns."""
    words, *later = (numbers_of(column.map_values(_words)).values for column in columns)
    for each in later:
        words = buckets(Keys(words), _CROSS_BUCKETS) ^ each
    return words


def _cross_name(names: Sequence[str]) -> str:
    return "_X_".join(names)


def _bucket_count(op_name: str, given: object) -> int:
    count = whole_number(f"{op_name}'s num_buckets", given, minimum=1)
    if count > _CROSS_BUCKETS:
        raise HeadraceError(f"{op_name}'s num_buckets is {count}. Keep it below 2^63.")
    return count


def _id_type(count: int) -> pa.DataType:
    return pa.int32() if count <= 2**31 else pa.int64()


def _words(values: Flat) -> Numbers:
    words, present = hash_keys(as_keys(values, key_type(values.dtype))[0]).words, values.present()
    return Numbers(pa.int64(), words if present is None else words.masked_fill(~present, _NULL_WORD))


def _ids(words: Tensor, count: int) -> Numbers:
    ids, dtype = buckets(Keys(words), count), _id_type(count)
    return Numbers(dtype, ids.int() if dtype == pa.int32() else ids)
