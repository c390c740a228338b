"""Folders that are replaced in one step, and read as one version. `store_folders` has those behind a URL.

    model/                      the current version
    .model.headrace-lock        held by the one writer
    .model.unfinished-1a2b3c4d  the next version, while it is staged
    .model.replaced-1a2b3c4d    the current version, between two renames, where no exchange is possible
    .model.removed-1a2b3c4d     an old version, while it is deleted

>>> import tempfile
>>> with tempfile.TemporaryDirectory() as parent:
...     path = Path(parent, "model")
...     with FolderCommitter(path, overwrite=True, is_ours=lambda entry: True) as committer:
...         _ = (committer.staging / "name.txt").write_text("first")
...         committer.commit()
...     read_whole(path, lambda folder: (folder / "name.txt").read_text())
'first'
"""

import ctypes
import errno
import fcntl
import logging
import os
import re
import shutil
import stat
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from headrace.errors import HeadraceError
from headrace.io.commit.committer import StagedCommitter
from headrace.io.commit.lock import POLL_SECONDS, Lease, Lock, wait_for_lock
from headrace.io.commit.store_folders import (
    HIDDEN,
    StoreFolderCommitter,
    check_store_writable,
    downloaded,
    read_one_version,
    version_in,
)
from headrace.io.remote import AnyPath, Location, RemotePath, located, snapshot

Result = TypeVar("Result")
IsOurs = Callable[[AnyPath], bool]
"""Says whether an entry of an existing folder is one that this kind of output holds."""

_log = logging.getLogger(__name__)

_AT_FDCWD, _EXCHANGE = -100, 2  # Linux's RENAME_EXCHANGE and macOS's RENAME_SWAP are both 2.
_OPTIMISTIC_READS = 2
_MAX_WAIT_FOR_READERS = 60.0


class FolderCommitter(StagedCommitter):
    """Writes a local folder, which is staged beside `path`."""

    def __init__(self, path: str | os.PathLike[str], *, overwrite: bool, is_ours: IsOurs) -> None:
        self._path, self._overwrite, self._is_ours = path, overwrite, is_ours
        self._target = _local(path)
        super().__init__(self._target, path)

    def commit(self) -> None:
        """When it returns, the new version would outlast a loss of power."""
        for entry in (*self.staging.rglob("*"), self.staging):
            flush(entry)
        self._check()
        with _readers_finished(self._target):
            self._check_lock()
            self._swap()
        for parent in self._changed_parents:
            with suppress(PermissionError):  # A folder may allow writing but not listing.
                flush(parent)
        self._sweep()
        self._is_committed = True

    def _acquire(self) -> Lock | Lease:
        self._check()
        parents = self._target.parents
        self._changed_parents = parents[: 1 + sum(not parent.exists() for parent in parents)]
        self._target.parent.mkdir(parents=True, exist_ok=True)
        return wait_for_lock(self._target.with_name(f".{self._target.name}.headrace-lock"), self._target)

    def _begin(self) -> None:
        self._sweep()
        self._check()
        self.staging = _hidden_beside(self._target, "unfinished")
        self.staging.mkdir()

    def _abort(self) -> None:
        if self._holds_lock():
            self._sweep()

    def _swap(self) -> None:
        if self._target.exists():
            if _exchange(self.staging, self._target):
                return
            self._target.rename(_hidden_beside(self._target, "replaced"))
        self.staging.rename(self._target)

    def _sweep(self) -> None:
        """Put back a version that was moved aside and never replaced, and delete all other leftovers."""
        if (current := current_folder(self._target)) != self._target:
            current.rename(self._target)
        leftovers = _leftovers(self._target, "unfinished|replaced|removed")
        if leftovers and self._target.exists():
            flush(self._target.parent)  # Their writer may have been killed before its rename was flushed.
        for leftover in leftovers:
            remove_folder(leftover, named_after=self._target)

    def _check(self) -> None:
        check_output(self._path, overwrite=self._overwrite, is_ours=self._is_ours)


def folder_committer(path: Location, *, overwrite: bool, is_ours: IsOurs) -> StagedCommitter:
    if isinstance(path := located(path), RemotePath):
        return StoreFolderCommitter(path, partial(check_output, path, overwrite=overwrite, is_ours=is_ours))
    return FolderCommitter(path, overwrite=overwrite, is_ours=is_ours)


def read_whole(
    path: Location, read: Callable[[Path], Result], is_wanted: Callable[[str], object] = bool
) -> Result:
    """What `read` makes of one version of the folder. It is called again if a save overlapped it.

    Nothing is written, so the folder may be read-only. `read` must deal with a folder that does not exist.
    Behind a URL it gets a local copy of the entries whose names are wanted.
    """
    if isinstance(path := located(path), RemotePath):
        with downloaded(path, is_wanted) as copy:
            return read(copy)
    _local(path)
    folder, result = _read_consistently(wanted := Path(path).expanduser(), read)
    if folder != wanted:
        _log.warning("A save into %s has not finished, so the version before it was read: %s", path, folder)
    return result


def read_in_place(path: Location, read: Callable[[AnyPath], Result]) -> Result:
    """`read_whole` without a local copy, for a reader that needs little of the folder."""
    path = located(path)
    return read_one_version(path, read) if isinstance(path, RemotePath) else read_whole(path, read)


def _read_consistently(path: Path, read: Callable[[Path], Result]) -> tuple[Path, Result]:
    attempts = 0
    while True:
        folder, attempts = current_folder(path), attempts + 1
        with ExitStack() as stack:
            with suppress(OSError):
                # While it is open, no new folder can get its inode number.
                descriptor = stack.enter_context(_opened(folder))
                if attempts > _OPTIMISTIC_READS:
                    # Saves come faster than this can read, so make the next one wait.
                    _lock_until_exit(stack, descriptor, fcntl.LOCK_SH)
            before = folder_stamp(folder)
            try:
                result = read(version_in(folder))  # It may be a copy or a mount of one on a store.
            except Exception:
                if folder_stamp(folder) == before and current_folder(path) == folder:
                    raise
            else:
                if folder_stamp(folder) == before:
                    return folder, result
                del result  # Two versions of a model may not fit in memory.


def current_folder(path: Path) -> Path:
    """`path`, or where it is while it, or a folder above it, has been moved aside to be replaced."""
    if path.exists():
        return path
    whole = path.resolve()
    if (parent := current_folder(whole.parent)) != whole.parent:
        return parent / whole.name
    moved = [(stamp[-1], each) for each in _leftovers(whole, "replaced") if (stamp := folder_stamp(each))]
    return max(moved)[1] if moved and not path.exists() else path


def folder_stamp(folder: Path) -> tuple[int, int, int] | None:
    """Differs between any two folders that were at this path in turn. None if there is none."""
    try:
        status = folder.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino, status.st_ctime_ns


def check_output(path: Location, *, overwrite: bool, is_ours: IsOurs) -> None:
    """Refuse a path that writing would harm."""

    def check(folder: AnyPath) -> None:
        if not (folder := snapshot(folder)).exists():
            return
        if not folder.is_dir():
            raise HeadraceError(f"{path} is a file. Give the name of a new folder.")
        if folder == Path.cwd():
            raise HeadraceError(f"{path} is the working directory. Give the name of a new folder.")
        entries = sorted((entry for entry in folder.iterdir() if entry.name != HIDDEN), key=str)
        if entries and not overwrite:
            raise already_exists(path)
        if foreign := next((entry for entry in entries if not is_ours(entry)), None):
            raise holds_foreign_file(path if folder == target else folder, foreign.name)

    if isinstance(target := resolved(path := located(path)), RemotePath):
        read_one_version(target, check)
    else:
        _read_consistently(target, check)


def check_writable(path: Location) -> AnyPath:
    """Refuse a folder that could not be made or written in, and return it resolved."""
    if isinstance(target := resolved(path), RemotePath):
        check_store_writable(target)
        return target
    nearest = next(folder for folder in (target, *target.parents) if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise HeadraceError(f"Cannot write {path}: {nearest} is not a writable folder. Choose another place.")
    return target


def resolved(path: Location) -> AnyPath:
    """The one name that a folder has, however it was spelt."""
    return path if isinstance(path := located(path), RemotePath) else _local(path)


def beside(folder: AnyPath, name: str) -> AnyPath:
    """The place for something that goes with a folder and outlasts its replacement.

    On a store that is inside it, since the right to write may end at the folder, which may be a bucket.
    """
    return folder.with_name(name) if isinstance(folder, Path) else folder / HIDDEN / name


def already_exists(path: object) -> HeadraceError:
    return HeadraceError(
        f"{path} already exists. Choose another folder, or replace it with overwrite=True (--overwrite)."
    )


def holds_foreign_file(path: object, name: str) -> HeadraceError:
    return HeadraceError(
        f"{path} holds {name}, which is not part of an earlier output of this kind, "
        "so it is not overwritten. Choose another folder, or remove it yourself."
    )


def remove_folder(folder: Path, *, named_after: Path | None = None) -> None:
    """Delete a folder, which first loses its name so that half of it is never taken for the whole."""
    # NFS cannot remove a file that a process still maps. A later sweep will.
    with suppress(OSError):
        hidden = folder.rename(_hidden_beside(named_after or folder, "removed"))
        for inner, _, _ in os.walk(hidden):
            if not os.access(inner, os.W_OK):  # Nothing can be deleted from a read-only folder.
                Path(inner).chmod(stat.S_IRWXU)
        shutil.rmtree(hidden)


def flush(path: AnyPath) -> None:
    """Make a file's bytes, or a folder's names, outlast a loss of power. An object store needs no telling."""
    if isinstance(path, Path):
        with _opened(path) as descriptor:
            try:
                os.fsync(descriptor)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some mounts have no way to.
                    raise


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _readers_finished(folder: Path) -> Iterator[None]:
    """Give readers that keep losing the race time to finish. No read is wrong without this, only repeated."""
    with ExitStack() as stack:
        with suppress(OSError):
            descriptor = stack.enter_context(_opened(folder))
            deadline = time.monotonic() + _MAX_WAIT_FOR_READERS
            while time.monotonic() < deadline:
                with suppress(BlockingIOError):
                    _lock_until_exit(stack, descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(POLL_SECONDS)
        yield


def _lock_until_exit(stack: ExitStack, descriptor: int, operation: int) -> None:
    fcntl.flock(descriptor, operation)
    # Closing is not enough, if the process has forked since.
    stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two names at once, if the system can. Python has no call for it, and NFS cannot."""
    library, names = ctypes.CDLL(None), (os.fsencode(first), os.fsencode(second))
    if sys.platform == "darwin":
        return bool(library.renamex_np(*names, _EXCHANGE) == 0)
    renameat2 = getattr(library, "renameat2", None)
    return renameat2 is not None and renameat2(_AT_FDCWD, names[0], _AT_FDCWD, names[1], _EXCHANGE) == 0


def _local(path: str | os.PathLike[str]) -> Path:
    """The resolved path. It refuses one at which no folder could be."""
    assert "://" not in str(path), "folder_committer takes URLs"
    target = Path(os.path.realpath(Path(path).expanduser()))
    try:
        target.stat()
    except OSError as error:
        if error.errno in (errno.ELOOP, errno.ENAMETOOLONG, errno.EACCES):
            raise HeadraceError(f"Cannot open {path}: {error.strerror}. Give another path.") from error
    return target


def _hidden_beside(target: Path, state: str) -> Path:
    return target.with_name(f".{target.name}.{state}-{uuid.uuid4().hex[:8]}")


def _leftovers(target: Path, states: str) -> list[Path]:
    pattern = re.compile(rf"\.{re.escape(target.name)}\.({states})-[0-9a-f]{{8}}")
    try:
        return [entry for entry in target.parent.iterdir() if pattern.fullmatch(entry.name)]
    except OSError:
        return []
