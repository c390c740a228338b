"""Private folders for spill files, under the system's temporary directory.

A folder's owner holds a lock on it, which the system drops however the process ends. So a folder whose
lock can be taken was left by a killed process.
"""

import errno
import fcntl
import os
import shutil
import socket
import tempfile
import uuid
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from headrace.errors import HeadraceError


class Scratch:
    """The folder goes when `remove` is called, when this object is dropped, or at exit.

    A copy made by pickling uses the folder, and never removes it.
    """

    def __init__(self) -> None:
        root = Path(os.environ.get("TMPDIR") or tempfile.gettempdir()).absolute()
        # A lock on a folder is not seen by other machines that mount it.
        prefix = f"headrace-spill-{socket.gethostname()}."
        for folder in root.glob(f"{prefix}{'?' * 8}"):
            _remove_if_abandoned(folder)
        with spill_errors(root):
            self.path, lock = _locked_folder(root, prefix)
        self._remove = weakref.finalize(self, _remove, self.path, lock, os.getpid())

    def __getstate__(self) -> dict[str, Any]:
        return {"path": self.path, "_remove": None}

    def new_file(self) -> Path:
        return self.path / uuid.uuid4().hex

    def remove(self) -> None:
        if self._remove is not None:
            self._remove()

    @contextmanager
    def removed_on_error(self) -> Iterator[None]:
        """A traceback that someone keeps would otherwise keep the folder too."""
        try:
            yield
        except BaseException:
            self.remove()
            raise


@contextmanager
def spill_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise MemoryError from error
        cause = os.strerror(error.errno) if error.errno else str(error)
        raise HeadraceError(
            f"The data does not fit the memory budget, and its spill files in {folder} failed: {cause}. "
            "Set TMPDIR to a folder on a disk with room for twice the decoded data, or raise memory_limit."
        ) from error


def _locked_folder(root: Path, prefix: str) -> tuple[Path, int]:
    while True:
        folder = Path(tempfile.mkdtemp(prefix=prefix, dir=root))
        # Until it is locked, another process may take it for abandoned.
        with suppress(FileNotFoundError):
            lock = os.open(folder, os.O_RDONLY)
            fcntl.flock(lock, fcntl.LOCK_EX)
            if folder.exists():
                return folder, lock
            os.close(lock)


def _remove_if_abandoned(folder: Path) -> None:
    with suppress(OSError):
        lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            if os.fstat(lock).st_uid == os.getuid():
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
        finally:
            os.close(lock)


def _remove(folder: Path, lock: int, owner: int) -> None:
    if os.getpid() == owner:  # A forked child inherits the finaliser.
        shutil.rmtree(folder, ignore_errors=True)
    os.close(lock)
