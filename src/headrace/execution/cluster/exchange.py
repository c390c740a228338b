"""The exchange by key on a cluster, through spill files in a folder that every worker sees.

Workers deal their rows into ranges of the key. Each range is then an ordinary exchange on one worker.
A task writes only files of its own, so a repeat of it changes nothing that another reads.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from headrace.execution.cluster.handle import Cluster
from headrace.execution.cluster.tasks import Columns, Place, Task
from headrace.execution.exchange import Exchange, exchanged
from headrace.execution.partitions import Fences, by_range, choose_fences, dealt, sample_keys
from headrace.execution.passes import Pass
from headrace.execution.row_keys import ROW_KEY, WithRowKey, in_row_key_order
from headrace.execution.spill import Piece, Spilled, discard, spill_table
from headrace.execution.stores import Provenance
from headrace.formats.source import Source
from headrace.runtime.scratch import Scratch
from headrace.runtime.threads import Crew
from headrace.schema import Schema
from headrace.table import Table

_RANGES_PER_WORKER, _MOST_RANGES = 2, 1024
_SAMPLES_PER_RANGE = 64
# Ranges come from a sample, so they are planned short of what fits.
_FILL = 0.7


def exchanged_on_cluster(cluster: Cluster, exchange: Exchange, source: Source, columns: Schema) -> Source:
    """The result over the `columns` of `source`, in spill files that last as long as it does."""
    scratch = Scratch()
    with scratch.removed_on_error():
        if exchange.keeps_rows:
            # Each answer takes its row's number along, and a second exchange puts it back in its place.
            numbered = WithRowKey(source, columns)
            by_key = _Spread(exchange, numbered, numbered.schema, scratch)
            answers = Spilled(by_key.answer_schema, Provenance(), by_key.results(cluster), scratch)
            by_row = Exchange(exchange.label, [ROW_KEY.name], 1, False, exchange.schema, in_row_key_order)
            pieces = _Spread(replace(by_row, takes_parts=False), answers, answers.schema, scratch).results(
                cluster
            )
            discard(answers.pieces)
        else:
            pieces = _Spread(exchange, source, columns, scratch).results(cluster)
    return Spilled(exchange.schema, Provenance(source, exchange.label, exchange.keeps_rows), pieces, scratch)


@dataclass(frozen=True)
class _Spread:
    """`results` runs in the client, and the other methods are its tasks."""

    exchange: Exchange
    source: Source
    schema: Schema
    scratch: Scratch

    @property
    def answer_schema(self) -> Schema:
        return Schema([*self.exchange.schema, *([ROW_KEY] if self.exchange.keeps_rows else [])])

    def results(self, cluster: Cluster) -> list[Piece]:
        rows, columns = range(self.source.num_rows), Columns(self.source, self.schema.names)
        if not rows:
            return []
        with cluster.job("Grouping", self) as job:
            places = job.places()
            needed = self.exchange.memory_needed(len(rows), columns.estimated_bytes(rows))
            fitting = int(needed / (places[-1].budget.smallest * _FILL)) + 1
            ranges = min(_MOST_RANGES, max(fitting, _RANGES_PER_WORKER * len(places)))
            share = min(1.0, ranges * _SAMPLES_PER_RANGE / len(rows))
            found = job.over_rows(Columns(self.source, self.exchange.keys), rows, _Spread.sample, share)
            (fences,) = job.run([Task(_Spread.fences, (ranges, [each for some in found for each in some]))])
            partitions = by_range(job.over_rows(columns, rows, _Spread.deal, fences))
            answers = job.run(
                Task(_Spread.answer, (pieces,), rows=sum(piece.rows for piece in pieces))
                for pieces in filter(None, partitions)
            )
        discard(piece for pieces in partitions for piece in pieces)
        return [piece for pieces in answers for piece in pieces]

    def sample(self, place: Place, rows: range, share: float) -> list[pa.RecordBatch]:
        self.scratch.check_visible(f"{self.exchange.label} exchanges rows", place.address)
        keys = self.schema.select(self.exchange.keys)
        with Columns(self.source, keys.names).start_pass(place, rows) as scan:
            return list(
                scan.map("Sampling keys", lambda table, first: sample_keys(keys, share, table, first))
            )

    def fences(self, place: Place, ranges: int, samples: Sequence[pa.RecordBatch]) -> Fences:
        with Crew(place.device) as crew:
            (fences,) = crew.map(lambda found: choose_fences(ranges, place.device, found), [samples], 1)
        return fences

    def deal(self, place: Place, rows: range, fences: Fences) -> list[list[Piece]]:
        with Columns(self.source, self.schema.names).start_pass(place, rows) as scan:
            return dealt(scan, fences, self.scratch)

    def answer(self, place: Place, pieces: Sequence[Piece]) -> list[Piece]:
        store, schema, keeps_rows = self._stored(pieces), self.answer_schema, self.exchange.keeps_rows
        names = [name for name in self.schema.names if not (keeps_rows and name == ROW_KEY.name)]
        made = exchanged(self.exchange, store, Pass.over(store, names, place.device, place.budget))

        def spilled(table: Table, first_row: int) -> list[Piece]:
            rows = [range(first_row, first_row + table.num_rows)]
            numbers = store.read_runs(rows, [ROW_KEY.name] if keeps_rows else [], table.device)
            numbered = Table(table.columns | numbers.columns, table.num_rows, table.device)
            return spill_table(self.scratch, schema, numbered)

        with Pass.over(made, made.schema.names, place.device, place.budget) as scan:
            return [piece for pieces in scan.map("Grouping", spilled) for piece in pieces]

    def _stored(self, pieces: Sequence[Piece]) -> Spilled:
        return Spilled(self.schema, Provenance(), pieces, self.scratch)
