"""The committer of a job that may run for days, so that its parts are too costly to lose.

An OutputCommitter reuses what it can and discards the rest in silence. This one discards nothing unless it
is told to, says why it cannot go on, and keeps its parts through a restart, a failure and a broken commit.
"""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from headrace.errors import HeadraceError
from headrace.io.commit.destination import JOB_RECORD, MARKER, Destination
from headrace.io.commit.folders import flush
from headrace.io.commit.output_committer import OutputCommitter
from headrace.io.commit.records import check_type, parse_record, reading, record_bytes
from headrace.io.commit.staging import FORMAT_VERSION, PartFile, StagingFolder, checked_prefix
from headrace.io.files import InputFile
from headrace.io.fingerprint import UNKNOWN, Fingerprint, changes, to_json
from headrace.io.parquet.footer import FooterReader
from headrace.io.remote import AnyPath, move
from headrace.schema import Schema

_STAMP = "job"
_START_AFRESH = "start afresh with overwrite=True (--overwrite) in place of resume"


class Identity(NamedTuple):
    """What a job's output depends on.

    `fingerprint` has an entry for each thing, which is None if it cannot be known. `digests` say the same in
    the short form of version 1, which old records hold and the stamp in a finished output is made from.
    `in_version_1` gives the identity as the first release found it, which takes many requests on a store.
    """

    fingerprint: Fingerprint
    digests: Mapping[str, str | None]
    in_version_1: Callable[[], "Identity"] | None = None


def stamped(schema: Schema, identity: Identity) -> Schema:
    """The last column carries the identity into the footers, by which a job knows its finished output."""
    *others, last = schema
    return Schema([*others, last.with_properties({_STAMP: _stamp_of(identity)})])


def _stamp_of(identity: Identity) -> str:
    return hashlib.sha256(json.dumps(identity.digests, sort_keys=True).encode()).hexdigest()[:16]


class JobCommitter(OutputCommitter):
    """Writes a dataset of predictions, and can resume an earlier attempt that had the same `identity`.

    If that attempt left nothing to do, it `is_finished` on entry.
    """

    def __init__(self, destination: Destination, identity: Identity) -> None:
        super().__init__(destination, UNKNOWN)
        self._identity, self.is_finished = identity, False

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
            self._check_same(saved)
            self.staging = StagingFolder(self.staging.folder, saved["prefix"])
            self._take_back(saved["publishing"])
            self.reused = self.staging.manifests()
        self._save([])
        self._clear_staging(self.reused, [JOB_RECORD])

    def _publish(self, parts: Sequence[PartFile]) -> None:
        # The manifests outlast the marker, so that no moment has neither them nor a whole output.
        self._save(parts)
        self._move_into_place(parts)
        flush(self._folder)
        self._unmark()
        self._clear_staging()

    def _abort(self) -> None:
        """Nothing is cleared from among parts that are kept, since other ranks may still be writing."""
        if not self._holds_lock():
            super()._abort()
        elif not self.staging.manifests() and not (self._saved() or {}).get("publishing"):
            self._discard()

    def _is_own(self, file: AnyPath) -> bool:
        columns = FooterReader().open(InputFile.at(file)).layout.described or Schema()
        stamps = [column.properties.get(_STAMP) for column in columns]
        return None not in self._identity.digests.values() and any(
            _stamp_of(identity) in stamps for identity in self._identities()
        )

    def _identities(self) -> Iterator[Identity]:
        yield self._identity
        if self._identity.in_version_1:
            yield self._identity.in_version_1()

    def _saved(self) -> dict[str, Any] | None:
        file = self.staging.folder / JOB_RECORD
        try:
            data = file.read_bytes()
        except FileNotFoundError:
            return None
        with reading(file, f"Restore it, or {_START_AFRESH}."):
            saved = parse_record(data, file, FORMAT_VERSION)
            check_type(saved["identity"], dict[str, str | None], "identity")
            check_type(saved.get("fingerprint", {}), dict[str, Any], "fingerprint")
            staging = StagingFolder(self.staging.folder, checked_prefix(saved["prefix"]))
            return saved | {"publishing": staging.checked_parts(saved["publishing"])}

    def _save(self, publishing: Sequence[PartFile]) -> None:
        record = {
            "format": FORMAT_VERSION,
            "identity": self._identity.digests,
            "fingerprint": to_json(self._identity.fingerprint),
            "prefix": self.staging.prefix,
            "publishing": publishing,
        }
        new = self.staging.folder / "_new_record"
        new.write_bytes(record_bytes(record))
        flush(new)
        move(new, self.staging.folder / JOB_RECORD)

    def _check_same(self, saved: Mapping[str, Any]) -> None:
        if unknown := [name for name, fact in self._identity.fingerprint.items() if fact is None]:
            raise HeadraceError(
                f"Cannot resume {self._folder}: there is no telling whether the {unknown[0]} changed. "
                f"Save that to files first, and {_START_AFRESH}."
            )
        for fingerprint, digests, _ in self._identities():
            details = ""
            if "fingerprint" in saved:
                found = changes(saved["fingerprint"], fingerprint)
                changed = list(dict.fromkeys(f"the {change.path[0]}" for change in found))
                details = "".join(
                    f" Its {each.path[-1]} {each.text}." for each in found if not each.is_digest
                )
            else:
                changed = [name for name, digest in digests.items() if digest != saved["identity"].get(name)]
            if "the input" not in changed:
                break
        if changed:
            raise HeadraceError(
                f"Cannot resume {self._folder}: {' and '.join(changed)} changed since it was begun, by its "
                f"{JOB_RECORD}.{details} Give it the same as before, or {_START_AFRESH}."
            )

    def _take_back(self, publishing: Sequence[PartFile]) -> None:
        """Undo a commit that was cut short."""
        for number, part in enumerate(publishing):
            if (published := self._place_of(publishing, number)).exists():
                move(published, self.staging.folder / part.name)
