"""The LazyTable: the interface through which the rest of Headrace reads a Dataset and derives others.

A Dataset is the user's handle on one. `lazy_table_of` and `dataset_of` go between the two.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from operator import methodcaller
from typing import Any, NamedTuple

import torch

from headrace.dataset.recounted import ChangedRows, RowChange
from headrace.distributed.lockstep import in_lockstep
from headrace.distributed.ranks import check_same_on_every_rank
from headrace.execution.aggregation import Aggregation
from headrace.execution.chunks import ChunkCache
from headrace.execution.exchange import Exchange
from headrace.execution.executor import Executor, Scan
from headrace.execution.passes import Pass, SourceColumns
from headrace.execution.placement import Placement
from headrace.execution.shuffle import shuffled
from headrace.io.fingerprint import UNKNOWN, Lineage, Step
from headrace.io.remote import AnyPath, StorageOptions
from headrace.io.source import Source
from headrace.io.text.settings import would_differ
from headrace.io.views import Beside, Compute, Computed, Needs, RowRange
from headrace.schema import Schema

Facts = Mapping[str, object]
"""Values by their names in messages."""


class TextOrigin(NamedTuple):
    """How a table's text files were read: by `settings`, given those that were `remembered`.

    `reopen` gives the same rows by other remembered settings. It is None once columns have been computed.
    `in_version_1` turns a fingerprint of the rows into the one that the first release gave them.
    All of it can be pickled, as a Dataset can.
    """

    settings: Mapping[str, Any]
    remembered: Mapping[str, Any] | None
    reopen: Callable[[Mapping[str, Any]], LazyTable] | None
    in_version_1: Callable[[str], str]

    def then(self, step: Callable[[LazyTable], LazyTable] | None) -> TextOrigin:
        return self._replace(reopen=partial(_reopened, self.reopen, step) if self.reopen and step else None)


def _reopened(
    reopen: Callable[[Mapping[str, Any]], LazyTable],
    step: Callable[[LazyTable], LazyTable],
    remembered: Mapping[str, Any],
) -> LazyTable:
    return step(reopen(remembered))


@dataclass(frozen=True, eq=False)
class LazyTable:
    """Rows that have not been read yet: their columns, where they come from, and where they will be read.

    It never changes. Each method that gives another LazyTable does no work until the rows are asked for.
    """

    schema: Schema
    origin: LazySource
    lineage: Lineage
    placement: Placement
    inputs: Sequence[AnyPath] = ()
    """The files behind the rows, which an output must not replace."""
    storage_options: StorageOptions = field(default=None, repr=False)
    history: tuple[Callable[[], Facts], ...] = ()
    """What was done to the source's rows, in terms that ranks on unlike machines can compare."""
    text: TextOrigin | None = None
    table_version: str = ""
    """Such as "Delta version 3", if the rows come from a table."""

    @property
    def source(self) -> Source:
        """It may have more columns than `schema`. The first use may take a pass over the data."""
        return self.origin.open()

    @property
    def num_rows(self) -> int:
        return self.source.num_rows

    @property
    def executor(self) -> Executor:
        return self.placement.executor()

    def columns(self) -> SourceColumns:
        """The rows in the form that an executor takes."""
        return SourceColumns(self.source, self.schema.names, self.origin.kept)

    def scan(self) -> AbstractContextManager[Scan]:
        """A pass over all the rows, by the executor."""
        return self.executor.scan(self.columns())

    def start_pass(self, rows: range, *, max_rows: int | None = None) -> Pass:
        """A pass in this process, whatever the executor."""
        return self.columns().start_pass(self.placement.local_context(), rows, max_rows=max_rows)

    def for_random_access(self) -> Source:
        """The source, for a reader that plans its own spans and has no use for kept chunks."""
        self.origin.kept.release()
        return self.source

    def aggregate(self, aggregation: Aggregation) -> list[Any]:
        """The aggregation's results over all the rows. Every rank calls it."""
        self.check_same_on_every_rank()
        return self.executor.aggregate(aggregation, self.columns())

    def facts(self) -> dict[str, object]:
        """The columns and the history. Unlike the source, these take no pass over the data."""
        facts: dict[str, object] = {"the table's version": self.table_version} if self.table_version else {}
        for describe in self.history:
            for name, value in describe().items():
                facts[f"{name}, at step {len(facts)}," if name in facts else name] = value
        return facts | {
            f"column {number + 1}": f"{each.name}: {each.dtype}" for number, each in enumerate(self.schema)
        }

    def check_same_on_every_rank(self) -> None:
        """Stop every rank unless all have the same rows, and would make the same of them."""
        check_same_on_every_rank("datasets", self.facts)
        in_lockstep(self.origin.open)
        check_same_on_every_rank(
            "datasets",
            lambda: {"the number of rows": self.num_rows, "the data's digest": self.source.fingerprint()},
        )

    def noting(self, describe: Callable[[], Facts]) -> LazyTable:
        """This table, with more facts in its history."""
        return replace(self, history=(*self.history, describe))

    def select(self, names: Sequence[str]) -> LazyTable:
        schema = self.schema.select([names] if isinstance(names, str) else names)
        return replace(self, schema=schema, text=self._text_after(methodcaller("select", schema.names)))

    def slice(self, rows: range) -> LazyTable:
        origin, text = (
            LazySource.of(RowRange(self.source, rows)),
            self._text_after(methodcaller("slice", rows)),
        )
        sliced = replace(self, origin=origin, lineage=self.lineage.then(repr(rows)), text=text)
        return sliced.noting(partial(dict, {"the slice": (rows.start, rows.stop)}))

    def read_like(self, remembered: Mapping[str, Any] | None) -> LazyTable:
        """The same text files, read by the settings of earlier ones where these leave something in doubt."""
        text = self.text
        if not (remembered and text and text.reopen) or text.remembered == remembered:
            return self
        if not would_differ(text.settings, remembered):
            return self
        return replace(text.reopen(remembered), placement=self.placement)

    def beside_model(self, device: torch.device) -> LazyTable:
        """The same rows, read where a model on `device` needs them."""
        return replace(self, placement=self.placement.beside_model(device))

    def derive(self, schema: Schema, needs: Needs, compute: Compute) -> LazyTable:
        """The same rows with the columns of `schema`.

        To read some of its columns, `needs(names)` says which of this table's to read, and
        `compute(table, names)` makes exactly `names` from them. It runs in several threads at once,
        each bound to `table.device` and its own stream, and must not change its input.
        """
        origin = self.origin.viewed(partial(Computed, schema=schema, needs=needs, compute=compute))
        return replace(self, schema=schema, origin=origin, lineage=UNKNOWN, text=self._text_after(None))

    def change_rows(self, change: RowChange) -> LazyTable:
        """The rows with each dropped, kept or repeated."""
        return self.with_source(change.schema, partial(_recounted, self, change))

    def exchange(self, exchange: Exchange) -> LazyTable:
        """What the exchange makes of the rows of each key."""
        return self.with_source(exchange.schema, partial(_exchanged, self, exchange))

    def shuffle(self, seed: int) -> LazyTable:
        rows = self.with_source(self.schema, partial(_shuffled, self, seed))
        return rows.made_from(self, f"shuffle(seed={seed})").noting(
            partial(dict, {"the shuffle's seed": seed})
        )

    def with_source(self, schema: Schema, make: Callable[[], Source]) -> LazyTable:
        """Other rows with the same placement. `make` runs when they are first asked for."""
        return replace(
            self, schema=schema, origin=LazySource(make), lineage=UNKNOWN, text=self._text_after(None)
        )

    def with_columns(self, added: LazyTable) -> LazyTable:
        """These columns and those of a table that has the same rows, in the same segments."""
        origin = LazySource(partial(_beside, self.origin, added.origin), self.origin)
        return replace(
            self,
            schema=Schema([*self.schema, *added.schema]),
            origin=origin,
            lineage=UNKNOWN,
            text=self._text_after(None),
        )

    def made_from(self, parent: LazyTable, how: Step) -> LazyTable:
        """This table, known to depend on nothing but `parent` and what `how` describes."""
        return replace(self, lineage=parent.lineage.then(how))

    def _text_after(self, step: Callable[[LazyTable], LazyTable] | None) -> TextOrigin | None:
        return self.text and self.text.then(step)


class LazySource:
    """A source that is made on first use. A view of `same_rows` shares the chunks that it keeps."""

    def __init__(self, make: Callable[[], Source], same_rows: LazySource | None = None) -> None:
        self._source: Source | Callable[[], Source] = make
        self._same_rows = same_rows

    @staticmethod
    def of(source: Source) -> LazySource:
        origin = LazySource(lambda: source)
        origin.open()
        return origin

    @property
    def is_open(self) -> bool:
        return isinstance(self._source, Source)

    def open(self) -> Source:
        if not isinstance(self._source, Source):
            # Letting go of `make` frees the earlier stages that only it could reach.
            self._source = self._source() if self._same_rows else ChunkCache(self._source())
        return self._source

    @property
    def kept(self) -> ChunkCache:
        source = self._same_rows.kept if self._same_rows else self.open()
        assert isinstance(source, ChunkCache)
        return source

    def viewed(self, view: Callable[[Source], Source]) -> LazySource:
        """A cheap view with the same rows, which is open if this is."""
        origin = LazySource(partial(_view, view, self), self)
        if self.is_open:
            origin.open()
        return origin


def _view(view: Callable[[Source], Source], origin: LazySource) -> Source:
    return view(origin.open())


def _beside(first: LazySource, second: LazySource) -> Source:
    return Beside(first.open(), second.open())


def _recounted(table: LazyTable, change: RowChange) -> Source:
    with table.scan() as scan:
        return ChangedRows(table.source, change, scan)


def _exchanged(table: LazyTable, exchange: Exchange) -> Source:
    return table.executor.exchange(exchange, table.columns())


def _shuffled(table: LazyTable, seed: int) -> Source:
    return shuffled(table.executor, table.columns(), seed)
