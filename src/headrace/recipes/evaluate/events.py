"""The raw events of a model that recommends items: their columns, and each user's history and targets."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace import ops
from headrace.errors import HeadraceError, unknown_column
from headrace.inference import Recommender
from headrace.inference.recommender import items_of
from headrace.recipes.evaluate.partitions import keys_of
from headrace.recipes.known_ids import KnownIds, known_ids, raw_name
from headrace.recipes.splits import Split
from headrace.schema import Schema
from headrace.table.dtypes import is_bytes, is_decimal, is_uuid
from headrace.table.keys import key_type
from headrace.workflow import fitted_graph_of
from headrace.workflow.input_types import in_type


class UserCases(NamedTuple):
    """What to predict from and what to compare with, for some users.

    Attributes:
        history: Raw rows for `predict`. Each user of `users` has some.
        users: Their distinct keys, or None if each row of `history` is one user.
        is_new: For each user, whether their history is only a stand-in.
        targets: Raw rows with one item each.
        owners: For each of those, its user's place.
        later_histories: How many users have an event in `history` that is later than one in `targets`.
    """

    history: pa.Table
    users: pa.Array | None
    is_new: np.ndarray
    targets: pa.Table
    owners: np.ndarray
    later_histories: int = 0


@dataclass(frozen=True)
class ModelEvents:
    """The raw columns that a Recommender reads, as its workflow tells.

    `user` is None if the workflow groups nothing, so that a raw row holds a whole session as lists.
    """

    inputs: Schema
    items: KnownIds
    user: str | None
    times: Sequence[str]
    weight: str | None = None
    label: str | None = None
    """Only an event at which this is 1 is a target."""

    @classmethod
    def of(cls, recommender: Recommender) -> "ModelEvents":
        workflow, model = recommender.workflow, items_of(recommender, "evaluate").model
        inputs = workflow.input_schema
        items = next(iter(known_ids(workflow, model.item).values()), None)
        if items is None:
            raise _refusal("changes the items before Categorify encodes them")
        plan = fitted_graph_of(workflow).plan_for(inputs)
        groupings = [(step, step.op) for step in plan.steps if isinstance(step.op, ops.Groupby)]
        if not groupings and inputs[items.name].is_list:
            return cls(inputs, items, None, ())
        if len(groupings) != 1 or len(groupings[0][1].keys()) != 1 or inputs[items.name].is_list:
            raise _refusal("does not group single events by one column")
        step, grouping = groupings[0]
        raw = {value.name: raw_name(value) for value in step.inputs}
        if (user := raw[grouping.keys()[0]]) is None or user not in map(raw_name, plan.outputs.values()):
            raise _refusal("changes or drops the key by which it groups the events")
        times = [raw[name] for name in grouping.sort_cols or ()]
        if None in times:
            raise _refusal("changes the times by which it sorts the events")
        made = recommender.provenance
        named = (made.column("weight"), made.column("label")) if made else ()
        return cls(inputs, items, user, list(filter(None, times)), *named)

    @property
    def item(self) -> str:
        return self.items.name

    @property
    def keys(self) -> list[str]:
        """The columns that say who had what."""
        return [*filter(None, [self.user]), self.item]

    def check(self, part: Split, *, is_history: bool) -> None:
        for name in [*self.keys, *(self.times if is_history else ()), *filter(None, [self.label])]:
            if name not in part.dataset.schema:
                raise unknown_column(
                    name, part.dataset.schema.names, f"{part.origin}, and the model needs it"
                )

    def keys_in(self, rows: pa.Table, name: str) -> pa.Array:
        return keys_of(rows, name, self.inputs[name].value_dtype)

    def complete(self, events: pa.Table, *, is_history: bool) -> pa.Table:
        """Less the events that training would leave out."""
        kept = np.ones(len(events), bool)
        for name in [*self.keys, *(self.times if is_history else ())]:
            kept &= ~events[name].is_null(nan_is_null=True).to_numpy()
        if self.weight in events.column_names:
            kept &= (
                pc.not_equal(events[self.weight].cast(pa.float64(), safe=False), 0).fill_null(True).to_numpy()
            )
        return events if kept.all() else events.filter(kept)

    def later_items(self, history: pa.Table, later: pa.Table) -> UserCases:
        """Each user's targets are their events in `later`. Both tables hold only complete events."""
        assert self.user is not None
        if self.label in later.column_names:
            later = later.filter(pc.equal(later[self.label].cast(pa.float64(), safe=False), 1))
        encoded = self.keys_in(later, self.user).dictionary_encode()
        users, owners = encoded.dictionary, encoded.indices.to_numpy().astype(np.int64)
        places = pc.index_in(self.keys_in(history, self.user), users)
        is_new = np.bincount(places.drop_null().to_numpy(), minlength=len(users)) == 0
        firsts = np.unique(owners, return_index=True)[1]
        history, overlaps = history.filter(places.is_valid()), 0
        if self.times and self.times[0] in later.column_names:
            overlaps = _overlaps(places.drop_null(), history[self.times[0]], owners, later[self.times[0]])
        history = self._with_stand_ins(history, later.take(firsts[is_new]))
        return UserCases(history, users, is_new, later, owners, overlaps)

    def last_items(self, events: pa.Table) -> UserCases:
        """Each user's target is their last event, if they have an earlier one."""
        if self.user is None:
            return self._last_of_lists(events)
        codes = self.keys_in(events, self.user).dictionary_encode().indices
        order = pc.sort_indices(
            pa.table({"\0user": codes} | {name: events[name] for name in self.times}),
            [(name, "ascending") for name in ("\0user", *self.times)],
        ).to_numpy()
        lengths = np.bincount(codes.to_numpy())
        is_last = np.zeros(len(events), bool)
        is_last[order[lengths.cumsum() - 1]] = True
        return self.later_items(
            events.filter(~is_last), events.filter(is_last & (lengths > 1)[codes.to_numpy()])
        )

    def _last_of_lists(self, sessions: pa.Table) -> UserCases:
        """A list follows the events if it is as long as that of the items in every row."""
        sessions = sessions.filter(pc.greater(pc.list_value_length(sessions[self.item]), 1))
        lengths = pc.list_value_length(sessions[self.item]).to_numpy().astype(np.int64)
        lasts, history, targets = lengths.cumsum() - 1, {}, {}
        for name in sessions.column_names:
            history[name] = targets[name] = column = sessions[name].combine_chunks()
            if pa.types.is_nested(column.type) and np.array_equal(pc.list_value_length(column), lengths):
                values, offsets = pc.list_flatten(column), np.concatenate([[0], (lengths - 1).cumsum()])
                earlier = values.take(np.delete(np.arange(len(values)), lasts))
                history[name] = pa.LargeListArray.from_arrays(offsets, earlier).cast(pa.list_(values.type))
                targets[name] = values.take(lasts)
        rows = len(sessions)
        return UserCases(pa.table(history), None, np.zeros(rows, bool), pa.table(targets), np.arange(rows))

    def _with_stand_ins(self, history: pa.Table, firsts: pa.Table) -> pa.Table:
        """`predict` answers only users who have an event, so each new user gets one, of an unknown item."""
        if not len(firsts):
            return history
        assert self.user is not None
        made = {}
        for name in history.column_names:
            own = history[name].combine_chunks()
            if name in self.keys:
                dtype = key_type(self.inputs[name].dtype)
                added = (
                    firsts[name].combine_chunks()
                    if name == self.user
                    else pa.repeat(_unknown_id(self.inputs[name].dtype), len(firsts))
                )
                made[name] = pa.chunked_array([in_type(each, dtype) for each in (own, added)])
            elif name in self.times:
                made[name] = pa.chunked_array([own, pa.repeat(_any_time(own.type), len(firsts))])
            else:
                made[name] = pa.chunked_array([own, pa.nulls(len(firsts), own.type)])
        return pa.table(made)


def _overlaps(users: pa.Array, times: pa.ChunkedArray, owners: np.ndarray, later: pa.ChunkedArray) -> int:
    """How many `users` have one of `times` after their first of `later`. Every user is among `owners`."""
    if times.type != later.type or not len(times):
        return 0
    starts = pa.table({"user": owners, "time": later}).group_by("user").aggregate([("time", "min")])
    is_late = pc.greater(times, starts.sort_by("user")["time_min"].take(users))
    return len(pc.unique(users.filter(is_late.combine_chunks())))


def _unknown_id(fitted: pa.DataType) -> pa.Scalar:
    dtype = key_type(fitted)
    if is_decimal(fitted):
        return pa.scalar(Decimal(f"-{10**fitted.precision - 1}e{-fitted.scale}"), dtype)
    if is_uuid(dtype) or is_bytes(dtype):
        return in_type(pa.array(["ffffffff-ffff-ffff-ffff-fffffffffffe"]), dtype)[0]
    return pa.scalar(2**31 - 2 if dtype.bit_width <= 32 else 2**53 - 2, dtype)


def _any_time(dtype: pa.DataType) -> pa.Scalar:
    return pa.scalar("1970-01-01").cast(dtype) if is_bytes(dtype) else pa.scalar(0, dtype)


def _refusal(cause: str) -> HeadraceError:
    return HeadraceError(
        f"The workflow {cause}, so its predictions cannot be matched with raw events. "
        "Measure the model with hr.Trainer(model).evaluate on the transformed rows."
    )
