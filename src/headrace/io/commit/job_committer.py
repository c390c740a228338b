"""The draft of a job that may run for days, so that its parts are too dear to lose.

A plain draft reuses what it can and discards the rest in silence. This one discards nothing unless it is
told to, says why it cannot go on, and keeps its parts through a restart, a failure and a broken commit.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from headrace.errors import HeadraceError
from headrace.io.commit.committer import OutputCommitter
from headrace.io.commit.destination import JOB_RECORD, MARKER, Destination
from headrace.io.commit.staging import FORMAT_VERSION, PartFile, StagingFolder, flush
from headrace.io.files import InputFile
from headrace.io.fingerprint import UNKNOWN
from headrace.io.parquet.footer import FooterReader
from headrace.io.remote import AnyPath, move
from headrace.schema import Schema

Identity = Mapping[str, str | None]
"""A digest of each thing that the output depends on, by its name in messages. None where there is none."""

_STAMP = "job"
_START_AFRESH = "start afresh with overwrite=True (--overwrite) in place of resume"


def stamped(schema: Schema, identity: Identity) -> Schema:
    """The last column carries the identity into the footers, by which a job knows its finished output."""
    *others, last = schema
    return Schema([*others, last.with_properties({_STAMP: _stamp_of(identity)})])


def _stamp_of(identity: Identity) -> str:
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:16]


class JobCommitter(OutputCommitter):
    """To resume, it takes over the parts of an earlier attempt that had the same `identity`.

    If that attempt left nothing to do, it `is_finished` on entry.
    """

    def __init__(self, destination: Destination, identity: Identity) -> None:
        super().__init__(destination, UNKNOWN)
        self._identity, self.is_finished = dict(identity), False

    def _take_over_staging(self) -> None:
        saved = self._saved() if self._destination.resume else None
        is_under_way = (self._folder / MARKER).exists() or (saved and not saved["publishing"])
        if self._destination.resume and not is_under_way and (files := self._destination.replaced()):
            if self._is_own(files[0]):
                self._clear_staging()
                self.is_finished = self._is_committed = True
                return
            if not self._destination.overwrite:
                raise HeadraceError(
                    f"Cannot resume {self._folder}: it holds a finished output, but not that of this input, "
                    f"workflow, model and options. Choose another folder, or {_START_AFRESH}."
                )
            saved = None
        if saved:
            self._check_same(saved["identity"])
            self.staging = StagingFolder(self.staging.folder, saved["prefix"])
            self._take_back([PartFile(*part) for part in saved["publishing"]])
            self.reused = self.staging.manifests()
        self._save([])
        self._clear_staging(self.reused, [JOB_RECORD])

    def _publish(self, parts: Sequence[PartFile]) -> None:
        # The receipts outlast the marker, so that no moment has neither them nor a whole output.
        self._save(parts)
        self._move_into_place(parts)
        flush(self._folder)
        self._unmark()
        self._clear_staging()

    def _keep_finished_parts(self) -> None:
        """Nothing is cleared from among parts that are kept, since other ranks may still be writing."""
        if not self._claim.is_held():
            super()._keep_finished_parts()
        elif not self.staging.manifests() and not (self._saved() or {}).get("publishing"):
            self._discard()

    def _is_own(self, file: AnyPath) -> bool:
        columns = FooterReader().open(InputFile.at(file)).layout.described or Schema()
        stamps = [column.properties.get(_STAMP) for column in columns]
        return None not in self._identity.values() and _stamp_of(self._identity) in stamps

    def _saved(self) -> dict[str, Any] | None:
        file = self.staging.folder / JOB_RECORD
        try:
            saved: dict[str, Any] = json.loads(file.read_bytes())
            is_known = saved["format"] == FORMAT_VERSION
        except FileNotFoundError:
            return None
        except (ValueError, LookupError, TypeError):
            is_known = False
        if not is_known:
            raise HeadraceError(
                f"{file} is damaged, or from a newer Headrace. Restore it, or {_START_AFRESH}."
            )
        return saved

    def _save(self, publishing: Sequence[PartFile]) -> None:
        saved = {"format": FORMAT_VERSION, "identity": self._identity, "prefix": self.staging.prefix}
        new = self.staging.folder / "_new_record"
        new.write_bytes(json.dumps(saved | {"publishing": publishing}).encode())
        flush(new)
        move(new, self.staging.folder / JOB_RECORD)

    def _check_same(self, earlier: Identity) -> None:
        if unknown := [name for name, digest in self._identity.items() if digest is None]:
            raise HeadraceError(
                f"Cannot resume {self._folder}: there is no telling whether {unknown[0]} changed. "
                f"Save that to files first, and {_START_AFRESH}."
            )
        if changed := [name for name, digest in self._identity.items() if digest != earlier.get(name)]:
            raise HeadraceError(
                f"Cannot resume {self._folder}: {' and '.join(changed)} changed since it was begun. "
                f"Give it the same as before, or {_START_AFRESH}."
            )

    def _take_back(self, publishing: Sequence[PartFile]) -> None:
        """Undo a commit that was cut short."""
        for number, part in enumerate(publishing):
            if (published := self._place_of(publishing, number)).exists():
                move(published, self.staging.folder / part.name)
