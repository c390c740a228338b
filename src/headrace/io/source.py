"""The Source interface, through which Headrace reads rows from files, frames and other sources."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch

from headrace.runtime.setting import Setting
from headrace.schema import Schema
from headrace.table import Table

SAMPLES_EVERY_FILE = ContextVar("samples_every_file", default=False)

_FRAME_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")


def frame_indexes(schema: Schema) -> frozenset[str]:
    """The columns in which pandas or Dask saved an unnamed index.

    They are known by name, because other tools drop pandas' metadata and keep the column.
    """
    return frozenset(filter(_FRAME_INDEX.fullmatch, schema.names))


def sampling_every_file() -> Setting[bool]:
    """A context in which large files on a store have the fingerprints of local copies, at 18 requests each.

    They had those in the first release. It is worth trying when a saved fingerprint does not match.
    """
    return Setting(SAMPLES_EVERY_FILE, True)


class Span(NamedTuple):
    """Rows `start` to `stop` of one segment."""

    segment: int
    start: int
    stop: int

    @property
    def rows(self) -> int:
        return self.stop - self.start

    def split(self, count: int) -> list["Span"]:
        """`count` pieces of nearly equal length."""
        bounds = [self.start + self.rows * piece // count for piece in range(count + 1)]
        return [Span(self.segment, start, stop) for start, stop in pairwise(bounds)]


@dataclass(frozen=True)
class ReadPath:
    """Who decodes a column: "gpu" or "cpu" for Headrace's kernels, or "pyarrow", with the reason."""

    decoder: str
    reason: str = ""


class Source(ABC):
    """Rows in a fixed order, in segments that can be read on their own, such as row groups.

    All methods may be called from several threads at once.
    """

    schema: Schema
    segment_rows: Sequence[int]
    """The rows of each segment. No segment is empty."""
    is_columnar = False
    """Whether reading its columns a few at a time costs no more than reading them together."""
    hidden: frozenset[str] = frozenset()
    """The columns that only number a frame's rows. A Dataset has them only if they are asked for by name."""

    @abstractmethod
    def read(self, spans: Sequence[Span], names: Sequence[str], device: torch.device) -> Table:
        """The rows of one or more spans, in order, as one table on the current stream of `device`."""

    @abstractmethod
    def decoded_bytes(self, spans: Sequence[Span], names: Sequence[str]) -> list[int]:
        """About how much memory each span takes once it is read, from metadata if possible."""

    @abstractmethod
    def read_paths(self, names: Sequence[str], device: torch.device) -> dict[str, ReadPath]:
        """How `read` decodes each column."""

    @abstractmethod
    def fingerprint(self) -> str:
        """A digest that changes with the data, but not when the same files are moved or copied.

        That of a large file on a store also changes with the store's version of it.
        """

    @property
    def num_rows(self) -> int:
        return sum(self.segment_rows)

    def spans(self, rows: range) -> list[Span]:
        """The spans that hold a range of rows."""
        bounds = pairwise(accumulate(self.segment_rows, initial=0))
        return [
            Span(segment, max(rows.start, first) - first, min(rows.stop, last) - first)
            for segment, (first, last) in enumerate(bounds)
            if max(rows.start, first) < min(rows.stop, last)
        ]


class SourceView(Source):
    """A source that answers from another one. Subclasses override what they change."""

    def __init__(self, parent: Source) -> None:
        self.parent, self.schema, self.segment_rows = parent, parent.schema, parent.segment_rows

    def read(self, spans: Sequence[Span], names: Sequence[str], device: torch.device) -> Table:
        return self.parent.read(spans, names, device)

    def decoded_bytes(self, spans: Sequence[Span], names: Sequence[str]) -> list[int]:
        return self.parent.decoded_bytes(spans, names)

    def read_paths(self, names: Sequence[str], device: torch.device) -> dict[str, ReadPath]:
        return self.parent.read_paths(names, device)

    def fingerprint(self) -> str:
        return self.parent.fingerprint()
