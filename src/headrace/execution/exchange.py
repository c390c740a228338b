"""The exchange by key: it brings all the rows of each key together, works on them, and holds the result.

The result is a `Source` like any other, so nothing after it knows where the rows are held. There is one
partition, in the memory of the device, and each rank makes its own.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from headrace.errors import HeadraceError
from headrace.execution.passes import Pass
from headrace.formats.source import ReadPath, Source, Span
from headrace.runtime.memory import format_size
from headrace.runtime.threads import Crew
from headrace.schema import Schema
from headrace.table import Column, Lists, Numbers, Opaque, Strings, Table
from headrace.table.dtypes import bytes_per_value
from headrace.table.runs import joined_ranges

# Fixed, because the order of a shuffled epoch depends on the segments.
_SEGMENT_ROWS = 1 << 17
# The rows exist as gathered, as sorted, and as the result.
_COPIES = 3
# For each row: positions and the sort's own buffers, and the words of each column that is sorted by.
_SORT_BYTES, _SORT_COLUMN_BYTES = 64, 32
# Positions within a column are int32.
_MOST_VALUES = 2**31 - 1
_SIZE_SAMPLES = 1 << 16


@dataclass(frozen=True)
class Exchange:
    """`work` makes the columns of `schema` from a table that holds every row of its `keys`, in order.

    With `keeps_rows` it answers each row in its place. Otherwise its rows are in ascending order of key.
    `sort_columns` is how many columns it sorts by, keys included.
    """

    label: str
    keys: Sequence[str]
    sort_columns: int
    keeps_rows: bool
    schema: Schema
    work: Callable[[Table], Table]


def exchanged(exchange: Exchange, source: Source, scan: Pass) -> Source:
    """The result over all of `source`. It closes `scan`, which is a pass over that."""
    device = scan.crew.device
    with scan:
        parts = _gathered(exchange, source, scan)
    with Crew(device) as crew:
        if not parts:
            no_rows = source.schema.to_arrow().empty_table()
            parts = list(crew.map(lambda rows: Table.from_arrow(rows, device), [no_rows], 1))
        # Two tasks, so that the parts are freed once their stream has copied them, and before the sort.
        (whole,) = crew.map(Table.concat, [parts], 1)
        del parts
        (held,) = crew.map(lambda table: _Held(exchange, source, exchange.work(table)), [whole], 1)
    return held


def _gathered(exchange: Exchange, source: Source, scan: Pass) -> list[Table]:
    def without_dictionaries(table: Table, first_row: int) -> Table:
        columns = {name: column.expanded() for name, column in table.columns.items()}
        return Table(columns, table.num_rows, table.device)

    rows, room = source.num_rows, scan.budget.device
    result_row_bytes = sum(bytes_per_value(column.value_dtype) for column in exchange.schema)
    working = rows * (_SORT_BYTES + _SORT_COLUMN_BYTES * exchange.sort_columns + result_row_bytes)
    what = f"{exchange.label} must hold all {rows:,} rows at once to group them by {list(exchange.keys)}"
    parts, held_rows, held_bytes, held_values = [], 0, 0, rows
    for part in scan.map("Grouping", without_dictionaries):
        parts.append(part)
        held_rows, held_bytes = held_rows + part.num_rows, held_bytes + part.nbytes
        lists = (column for column in part.columns.values() if isinstance(column, Lists))
        held_values += max((len(column.elements) for column in lists), default=0)
        if held_values > _MOST_VALUES:
            raise HeadraceError(f"{what}, and can hold 2^31 values a column. Split the data by key.")
        if working + _COPIES * held_bytes > room:
            needed = working + _COPIES * held_bytes * rows // held_rows
            raise HeadraceError(
                f"{what}. That needs about {format_size(needed)} on {scan.crew.device}, and the budget is "
                f"{format_size(room)}. Raise memory_limit, use fewer columns, or split the data by key."
            )
    return parts


class _Held(Source):
    def __init__(self, exchange: Exchange, source: Source, table: Table) -> None:
        rows = table.num_rows
        self.schema, self._table = exchange.schema, table
        own_segments = [min(_SEGMENT_ROWS, rows - first) for first in range(0, rows, _SEGMENT_ROWS)]
        self.segment_rows = source.segment_rows if exchange.keeps_rows else own_segments
        self._firsts = list(accumulate(self.segment_rows, initial=0))
        self._source, self._label = source, exchange.label
        # Lists differ in length, so sizes are looked up in a sample that needs no wait for the device.
        self._sampled_rows = np.append(np.arange(0, rows, rows // _SIZE_SAMPLES + 1), rows)
        sample = torch.from_numpy(self._sampled_rows).to(table.device)
        self._bytes_before = {
            name: _bytes_before(column, sample).cpu().numpy() for name, column in table.columns.items()
        }

    def read(self, spans: Sequence[Span], names: Sequence[str], device: torch.device) -> Table:
        runs = joined_ranges((self._firsts[span.segment] + span.start, span.rows) for span in spans)
        parts = [self._rows(names, run) for run in runs]
        if device != self._table.device:
            parts = [Table.from_arrow(part.to_arrow(self.schema.select(names)), device) for part in parts]
        return Table.concat(parts)

    def decoded_bytes(self, spans: Sequence[Span], names: Sequence[str]) -> list[int]:
        starts = np.array([self._firsts[span.segment] + span.start for span in spans])
        bounds = np.array([starts, starts + [span.rows for span in spans]])
        sizes = np.zeros(len(spans))
        for name in names:
            sizes += np.diff(np.interp(bounds, self._sampled_rows, self._bytes_before[name]), axis=0)[0]
        return [int(size) + 1 for size in sizes]

    def read_paths(self, names: Sequence[str], device: torch.device) -> dict[str, ReadPath]:
        return self._source.read_paths(self._source.schema.names, device)

    def fingerprint(self) -> str:
        return f"{self._source.fingerprint()} >> {self._label}"

    def _rows(self, names: Sequence[str], run: range) -> Table:
        columns = {name: _trimmed(self._table[name].slice(run.start, run.stop)) for name in names}
        return Table(columns, len(run), self._table.device)


def _trimmed(column: Column) -> Column:
    """A slice of strings would otherwise carry, and be measured by, the bytes of all the rows."""
    if isinstance(column, Opaque):
        return column
    return column.map_values(lambda values: values.trimmed() if isinstance(values, Strings) else values)


def _bytes_before(column: Column, rows: Tensor) -> Tensor:
    if isinstance(column, Lists):
        return rows * column.offsets.itemsize + _bytes_before(column.elements, column.offsets[rows])
    if isinstance(column, Strings):
        return rows * column.offsets.itemsize + column.offsets[rows]
    return rows * (
        column.values.itemsize if isinstance(column, Numbers) else column.nbytes // (len(column) or 1)
    )
