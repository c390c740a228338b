"""What the rest of Headrace needs from any store of rows."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from headrace.schema import Schema
from headrace.table import Table


class Span(NamedTuple):
    """Rows `start` to `stop` of one segment."""

    segment: int
    start: int
    stop: int

    @property
    def rows(self) -> int:
        return self.stop - self.start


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
        """A digest that changes with the data, but not when the same files are moved or copied."""

    @property
    def num_rows(self) -> int:
        return sum(self.segment_rows)
