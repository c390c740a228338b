"""Chunks that a fit has decoded, kept for the pass that follows it."""

from collections.abc import Sequence

import torch

from headrace.execution.chunks import Chunk
from headrace.io.source import Source, SourceView, Span
from headrace.table import Column, Table


class KeptChunks(SourceView):
    """Reads through to its parent, except for the chunks that it was told to keep."""

    def __init__(self, parent: Source) -> None:
        super().__init__(parent)
        self.is_columnar = parent.is_columnar
        self.release()

    def keep(self, rows: range, chunks: Sequence[Chunk], device: torch.device) -> None:
        self._place = (rows, device)
        self._columns: dict[Chunk, dict[str, Column]] = {chunk: {} for chunk in chunks}

    def chunks(self, rows: range, device: torch.device) -> list[Chunk] | None:
        return list(self._columns) if self._columns and self._place == (rows, device) else None

    def release(self) -> None:
        """Call it between passes only: a kept tensor may be in use on another thread's stream."""
        self.keep(range(0), [], torch.device("cpu"))

    def read(self, spans: Sequence[Span], names: Sequence[str], device: torch.device) -> Table:
        kept = self._columns.get(tuple(spans)) if device == self._place[1] else None
        if kept is None:
            return self.parent.read(spans, names, device)
        if missing := [name for name in names if name not in kept]:
            kept |= self.parent.read(spans, missing, device).columns
        return Table({name: kept[name] for name in names}, sum(span.rows for span in spans), device)
