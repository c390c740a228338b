"""Encoding values as their ids in a vocabulary, and decoding the ids."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.errors import HeadraceError
from headrace.kernels.hashing import Keys
from headrace.ops.buckets import crossed_words
from headrace.ops.counts import any_present
from headrace.ops.vocabulary import Finder, IdLayout, Vocabulary
from headrace.table import Column, Flat, Numbers
from headrace.table.dtypes import storage_dtype
from headrace.table.keys import as_keys, buckets, hash_keys, key_type

_FEW_VALUES, _INT32 = 1024, pa.int32().id


class Searchable(Protocol):
    """A vocabulary, or several that are fused."""

    dtypes: list[pa.DataType]

    def index(self, device: torch.device) -> Finder: ...


def ids_of_values(vocabulary: Searchable, layout: IdLayout, dtype: pa.DataType, values: Flat) -> Flat:
    (own_type,) = vocabulary.dtypes
    is_untyped = pa.null() in (own_type, values.dtype)
    converted, exact = as_keys(values, key_type(values.dtype) if is_untyped else own_type)
    keys = hash_keys(converted)
    places = torch.full_like(keys.words, -1) if is_untyped else vocabulary.index(values.device).find(keys)
    if exact is not None:
        places.masked_fill_(~exact, -1)
    return _ids(places, lambda: keys, values.present(), layout, dtype)


def ids_of_tuples(
    vocabulary: Vocabulary, layout: IdLayout, dtype: pa.DataType, members: Sequence[Column]
) -> Flat:
    def keys() -> Keys:
        return Keys(
            crossed_words([_as_fitted(*pair) for pair in zip(members, vocabulary.dtypes, strict=True)])
        )

    return _ids(vocabulary.find_tuples(members), keys, any_present(members), layout, dtype)


def values_of_ids(vocabulary: Vocabulary, layout: IdLayout, ids: NDArray[np.int64], name: str) -> list[Any]:
    """The value or tuple behind each id, or None for a reserved one."""
    places, last = ids - layout.first_id, layout._replace(table_size=0).cardinality(len(vocabulary)) - 1
    first = layout.null_id - 1 if layout.table_size else 0
    # Padding is 0 in every column of a single table.
    if (outside := (ids != 0) & ((ids < first) | (ids > last))).any():
        raise HeadraceError(
            f"{ids[outside][0]} is not an id of column {name!r}, whose ids run from {first} to {last}."
        )
    is_known = (places >= 0) & (places < len(vocabulary))
    members = [keys.to_pylist() for keys in vocabulary.keys_at(places[is_known])]
    known = iter(members[0]) if len(members) == 1 else zip(*members, strict=True)
    return [next(known) if each else None for each in is_known.tolist()]


def _as_fitted(column: Column, dtype: pa.DataType) -> Column:
    """The column in its fitted type, so that an unseen tuple has one bucket as integers and as floats."""

    def convert(values: Flat) -> Flat:
        if not isinstance(values, Numbers) or pa.null() in (dtype, values.dtype):
            return values
        keys = as_keys(values, dtype)[0]
        assert isinstance(keys, Numbers)
        return Numbers(dtype, keys.values, values.present())

    return column.map_values(convert)


def _ids(
    places: Tensor, keys: Callable[[], Keys], present: Tensor | None, layout: IdLayout, dtype: pa.DataType
) -> Numbers:
    is_plain = layout.buckets == 1 and layout.unseen_id == layout.first_id - 1 and layout.table_size < 2**31
    if is_plain and places.is_cpu and places.shape[0] <= _FEW_VALUES and dtype.id == _INT32:
        # The same as below, in NumPy, whose calls take a third of the time.
        few = places.numpy().astype(np.int32) + layout.first_id
        if present is not None:
            few[~present.numpy()] = layout.null_id
        return Numbers(dtype, torch.from_numpy(few))
    # With one bucket right before the vocabulary, the -1 of an unseen value lands on it.
    ids = (places.long() if layout.table_size >= 2**31 else places) + layout.first_id
    if layout.buckets > 1:
        ids = torch.where(places < 0, layout.unseen_id + buckets(keys(), layout.buckets), ids)
    elif layout.unseen_id != layout.first_id - 1:
        ids.masked_fill_(places < 0, layout.unseen_id)
    if present is not None:
        ids = ids.masked_fill_(~present, layout.null_id)
    return Numbers(dtype, ids.to(storage_dtype(dtype)))
