"""One writer at a time for a folder. A lock ends with its process, however that ends."""

import errno
import fcntl
import logging
import math
import os
import threading
import time
import uuid
from contextlib import suppress
from itertools import count
from pathlib import Path

from headrace.errors import HeadraceError
from headrace.io.remote import AnyPath

_log = logging.getLogger(__name__)

POLL_SECONDS = 0.01
_SECONDS_BEFORE_NOTICE = 5.0
_RENEWAL_SECONDS = 5.0
_RENEWALS_MISSED, _LOOKS_PER_RENEWAL = 4, 20
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class BusyError(HeadraceError):
    """Another writer holds the lock."""


class Lock:
    """The kernel's lock on an empty file."""

    def __init__(self, file: Path, folder: AnyPath) -> None:
        self._file, self._stream = file, file.open("ab")
        try:
            fcntl.flock(self._stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # A writer that has just finished may have removed the file that was opened.
            if not os.path.samestat(os.fstat(self._stream.fileno()), file.stat()):
                raise FileNotFoundError
        except BaseException as error:
            self._stream.close()
            if isinstance(error, BlockingIOError | FileNotFoundError):
                raise _busy(folder) from None
            raise

    def is_held(self) -> bool:
        return True

    def is_fresh(self) -> bool:
        return True

    def release(self) -> None:
        with self._stream:
            self._file.unlink(missing_ok=True)


class Lease:
    """A lock for stores that have none: a file that its holder keeps rewriting. No clocks are compared."""

    def __init__(self, file: AnyPath, folder: AnyPath) -> None:
        self._file, self._token = file, uuid.uuid4().hex.encode()
        if seen := self._read():
            for _ in range(_RENEWALS_MISSED * _LOOKS_PER_RENEWAL):
                time.sleep(_RENEWAL_SECONDS / _LOOKS_PER_RENEWAL)
                if self._read() != seen:
                    raise _busy(folder)
        if seen is not None:
            file.unlink(missing_ok=True)
        self._written_at = time.time()
        try:
            if isinstance(file, Path):
                with file.open("xb") as created:
                    created.write(self._token)
            else:
                file.create(self._token)
        except FileExistsError:
            raise _busy(folder) from None
        self._released, self._rewriting = threading.Event(), threading.RLock()
        self._renewing = threading.Thread(target=self._renew, name="headrace-lease", daemon=True)
        self._renewing.start()

    def is_held(self) -> bool:
        # The lock keeps this from reading a renewal that is half written.
        with self._rewriting:
            return (self._read() or b"").startswith(self._token)

    def is_fresh(self) -> bool:
        """Whether it was renewed so lately that no other writer can have found it lapsed. It asks nothing."""
        return 0 <= time.time() - self._written_at < _RENEWAL_SECONDS * _RENEWALS_MISSED / 2

    def release(self) -> None:
        self._released.set()
        self._renewing.join()
        if self.is_held():
            self._file.unlink()

    def _renew(self) -> None:
        for renewal in count():
            if self._released.wait(_RENEWAL_SECONDS):
                return
            with suppress(OSError), self._rewriting:
                began = time.time()
                if self.is_held():
                    self._file.write_bytes(b"%s %d" % (self._token, renewal))
                    self._written_at = began

    def _read(self) -> bytes | None:
        try:
            return self._file.read_bytes()
        except FileNotFoundError:
            return None


def lock_folder(file: AnyPath, folder: AnyPath) -> Lock | Lease:
    """The right to write `folder`, which is kept in `file`."""
    if isinstance(file, Path):
        try:
            return Lock(file, folder)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
    return Lease(file, folder)


def wait_for_lock(file: AnyPath, folder: AnyPath) -> Lock | Lease:
    """`lock_folder`, once the writer that has the lock has finished or died."""
    notice_at = time.monotonic() + _SECONDS_BEFORE_NOTICE
    while True:
        with suppress(BusyError):
            return lock_folder(file, folder)
        if time.monotonic() > notice_at:
            notice_at = math.inf
            _log.warning("Waiting for another writer of %s to finish.", folder)
        time.sleep(POLL_SECONDS)


def _busy(folder: AnyPath) -> BusyError:
    return BusyError(f"Another process is writing {folder}. Wait for it, or choose another folder.")
