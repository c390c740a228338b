"""Where parts wait for the commit. Any process may add to it, and none changes what another has added."""

import json
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from headrace.errors import HeadraceError
from headrace.formats.remote import AnyPath, size_of
from headrace.runtime.folders import flush_to_disk

FORMAT_VERSION = 1


class Part(NamedTuple):
    """A finished file on the shelf, and the folder of the output that it belongs in."""

    name: str
    folder: str
    size: int


class Receipt(NamedTuple):
    """The rows from `start` to `stop` are in `parts`, each once."""

    start: int
    stop: int
    parts: list[Part]


@dataclass(frozen=True)
class Shelf:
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

    def add(self, receipt: Receipt) -> None:
        saved = {"format": FORMAT_VERSION, **receipt._asdict()}
        (self.folder / self._name_of(receipt)).write_bytes(json.dumps(saved).encode())

    def add_durably(self, receipt: Receipt) -> None:
        """`add` for parts that must outlast a loss of power."""
        for part in receipt.parts:
            flush(self.folder / part.name)
        self.add(receipt)
        flush(self.folder / self._name_of(receipt))
        flush(self.folder)

    def remove(self, receipt: Receipt) -> None:
        for name in self.names_of(receipt):
            (self.folder / name).unlink(missing_ok=True)

    def receipts(self) -> list[Receipt]:
        """Those whose parts are all there, in row order and without overlap. Of two, the longer wins."""
        found = []
        for file in self.folder.iterdir():
            if file.name.startswith(self.prefix) and file.suffix == ".json":
                # A crash may have cut the receipt short, or come after some of its parts were moved.
                with suppress(FileNotFoundError, ValueError):
                    saved = json.loads(file.read_bytes())
                    parts = [Part(*part) for part in saved["parts"]]
                    if all(size_of(self.folder / part.name) == part.size for part in parts):
                        found.append(Receipt(saved["start"], saved["stop"], parts))
        chosen: list[Receipt] = []
        for receipt in sorted(found, key=lambda each: (each.start, -each.stop)):
            if not chosen or receipt.start >= chosen[-1].stop:
                chosen.append(receipt)
        return chosen

    def names_of(self, receipt: Receipt) -> list[str]:
        return [self._name_of(receipt), *(part.name for part in receipt.parts)]

    def _name_of(self, receipt: Receipt) -> str:
        return f"{self.prefix}-rows-{receipt.start}-{receipt.stop}.json"


def flush(path: AnyPath) -> None:
    """Wait until a file, or a folder's list of files, is on the disk. An object store needs no telling."""
    if isinstance(path, Path):
        flush_to_disk(path)
