"""Later rows for a trained ranking model, as its training took its own: for an evaluation or an update.

Those without a time are left out if the model looks at the past, and negatives are sampled if it had any.
"""

import copy
from collections.abc import Sequence

import pyarrow as pa

from headrace.errors import unknown_column
from headrace.inference import Recommender
from headrace.models.ranking.mmoe import Targets
from headrace.recipes.distinct_keys import first_rows, rows_with_keys
from headrace.recipes.ranking.negatives import EVENT, NegativeSampler, with_true_label
from headrace.recipes.ranking.splits import rows_with_time
from headrace.recipes.ranking.targets import check_all_positive
from headrace.recipes.splits import Split

DRAWN_ITEMS = "negatives"
"""The name of a recommender's part that lists the items from which negatives are drawn.

Any further columns are those of the log that describe the item, and that moved to the item table.
"""


def observed_rows(recommender: Recommender, raw: Split) -> Split:
    """The rows that have a time, with their first label, which a log of positives only need not have."""
    time = recommender.provenance and recommender.provenance.column("time")
    if time and time in recommender.workflow.input_schema and time in raw.dataset.schema:
        raw = rows_with_time(raw, time)
    if (sampler := _saved_sampler(recommender, 0)) is None:
        return raw
    label, schema = sampler.targets.labels[0], raw.dataset.schema
    for name in [sampler.item, *sampler.targets.names[1:]]:
        if name not in schema:
            raise unknown_column(name, schema.names, f"{raw.origin}, and the model needs it")
    if label in schema:
        check_all_positive(raw, label)
        return raw
    return with_true_label(raw, label)


def sampler_for(recommender: Recommender, observed: Split, seed: int) -> NegativeSampler | None:
    """If training sampled negatives, a sampler that also draws the items of these `observed_rows`."""
    sampler = _saved_sampler(recommender, seed)
    return sampler and sampler.with_items_of(observed.dataset)


def labelled_rows(recommender: Recommender, raw: Split, seed: int = 0) -> Split:
    """The rows to measure the model on: with negatives, if its training sampled any."""
    observed = observed_rows(recommender, raw)
    sampler = sampler_for(recommender, observed, seed)
    return observed if sampler is None else sampler.sampled(observed)


def with_logged_items(recommender: Recommender, raw: Split, sampler: NegativeSampler) -> Recommender:
    """A copy that knows the items of `raw`: it draws them, and has what the log says of the new ones."""
    saved, catalogue = recommender.parts[DRAWN_ITEMS], recommender.catalogue
    assert isinstance(saved, pa.Table)
    item, *described = saved.column_names
    result = copy.copy(recommender)
    if catalogue is not None and (names := [name for name in described if name in raw.dataset.schema]):
        found = first_rows(raw.dataset.select([item, *names]), item)
        new = found.filter(rows_with_keys(found[item], catalogue.rows[item]).numpy() < 0)
        for name in catalogue.rows.column_names:
            new = new if name in new.column_names else new.append_column(name, pa.nulls(len(new)))
        result = recommender.with_items(new) if len(new) else result
    result.parts = {**recommender.parts, DRAWN_ITEMS: drawn_items(sampler, described)}
    return result


def drawn_items(sampler: NegativeSampler, described: Sequence[str]) -> pa.Table:
    """The part DRAWN_ITEMS. Only the names of the `described` columns are kept."""
    items = sampler.items
    return pa.table({sampler.item: items.column(0), **dict.fromkeys(described, pa.nulls(len(items)))})


def _saved_sampler(recommender: Recommender, seed: int) -> NegativeSampler | None:
    made, items = recommender.provenance, recommender.parts.get(DRAWN_ITEMS)
    if made is None or not isinstance(items, pa.Table):
        return None
    targets = Targets(tuple(made.columns("label")) or (EVENT,), tuple(made.columns("regression")))
    return NegativeSampler(items.select([0]), targets, made.arguments["negatives"], seed)
