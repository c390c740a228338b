"""Users' rows, divided into the histories to learn from and the held-out items to measure on.

No choice here depends on how rows are cut into chunks, or on the device: what is random is a hash.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace import ops
from headrace.dataset import Dataset, dataset_of, lazy_table_of
from headrace.errors import HeadraceError
from headrace.kernels.gather import offsets_from_lengths
from headrace.kernels.hashing import Keys
from headrace.models.item_ids import ItemIds
from headrace.ops.conversion import numbers_of
from headrace.ops.graph import as_node
from headrace.recipes.arguments import option
from headrace.recipes.next_item.sessions import Sessions, lists_in
from headrace.recipes.retrieval.events import UserEventColumns
from headrace.recipes.splits import Split
from headrace.recipes.time_split import as_instants
from headrace.recipes.user_table import UserContext
from headrace.runtime.device import CPU
from headrace.schema import Schema, Tags
from headrace.table import Lists, Table
from headrace.table.keys import buckets
from headrace.tasks.retrieval import TARGETS
from headrace.workflow import Workflow

Found = TypeVar("Found")

MIN_USERS_TO_CHOOSE = 500
"""With fewer users, a metric is too noisy to choose by."""

_HELD_OUT_SHARE = 0.1
_MAX_USERS = {"valid": 8000, "test": 50_000}
_HASHES = 2**31 - 1
_NUMBER = f"{TARGETS}_row"
_SAMPLED_TIMES = 100_000
# The half-life of an event is this share of all events, and a count is smoothed by a few.
_HALF_LIFE, _SMOOTHING = 0.3, 3


class HeldOutItems(NamedTuple):
    """Rows with `TARGETS`, and how those were chosen. `new_users` has any further ones, without history."""

    rows: Dataset
    new_users: Dataset | None
    how: str
    is_later: bool
    """Whether the targets come after all the histories, as they will in use."""

    def as_histories(self, columns: UserEventColumns) -> Dataset:
        """The rows with their targets in place of their items, to count the unknown ones."""
        targets = [TARGETS] >> ops.Rename({TARGETS: columns.item})
        rows: Dataset = Workflow(targets + columns.lists[1:] + _context_of(self.rows)).transform(self.rows)
        return rows


class _Events(NamedTuple):
    """The events of a chunk of rows, end to end."""

    table: Table
    columns: UserEventColumns

    @property
    def offsets(self) -> Tensor:
        return lists_in(self.table, self.columns.item).offsets

    @property
    def items(self) -> Tensor:
        return numbers_of(lists_in(self.table, self.columns.item).elements).values.long()

    @property
    def times(self) -> Tensor:
        return as_instants(lists_in(self.table, str(self.columns.time)).elements)

    def of_row(self, values: Tensor) -> Tensor:
        return values.repeat_interleave(self.offsets.diff())

    def places(self) -> Tensor:
        """Each event's place in its row."""
        starts = self.of_row(self.offsets[:-1])
        return torch.arange(len(starts), device=starts.device) - starts

    def draws(self, salt: int, by: Tensor | None = None) -> Tensor:
        """For each event a number from 0 to 1, which is the same for the same user, `salt` and `by`."""
        users = self.of_row(numbers_of(self.table[self.columns.user]).values.long())
        salted = buckets(Keys((users << 31) + salt % _HASHES), _HASHES).long()
        return buckets(Keys((salted << 31) + (0 if by is None else by)), _HASHES).double() / _HASHES


@dataclass(frozen=True)
class Histories:
    """A row for each user, with the lists of their events. The user's column holds a hash of their key."""

    rows: Dataset
    columns: UserEventColumns

    @classmethod
    def of(cls, rows: Dataset, columns: UserEventColumns) -> "Histories":
        hashed = Workflow(([columns.user] >> ops.HashBucket(_HASHES)) + [*columns.lists, *_context_of(rows)])
        return cls(hashed.transform(rows), columns)

    def hold_out(
        self, part: str, *, seed: int, exclude_seen: bool
    ) -> tuple["Histories", HeldOutItems | None]:
        """What is left to learn from, and a tenth of the events as the `part` "valid" or "test", if any."""
        salt, most = 4 * seed + 2 * (part == "test"), _MAX_USERS[part]
        if self.columns.time is not None:
            cut = float(np.quantile(self._times, 1 - _HELD_OUT_SHARE, method="higher"))
            if (
                users := sum(self._each_chunk(lambda events: _users_across(events, cut)))
            ) >= MIN_USERS_TO_CHOOSE:
                rest, rows = self._divided(
                    f"at {cut!r}", lambda events: events.times >= cut, salt, most / users
                )
                return rest, HeldOutItems(rows, None, "the latest tenth of all events", is_later=True)
        share, is_timed = most / self.rows.num_rows, self.columns.time is not None

        def is_held(events: _Events) -> Tensor:
            places, lengths = events.places(), events.of_row(events.offsets.diff())
            if is_timed:
                held = places >= (lengths * (1 - _HELD_OUT_SHARE)).long()
            else:
                # An item that stays in the history could not be recommended, so its events go together.
                held = events.draws(salt + 1, events.items if exclude_seen else places) < _HELD_OUT_SHARE
            return held & (events.draws(salt) < share) & _leaves_history(events, held)

        rest, rows = self._divided(f"{part} {seed} {exclude_seen}", is_held, salt, share)
        if rows.num_rows == 0:
            return self, None
        how = "the latest tenth of each user's events" if is_timed else "a random tenth of each user's events"
        return rest, HeldOutItems(rows, None, how, is_later=False)

    def trend(self, cardinality: int) -> Tensor:
        """For each id, the logarithm of its recent share of the events over its share of all."""
        times = self._times

        def count(events: _Events) -> list[NDArray[Any]]:
            weights = _recency(events.times, torch.as_tensor(times, device=events.table.device))
            ids, owners, counts = events.items.unique(return_inverse=True, return_counts=True)
            recent = weights.new_zeros(len(ids)).index_add_(0, owners, weights)
            return [each.cpu().numpy() for each in (ids, counts, recent)]

        whole, recent = np.zeros((2, cardinality))
        for ids, counts, weights in self._each_chunk(count):
            whole[ids] += counts
            recent[ids] += weights
        return _log_ratio(recent, whole)

    @cached_property
    def _times(self) -> NDArray[np.float64]:
        """A sorted sample of the events' times."""
        share = _SAMPLED_TIMES / sum(self._each_chunk(lambda events: int(events.offsets[-1])))
        sampled = self._each_chunk(
            lambda each: each.times[each.draws(0, each.places()) < share].cpu().numpy()
        )
        return np.sort(np.concatenate(list(sampled)))

    def _each_chunk(self, work: Callable[[_Events], Found]) -> Iterator[Found]:
        columns = self.columns
        with lazy_table_of(self.rows).scan() as scan:
            yield from scan.map("Dividing the events", lambda table, _: work(_Events(table, columns)))

    def _divided(
        self, label: str, is_held: Callable[[_Events], Tensor], salt: int, share: float
    ) -> tuple["Histories", Dataset]:
        """The rows that keep some history, and those with targets for a `share` of the users."""
        columns, schema, context = self.columns, self.rows.schema, _context_of(self.rows)

        def compute(table: Table, names: Sequence[str]) -> Table:
            events = _Events(table, columns)
            held = is_held(events)
            made = {name: table[name] for name in (columns.user, *context)}
            made |= {name: _only(lists_in(table, name), ~held) for name in columns.lists if name in names}
            if TARGETS in names:
                made[TARGETS] = _only(lists_in(table, columns.item), held & (events.draws(salt) < share))
            return Table(made, table.num_rows, table.device).select(names)

        whole = lazy_table_of(self.rows)
        both = Schema([*schema, replace(schema[columns.item], name=TARGETS, tags=frozenset())])
        divided = dataset_of(
            whole.derive(both, lambda _: [*columns.names, *context], compute).made_from(whole, label)
        )
        rest = _not_empty(divided.select([*columns.names, *context]), columns.item, label)
        return Histories(rest, columns), _not_empty(divided, TARGETS, label)


def trend_of(items: Tensor, times: Tensor, cardinality: int) -> Tensor:
    """`Histories.trend`, from events on the CPU that have not been grouped."""
    sample = times[:: 1 + len(times) // _SAMPLED_TIMES].sort().values
    recent = items.bincount(_recency(times, sample), minlength=cardinality)
    return _log_ratio(recent.numpy(), items.bincount(minlength=cardinality).double().numpy())


def _recency(times: Tensor, sorted_sample: Tensor) -> Tensor:
    later = 1 - torch.searchsorted(sorted_sample, times, right=True).double() / len(sorted_sample)
    return torch.exp2(-later / _HALF_LIFE)


def _log_ratio(recent: NDArray[np.float64], whole: NDArray[np.float64]) -> Tensor:
    scaled = recent * (whole.sum() / recent.sum())
    return torch.from_numpy(np.log((scaled + _SMOOTHING) / (whole + _SMOOTHING))).float()


def given_targets(
    part: Split, rows: Dataset, columns: UserEventColumns, item_ids: ItemIds, users: UserContext | None = None
) -> HeldOutItems:
    """Each user's distinct items in `part`, which are held in memory, beside their history in `rows`."""
    user, item = columns.user, columns.item
    weight = columns.weight if columns.weight in part.dataset.schema else None
    events = UserEventColumns(user, item, weight=weight).complete_events(part).select([user, item])
    # Unknown items share an id, so repeats must go first.
    pairs = Workflow([user, item] >> ops.Groupby([user, item])).transform(events).to_arrow()
    ids = pa.table({user: pairs[user], TARGETS: item_ids.ids_of(pairs[item]).numpy()})
    grouped = [user, TARGETS] >> ops.Groupby(user) >> ops.Rename({f"{TARGETS}_list": TARGETS})
    targets = Workflow(grouped).transform(Dataset(ids, device=CPU)).to_arrow()
    numbered = targets.append_column(_NUMBER, pa.array(np.arange(len(targets))))
    known = Workflow(
        [*columns.names, *_context_of(rows)] >> ops.JoinExternal(numbered, on=user, how="inner")
    ).transform(rows)
    if known.num_rows == 0:
        raise HeadraceError(
            f"No {user!r} of {part.origin} occurs in the training data, so nobody has a history to recommend "
            f"from. What {option('valid')}, {option('test')} or {option('split_at')} holds out must be "
            "further events of the same users."
        )
    others = targets.filter(
        pc.invert(pc.is_in(numbered[_NUMBER], known.select([_NUMBER]).to_arrow()[_NUMBER]))
    )
    if users is not None and len(others):
        others = Workflow(users.added_to(as_node([user, TARGETS]))).transform(others)
    return HeldOutItems(
        known, _without_history(others, rows, columns) if len(others) else None, part.origin, is_later=True
    )


def _without_history(targets: pa.Table, like: Dataset, columns: UserEventColumns) -> Dataset:
    lists = like.schema.select(columns.lists)
    for column in lists:
        targets = targets.append_column(column.name, pa.repeat(pa.scalar([], column.dtype), len(targets)))
    rows = lazy_table_of(Dataset(targets, device=like.device))
    schema = Schema([*lists, *like.schema.select(_context_of(like)), rows.schema[TARGETS]])
    return dataset_of(rows.derive(schema, list, Table.select))


def _context_of(rows: Dataset) -> list[str]:
    """The features of the user."""
    return rows.schema.tagged(Tags.CONTEXT).names


def _users_across(events: _Events, cut: float) -> int:
    times, offsets = events.times, events.offsets
    return int(((times[offsets[:-1]] < cut) & (times[offsets[1:] - 1] >= cut)).sum())


def _leaves_history(events: _Events, held: Tensor) -> Tensor:
    return events.of_row(offsets_from_lengths((~held).long())[events.offsets].diff() > 0)


def _only(lists: Lists, kept: Tensor) -> Lists:
    return Lists(
        offsets_from_lengths(kept.long())[lists.offsets], lists.elements.take(kept.nonzero().view(-1))
    )


def _not_empty(rows: Dataset, name: str, label: str) -> Dataset:
    kept = Sessions(rows, [name]).filtered(
        f"with {name} {label}", name, lambda table: lists_in(table, name).offsets.diff() > 0
    )
    return kept.dataset


@dataclass(frozen=True)
class RetrievalSplits:
    """All of the data, the part to train on at first, and the held-out items by "valid" and "test".

    A part is absent if there are too few events to hold any out. `is_test_given` if it is not from the data.
    """

    whole: Histories
    train: Histories
    held_out: Mapping[str, HeldOutItems]
    is_test_given: bool

    @classmethod
    def of(
        cls,
        workflow: Workflow,
        events: Dataset,
        columns: UserEventColumns,
        given: Mapping[str, Split],
        *,
        seed: int,
        exclude_seen: bool,
        users: UserContext | None = None,
    ) -> "RetrievalSplits":
        rows, item_ids = workflow.transform(events), ItemIds(workflow, columns.item)
        train = whole = Histories.of(rows, columns)
        held_out = {}
        for part in ("test", "valid"):
            if part in given:
                held_out[part] = given_targets(given[part], rows, columns, item_ids, users)
                continue
            train, own = train.hold_out(part, seed=seed, exclude_seen=exclude_seen)
            if own is not None:
                held_out[part] = own
        return cls(whole, train, held_out, "test" in given)

    @property
    def description(self) -> str:
        return " ".join(
            f"It is {verb} on {self.held_out[part].how}."
            if part in self.held_out
            else f"There are too few events for it to be {verb}."
            for part, verb in (("valid", "validated"), ("test", "tested"))
        )
