"""The Snapshot, which is one version of a Delta or Iceberg table, and what reading either log needs."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist
from numpy.typing import NDArray

from headrace.distributed import meeting
from headrace.errors import HeadraceError
from headrace.io.parquet.projection import Field
from headrace.io.remote import AnyPath, RemotePath, redacted
from headrace.schema import ColumnSchema, Schema

Version = int | str | date | None
"""A number, the name of an Iceberg branch or tag, or a time. None is the latest."""

Terms = Sequence[tuple[str, str, Any]]
"""Filters that a row must all meet, as (column, operator, value)."""

Rows = NDArray[np.int64]

_EPOCH, _MILLISECOND = datetime.fromtimestamp(0, UTC), timedelta(milliseconds=1)


class TableFile(NamedTuple):
    """A data file of a snapshot.

    `keys` are the values, as text, of the columns that no file holds. `constants` are those of columns that
    this file may lack. `entry` is what its format needs to know besides.
    """

    path: AnyPath
    keys: Mapping[str, str | None]
    constants: Mapping[str, Any]
    entry: Any


@dataclass(frozen=True, eq=False)
class Snapshot(ABC):
    """The columns and the files that a table had at one version."""

    root: AnyPath
    version: str
    """Such as "Delta version 3"."""
    fields: Sequence[Field]
    key_columns: Sequence[str]
    files: Mapping[str, TableFile]
    """By their paths within the table. One that lies elsewhere goes by its whole location."""

    @cached_property
    def schema(self) -> Schema:
        return Schema(ColumnSchema(field.name, field.dtype) for field in self.fields)

    @cached_property
    def stored_fields(self) -> list[Field]:
        return [field for field in self.fields if field.name not in self.key_columns]

    @abstractmethod
    def deleted_rows(self, files: Sequence[TableFile]) -> list[Rows]:
        """For each file, the numbers of its rows that no longer count, in order."""

    def may_match(self, files: Sequence[TableFile], terms: Terms) -> list[bool]:
        """For each file, False if it can hold no row that meets the terms. Its `keys` are not considered."""
        return [True] * len(files)

    def paths_from(self, start: str) -> list[str]:
        """The paths that begin with `start`."""
        low, high = (
            find(self._paths, start, key=lambda path: path[: len(start)])
            for find in (bisect_left, bisect_right)
        )
        return self._paths[low:high]

    @cached_property
    def _paths(self) -> list[str]:
        return sorted(self.files)


def number_in(version: Version) -> int | None:
    """
    >>> number_in(3), number_in("v3"), number_in("2024-05-01")
    (3, 3, None)
    """
    if isinstance(version, str) and re.fullmatch(r"v?-?[0-9]+", version):
        return int(version.removeprefix("v"))
    return int(version) if isinstance(version, Integral) and not isinstance(version, bool) else None


def milliseconds_in(version: Version) -> int | None:
    """Since 1970, if the version is a time. Without a zone it is in UTC."""
    with suppress(ValueError):
        if isinstance(version, str | date) and number_in(version) is None:
            time = datetime.fromisoformat(str(version))
            return (time.replace(tzinfo=time.tzinfo or UTC) - _EPOCH) // _MILLISECOND
    return None


def time_text(milliseconds: int) -> str:
    return (_EPOCH + milliseconds * _MILLISECOND).isoformat(timespec="milliseconds")


def first_ranks_choice(question: Sequence[object], own: str) -> str:
    """The answer of whichever rank asked first, since a writer may commit while the ranks open a table."""
    if meeting.can_meet():
        with suppress(dist.DistError):  # The process that held the store has ended.
            store = meeting.store_of_visit(list(map(str, question)))
            return str(store.compare_set("version", "", own).decode())
    return own


def on_same_store(location: str, root: AnyPath) -> AnyPath:
    """A file that a log names in full. It is read with the table's credentials, so from no other store."""
    from fsspec import get_filesystem_class

    scheme, rest = re.fullmatch(r"(?s)(?:([\w+]+):)?(.*)", location).groups("file")  # type: ignore[union-attr]
    if isinstance(root, Path):
        if scheme == "file":
            return Path(rest.removeprefix("//")).absolute()  # To pyiceberg, file://warehouse is relative.
    else:
        with suppress(ValueError, ImportError):
            if isinstance(root.system, get_filesystem_class(scheme)):
                return RemotePath(root.system, root.system._strip_protocol(location))
    raise unsupported(f"table {root}", f"a file on another kind of storage ({redacted(location)})")


def unsupported(
    table: str, feature: str, fix: str = "Export it as Parquet with the tool that wrote it"
) -> HeadraceError:
    return HeadraceError(f"The {table} uses {feature}, which Headrace does not read. {fix}.")


@contextmanager
def log_errors(table: str) -> Iterator[None]:
    """Both libraries raise errors of any class, bare Exceptions too."""
    try:
        yield
    except (HeadraceError, MemoryError):
        raise
    except Exception as error:
        raise HeadraceError(
            f"The log of the {table} cannot be read: {redacted(error).strip().rstrip('.')}. "
            "Restore it, or export the table as Parquet with the tool that wrote it."
        ) from error
