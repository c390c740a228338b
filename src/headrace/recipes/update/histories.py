"""The histories that a model of events trains on in an update: the new events, and some of the past.

A user or session with new events gets its latest earlier ones too, since the new ones are predicted from
them. A random sample of the others is replayed, so that the model does not forget them. Both are bounded by a
multiple of the new events, and so is the cost of training.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from headrace import ops
from headrace.dataset import Dataset, lazy_table_of
from headrace.errors import HeadraceError
from headrace.inference import Recommender
from headrace.inference.recommender import items_of
from headrace.kernels.hashing import Keys
from headrace.recipes.item_table import ItemTableOptions
from headrace.recipes.ledger import is_among
from headrace.recipes.next_item.columns import EventColumns
from headrace.recipes.next_item.splits import complete_events
from headrace.recipes.retrieval.events import UserEventColumns
from headrace.recipes.splits import Split
from headrace.recipes.update.step import Update, switch
from headrace.runtime.device import CPU
from headrace.schema import ColumnSchema
from headrace.table import Table
from headrace.table.groups import Groups
from headrace.table.keys import buckets
from headrace.table.ordering import sort_fields
from headrace.table.words import key_words
from headrace.workflow import Workflow, fitted_graph_of
from headrace.workflow.advancing import advance
from headrace.workflow.plan import Value

_HASHES = 2**31 - 1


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
    ids = items_of(old, "update").ids
    table = ItemTableOptions(new.items, (), (), "").open(new.reader, ColumnSchema(ids.name, ids.dtype))
    return grown if table is None else grown.with_items(table.rows)


def recurring(past: pa.Table, rows: Dataset, names: Sequence[str]) -> tuple[Tensor, Tensor]:
    """For each past event, a hash of its columns `names`, and whether some of `rows` has the same values."""
    dtypes = [past[name].type for name in names]
    words = key_words(list(Table.from_arrow(past.select(names), CPU).columns.values()), dtypes)
    distinct, places = words.to(rows.device).unique(return_inverse=True)

    def found(table: Table, first_row: int) -> object:
        own = key_words([table[name] for name in names], dtypes).unique()
        return torch.searchsorted(distinct, own[is_among(own, distinct)]).cpu().numpy()

    recurs = torch.zeros(len(distinct), dtype=torch.bool)
    with lazy_table_of(rows.select(names)).scan() as scan:
        for some in scan.map("Finding earlier events", found):
            recurs[torch.as_tensor(some)] = True
    return words, recurs[places.cpu()]


def replayed(
    new: Update, grouping: Grouping, *, times: float, shortest: int, longest: int
) -> pa.Table | None:
    """About `times` as many past events as there are new ones, and at most as many again of other keys.

    A key gives its latest, and from `shortest` to `longest` of them if it has so many.
    """
    past, budget = new.past, times * new.rows.dataset.num_rows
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
    kept = places[ages < min(longest, max(shortest, affordable))]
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
