"""What a model keeps of its training data for later updates: a ledger, and rows to replay.

A model that went on training on one day's rows alone would forget the rest. So a model of events keeps its
latest raw events, which also give a user's new events their history. A ranking model keeps a random sample of
its encoded rows, whose features could not be computed again once the workflow's state has moved on.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa

from headrace.dataset import Dataset, lazy_table_of
from headrace.execution.spill import Spilled, as_batch, spill
from headrace.execution.stores import Provenance
from headrace.inference.parts import SavedPart
from headrace.recipes.ledger import Ledger
from headrace.runtime.scratch import Scratch
from headrace.schema import Schema
from headrace.table import Table
from headrace.workflow import Workflow

LEDGER, EVENTS, EXAMPLES = "ledger", "events", "examples"
"""The names of the parts."""

MAX_EVENTS = 10_000_000
_MAX_EXAMPLES, _MAX_EXAMPLE_BYTES = 250_000, 32 << 20
_ROWS_TO_MEASURE = 1000
# Of larger data, only this many evenly spaced slices are read.
_MAX_ROWS_READ, _SLICES = 2**21, 16


def past_of_events(
    workflow: Workflow, events: Dataset, *, time: str | None, whole: bool = False
) -> dict[str, SavedPart]:
    """The parts for a model that has learnt from these raw events. With `whole`, it keeps all of them."""
    kept = events if whole else events.slice(-MAX_EVENTS)
    return {LEDGER: first_ledger(workflow, [events], time), EVENTS: on_disk(kept)}


def past_of_examples(
    workflow: Workflow, raw: Sequence[Dataset], encoded: Dataset, *, time: str | None
) -> dict[str, SavedPart]:
    """The parts for a ranking model that was trained on `encoded`, and whose workflow has seen `raw`."""
    return {LEDGER: first_ledger(workflow, raw, time), EXAMPLES: sample_of(encoded, max_examples(encoded))}


def first_ledger(workflow: Workflow, inputs: Sequence[Dataset], time: str | None) -> pa.Table:
    ledger = Ledger.blank(workflow, inputs[0].schema, time)
    for raw in inputs:
        ledger = ledger.with_delivery(ledger.survey(raw))
    return ledger.to_arrow()


def on_disk(rows: Dataset) -> pa.Table:
    """The rows as a table that lies in a mapped file, and so takes no memory of its own."""
    schema, scratch = Schema.from_arrow(rows.schema.to_arrow()), Scratch()
    with scratch.removed_on_error(), lazy_table_of(rows).scan() as scan:
        batches: Iterable[pa.RecordBatch] = scan.map(
            "Keeping events", lambda table, _: as_batch(table, schema)
        )
        blocks = [block for own in spill(scratch, schema, batches) for block in own]
        store = Spilled(schema, Provenance(), blocks, scratch)
        table = store.mapped([range(store.num_rows)], schema.names)
    scratch.remove()  # A mapping outlasts its file's name.
    return table


def max_examples(encoded: Dataset) -> int:
    head = encoded.slice(0, _ROWS_TO_MEASURE).to_arrow()
    return max(1, min(_MAX_EXAMPLES, _MAX_EXAMPLE_BYTES * len(head) // max(1, head.nbytes)))


def sample_of(rows: Dataset, count: int, seed: int = 0) -> pa.Table:
    """`count` random rows, or all if there are fewer, in a random order."""
    total, schema, random = rows.num_rows, rows.schema, np.random.default_rng(seed)
    slices = [rows]
    if total > _MAX_ROWS_READ:
        length = _MAX_ROWS_READ // _SLICES
        slices = [
            rows.slice(start, start + length) for start in np.linspace(0, total - length, _SLICES, dtype=int)
        ]
    tables: list[pa.Table] = []
    for part in slices:
        size = min(part.num_rows, -(-count // len(slices)))
        chosen = np.sort(random.choice(part.num_rows, size, replace=False))

        def take(table: Table, first_row: int, chosen: np.ndarray = chosen) -> pa.Table:
            start, stop = chosen.searchsorted([first_row, first_row + table.num_rows])
            return table.to_arrow(schema).take(chosen[start:stop] - first_row)

        with lazy_table_of(part).scan() as scan:
            tables += scan.map("Keeping a sample", take)
    sample = pa.concat_tables(tables)
    return sample.take(random.permutation(len(sample))[:count])
