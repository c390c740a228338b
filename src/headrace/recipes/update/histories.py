"""The histories that a model of events trains on in an update: the new events, and some of the past.

A user or session with new events gets its latest earlier ones too, since the new ones are predicted from
them. A random sample of the others is replayed, so that the model does not forget them. The cost of
training thus follows the new events and their users, and not the length of the log.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace import ops
from headrace.dataset import Dataset, lazy_table_of
from headrace.errors import HeadraceError
from headrace.inference import Recommender
from headrace.inference.recommender import items_of
from headrace.kernels.hashing import Keys
from headrace.recipes.ledger import is_among
from headrace.recipes.next_item.columns import EventColumns
from headrace.recipes.next_item.splits import complete_events
from headrace.recipes.retrieval.events import UserEventColumns
from headrace.recipes.splits import Split
from headrace.recipes.update.items import with_listed_rows
from headrace.recipes.update.step import Update, check_has_columns, switch
from headrace.runtime.device import CPU
from headrace.table import Table
from headrace.table.groups import Groups
from headrace.table.keys import buckets
from headrace.table.ordering import sort_fields
from headrace.table.words import key_words
from headrace.workflow import Workflow, fitted_graph_of
from headrace.workflow.advancing import advance
from headrace.workflow.plan import Value

_HASHES = 2**31 - 1
_MIN_HISTORY = 8


@dataclass(frozen=True)
class Grouping:
    """The raw columns by which a workflow groups and orders events. It has none if a row is a history."""

    keys: Sequence[str] = ()
    times: Sequence[str] = ()

    @classmethod
    def of(cls, workflow: Workflow) -> "Grouping":
        for step in fitted_graph_of(workflow).plan_for(workflow.input_schema).steps:
            if isinstance(step.op, ops.Groupby):
                inputs = {value.name: value for value in step.inputs}
                keys, times = (
                    [raw for name in names for raw in _raw_columns(inputs[name])]
                    for names in (step.op.groupby_cols, step.op.sort_cols or ())
                )
                return cls(list(dict.fromkeys(keys)), list(dict.fromkeys(times)))
        return cls()


def _raw_columns(value: Value) -> list[str]:
    origin = value.origin
    return [name for each in origin.sources for name in _raw_columns(each)] if origin.step else [origin.name]


def usable_events(old: Recommender, raw: Split) -> Split:
    """The rows and columns of `raw` that the model's training would have used."""
    grouping, names = Grouping.of(old.workflow), old.workflow.input_schema.names
    check_has_columns(raw, names)
    if len(grouping.keys) != 1:
        return replace(raw, dataset=raw.dataset.select(names))
    (key,), item = grouping.keys, items_of(old, "update").ids.name
    others = [name for name in names if name not in (key, item, *grouping.times)]
    weight = getattr(getattr(old.model, "columns", None), "weight", None)
    if others == [weight] and len(grouping.times) <= 1:
        events = UserEventColumns(key, item, next(iter(grouping.times), None), weight).complete_events(raw)
    else:
        events = complete_events(raw, EventColumns(key, item, grouping.times, context=others))
    return replace(raw, dataset=events.select(names))


def with_room(old: Recommender, new: Update) -> Recommender:
    """A copy with its workflow advanced, ids for the new events' items, and any new rows of items."""
    workflow = advance(old.workflow, new.rows.dataset).after
    grown = Recommender(workflow, new.grown(old.model, workflow.output_schema), catalogue=old.catalogue)
    return with_listed_rows(grown, new)


def recurring(past: pa.Table, rows: Dataset, names: Sequence[str]) -> tuple[Tensor, Tensor]:
    """For each past event, a hash of its columns `names`, and whether some of `rows` has the same values."""
    dtypes = [past[name].type for name in names]
    words = key_words(list(Table.from_arrow(past.select(names), CPU).columns.values()), dtypes)

    def of_chunk(table: Table, first_row: int) -> NDArray[np.int64]:
        return np.asarray(key_words([table[name] for name in names], dtypes).unique().cpu())

    with lazy_table_of(rows.select(names)).scan() as scan:
        given = np.unique(np.concatenate(list(scan.map("Finding earlier events", of_chunk))))
    return words, is_among(words, torch.from_numpy(given))


def replayed(
    new: Update, grouping: Grouping, longest: int, *, per_new_event: float = math.inf
) -> pa.Table | None:
    """The latest `longest` past events of each key that has new ones, and of a random sample of the others.

    Histories are shorter if the first kind would exceed `per_new_event` times the new events. The sample has
    at most about as many events as are new.
    """
    past, budget = new.past, per_new_event * new.rows.dataset.num_rows
    if past is None:
        return None
    if grouping.keys:
        words, is_active = recurring(past, new.rows.dataset, grouping.keys)
    else:
        words, is_active = torch.arange(len(past)), torch.zeros(len(past), dtype=torch.bool)
    share = min(1.0, new.rows.dataset.num_rows / max(1, int((~is_active).sum())))
    is_drawn = buckets(Keys(words + new.seed), _HASHES) < share * _HASHES
    places = (is_active | is_drawn).nonzero().view(-1)
    if not len(places) or not grouping.keys:
        return past.take(places.numpy())
    order = Table.from_arrow(past.select([*grouping.keys, *grouping.times]).take(places.numpy()), CPU)
    groups = Groups(
        [order[name] for name in grouping.keys],
        [field for name in grouping.times for field in sort_fields(order[name])],
    )
    places, ages = places[groups.order], groups.offsets[groups.ids + 1] - 1 - torch.arange(len(places))
    affordable = int((ages[is_active[places]].bincount(minlength=longest).cumsum(0) <= budget).sum())
    kept = places[ages < min(longest, max(_MIN_HISTORY, affordable))]
    return past.take(kept.sort().values.numpy())


def check_continues(new: Update, grouping: Grouping) -> None:
    """Refuse events that precede their session's earlier ones, for times that restart with each session."""
    if new.past is None or not grouping.keys or not grouping.times:
        return
    keys, time = grouping.keys, grouping.times[0]
    earlier = new.past.filter(recurring(new.past, new.rows.dataset, keys)[1].numpy())
    if not len(earlier):
        return
    ends = Workflow([*keys, time] >> ops.Groupby(keys, aggs={time: "max"})).transform(earlier)
    starts = [*keys, time] >> ops.Groupby(keys, aggs={time: "min"})
    both = Workflow(starts >> ops.JoinExternal(ends, on=keys, how="inner")).transform(new.rows.dataset)
    bounds = both.to_arrow()
    if len(late := bounds.filter(pc.less(bounds[f"{time}_min"], bounds[f"{time}_max"]))):
        first = late.slice(0, 1).to_pylist()[0]
        raise HeadraceError(
            f"In {new.rows.origin}, {len(late):,} values of {keys[0]!r} have events older than their "
            f"earlier ones. {first[keys[0]]!r} had reached the {time!r} {first[f'{time}_max']}, and now has "
            f"{first[f'{time}_min']}. Give only new events, and new sessions new ids. To sort them in among "
            f"the earlier ones, use {switch('force')}."
        )
