"""The steps by which every output folder is published: lock, sweep, stage, commit, unlock."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self, TypeVar

from headrace.errors import HeadraceError
from headrace.io.commit.lock import Lease, Lock
from headrace.io.remote import AnyPath, remove_files
from headrace.runtime.threads import on_all_cores

Item = TypeVar("Item")

_BATCH_FILES = 1000


class Committer(ABC):
    """The one writer of a folder, for the length of a `with` block.

    The block stages files and then calls its subclass's `commit`. If it ends without a commit, the
    folder keeps its earlier output. A killed writer cannot tidy up, so each writer begins by doing so.
    """

    def __init__(self, folder: AnyPath) -> None:
        self._folder = folder
        self._lock: Lock | Lease | None = None
        self._is_committed, self._process = False, os.getpid()

    def __enter__(self) -> Self:
        try:
            self._lock = self._acquire()
            self._begin()
        except BaseException:
            self._leave()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        if os.getpid() != self._process:
            return  # A forked child leaves the lock and the staged files to its parent.
        try:
            if not self._is_committed:
                # The error that ended the write matters more than one in tidying up after it.
                with suppress(OSError, HeadraceError):
                    self._abort()
        finally:
            self._leave()

    @abstractmethod
    def _acquire(self) -> Lock | Lease:
        """Refuse a folder that must not be written, and otherwise lock it."""

    @abstractmethod
    def _begin(self) -> None:
        """Reuse or sweep what earlier writers left, and make the place for staged files."""

    @abstractmethod
    def _abort(self) -> None:
        """Remove the staged files that no later writer could use."""

    def _leave(self) -> None:
        if self._lock is not None:
            with suppress(OSError):
                self._lock.release()

    def _holds_lock(self) -> bool:
        return self._lock is not None and self._lock.is_held()

    def _each(self, change: Callable[[Item], object], items: Sequence[Item]) -> None:
        """Make changes for as long as the lock is held. On a store they are made side by side."""

        def checked(item: Item) -> None:
            if not (self._lock and self._lock.is_fresh()):
                self._check_lock()
            change(item)

        if isinstance(self._folder, Path):
            for item in items:
                checked(item)
        else:
            on_all_cores(checked, items)

    def _remove(self, files: Sequence[AnyPath]) -> None:
        self._each(remove_files, [files[at : at + _BATCH_FILES] for at in range(0, len(files), _BATCH_FILES)])

    def _check_lock(self) -> None:
        if not self._holds_lock():
            raise HeadraceError(
                f"Another process took over {self._folder} while this one was stalled. "
                "Let it finish, or choose another folder."
            )


class StagedCommitter(Committer):
    """The committer of a workflow, a model or an export: fill the local folder `staging`, and `commit`.

    Errors name the folder as `shown`. A second writer of the same folder waits for the first.
    """

    staging: Path

    def __init__(self, folder: AnyPath, shown: object) -> None:
        super().__init__(folder)
        self._shown = shown

    @abstractmethod
    def commit(self) -> None:
        """Put the staged files in the place of the folder's own."""

    def __enter__(self) -> Self:
        with write_errors(self._shown):
            return super().__enter__()

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        if isinstance(error := exception[1], OSError):
            with write_errors(self._shown):
                raise error


@contextmanager
def write_errors(folder: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HeadraceError(f"Could not write {folder}: {error.strerror or error}.") from error
