"""Vocabularies that are not fitted: those of Categorify's `vocabs`, and those imported from Merlin."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch

from headrace.errors import HeadraceError
from headrace.io.merlin.categories import Categories, read_categories
from headrace.ops.counts import counts_table, in_key_type, merged
from headrace.ops.vocabulary import IdLayout, Vocabulary
from headrace.runtime.device import CPU
from headrace.schema import is_list_type
from headrace.table.arrow import from_arrow
from headrace.table.dtypes import is_opaque

_BEFORE_23_06 = IdLayout(null_id=0, unseen_id=0, buckets=1, first_id=1)


def vocabs_in(given: object, name_sep: str) -> dict[str, pa.Table]:
    """Categorify's argument as tables of one column, by the name of a column or group."""
    if not isinstance(given, Mapping):
        raise HeadraceError(
            f"Categorify's vocabs must be a dict of values by column, not {type(given).__name__}."
        )
    named = {name_sep.join(name) if isinstance(name, tuple) else name: each for name, each in given.items()}
    return {name: pa.table({"value": _listed(name, each)}) for name, each in named.items()}


def listed_vocabulary(name: str, values: pa.Table) -> Vocabulary:
    vocabulary = _vocabulary(values.columns, None, None)
    ones = torch.ones(len(vocabulary), dtype=torch.int64, device=CPU)
    if merged(counts_table([vocabulary.entries["value"]], ones)).num_rows < len(vocabulary):
        raise HeadraceError(f"Categorify's vocabs has a value twice for {name!r}. List each value once.")
    return vocabulary


def imported_vocabulary(name: str, found: Categories) -> Vocabulary:
    """Merlin's vocabulary with the layout that its file shows. `adopted` checks that against the op."""
    if any(is_opaque(column.type) or is_list_type(column.type) for column in _decoded(found.values)):
        raise HeadraceError(f"Merlin's vocabulary {name!r} is not of numbers, text or times. Fit it afresh.")
    layout = None if found.first_id is None else IdLayout.standard(found.first_id - 2)
    return _vocabulary(found.values, found.counts, _BEFORE_23_06 if found.shares_id_zero else layout)


def adopted(
    vocabulary: Vocabulary, name: str, buckets: int, start_index: int, single_table: bool
) -> Vocabulary:
    """An imported vocabulary with the ids that Merlin's Categorify gave with these arguments."""
    layout, subject = vocabulary.layout or IdLayout.standard(buckets), f"Merlin's vocabulary {name!r}"
    if layout == _BEFORE_23_06:
        if buckets > 1 or single_table:
            raise HeadraceError(
                f"{subject} is from before 23.06, and its ids cannot be kept with num_buckets or "
                "single_table. Fit it afresh."
            )
        return vocabulary.with_layout(IdLayout(start_index, start_index, 1, start_index + 1))
    if start_index:
        raise HeadraceError(f"{subject} is from 23.06 or later, which has no start_index. Leave that out.")
    if single_table:
        if vocabulary.layout is None:
            raise HeadraceError(
                f"{subject} has no index, so its ids in a single_table are lost. Fit it afresh."
            )
        # There Merlin gives nulls and unseen values the ids of the first values, and models have learnt that.
        return vocabulary.with_layout(
            IdLayout(layout.first_id, layout.first_id + 1, buckets, layout.first_id)
        )
    if layout.buckets != buckets:
        raise HeadraceError(
            f"{subject} starts at id {layout.first_id}, but this Categorify's would start at {2 + buckets}. "
            "Give it the num_buckets and single_table that it had in Merlin."
        )
    return vocabulary.with_layout(layout)


def _vocabulary(
    values: Sequence[pa.ChunkedArray], counts: pa.ChunkedArray | None, layout: IdLayout | None
) -> Vocabulary:
    totals = torch.zeros(len(values[0]), dtype=torch.int64, device=CPU)
    if counts is not None:
        totals = torch.tensor(counts.fill_null(0).to_numpy(), dtype=torch.int64, device=CPU)
    return Vocabulary(counts_table([in_key_type(from_arrow(each, CPU)) for each in values], totals), layout)


def _decoded(columns: Sequence[Any]) -> list[Any]:
    return [
        each.cast(each.type.value_type) if pa.types.is_dictionary(each.type) else each for each in columns
    ]


def _listed(name: str, given: Any) -> pa.Array:
    if isinstance(given, str | os.PathLike):
        found = read_categories(Path(given).expanduser(), name)
        if found.shares_id_zero or len(found.values) != 1:
            raise HeadraceError(
                f"Categorify's vocabs cannot keep the ids of {given}. Import it with Workflow.from_merlin."
            )
        given = found.values[0]
    elif isinstance(given, pa.Table) and given.num_columns == 1:
        given = given.column(0)
    try:
        if isinstance(given, set | frozenset | Mapping):
            raise TypeError(f"a {type(given).__name__} is not a sequence")
        is_arrow = isinstance(given, pa.Array | pa.ChunkedArray)
        (values,) = _decoded([given if is_arrow else pa.array(given, from_pandas=True)])
        if is_opaque(values.type) or is_list_type(values.type):
            raise TypeError(f"they are {values.type}")
    except (TypeError, ValueError, OverflowError, pa.ArrowException) as error:
        raise HeadraceError(
            f"Categorify's vocabs for {name!r} cannot be read: {error}. "
            "Give numbers, text or times of one type, in the order of their ids."
        ) from error
    present = values.filter(values.is_null(nan_is_null=True).to_numpy(zero_copy_only=False) == 0)
    return present.combine_chunks() if isinstance(present, pa.ChunkedArray) else present
