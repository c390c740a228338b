"""A rank's decoded rows, kept on its device from one epoch to the next."""

from collections.abc import Sequence

from headrace.errors import HeadraceError
from headrace.io.source import Source, Span
from headrace.loader.batching import without_nulls
from headrace.loader.order import EpochOrder
from headrace.loader.window_reader import read_window, runs_of
from headrace.loader.window_size import PrefetchPlan, WindowSize
from headrace.runtime.allocators import return_freed_memory
from headrace.runtime.memory import format_size
from headrace.runtime.threads import ThreadPool
from headrace.table import Column, Table
from headrace.table.concat import concat
from headrace.table.dtypes import bytes_per_value


class WindowCache:
    """The windows of a loader with `cache=True`, which are read once and then held within `budget` bytes."""

    def __init__(self, source: Source, names: Sequence[str], budget: int) -> None:
        self._source, self._names, self._budget = source, names, budget
        self.tables: dict[range, Table] = {}

    def check_fits(self, order: EpochOrder, windows: Sequence[range], size: WindowSize) -> int:
        """The bytes that the windows leave free.

        Streaming instead would change the order, and only on the ranks that are short of memory.
        """
        columns = self._source.schema.select(self._names)
        rows = sum(map(len, windows))
        nbytes = rows * sum(bytes_per_value(column.dtype) for column in columns if not column.is_list)
        if lists := [column.name for column in columns if column.is_list]:
            nbytes += sum(
                self._source.decoded_bytes([span for each in windows for span in order.spans(each)], lists)
            )
        # One column at a time is held twice, while its pieces are joined.
        needed = nbytes + max(nbytes // len(columns), size.memory_needed())
        if needed > self._budget or rows >= 2**31:
            raise HeadraceError(
                f"cache=True needs {format_size(needed)} for {rows:,} rows, but the memory budget is "
                f"{format_size(self._budget)}. Use cache=False, more ranks or a higher memory_limit."
            )
        return self._budget - nbytes

    def fill(self, pool: ThreadPool, order: EpochOrder, windows: Sequence[range], size: WindowSize) -> None:
        """Hold these windows and no others."""
        self.tables = {window: table for window, table in self.tables.items() if window in windows}
        if missing := [window for window in windows if window not in self.tables]:
            prefetch = size.prefetch_within(self.check_fits(order, windows, size), PrefetchPlan(ahead=2))
            for window in missing:
                self.tables[window] = self._read(pool, runs_of(order.spans(window), size.rows), prefetch)

    def _read(self, pool: ThreadPool, runs: list[list[Span]], prefetch: PrefetchPlan) -> Table:
        def read(spans: list[Span]) -> dict[str, Column]:
            table = read_window(self._source, spans, self._names, pool.device, prefetch.part)
            return {name: without_nulls(name, column).expanded() for name, column in table.columns.items()}

        def join(parts: list[Column]) -> Column:
            return_freed_memory(pool.device)
            return concat(parts)

        pieces = list(pool.map(read, runs, prefetch.ahead))
        parts = ([piece.pop(name) for piece in pieces] for name in self._names)
        columns = dict(zip(self._names, pool.map(join, parts, ahead=1), strict=True))
        return Table(columns, sum(span.rows for run in runs for span in run), pool.device)
