"""Input files, local or remote, which are read in byte ranges and must not change while in use."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.errors import HeadraceError
from headrace.io.remote import AnyPath, RemotePath, without_secrets
from headrace.runtime.scratch import Scratch

ReadInto = Callable[[int, NDArray[np.uint8]], None]
"""Fills an array with the bytes from an offset on."""

_READ_AHEAD_BYTES = 1 << 20
# A store sends about this much in the time that it takes to begin answering a request.
_MAX_GAP_BYTES = 1 << 20
_MAX_JOINED_BYTES = 32 << 20
_HEAD_BYTES, _MAX_KEPT_HEADS = 1 << 17, 1024

_heads: dict[InputFile, Callable[[], NDArray[np.uint8]]] = {}


@dataclass(frozen=True)
class InputFile(ABC):
    """A file as it was when its dataset was made. `version` is its time of change, or a store's tag."""

    path: AnyPath
    size: int
    version: int | str

    @staticmethod
    def at(path: AnyPath, *, as_listed: bool = False) -> InputFile:
        """The file as it is now or, to save a request, as the listing that gave `path` saw it."""
        try:
            if isinstance(path, RemotePath):
                return _RemoteFile(path, *path.size_and_version(as_listed=as_listed))
            status = path.stat()
        except OSError as error:
            raise unreadable(path, error) from error
        return _LocalFile(path.absolute(), status.st_size, status.st_mtime_ns)

    def __str__(self) -> str:
        return str(self.path)

    @property
    def original(self) -> InputFile:
        """The file that the user named."""
        return self

    def check_unchanged(self) -> None:
        if InputFile.at(self.path) != self:
            raise self._changed()

    @abstractmethod
    def open(self) -> AbstractContextManager[ReadInto]: ...

    @abstractmethod
    def for_arrow(self) -> AbstractContextManager[Any]:
        """What pyarrow's readers take."""

    def read(self, offset: int, length: int) -> NDArray[np.uint8]:
        """Up to `length` bytes from `offset` on."""
        target = np.empty(max(0, min(length, self.size - offset)), np.uint8)
        with self.open() as read_into:
            read_into(offset, target)
        return target

    def read_ranges(self, ranges: Sequence[tuple[int, NDArray[np.uint8]]]) -> None:
        """Fill each array with the bytes from its offset on."""
        with self.open() as read_into:
            for offset, target in ranges:
                read_into(offset, target)

    def peek(self, offset: int, length: int) -> NDArray[np.uint8]:
        """`read`, for bytes that only lead to a later read. It is left to that one to notice a change."""
        return self.read(offset, length)

    def _changed(self) -> HeadraceError:
        return HeadraceError(f"{self.path} changed after its Dataset was made. Make the Dataset again.")


class _LocalFile(InputFile):
    path: Path

    @contextmanager
    def open(self) -> Iterator[ReadInto]:
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                status = os.fstat(descriptor)
                if (status.st_size, status.st_mtime_ns) != (self.size, self.version):
                    raise self._changed()
                yield partial(self._read_into, descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise unreadable(self.path, error) from error

    def for_arrow(self) -> AbstractContextManager[Any]:
        self.check_unchanged()
        return nullcontext(self.path)

    def _read_into(self, descriptor: int, offset: int, target: NDArray[np.uint8]) -> None:
        done = 0
        while done < len(target):
            count = os.preadv(descriptor, [target[done:].data], offset + done)
            if count == 0:
                raise self._changed()
            done += count


@dataclass(frozen=True)
class LocalCopy(_LocalFile):
    """A scratch copy of an input file. It goes by the original's name, and keeps its scratch folder alive."""

    made_from: InputFile
    scratch: Scratch

    @property
    def original(self) -> InputFile:
        return self.made_from

    def __str__(self) -> str:
        return str(self.made_from)


class _RemoteFile(InputFile):
    """A file behind a URL. Each range is a request of its own, so its version is checked after the last."""

    path: RemotePath

    @contextmanager
    def open(self) -> Iterator[ReadInto]:
        is_kept = []

        def read_into(offset: int, target: NDArray[np.uint8]) -> None:
            head = _heads.get(self) if offset + len(target) <= _HEAD_BYTES else None
            is_kept.append(bool(head))
            target[:] = head()[offset:][: len(target)] if head else self._fetch(offset, len(target))

        try:
            yield read_into
        except OSError as error:
            raise unreadable(self.path, error) from error
        finally:
            if not (is_kept and all(is_kept)):
                self.check_unchanged()

    def head(self) -> NDArray[np.uint8]:
        with self.open():
            return self._fetch(0, min(self.size, _HEAD_BYTES))

    def check_unchanged(self) -> None:
        now = InputFile.at(self.path)
        # Some servers quote a tag in a header but not in a listing.
        if (now.size, str(now.version).strip('"')) != (self.size, str(self.version).strip('"')):
            raise self._changed()

    def read_ranges(self, ranges: Sequence[tuple[int, NDArray[np.uint8]]]) -> None:
        """Ranges that lie close together share a request."""
        runs: list[list[tuple[int, NDArray[np.uint8]]]] = []
        end = 0
        for offset, target in sorted(ranges, key=lambda each: each[0]):
            is_near = runs and offset - end <= _MAX_GAP_BYTES
            if not (is_near and offset + len(target) - runs[-1][0][0] <= _MAX_JOINED_BYTES):
                runs.append([])
            runs[-1].append((offset, target))
            end = max(end, offset + len(target))
        with self.open():
            for run in runs:
                start = run[0][0]
                data = self._fetch(start, max(offset + len(target) for offset, target in run) - start)
                for offset, target in run:
                    target[:] = data[offset - start :][: len(target)]

    def peek(self, offset: int, length: int) -> NDArray[np.uint8]:
        try:
            return self._fetch(offset, max(0, min(length, self.size - offset))).copy()
        except OSError as error:
            self.check_unchanged()
            raise unreadable(self.path, error) from error

    @contextmanager
    def for_arrow(self) -> Iterator[Any]:
        with self.open(), without_secrets(self.path), self.path.open("rb", _READ_AHEAD_BYTES) as stream:
            yield stream

    def _fetch(self, offset: int, length: int) -> NDArray[np.uint8]:
        data = self.path.read_bytes(offset, offset + length) if length else b""
        if len(data) != length:
            raise OSError(f"its server gave {len(data):,} bytes for a range of {length:,}")
        return np.frombuffer(data, np.uint8)


@contextmanager
def keeping_heads(files: Sequence[InputFile]) -> Iterator[None]:
    """For opening text, which looks at a file's first bytes many times. A store is asked for them once."""
    remote = [
        file for file in files[:_MAX_KEPT_HEADS] if isinstance(file, _RemoteFile) and file not in _heads
    ]
    _heads.update({file: cache(file.head) for file in remote})
    try:
        yield
    finally:
        for file in remote:
            _heads.pop(file, None)


def unreadable(path: object, error: OSError) -> HeadraceError:
    return HeadraceError(f"Could not read {path}: {error.strerror or error}.")
