"""Local files that are read in ranges, and that must not change while they are in use."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from headrace.errors import HeadraceError


@dataclass(frozen=True)
class InputFile:
    """A file as it was when its dataset was made."""

    path: Path
    size: int
    modified_ns: int

    @classmethod
    def at(cls, path: Path) -> Self:
        try:
            status = path.stat()
        except OSError as error:
            raise _unreadable(path, error) from error
        return cls(path.absolute(), status.st_size, status.st_mtime_ns)

    def __str__(self) -> str:
        return str(self.path)

    def check_unchanged(self) -> None:
        if InputFile.at(self.path) != self:
            raise self._changed()

    @contextmanager
    def open(self) -> Iterator[int]:
        """A descriptor for `read_into`."""
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                status = os.fstat(descriptor)
                if (status.st_size, status.st_mtime_ns) != (self.size, self.modified_ns):
                    raise self._changed()
                yield descriptor
            finally:
                os.close(descriptor)
        except OSError as error:
            raise _unreadable(self.path, error) from error

    def read_into(self, descriptor: int, offset: int, target: NDArray[np.uint8]) -> None:
        """Fill `target` from `offset` on, without holding the GIL."""
        done = 0
        while done < len(target):
            count = os.preadv(descriptor, [target[done:].data], offset + done)
            if count == 0:
                raise self._changed()
            done += count

    def read(self, offset: int, length: int) -> NDArray[np.uint8]:
        """Up to `length` bytes from `offset` on."""
        target = np.empty(max(0, min(length, self.size - offset)), np.uint8)
        with self.open() as descriptor:
            self.read_into(descriptor, offset, target)
        return target

    def _changed(self) -> HeadraceError:
        return HeadraceError(f"{self.path} changed after its Dataset was made. Make the Dataset again.")


def _unreadable(path: Path, error: OSError) -> HeadraceError:
    return HeadraceError(f"Could not read {path}: {error.strerror or error}.")
