"""The staging folder, where a dataset's parts wait for the commit.

Any process may add to it, and none changes what another has added.
"""

import logging
import re
import uuid
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from headrace.errors import HeadraceError
from headrace.io.commit.folders import flush
from headrace.io.commit.records import check_type, checksum_of, parse_record, reading, record_bytes
from headrace.io.remote import AnyPath, size_of, snapshot

FORMAT_VERSION = 1

_log = logging.getLogger(__name__)


class PartFile(NamedTuple):
    """A finished file in the staging folder, and the folder of the output that it belongs in."""

    name: str
    folder: str
    size: int


class Manifest(NamedTuple):
    """The record that the rows from `start` to `stop` are in `parts`, each once."""

    start: int
    stop: int
    parts: list[PartFile]


@dataclass(frozen=True)
class StagingFolder:
    """A folder of parts and their manifests.

    Files whose names begin with `prefix` were made from the same input in the same way.
    """

    folder: AnyPath
    prefix: str

    def check_visible(self) -> None:
        if not self.folder.is_dir():
            raise HeadraceError(
                f"A rank or worker cannot see {self.folder.parent}. Use a shared file system."
            )

    def new_name(self) -> str:
        return f"{self.prefix}-{uuid.uuid4().hex}"

    def add(self, manifest: Manifest) -> None:
        saved = {"format": FORMAT_VERSION, **manifest._asdict()}
        (self.folder / self._name_of(manifest)).write_bytes(record_bytes(saved))

    def add_durably(self, manifest: Manifest) -> None:
        """`add` for parts that must outlast a loss of power."""
        for part in manifest.parts:
            flush(self.folder / part.name)
        self.add(manifest)
        flush(self.folder / self._name_of(manifest))
        flush(self.folder)

    def remove(self, manifest: Manifest) -> None:
        for name in self.names_of(manifest):
            (self.folder / name).unlink(missing_ok=True)

    def manifests(self) -> list[Manifest]:
        """Those whose parts are all there, in row order and without overlap. Of two, the longer wins."""
        found, folder = [], snapshot(self.folder)
        for file in folder.iterdir():
            if file.name.startswith(self.prefix) and file.suffix == ".json":
                # A crash may have come after some of its parts were moved.
                with suppress(FileNotFoundError):
                    if (manifest := self._read(file)) is None:
                        continue
                    if all(size_of(folder / part.name) == part.size for part in manifest.parts):
                        found.append(manifest)
                    else:
                        _log.warning(
                            "A part is not of the size that %s states, so it is written again.", file
                        )
        chosen: list[Manifest] = []
        for manifest in sorted(found, key=lambda each: (each.start, -each.stop)):
            if not chosen or manifest.start >= chosen[-1].stop:
                chosen.append(manifest)
        return chosen

    def names_of(self, manifest: Manifest) -> list[str]:
        return [self._name_of(manifest), *(part.name for part in manifest.parts)]

    def _read(self, file: AnyPath) -> Manifest | None:
        """None if it is damaged, as it is when a crash cuts it short."""
        data = file.read_bytes()
        try:
            with reading(file, "Its rows are written again."):
                saved = parse_record(data, file, FORMAT_VERSION)
                check_type([saved["start"], saved["stop"]], list[int], "the rows")
                manifest = Manifest(saved["start"], saved["stop"], self.checked_parts(saved["parts"]))
                if self._name_of(manifest) != file.name:
                    raise ValueError("its rows are not those in its name")
                if not manifest.parts and checksum_of(saved) is None:
                    raise ValueError("it lists no parts")
        except HeadraceError as error:
            if data:  # An empty one is being written, or was about to be.
                _log.warning("%s", error)
            return None
        return manifest

    def checked_parts(self, saved: Any) -> list[PartFile]:
        """The parts that a record lists, if they are this folder's and belong inside the output."""
        check_type(saved, list[tuple[str, str, int]], "parts")
        parts = [PartFile(*part) for part in saved]
        for name, folder, _ in parts:
            is_hive_path = not folder or all("=" in key for key in folder.rstrip("/").split("/"))
            if not (re.fullmatch(rf"{self.prefix}-\w+", name) and is_hive_path):
                raise ValueError(f"{name!r} in {folder!r} is not a part of this output")
        return parts

    def _name_of(self, manifest: Manifest) -> str:
        return f"{self.prefix}-rows-{manifest.start}-{manifest.stop}.json"


def checked_prefix(saved: Any) -> str:
    if not isinstance(saved, str) or not re.fullmatch("_[0-9a-f]{12}", saved):
        raise ValueError(f"{saved!r} is not a prefix of parts")
    return saved
