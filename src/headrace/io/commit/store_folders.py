"""Folders behind a URL, which are replaced as a whole and read as one version, although nothing is renamed.

    model/config.json, ...              the files, just as in a local folder
    model/.headrace/version.json        names the latest save, and says whether it is still staged
    model/.headrace/version-1a2b3c4d/   that save's files, until all of them have been copied into place
    model/.headrace/lock                held by the one writer

A save takes effect when the record names it. Readers then take the staged files, which never change, until
the record says that they are in place. A reader that finds the same record before and after has one version.
"""

import logging
import os
import re
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import TypedDict, TypeVar

from headrace.errors import HeadraceError
from headrace.io.commit.committer import StagedCommitter, write_errors
from headrace.io.commit.lock import Lease, Lock, wait_for_lock
from headrace.io.commit.records import check_type, parse_record, reading, record_bytes
from headrace.io.files import unreadable
from headrace.io.remote import AnyPath, RemotePath, entries_of, files_below, remove_tree, size_of, snapshot
from headrace.runtime.scratch import Scratch
from headrace.runtime.threads import on_all_cores

Result = TypeVar("Result")

_log = logging.getLogger(__name__)

FORMAT_VERSION = 1
HIDDEN = ".headrace"

_RECORD, _LOCK = "version.json", "lock"
_VERSION = re.compile("version-[0-9a-f]{16}")
_ATTEMPTS_BEFORE_NOTICE = 5


class _Record(TypedDict):
    """`removes` are the files of the version before that this one lacks."""

    version: str
    is_staged: bool
    removes: list[str]


class StoreFolderCommitter(StagedCommitter):
    """Writes a folder behind a URL. `check` refuses one that must not be replaced."""

    def __init__(self, folder: RemotePath, check: Callable[[], object]) -> None:
        super().__init__(folder, folder)
        self._target, self._hidden, self._check = folder, folder / HIDDEN, check
        self._scratch: Scratch | None = None
        self._may_be_named = False

    def commit(self) -> None:
        version, names = f"version-{uuid.uuid4().hex[:16]}", list(files_below(self.staging))

        def upload(name: str) -> None:
            (staged := self._hidden / version / name).parent.mkdir(parents=True, exist_ok=True)
            staged.upload(self.staging / name)

        self._each(upload, names)
        self._check()
        removes = sorted(_files_of(self._target).keys() - names)
        record = _Record(version=version, is_staged=True, removes=removes)
        self._may_be_named = True
        self._write(record)
        self._put_in_place(record)
        self._is_committed = True
        with suppress(OSError):  # The save is done, and the next one sweeps too.
            self._sweep()

    def _acquire(self) -> Lock | Lease:
        self._check()
        self._hidden.mkdir(parents=True, exist_ok=True)
        return wait_for_lock(self._hidden / _LOCK, self._target)

    def _begin(self) -> None:
        if (record := _record_in(self._target)) and record["is_staged"]:
            self._put_in_place(record)
        self._sweep()
        self._check()
        self._scratch = Scratch()
        self.staging = self._scratch.path

    def _abort(self) -> None:
        if not self._may_be_named:  # A record whose request failed may still arrive.
            self._sweep()

    def _leave(self) -> None:
        if self._scratch is not None:
            self._scratch.remove()
        super()._leave()

    def _put_in_place(self, record: _Record) -> None:
        staged = files_below(self._hidden / record["version"])

        def copy(name: str) -> None:
            (self._target / name).parent.mkdir(parents=True, exist_ok=True)
            (self._hidden / record["version"] / name).copy_to(self._target / name, size_of(staged[name]))

        self._each(copy, list(staged))
        placed = _files_of(self._target)
        for name, file in staged.items():
            # Azure may still be copying when it answers.
            if name not in placed or size_of(placed[name]) != size_of(file):
                raise OSError(f"the store has not finished copying {name}")
        self._remove([placed[name] for name in record["removes"] if name in placed])
        self._write(_Record(version=record["version"], is_staged=False, removes=[]))

    def _write(self, record: _Record) -> None:
        self._check_lock()
        (self._hidden / _RECORD).write_bytes(record_bytes({"format": FORMAT_VERSION, **record}))

    def _sweep(self) -> None:
        """Delete the staged versions that no reader is sent to."""
        versions = [entry for entry in entries_of(self._hidden) if _VERSION.fullmatch(entry.name)]
        # Listed first, so that none can be of a writer that took over.
        if versions and self._holds_lock():
            current = _look_up(self._target)[1]
            for version in versions:
                if version != current:
                    remove_tree(version)


def version_in(folder: Path) -> Path:
    """Where a local folder's files are: in it, unless it shows a store's save that has not finished."""
    with suppress(OSError):
        return Path(str(_look_up(folder)[1]))
    return folder


def read_one_version(folder: RemotePath, read: Callable[[AnyPath], Result]) -> Result:
    """What `read` makes of one version, where it lies. It is called again if a save overlapped it."""
    try:
        seen = _look_up(folder)
        for attempt in count(1):
            before = seen
            try:
                result = read(seen[1])
            except Exception:
                if (seen := _look_up(folder)) == before:
                    raise
            else:
                if (seen := _look_up(folder)) == before:
                    break
                del result  # Two versions of a model may not fit in memory.
            if attempt == _ATTEMPTS_BEFORE_NOTICE:
                _log.warning("%s is saved again faster than it can be read. Still trying.", folder)
    except OSError as error:
        raise unreadable(folder, error) from error
    return result


@contextmanager
def downloaded(folder: RemotePath, is_wanted: Callable[[str], object]) -> Iterator[Path]:
    """A temporary copy of one version's wanted entries. An error that names the copy names the URL instead.

    Files that are mapped into memory outlast it.
    """
    scratch = Scratch()
    copy = scratch.path / "copy"

    def download(name: str, file: AnyPath) -> None:
        assert isinstance(file, RemotePath)
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        file.download(copy / name)
        os.utime(copy / name, (0, 0))  # Every rank's copy is then the same.

    def download_all(version: AnyPath) -> None:
        remove_tree(copy)
        if entries_of(version := snapshot(version)):
            copy.mkdir()
        on_all_cores(lambda named: download(*named), list(_files_of(version, is_wanted).items()))

    try:
        read_one_version(folder, download_all)
        yield copy
    except HeadraceError as error:
        error.args = (str(error).replace(str(copy), str(folder)),)
        raise
    finally:
        scratch.remove()


def check_store_writable(folder: RemotePath) -> None:
    """Only trying tells whether the bucket exists and the credentials allow a write."""
    probe = folder / HIDDEN / f"probe-{uuid.uuid4().hex}"
    with write_errors(folder):
        probe.parent.mkdir(parents=True, exist_ok=True)
        probe.write_bytes(b"")
        probe.unlink()


def _files_of(folder: AnyPath, is_wanted: Callable[[str], object] = bool) -> dict[str, AnyPath]:
    """The files at any depth below the wanted entries, by name."""
    found: dict[str, AnyPath] = {}
    for entry in entries_of(folder):
        if entry.name != HIDDEN and is_wanted(entry.name):
            below = files_below(entry) if entry.is_dir() else {"": entry}
            found |= {f"{entry.name}/{name}".rstrip("/"): file for name, file in below.items()}
    # A store allows any name, and these would lead out of a local copy.
    return {name: file for name, file in found.items() if ".." not in name.split("/")}


def _look_up(folder: AnyPath) -> tuple[_Record | None, AnyPath]:
    """The record that covers the folder, and where its files are. A model's covers its workflow."""
    if record := _record_in(folder):
        return record, folder / HIDDEN / record["version"] if record["is_staged"] else folder
    with suppress(PermissionError):
        record = _record_in(folder.parent) if folder.parent.name else None
    if record and record["is_staged"]:
        return record, folder.parent / HIDDEN / record["version"] / folder.name
    return record, folder


def _record_in(folder: AnyPath) -> _Record | None:
    file = folder / HIDDEN / _RECORD
    data = None
    with suppress(FileNotFoundError, NotADirectoryError):
        data = file.read_bytes()
    if data is None:
        return None
    with reading(file, "Restore it, or remove it to use the folder as it lies."):
        saved = parse_record(data, file, FORMAT_VERSION)
        check_type(saved, _Record, "the record")
        if not _VERSION.fullmatch(saved["version"]):
            raise ValueError("it does not name a version")
        return _Record(version=saved["version"], is_staged=saved["is_staged"], removes=saved["removes"])
