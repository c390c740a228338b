"""A dataset's source, opened late where that takes a pass over the data."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from headrace.execution.kept import KeptChunks
from headrace.formats.source import Source


class Origin:
    """`make` runs once, on first use. A view of `same_rows` shares the chunks that it keeps."""

    def __init__(self, make: Callable[[], Source], same_rows: Origin | None = None) -> None:
        self._source: Source | Callable[[], Source] = make
        self._same_rows = same_rows

    @staticmethod
    def of(source: Source) -> Origin:
        origin = Origin(lambda: source)
        origin.open()
        return origin

    @property
    def is_open(self) -> bool:
        return isinstance(self._source, Source)

    def open(self) -> Source:
        if not isinstance(self._source, Source):
            # Letting go of `make` frees the earlier stages that only it could reach.
            self._source = self._source() if self._same_rows else KeptChunks(self._source())
        return self._source

    @property
    def kept(self) -> KeptChunks:
        source = self._same_rows.kept if self._same_rows else self.open()
        assert isinstance(source, KeptChunks)
        return source

    def viewed(self, view: Callable[[Source], Source]) -> Origin:
        """A cheap view with the same rows, which is open if this is."""
        origin = Origin(partial(_view, view, self), self)
        if self.is_open:
            origin.open()
        return origin


def _view(view: Callable[[Source], Source], origin: Origin) -> Source:
    return view(origin.open())
