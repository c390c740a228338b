"""Refusing rows that a model has already learnt from, or that are older than those."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from headrace.dataset import dataset_of, lazy_table_of
from headrace.dataset.recounted import RowChange
from headrace.errors import HeadraceError
from headrace.recipes.arguments import option
from headrace.recipes.ledger import Delivery, Hashes, Ledger, Survey, is_among
from headrace.recipes.splits import Split
from headrace.recipes.update.step import switch
from headrace.reporting.results import log_line
from headrace.table import Table

# Single rows are evidence only if they have so many columns, and many more recur than this share might.
_MIN_COLUMNS, _CHANCE_OF_REPEAT, _MIN_REPEATS = 4, 0.05, 5


def only_new(ledger: Ledger, rows: Split, *, skip_old: bool, force: bool) -> tuple[Split, Survey]:
    """The rows to learn from, and their survey."""
    found = ledger.survey(rows.dataset)
    if force:
        return rows, found
    if skip_old and ledger.deliveries and not ledger.has_clock:
        raise HeadraceError(
            f"{switch('skip_old')} tells old rows by their time, and the model was trained without a "
            f"{option('time')} that runs on from day to day. Leave it out, and give only the new rows."
        )
    anyway = f"If they are new all the same, use {switch('force')}."
    for number, delivery in enumerate(ledger.deliveries):
        if (delivery.rows, delivery.total) == (found.delivery.rows, found.delivery.total):
            raise HeadraceError(
                f"The model has already learnt from the {delivery.rows:,} rows of {rows.origin}, "
                f"{_occasion(ledger, number)}, so it is left as it is. Give only new rows. {anyway}"
            )
    if not ledger.has_clock:
        for number, delivery in enumerate(ledger.deliveries):
            if _overlaps(delivery, found, len(ledger.columns)):
                raise HeadraceError(
                    f"The model has already learnt from some rows of {rows.origin}, "
                    f"{_occasion(ledger, number)}, and they would count twice. Give only new rows. {anyway}"
                )
        return rows, found
    # Where times are as coarse as days, a few new rows may equal earlier ones.
    has_known_ties = 2 * found.known_ties > min(found.comparable_ties, len(ledger.ties))
    if not found.older and not has_known_ties:
        return rows, found
    latest = f"{ledger.latest[0].as_py()}, the latest {ledger.time!r} that the model has learnt from"
    if not skip_old:
        cause = (
            f"{found.older:,} of the {found.delivery.rows:,} rows of {rows.origin} are older than {latest}. "
            f"The earliest is from {found.earliest[0].as_py()}. They were already given, or they came late"
            if found.older
            else f"The rows of {rows.origin} that are from {latest}, were already given"
        )
        raise HeadraceError(
            f"{cause}. Give only newer rows, leave the old ones out with {switch('skip_old')}, or train "
            "again on all the data."
        )
    newer = _without_old(ledger, rows, drops_ties=has_known_ties)
    if not newer.dataset.num_rows:
        raise HeadraceError(
            f"No row of {rows.origin} is newer than {latest}, so the model is left as it is. Give newer rows."
        )
    log_line(f"Leaving out {found.delivery.rows - newer.dataset.num_rows:,} old rows of {rows.origin}.")
    return newer, ledger.survey(newer.dataset)


def _occasion(ledger: Ledger, number: int) -> str:
    if not (since := len(ledger.deliveries) - 1 - number):
        return "the last time that it was given data"
    return f"before its last {since:,} updates" if since > 1 else "before its last update"


def _overlaps(earlier: Delivery, found: Survey, columns: int) -> bool:
    """A long run cannot recur by chance, unless the shorter runs that it is made of are few."""
    if not earlier.sketches:
        return False
    unique = [_occurring_once(each) for each in earlier.sketches]
    shared = [int(np.isin(each, found.shared).sum()) for each in unique]
    for shorter in range(len(unique) - 1):
        if shared[shorter + 1] and 2 * len(unique[shorter]) > len(earlier.sketches[shorter]):
            return True
    if columns < _MIN_COLUMNS or len(unique[0]) < len(earlier.sketches[0]):
        return False
    by_chance = _CHANCE_OF_REPEAT * len(unique[0]) * min(1, found.delivery.rows / earlier.rows)
    return shared[0] >= _MIN_REPEATS + by_chance


def _occurring_once(hashes: Hashes) -> Hashes:
    distinct, counts = np.unique(hashes, return_counts=True)
    return np.extract(counts == 1, distinct)


def _without_old(ledger: Ledger, rows: Split, *, drops_ties: bool) -> Split:
    deciding = ledger.columns.names

    def is_new(table: Table) -> Tensor:
        is_old, is_tied = ledger.compared(table)
        if drops_ties:
            hashes = ledger.hashes(table)
            is_known = is_among(hashes, torch.tensor(ledger.ties, device=table.device))
            is_old |= is_tied & (is_known | ~ledger.is_comparable(hashes))
        return ~is_old

    def needs(names: Sequence[str]) -> list[str]:
        return list(dict.fromkeys([*deciding, *names]))

    def compute(table: Table, names: Sequence[str]) -> Table:
        kept = is_new(table).nonzero().view(-1)
        return Table({name: table[name].take(kept) for name in names}, len(kept), table.device)

    whole = lazy_table_of(rows.dataset)
    change = RowChange("new rows", whole.schema, deciding, is_new, needs, compute)
    return replace(rows, dataset=dataset_of(whole.change_rows(change).made_from(whole, change.label)))
