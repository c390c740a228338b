"""Where parts wait for the commit. Any process may add to it, and none changes what another has added."""

import json
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from headrace.errors import HeadraceError
from headrace.io.commit.folders import flush_to_disk
from headrace.io.remote import AnyPath, size_of

FORMAT_VERSION = 1


class PartFile(NamedTuple):
    """A finished file on the shelf, and the folder of the output that it belongs in."""

    name: str
    folder: str
    size: int


class Manifest(NamedTuple):
    """The rows from `start` to `stop` are in `parts`, each once."""

    start: int
    stop: int
    parts: list[PartFile]


@dataclass(frozen=True)
class StagingFolder:
    """Files whose names begin with `prefix` were made from the same input in the same way."""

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
        (self.folder / self._name_of(manifest)).write_bytes(json.dumps(saved).encode())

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
        found = []
        for file in self.folder.iterdir():
            if file.name.startswith(self.prefix) and file.suffix == ".json":
                # A crash may have cut the receipt short, or come after some of its parts were moved.
                with suppress(FileNotFoundError, ValueError):
                    saved = json.loads(file.read_bytes())
                    parts = [PartFile(*part) for part in saved["parts"]]
                    if all(size_of(self.folder / part.name) == part.size for part in parts):
                        found.append(Manifest(saved["start"], saved["stop"], parts))
        chosen: list[Manifest] = []
        for manifest in sorted(found, key=lambda each: (each.start, -each.stop)):
            if not chosen or manifest.start >= chosen[-1].stop:
                chosen.append(manifest)
        return chosen

    def names_of(self, manifest: Manifest) -> list[str]:
        return [self._name_of(manifest), *(part.name for part in manifest.parts)]

    def _name_of(self, manifest: Manifest) -> str:
        return f"{self.prefix}-rows-{manifest.start}-{manifest.stop}.json"


def flush(path: AnyPath) -> None:
    """Wait until a file, or a folder's list of files, is on the disk. An object store needs no telling."""
    if isinstance(path, Path):
        flush_to_disk(path)
