"""All that a dataset's values depend on, so that a rerun can tell whether it would write the same.

`Source.fingerprint` says only which rows there are, and survives a copy of the files. This is stricter.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass

import pyarrow as pa

Step = str | Callable[[], str | None] | None
"""A description, or a function that makes one when it is needed. None where there can be none."""

_BATCH_ROWS = 1 << 17


@dataclass(frozen=True)
class Lineage:
    steps: tuple[Step, ...]

    def then(self, step: Step) -> Lineage:
        return Lineage((*self.steps, step))

    def digest(self) -> str | None:
        """None if some step cannot be described, as a model or a user's function cannot."""
        if None in self.steps:
            return None
        described = []
        for step in reversed(self.steps):
            described.append(step() if callable(step) else step)
            if described[-1] is None:
                return None
        return hashlib.sha256(repr(described).encode()).hexdigest()


UNKNOWN = Lineage((None,))


def table_digest(table: pa.Table) -> str:
    """Covers the types, the metadata, and every value."""
    sink = _HashingFile()
    with pa.ipc.new_stream(sink, table.schema) as stream:
        stream.write_table(table, _BATCH_ROWS)
    return sink.hash.hexdigest()


class _HashingFile:
    closed = False

    def __init__(self) -> None:
        self.hash = hashlib.sha256()
        self.write = self.hash.update
