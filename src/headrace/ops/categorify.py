"""Categorify, which turns values into consecutive ids."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from headrace.errors import HeadraceError, unknown_column, whole_number
from headrace.execution.large_table import LargeTable
from headrace.ops.arguments import by_column, one_of
from headrace.ops.base import Unit
from headrace.ops.conversion import integer_range
from headrace.ops.counts import (
    by_falling_count,
    count_tuples,
    count_values,
    key_names,
    keys_of,
    merged,
    rows_of,
    sorted_by_key,
)
from headrace.ops.given_keys import check_precision
from headrace.ops.given_vocabularies import adopted, listed_vocabulary, vocabs_in
from headrace.ops.ids import ids_of_tuples, ids_of_values, values_of_ids
from headrace.ops.mixins.fusion import Fusable
from headrace.ops.mixins.given_state import MayBeGiven
from headrace.ops.mixins.ids import ReadsIds
from headrace.ops.mixins.joint_finish import FinishedTogether
from headrace.ops.mixins.partial_fit import ExtendableOnDisk, SpillSpace
from headrace.ops.vocabulary import FusedVocabularies, IdLayout, Vocabulary, saved_details, vocabulary_within
from headrace.runtime.merlin_arguments import STATISTICS_TUNING, ignores_tuning
from headrace.schema import ColumnSchema, Schema, as_dtype
from headrace.table import Column, Table
from headrace.table.dtypes import is_opaque
from headrace.table.keys import comparable, key_type

_BY_COLUMN = {"freq_threshold": 0, "max_size": 0, "num_buckets": 1}


@ignores_tuning(*STATISTICS_TUNING, "search_sorted", "cardinality_memory_limit")
@dataclass(frozen=True)
class Categorify(
    ExtendableOnDisk[Vocabulary],
    MayBeGiven[Vocabulary],
    FinishedTogether[Vocabulary],
    Fusable,
    ReadsIds,
):
    """Give each distinct value an id. Lists are encoded by element.

    Id 0 is padding, 1 is null or NaN, and the next `num_buckets` are for unseen and pruned values. The
    vocabulary follows by falling count, with ties in ascending order of value.

    Args:
        freq_threshold: Keep only values that occur this often.
        max_size: The most ids, reserved ones included. 0 is no limit.
        num_buckets: Unseen values are hashed over this many ids. By default, one.
        encode_type: With "joint", the columns of a nested list share a vocabulary. With "combo" they
            become one column that encodes the tuple, which is null only if every member is.
        name_sep: What joins the names of a group's columns.
        dtype: The type of the ids. By default, int32.
        vocabs: Fixed values by column, in the order of their ids: a sequence, a Series or a Parquet file.
        single_table: Shift each column's ids past those of the columns before it.
        start_index: Only for Workflow.from_merlin: the argument that NVTabular had before 23.06.

    The first three may also be dicts by column.

    >>> from headrace import Workflow
    >>> rows = pa.table({"item": ["b", "a", "b", None]})
    >>> Workflow(["item"] >> Categorify(freq_threshold=2)).fit_transform(rows).to_pydict()
    {'item': [3, 2, 3, 1]}
    """

    freq_threshold: int | Mapping[str, int] = 0
    max_size: int | Mapping[str, int] = 0
    num_buckets: int | Mapping[str, int] | None = None
    encode_type: str = "joint"
    name_sep: str = "_"
    dtype: Any = "int32"
    vocabs: Mapping[Any, Any] | None = None
    single_table: bool = False
    _: KW_ONLY
    start_index: int = 0

    def __post_init__(self) -> None:
        for argument, minimum in _BY_COLUMN.items():
            if (given := getattr(self, argument)) is not None:
                check = partial(whole_number, f"Categorify's {argument}", minimum=minimum)
                if isinstance(given, Mapping):
                    given = {name: each for name, each in given.items() if each is not None}
                self._settle(argument, by_column(given, check))
        one_of("Categorify's encode_type", self.encode_type, ("joint", "combo"))
        if not isinstance(self.name_sep, str):
            raise HeadraceError(f"Categorify's name_sep must be text, not {self.name_sep!r}.")
        self._settle("dtype", as_dtype("int32" if self.dtype is None else self.dtype, "Categorify's dtype"))
        if not pa.types.is_integer(self.dtype):
            raise HeadraceError(f"Categorify's dtype is {self.dtype}. Use an integer type, such as 'int64'.")
        self._settle("single_table", bool(self.single_table))
        self._settle("start_index", whole_number("Categorify's start_index", self.start_index, minimum=0))
        vocabs = {} if self.vocabs is None else vocabs_in(self.vocabs, self.name_sep)
        if vocabs and self.encode_type == "combo":
            raise HeadraceError("Categorify cannot take vocabs with encode_type='combo'. Leave one out.")
        self._settle("vocabs", vocabs or None)
        self._settle("_listed", {name: listed_vocabulary(name, each) for name, each in vocabs.items()})

    @property
    def fits_units_together(self) -> bool:
        return self.single_table

    def units(self, groups: Sequence[Unit]) -> list[Unit]:
        whole = [self.name_sep.join(group) for group in groups]
        known = list(dict.fromkeys([*(name for group in groups for name in group), *whole]))
        for argument in (*_BY_COLUMN, "vocabs"):
            given, allowed = getattr(self, argument), whole if argument == "vocabs" else known
            for name in given if isinstance(given, dict) else ():
                if name not in allowed:
                    raise unknown_column(name, allowed, f"the input of Categorify, for its {argument}")
        return list(groups)

    def sources(self, output: str, inputs: Unit) -> Unit:
        return inputs if self._encodes_tuples else (output,)

    def describe(self, inputs: Schema, state: Vocabulary | None) -> Schema:
        self._check_types(inputs, state)
        reserved, limit = self.id_layout(None).first_id, self._setting("max_size")
        if 0 < limit < reserved:
            raise HeadraceError(
                f"Categorify's max_size for {self._name!r} is {limit}, but {reserved} ids "
                "are reserved for padding, nulls and unseen values. Raise it."
            )
        cardinality = None if state is None else self.id_layout(state).cardinality(len(state))
        if (cardinality or reserved) - 1 > integer_range(self.dtype)[1]:
            raise HeadraceError(
                f"Column {self._name!r} needs {cardinality or reserved} ids, which {self.dtype} "
                "cannot hold. Give Categorify a wider dtype, or a max_size."
            )
        columns = [ColumnSchema(self._name, self.dtype)] if self._encodes_tuples else inputs
        return Schema(column.as_categorical(self.dtype, cardinality) for column in columns)

    def given_state(self, imported: Mapping[str, Vocabulary]) -> Vocabulary | None:
        if imported and (self._name in imported or self._given is None):
            return self._imported(imported)
        if self.start_index:
            raise HeadraceError(
                "Categorify's start_index is only for Workflow.from_merlin. Leave it out: id 0 is padding."
            )
        # The ids in a single table are known only once all of its columns are fitted.
        return None if self.single_table else self._given

    def summarise(self, inputs: Table) -> Table:
        columns = list(inputs.columns.values())
        if self._encodes_tuples:
            return count_tuples(columns)
        counts = [count_values(column) for column in columns]
        return Table.concat([each for each in counts if keys_of(each)[0].dtype != pa.null()] or counts)

    def merge(self, summaries: Table) -> Table:
        return merged(summaries)

    def finish(self, summary: Table, inputs: Schema) -> Vocabulary:
        return self._finished(summary, is_sorted=False)

    def merge_sorted(self, summaries: Table) -> Table:
        return sorted_by_key(merged(summaries))

    def finish_sorted(self, summary: Table, inputs: Schema) -> Vocabulary:
        return self._finished(summary, is_sorted=True)

    def summary_keys(self, summary: Table) -> Unit:
        return key_names(summary.columns)

    def finish_large(self, summary: LargeTable, inputs: Schema, room: int) -> Vocabulary:
        if self._given is not None:
            return self._given
        ranked = summary.sorted_by(lambda part: -part.tensor("count"), key_names(summary.schema.names))
        return self._admitted_large(ranked, 0, self.id_layout(None).first_id, room)

    def finish_together(self, units: Sequence[tuple["Categorify", Vocabulary]]) -> list[Vocabulary]:
        layouts, size = [], 0
        for op, vocabulary in units:
            layouts.append(IdLayout.standard(op._setting("num_buckets"), size))
            size = layouts[-1].cardinality(len(vocabulary))
        return [
            vocabulary.with_layout(layout._replace(table_size=size))
            for (_, vocabulary), layout in zip(units, layouts, strict=True)
        ]

    def can_extend(self, state: Vocabulary) -> bool:
        if self.single_table:
            raise HeadraceError(
                "partial_fit cannot extend a Categorify with single_table=True: a column's new ids would "
                "move those of the columns after it. Use fit, or leave out single_table."
            )
        return self._given is None

    def extending_changes_values(self, state: Vocabulary) -> bool:
        # A rare value, or one that an imported vocabulary lacks, may later get an id of its own.
        may_gain = self._setting("freq_threshold") > 1 or state.layout is not None
        is_full = 0 < self._setting("max_size") <= self.id_layout(state).first_id + len(state)
        return may_gain and not is_full

    def extend(self, state: Vocabulary, summary: Table, inputs: Schema) -> Vocabulary:
        with self._mixing_types(state):
            entries, others = state.with_counts(summary)
        admitted, waiting = self._admitted(others, self.id_layout(state).first_id + len(state))
        return Vocabulary(Table.concat([entries, admitted]), state.layout, waiting)

    def is_on_disk(self, state: Vocabulary) -> bool:
        return not state.is_in_memory

    def extend_large(
        self, state: Vocabulary, summary: pa.Table, inputs: Schema, space: SpillSpace
    ) -> Vocabulary:
        with self._mixing_types(state):
            ranked = state.with_counts_on_disk(summary, space.device, space.budget)
        first_id = self.id_layout(state).first_id
        return self._admitted_large(ranked, len(state), first_id, space.room).with_layout(state.layout)

    def apply(self, inputs: Table, state: Vocabulary) -> dict[str, Column]:
        layout = self.id_layout(state)
        if self._encodes_tuples:
            members = [inputs[name] for name in self.binding.columns]
            return {self._name: ids_of_tuples(state, layout, self.dtype, members)}
        encode = partial(ids_of_values, state, layout, self.dtype)
        return {name: column.map_values(encode) for name, column in inputs.columns.items()}

    def fusion_key(self, state: Vocabulary) -> Hashable | None:
        return None if self._encodes_tuples else (state.dtypes[0], self.id_layout(state))

    def fused_state(self, states: Sequence[Vocabulary]) -> Any:
        return FusedVocabularies(states)

    def decode(self, state: Vocabulary, ids: NDArray[np.int64]) -> list[Any]:
        return values_of_ids(state, self.id_layout(state), ids, self._name)

    def expected_unseen_rate(self, state: Vocabulary) -> float:
        """The share of fresh values, drawn like the fitted ones, that will have no id of their own.

        It is the Good-Turing estimate: the share of fitted values that would have none, had they been left
        out of the fit. It is 0 for a vocabulary without counts, and 1 if the counts are lost or on disk.
        """
        if not state.is_in_memory:
            return 1.0
        counts, threshold = state.entries.tensor("count"), self._setting("freq_threshold")
        if self._given is not None or (len(state) and not counts.any()):
            return 0.0
        is_full = 0 < self._setting("max_size") <= self.own_ids(state)
        if is_full or (self.single_table and threshold > 1) or not len(state):
            return 1.0
        pruned = (
            0 if state.waiting is None else int(pc.sum(cast(pa.Table, state.waiting)["count"]).as_py() or 0)
        )
        least = int(counts[counts > 0].min())  # A catalogue gives ids to items that have no count.
        marginal = least * int((counts == least).sum()) if pruned or least <= max(1, threshold) else 0
        return (pruned + marginal) / (pruned + int(counts.sum()))

    def own_ids(self, state: Vocabulary) -> int:
        """The column's cardinality, without the ids of other columns in a single table."""
        layout = self.id_layout(state)
        return (IdLayout.standard(layout.buckets) if self.single_table else layout).cardinality(len(state))

    def save_state(self, state: Vocabulary) -> pa.Table:
        return state.to_arrow()

    def load_state(self, saved: pa.Table) -> Vocabulary:
        return Vocabulary.from_arrow(saved)

    def load_large(self, saved: LargeTable, described: pa.Schema, room: int) -> Vocabulary:
        size, layout = saved_details(described, len(saved))
        waiting = saved.slice(size) if size < len(saved) else None
        return vocabulary_within(room, saved.slice(0, size), waiting).with_layout(layout)

    @property
    def _name(self) -> str:
        return self.name_sep.join(self.binding.columns)

    @property
    def _encodes_tuples(self) -> bool:
        return self.encode_type == "combo" and len(self.binding.columns) > 1

    @property
    def _given(self) -> Vocabulary | None:
        listed: dict[str, Vocabulary] = vars(self)["_listed"]
        return listed.get(self._name)

    def id_layout(self, state: Vocabulary | None) -> IdLayout:
        """Where the reserved ids and the vocabulary lie."""
        own = None if state is None else state.layout
        return own or IdLayout.standard(self._setting("num_buckets"))

    def _setting(self, argument: str) -> int:
        """An argument's value for this unit. A dict names a group by its joined name, or by any member."""
        given = getattr(self, argument)
        if isinstance(given, dict):
            given = next((given[name] for name in (self._name, *self.binding.columns) if name in given), None)
        return int(given or _BY_COLUMN[argument])

    def _finished(self, summary: Table, *, is_sorted: bool) -> Vocabulary:
        if self._given is not None:
            return self._given
        admitted, waiting = self._admitted(summary, self.id_layout(None).first_id, is_sorted=is_sorted)
        return Vocabulary(admitted, None, waiting)

    def _admitted(
        self, counts: Table, next_id: int, *, is_sorted: bool = False
    ) -> tuple[Table, pa.Table | None]:
        """The values that get an id, in order, and those that are too rare but may yet get one."""
        threshold, frequent = self._setting("freq_threshold"), counts
        if threshold > 1:
            frequent = rows_of(counts, (counts.tensor("count") >= threshold).nonzero().view(-1))
        order = by_falling_count(frequent, is_sorted=is_sorted)
        admitted = rows_of(frequent, order[: self._admissible(frequent.num_rows, next_id)])
        if self._is_closed(next_id + admitted.num_rows) or frequent.num_rows == counts.num_rows:
            return admitted, None
        return admitted, rows_of(counts, (counts.tensor("count") < threshold).nonzero().view(-1)).to_arrow()

    def _admitted_large(self, ranked: LargeTable, known: int, first_id: int, room: int) -> Vocabulary:
        """`ranked` has the `known` values that have ids, and then the others by falling count."""
        threshold = self._setting("freq_threshold")
        frequent = sum(
            ranked.slice(known).each_part(
                lambda part: int((part.tensor("count") >= threshold).sum()), ["count"]
            )
        )
        admitted = ranked.slice(0, known + self._admissible(frequent, first_id + known))
        is_complete = self._is_closed(first_id + len(admitted)) or known + frequent == len(ranked)
        return vocabulary_within(room, admitted, None if is_complete else ranked.slice(known + frequent))

    @contextmanager
    def _mixing_types(self, state: Vocabulary) -> Iterator[None]:
        try:
            yield
        except (ValueError, pa.ArrowException) as error:
            raise HeadraceError(
                f"Column {self._name!r} has a value that its vocabulary of "
                f"{', '.join(map(str, state.dtypes))} cannot hold ({error}). "
                "Read it in that type with Dataset(..., dtypes=...), or use fit."
            ) from error

    def _admissible(self, values: int, next_id: int) -> int:
        limit = self._setting("max_size")
        return min(values, max(0, limit - next_id)) if limit else values

    def _is_closed(self, next_id: int) -> bool:
        return self.single_table or 0 < self._setting("max_size") <= next_id

    def _imported(self, imported: Mapping[str, Vocabulary]) -> Vocabulary:
        if self._name not in imported:
            raise unknown_column(
                self._name, imported, "the vocabularies from Merlin, and Categorify needs it"
            )
        vocabulary = imported[self._name]
        if (members := len(vocabulary.dtypes)) != (len(self.binding.columns) if self._encodes_tuples else 1):
            raise HeadraceError(
                f"Merlin's vocabulary {self._name!r} has {members} columns of values. "
                "Give Categorify the encode_type that it had in Merlin."
            )
        return adopted(
            vocabulary, self._name, self._setting("num_buckets"), self.start_index, self.single_table
        )

    def _check_types(self, inputs: Schema, state: Vocabulary | None) -> None:
        typed = [column for column in inputs if column.value_dtype != pa.null()]
        for column in inputs if self._encodes_tuples else ():
            self._require_readable(column, lists=False)
        for column in typed:
            if is_opaque(column.dtype):
                raise HeadraceError(
                    f"Categorify cannot read column {column.name!r}, which is {column.dtype}. Give it "
                    "numbers, text, times or lists of those, for instance with Dataset(..., dtypes=...)."
                )
            if state is not None:
                fitted = state.dtypes[inputs.names.index(column.name) if self._encodes_tuples else 0]
                if not comparable(column.value_dtype, fitted):
                    raise HeadraceError(
                        f"Column {column.name!r} is {column.dtype}, but its vocabulary was fitted on "
                        f"{fitted}. Read it with Dataset(..., dtypes={{{column.name!r}: '{fitted}'}})."
                    )
                if self.vocabs and self._name in self.vocabs:
                    check_precision(column, self.vocabs[self._name]["value"], "Categorify's vocabs")
            elif not self._encodes_tuples and key_type(column.value_dtype) != key_type(typed[0].value_dtype):
                raise HeadraceError(
                    f"Columns {typed[0].name!r} ({typed[0].dtype}) and {column.name!r} ({column.dtype}) "
                    "cannot share a vocabulary. Give them one type with Dataset(..., dtypes=...)."
                )
