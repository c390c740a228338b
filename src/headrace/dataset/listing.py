"""Lists the data files that a path, a glob or a URL stands for."""

import glob
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from headrace.dataset.hive import FolderKeys, keys_in
from headrace.errors import HeadraceError
from headrace.io.commit.destination import MARKER
from headrace.io.files import unreadable
from headrace.io.remote import AnyPath, StorageOptions, as_path

# Spark and Merlin leave such files beside the data.
_SIDE_FILE = re.compile(r"[._].*|schema\.pbtxt")


class Listed(NamedTuple):
    """A data file, and the keys of its hive folders below the named folder or the start of the glob."""

    path: AnyPath
    keys: FolderKeys


def list_files(entries: Sequence[str], storage_options: StorageOptions) -> list[Listed]:
    listed: list[Listed] = []
    checked: set[AnyPath] = set()
    for entry in entries:
        path = as_path(entry, storage_options)
        try:
            if path.parent not in checked:
                checked.add(path.parent)
                _refuse_unfinished(path.parent)
            files, depth = _files_at(entry, path)
        except OSError as error:
            raise unreadable(entry, error) from error
        if not files:
            raise HeadraceError(f"There are no data files at {entry}. Check the path.")
        listed += [Listed(file, keys_in(file.parts[depth:-1])) for file in files]
    return listed


def _files_at(entry: str, path: AnyPath) -> tuple[list[AnyPath], int]:
    """The files, and how many of the parts of their paths were given."""
    if path.is_file():
        return [path], len(path.parts)
    if path.is_dir():
        return list(_files_under(path)), len(path.parts)
    if wild := [depth for depth, part in enumerate(path.parts) if glob.has_magic(part)]:
        matches = sorted(_matches(path), key=_natural_order)
        return list(dict.fromkeys(file for match in matches for file in _data_files(match))), wild[0]
    if path.exists():
        raise HeadraceError(
            f"{entry} is not a regular file, and Headrace reads more than once. Save it first."
        )
    start = f", which starts from {Path.cwd()}" if isinstance(path, Path) else ""
    raise HeadraceError(f"{entry} does not exist. Check the path{start}.")


def _matches(pattern: AnyPath) -> Sequence[AnyPath]:
    if isinstance(pattern, Path):
        return list(map(Path, glob.glob(str(pattern), recursive=True)))  # noqa: PTH207
    return pattern.matches()


def _files_under(folder: AnyPath) -> Iterator[AnyPath]:
    entries: list[AnyPath] = list(folder.iterdir())
    for path in sorted(entries, key=_natural_order):
        yield from _data_files(path)


def _data_files(path: AnyPath) -> Iterator[AnyPath]:
    if path.name == MARKER:
        raise _unfinished(path.parent)
    if not _SIDE_FILE.fullmatch(path.name):
        yield from _files_under(path) if path.is_dir() else [path]


def _refuse_unfinished(folder: AnyPath) -> None:
    """`folder` may be a glob, or a hive folder within an output."""
    if folder.parts == ("",):  # Above a bucket there are only other buckets.
        return
    marker = folder / MARKER
    if marker.is_file():
        raise _unfinished(folder)
    if glob.has_magic(str(folder)) and (markers := _matches(marker)):
        raise _unfinished(markers[0].parent)
    if "=" in folder.name or glob.has_magic(folder.name):
        _refuse_unfinished(folder.parent)


def _unfinished(folder: AnyPath) -> HeadraceError:
    return HeadraceError(
        f"{folder} is unfinished: it is still being written, or its write was cut short. "
        "Wait for the write, run it again, or delete the folder."
    )


def _natural_order(path: AnyPath) -> list[tuple[int, str]]:
    """Puts day_2 before day_10."""
    parts = re.split(r"([0-9]+)", str(path))
    return [(int(part) if index % 2 else 0, part) for index, part in enumerate(parts)]
