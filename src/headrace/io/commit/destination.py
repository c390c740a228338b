"""What the folder of a dataset may hold, and which of its files may be replaced."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from headrace.errors import HeadraceError
from headrace.io.commit.folders import already_exists, holds_foreign_file
from headrace.io.files import InputFile
from headrace.io.parquet.footer import FooterReader
from headrace.io.remote import AnyPath, RemotePath, snapshot
from headrace.runtime.threads import on_all_cores, spread

MARKER = "UNFINISHED.parquet"
"""It is not Parquet, so other readers fail on the folder too instead of taking it for whole."""

STAGING = ".headrace-draft"
JOB_RECORD = "_job.json"
"""In the staging folder of a job whose parts are too costly to be discarded unasked."""

_PART = re.compile(r"part-[0-9]+\.parquet")


class Destination:
    """The folder that a dataset is written to, and what the caller allows to be done to it.

    With `resume`, it is left to a JobCommitter to say whether what the folder holds is the same job's.
    """

    def __init__(
        self, folder: AnyPath, overwrite: bool, inputs: Sequence[AnyPath] = (), *, resume: bool = False
    ) -> None:
        self.folder, self.overwrite, self.resume = folder.resolve(), overwrite, resume
        self._ours: set[InputFile] = set()
        with self.write_errors():
            inside = f"{self.folder}/"
            if inputs and folder.is_dir() and any(str(file.resolve()).startswith(inside) for file in inputs):
                raise HeadraceError(
                    f"{folder} already exists and holds this dataset's own input. Choose another folder."
                )

    def part_name(self, number: int, count: int) -> str:
        return f"part-{number:0{max(5, len(str(count)))}}.parquet"

    @contextmanager
    def write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise HeadraceError(
                f"Could not write {self.folder}: {error.strerror or error}. "
                "Mend that, and run the same write again."
            ) from error

    def check(self) -> None:
        """Refuse now what the write would refuse, before any slow work."""
        with self.write_errors():
            self.replaced()
            is_in_the_way = (
                not (self.overwrite or self.resume) and (self.folder / STAGING / JOB_RECORD).exists()
            )
        if is_in_the_way:
            raise HeadraceError(
                f"{self.folder} holds predictions that are unfinished. Unless their job is still running, go "
                "on with it with resume=True (--resume), or discard them with overwrite=True (--overwrite)."
            )

    def replaced(self) -> list[AnyPath]:
        """The files and folders of an earlier output, each folder after its files. Refuses all else."""
        if not (folder := snapshot(self.folder)).is_dir():
            if folder.exists():
                raise HeadraceError(f"{self.folder} is a file. Give the name of a new folder.")
            return []
        entries = {entry.name: entry for entry in folder.iterdir() if entry.name != STAGING}
        is_unfinished = entries.pop(MARKER, None) is not None
        if entries and not (self.overwrite or self.resume or is_unfinished):
            raise already_exists(self.folder)
        if isinstance(folder, RemotePath) and any(map(_is_key_folder, entries.values())):
            folder.list_tree()
        found = [path for name in sorted(entries) for path in _with_key_folders(entries[name])]
        (on_all_cores if isinstance(folder, RemotePath) else spread)(self._check_ours, found)
        return found

    def _check_ours(self, path: AnyPath) -> None:
        if not _is_key_folder(path) and not _is_part(path, self._ours):
            raise holds_foreign_file(path.parent, path.name)


def _with_key_folders(path: AnyPath) -> Iterator[AnyPath]:
    if _is_key_folder(path):
        for entry in path.iterdir():
            yield from _with_key_folders(entry)
    yield path


def _is_key_folder(path: AnyPath) -> bool:
    return "=" in path.name and path.is_dir() and not path.is_symlink()


def _is_part(path: AnyPath, known: set[InputFile]) -> bool:
    if not _PART.fullmatch(path.name):
        return False
    try:
        file = InputFile.at(path, as_listed=True)
        if file not in known and FooterReader().open(file).layout.is_ours:
            known.add(file)
    except HeadraceError:
        return False
    return file in known
