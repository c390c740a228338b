"""Private folders for spill files, under the system's temporary directory.

A folder's owner holds a lock on it, which the system drops however the process ends. So a folder whose
lock can be taken was left by a killed process.
"""

from __future__ import annotations

import errno
import fcntl
import os
import shutil
import socket
import stat
import tempfile
import time
import uuid
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from headrace.errors import HeadraceError

_LOCK_TRIES, _SECONDS_BETWEEN_TRIES = 100, 0.005

_owned: weakref.WeakValueDictionary[Path, Scratch] = weakref.WeakValueDictionary()


class Scratch:
    """A temporary folder, which goes when `remove` is called, when this object is dropped, or at exit.

    In another process, a copy made by pickling uses the folder, and never removes it. Such a process can
    make a folder `within` it, and `hand_over` that to the owner.
    """

    path: Path

    def __init__(self, within: Scratch | None = None) -> None:
        root = within.path if within else Path(os.environ.get("TMPDIR") or tempfile.gettempdir()).absolute()
        prefix = _prefix()
        for folder in () if within else root.glob(f"{prefix}{'?' * 8}"):
            _remove_if_abandoned(folder)
        with spill_errors(root):
            self.path, self._lock = _locked_folder(root, prefix)
        self.within = within
        self._remove: weakref.finalize[Any, Any] | None
        self._remove = weakref.finalize(self, _remove, self.path, self._lock, os.getpid())
        _owned[self.path] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _found, (self.path, self.within)

    def hand_over(self) -> None:
        """It then lasts as long as the folder that it is within."""
        if self._remove is not None and self._remove.detach():
            os.close(self._lock)

    def check_visible(self, what: str, worker: str) -> None:
        if not self.path.is_dir():
            raise HeadraceError(
                f"{what} through {self.path.parent}, which the worker {worker} cannot see. "
                "Set the client's TMPDIR to a shared file system."
            )

    def new_file(self) -> Path:
        return self.path / uuid.uuid4().hex

    @contextmanager
    def shared_file(self, name: str) -> Iterator[tuple[Path, bool]]:
        """A path in this folder, and whether its file is whole. If it is not, write it within the block.

        This user's processes on this machine get links to one file for one `name`, so only the first writes
        it, and the others wait. A file is whole once it is read-only.
        """
        path = self.new_file().with_suffix(f".{name}")
        with spill_errors(self.path), _locked(self.path.parent):
            siblings = self.path.parent.glob(f"{_prefix()}{'?' * 8}/*.{name}")
            is_first = not any(_link_if_own(file, path) for file in siblings)
            lock = os.open(path, os.O_RDONLY | os.O_CREAT, 0o600)
            if is_first:
                fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            if is_first:
                yield path, False
                path.chmod(stat.S_IRUSR)
                return
            fcntl.flock(lock, fcntl.LOCK_SH)
            if os.fstat(lock).st_mode & stat.S_IWUSR:  # Its writer failed.
                path.unlink()
                yield self.new_file(), False
            else:
                yield path, True
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # A forked child would keep it locked.
            os.close(lock)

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


def free_disk_bytes() -> int:
    """The room for spill files, which is 0 if none can be made."""
    try:
        scratch = Scratch()
        return shutil.disk_usage(scratch.path).free
    except (OSError, HeadraceError):
        return 0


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


def _prefix() -> str:
    # A lock on a folder is not seen by other machines that mount it.
    return f"headrace-spill-{socket.gethostname()}."


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Another program may hold the temporary directory's lock, and going without it only repeats work."""
    lock = os.open(folder, os.O_RDONLY)
    try:
        for _ in range(_LOCK_TRIES):
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(_SECONDS_BETWEEN_TRIES)
        yield
    finally:
        fcntl.flock(lock, fcntl.LOCK_UN)
        os.close(lock)


def _link_if_own(file: Path, link: Path) -> bool:
    with suppress(OSError):
        if file.parent.lstat().st_uid == os.getuid():
            os.link(file, link)
            return True
    return False


def _found(path: Path, within: Scratch | None) -> Scratch:
    """What comes back to the owner is the owner's object, and so keeps the folder."""
    if (scratch := _owned.get(path)) is None:
        scratch = object.__new__(Scratch)
        scratch.path, scratch.within, scratch._remove = path, within, None
    return scratch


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
