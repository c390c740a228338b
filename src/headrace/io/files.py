"""Input files, local or remote, which are read in byte ranges and must not change while in use."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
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


@dataclass(frozen=True)
class InputFile(ABC):
    """A file as it was when its dataset was made. `version` is its time of change, or a store's tag."""

    path: AnyPath
    size: int
    version: int | str

    @staticmethod
    def at(path: AnyPath) -> InputFile:
        try:
            if isinstance(path, RemotePath):
                return _RemoteFile(path, *path.size_and_version())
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
        try:
            yield self._read_into
        except OSError as error:
            raise unreadable(self.path, error) from error
        finally:
            self.check_unchanged()

    @contextmanager
    def for_arrow(self) -> Iterator[Any]:
        with self.open(), without_secrets(), self.path.open("rb", _READ_AHEAD_BYTES) as stream:
            yield stream

    def _read_into(self, offset: int, target: NDArray[np.uint8]) -> None:
        data = self.path.read_bytes(offset, offset + len(target)) if len(target) else b""
        if len(data) != len(target):
            raise OSError(f"its server gave {len(data):,} bytes for a range of {len(target):,}")
        target[:] = np.frombuffer(data, np.uint8)


def unreadable(path: object, error: OSError) -> HeadraceError:
    return HeadraceError(f"Could not read {path}: {error.strerror or error}.")
