"""The raw rows of a ranking run: opened, checked, divided, and with negatives if the log has none."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from headrace.dataset import Dataset
from headrace.distributed.world import is_later_rank
from headrace.errors import HeadraceError, unknown_column
from headrace.inference.catalogue import holds_vectors
from headrace.recipes.arguments import is_train_ctr, option
from headrace.recipes.checks import check_times, warn_if_files_are_shared, warn_of_unused
from headrace.recipes.distinct_keys import first_rows
from headrace.recipes.features import SAMPLE_ROWS
from headrace.recipes.item_table import ItemTableOptions, RawItemTable
from headrace.recipes.joined_table import JoinedTable, open_tables
from headrace.recipes.past import sample_of
from headrace.recipes.ranking.columns import RankingColumns, RankingKeys
from headrace.recipes.ranking.negatives import (
    EVENT,
    NegativeSampler,
    column_owners,
    with_true_label,
)
from headrace.recipes.ranking.splits import split_by_times, split_without_times
from headrace.recipes.ranking.targets import check_all_positive, check_targets
from headrace.recipes.reading import Data, Reader
from headrace.recipes.roles import Role, ignored_by_version_1
from headrace.recipes.splits import Split, Splits
from headrace.recipes.time_split import Moment, split_at_time
from headrace.runtime.device import CPU
from headrace.schema import Schema
from headrace.table.dtypes import is_decimal, is_opaque, is_text

_log = logging.getLogger(__name__)

UNNAMED_VECTOR = "a vector that --continuous does not name"
_ZONE = re.compile(r":\d\d(\.\d+)?(Z|[+-][\d:]+)$")


@dataclass(frozen=True)
class RankingRows:
    """What a run learns from and is measured on.

    Attributes:
        columns: What is settled about their columns.
        data: The run's data, without the rows from `split_at` on.
        inputs: Each input as it was given, so that a message can name a row by its number there.
        logged: The training, validation and test rows of the log.
        splits: The same, each followed by its negatives if there is a `sampler`.
        tables: By "item" and "user", the tables to join.
        is_valid_given: Whether the validation rows lie outside `data`.
        is_test_given: Likewise for the test rows.
        of_item: The columns that moved from the log to the item table.
    """

    columns: RankingColumns
    data: Split
    inputs: Sequence[Split]
    logged: Splits
    splits: Splits
    tables: Mapping[str, JoinedTable]
    is_valid_given: bool
    is_test_given: bool
    sampler: NegativeSampler | None = None
    of_item: Sequence[str] = ()


def open_rows(
    reader: Reader,
    given: Mapping[str, Data],
    keys: RankingKeys,
    named: Mapping[Role, Sequence[str]],
    table_options: Sequence[ItemTableOptions],
    *,
    split_at: Moment | None,
    seed: int,
    as_version_1: bool,
) -> RankingRows:
    """`given` has the arguments `data`, `valid` and `test`."""
    raw = reader.open_split("data", given["data"])
    keys, schema = keys.found_in(raw), raw.dataset.schema
    tables = open_tables(reader, table_options, keys.by_argument, schema)
    reader.check_dtypes(
        [*schema.names, *(name for each in tables.values() for name in each.names)], raw.origin
    )
    joined = Schema(column for each in tables.values() for column in each.features)
    columns = RankingColumns.of(raw, keys, named, joined, is_criteo=reader.preset is not None)
    if as_version_1:
        unread = [*ignored_by_version_1(schema), *(each.name for each in schema if holds_vectors(each.dtype))]
        columns = replace(columns, given={**dict.fromkeys(unread, Role.IGNORE), **columns.given})
    if is_train_ctr():
        columns = _without_vectors(columns, schema)
    if keys.time is not None:
        reader = replace(reader, times=[keys.time])
        reader, raw = _with_readable_past(reader, raw, given["data"], keys.time, columns.targets.names)
    raw = reader.with_boolean_labels(raw, given["data"], columns.targets.labels)
    used = columns.in_use(raw.dataset.schema)
    held_out = reader.open_held_out(raw, used, valid=given["valid"], test=given["test"])
    warn_if_files_are_shared(raw, held_out)
    inputs, data = [raw, *held_out.values()], raw
    for part in held_out.values():
        for name in [*keys.names, *columns.targets.columns]:
            if name not in part.dataset.schema:
                raise unknown_column(name, part.dataset.schema.names, part.origin)
    if split_at is not None:
        instead = {name: given[name] for name in ("valid", "test")}
        data, held_out["test"], _ = split_at_time(raw, keys.time, split_at, **instead)
    if keys.time is None:
        splits = split_without_times(data, held_out, keys.user, seed)
    else:
        splits = split_by_times(data, held_out, keys.time)
    # The parts are no longer runs of the input's rows, so a later message could not give a row's number.
    if columns.targets.names and (keys.user or keys.item or keys.time):
        for part in inputs:
            check_targets(part, columns.targets)
    return RankingRows(columns, data, inputs, splits, splits, tables, "valid" in held_out, "test" in held_out)


def with_negatives(rows: RankingRows, count: int, seed: int) -> RankingRows:
    """Each part draws from its own items and the training rows', so training knows nothing of later ones."""
    columns, train = rows.columns, rows.logged.train
    item = columns.keys.item
    assert item is not None
    if columns.targets.labels:
        for part in rows.inputs:
            check_all_positive(part, columns.targets.labels[0])
    elif EVENT in train.dataset.schema:
        raise HeadraceError(
            f"{train.origin} has a column {EVENT!r}, which is the name of a label. Rename it."
        )
    else:
        columns = columns.deciding(Role.LABEL, {EVENT: "false for sampled negatives"})
        columns = replace(columns, targets=replace(columns.targets, labels=(EVENT,)))
        for part in rows.inputs if columns.targets.weight else ():
            check_targets(with_true_label(part, EVENT), columns.targets)
    columns, of_item = _without_giveaways(columns, train.dataset, rows.tables.get("item"), seed)
    items, tables = first_rows(train.dataset.select([item, *of_item]), item), dict(rows.tables)
    if of_item:
        # An item that only the held-out rows of the data have is described too, but no later value wins.
        every = pa.concat_tables([items, first_rows(rows.data.dataset.select([item, *of_item]), item)])
        every = first_rows(Dataset(every, device=CPU), item)
        blank = RawItemTable(every.select([item]), item, train.origin, Schema(), (), (), None)
        tables["item"] = tables.get("item", JoinedTable(blank, {})).with_columns(every)
    sampler = NegativeSampler(items.select([item]), columns.targets, count, seed)

    def sampled(part: Split) -> Split:
        own = part.dataset.select([name for name in part.dataset.schema.names if name not in of_item])
        return (sampler if part is train else sampler.with_items_of(own)).sampled(replace(part, dataset=own))

    return replace(
        rows,
        columns=columns,
        splits=Splits(*map(sampled, rows.logged)),
        tables=tables,
        sampler=sampler,
        of_item=of_item,
    )


def _without_vectors(columns: RankingColumns, schema: Schema) -> RankingColumns:
    """`train ctr` has always left them out, so the rows that its users score need not have them."""
    names = [each.name for each in schema if holds_vectors(each.dtype) and each.name not in columns.given]
    warn_of_unused([f"{name!r} ({UNNAMED_VECTOR})" for name in names])
    return columns.deciding(Role.IGNORE, dict.fromkeys(names, UNNAMED_VECTOR))


def _with_readable_past(
    reader: Reader, raw: Split, data: Data, time: str, targets: Sequence[str]
) -> tuple[Reader, Split]:
    """Times that are text become timestamps, and decimals floats, as the temporal ops need them."""
    check_times(raw, time)
    schema = raw.dataset.schema
    changed = {name: pa.float64() for name in (time, *targets) if is_decimal(schema[name].dtype)}
    if is_text(schema[time].dtype):
        first = raw.dataset.select([time]).slice(0, SAMPLE_ROWS).to_arrow()[time].drop_null()[:1].to_pylist()
        changed[time] = pa.timestamp("us", "UTC" if first and _ZONE.search(first[0]) else None)
    if not changed:
        return reader, raw
    dtypes = {**(reader.text_options.get("dtypes") or {}), **changed}
    reader = replace(reader, text_options={**reader.text_options, "dtypes": dtypes})
    return reader, reader.open_split("data", data)


def _without_giveaways(
    columns: RankingColumns, train: Dataset, table: JoinedTable | None, seed: int
) -> tuple[RankingColumns, list[str]]:
    """Settle each column that a negative could not simply copy. The list has those that are the item's."""
    keys = columns.keys
    assert keys.item is not None
    settled = {*keys.names, *columns.targets.columns}
    others = [each.name for each in columns.in_use(train.schema) if each.name not in settled]
    others += [name for name in [keys.group] if name and name not in (keys.user, keys.item, keys.time)]
    others = [name for name in others if not is_opaque(train.schema[name].dtype)]
    if not others:
        return columns, []
    listed = [name for name in others if table is not None and name in table.names and name != keys.group]
    others = [name for name in others if name not in listed]
    sample = sample_of(train.select([*filter(None, [keys.user]), keys.item, *others]), SAMPLE_ROWS, seed)
    owners = column_owners(sample, [name for name in others if name != keys.group], keys.item, keys.user)
    doubtful = [
        name
        for name in others
        if name not in (*owners.of_item, *owners.of_user) and name not in columns.given
    ]
    if (shown := [name for name in doubtful if name != keys.group]) and not is_later_rank():
        _log.warning(
            "These columns are left out of the features, since a sampled negative has no value of its own "
            "for them: %s. Name one in %s or %s if it is known before the item is chosen, as a device is. "
            "Name the others in %s.",
            ", ".join(map(repr, shown)),
            *map(option, ("categorical", "continuous", "ignore")),
        )
    columns = columns.deciding(Role.IGNORE, dict.fromkeys(doubtful, "only positives have it"))
    columns = columns.deciding(Role.IGNORE, dict.fromkeys(listed, "the item table has it"))
    moved = dict.fromkeys(owners.of_item, "describes the item, so it is looked up")
    return replace(columns, reasons={**columns.reasons, **moved}), owners.of_item
