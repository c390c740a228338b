"""The committer of datasets, which uses only steps that a disk and an object store both have.

    out/UNFINISHED.parquet   the marker, there whenever `out` holds no whole output
    out/.headrace-draft/     the staging folder: the lock, the record of what is being written, and the parts

An earlier output stays whole and readable until the commit, which sets the marker, swaps the files, and
removes the marker. So a crash at any point leaves the old output, the new one, or the marker.
"""

import threading
import uuid
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from headrace.errors import HeadraceError
from headrace.io.commit.committer import Committer
from headrace.io.commit.destination import MARKER, STAGING, Destination
from headrace.io.commit.lock import Lease, Lock, lock_folder
from headrace.io.commit.records import parse_record, reading, record_bytes
from headrace.io.commit.staging import FORMAT_VERSION, Manifest, PartFile, StagingFolder, checked_prefix
from headrace.io.fingerprint import Lineage
from headrace.io.remote import AnyPath, RemotePath, move

# A digest of large vocabularies takes longer than a short write, which has little to reuse anyway.
_SECONDS_BEFORE_RECORD = 2.0
_LOCK, _RECORD, _ABANDONED = "_claim", "_record.json", "_abandoned"
_MARKER_TEXT = b"Headrace has not finished writing this folder. Run the write again, or delete the folder.\n"


class OutputCommitter(Committer):
    """Writes a dataset: add parts to `staging`, and `commit` makes them the folder's files.

    `reused` is what an earlier attempt at the same output finished. A second writer is refused.
    """

    def __init__(self, destination: Destination, lineage: Lineage) -> None:
        super().__init__(destination.folder)
        self._destination = destination
        self._lineage = lineage.then(_this_boot) if isinstance(self._folder, Path) else lineage
        self.staging = StagingFolder(self._folder / STAGING, f"_{uuid.uuid4().hex[:12]}")
        self.reused: list[Manifest] = []
        self._timer = threading.Timer(_SECONDS_BEFORE_RECORD, self._record_in_background)
        self._recording = threading.Lock()
        self._wants_record = True

    def commit(self, parts: Sequence[PartFile]) -> None:
        """Make `parts`, in this order, the folder's only files."""
        self._stop_recording()
        self._check_lock()
        old = self._destination.replaced()
        self._mark()
        self._remove([path for path in old if "=" not in path.name])
        for path in old:
            if "=" in path.name:
                path.rmdir()
        self._publish(parts)
        self._is_committed = True

    def _acquire(self) -> Lock | Lease:
        self._destination.check()
        self._is_new_folder = not self._folder.is_dir()
        self.staging.folder.mkdir(parents=True, exist_ok=True)
        return lock_folder(self.staging.folder / _LOCK, self._folder)

    def _begin(self) -> None:
        self._take_over_staging()
        # Another writer may have finished just before the lock was taken.
        if not self._destination.replaced():
            self._mark()
        self._timer.start()

    def _publish(self, parts: Sequence[PartFile]) -> None:
        self._move_into_place(parts)
        self._clear_staging()
        self._unmark()

    def _move_into_place(self, parts: Sequence[PartFile]) -> None:
        def publish(number: int) -> None:
            (self._folder / parts[number].folder).mkdir(parents=True, exist_ok=True)
            staged, place = self.staging.folder / parts[number].name, self._place_of(parts, number)
            if isinstance(staged, RemotePath) and isinstance(place, RemotePath):
                # The originals go when the staging folder is cleared, in batches.
                staged.copy_to(place, parts[number].size)
            else:
                move(staged, place)

        self._each(publish, range(len(parts)))

    def _place_of(self, parts: Sequence[PartFile], number: int) -> AnyPath:
        return self._folder / parts[number].folder / self._destination.part_name(number, len(parts))

    def _take_over_staging(self) -> None:
        file = self.staging.folder / _RECORD
        # Without a sound record the parts are simply written again.
        with suppress(HeadraceError), reading(file, ""):
            saved = parse_record(file.read_bytes(), file, FORMAT_VERSION)
            if saved["digest"] == self._lineage.digest():
                self.staging = StagingFolder(self.staging.folder, checked_prefix(saved["prefix"]))
                self.reused, self._wants_record = self.staging.manifests(), False
        self._clear_staging(self.reused, [] if self._wants_record else [_RECORD])

    def _record(self) -> None:
        """Say what the staged parts were made from. Without that they are not reused."""
        with suppress(OSError, HeadraceError):
            if self._wants_record and (digest := self._lineage.digest()):
                saved = {"format": FORMAT_VERSION, "digest": digest, "prefix": self.staging.prefix}
                with self._recording:
                    if self._wants_record and self._holds_lock():
                        (self.staging.folder / _RECORD).write_bytes(record_bytes(saved))
                        self._wants_record = False

    def _record_in_background(self) -> None:
        try:
            self._record()
        except RuntimeError:
            # A digest that outlives its write can start no threads once the program is ending.
            if self._wants_record:
                raise

    def _stop_recording(self) -> None:
        self._timer.cancel()
        if self._timer.is_alive():
            self._timer.join(0.01)  # One that is making a long digest ends alone, and writes nothing.
        with self._recording:
            self._wants_record = False

    def _abort(self) -> None:
        """Keep the finished parts, for the next attempt."""
        if not self._holds_lock():
            if not (self.staging.folder / _LOCK).exists():
                # The writer that took over has finished, and these parts would lie in its output.
                for file in self.staging.folder.iterdir():
                    if file.name.startswith(self.staging.prefix):
                        file.unlink()
            return
        finished = [] if (self.staging.folder / _ABANDONED).exists() else self.staging.manifests()
        # Clearing comes first, because a full disk has no room for the record.
        self._clear_staging(finished, [_RECORD])
        if finished:
            self._record()
        self._stop_recording()
        if not (finished and (self.staging.folder / _RECORD).exists()):
            self._discard()

    def _discard(self) -> None:
        self._clear_staging()
        if {entry.name for entry in self._folder.iterdir()} <= {MARKER, STAGING}:
            (self._folder / MARKER).unlink(missing_ok=True)

    def _leave(self) -> None:
        self._stop_recording()
        if self._lock is None:
            return
        super()._leave()
        with suppress(OSError):  # A folder that is not empty stays.
            self.staging.folder.rmdir()
            if self._is_new_folder and not self._is_committed:
                self._folder.rmdir()

    def _mark(self) -> None:
        if isinstance(self._folder, RemotePath):
            (self._folder / MARKER).write_bytes(_MARKER_TEXT)
            return
        # Half a marker, from a full disk, would cost the old output for nothing.
        (self.staging.folder / "_marker").write_bytes(_MARKER_TEXT)
        move(self.staging.folder / "_marker", self._folder / MARKER)

    def _unmark(self) -> None:
        self._check_lock()
        (self._folder / MARKER).unlink()

    def _clear_staging(self, manifests: Sequence[Manifest] = (), others: Collection[str] = ()) -> None:
        kept = {
            _LOCK,
            *others,
            *(name for manifest in manifests for name in self.staging.names_of(manifest)),
        }
        self._remove([file for file in self.staging.folder.iterdir() if file.name not in kept])


def abandon(staging: StagingFolder) -> None:
    """Tell the committer, from any process, that a rerun would fail alike and so no part is worth keeping."""
    with suppress(OSError):
        (staging.folder / _ABANDONED).write_bytes(b"")


def _this_boot() -> str:
    """Parts are not flushed to a disk, so those from before the machine last started may have holes."""
    boot_id = Path("/proc/sys/kernel/random/boot_id")
    return boot_id.read_text() if boot_id.exists() else str(psutil.boot_time())
