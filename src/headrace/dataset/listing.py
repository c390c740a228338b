"""Lists the committed data files that a path, a glob or a URL stands for.

A file that is named in full is always read. Below a folder or a glob's first wildcard, hidden names are
skipped, and within a table format only its log counts.
"""

import glob
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from headrace.dataset.hive import FolderKeys, keys_in
from headrace.dataset.table_formats import named_snapshot, snapshot_at, uncommitted_files
from headrace.errors import HeadraceError
from headrace.io.commit.destination import MARKER
from headrace.io.files import unreadable
from headrace.io.lakehouse.snapshot import Snapshot, Version
from headrace.io.lakehouse.source import InTable
from headrace.io.remote import AnyPath, RemotePath, StorageOptions, as_path, redacted, snapshot

# What other tools leave beside the data, or are still writing. A hive key may begin with an underscore.
_HIDDEN = re.compile(
    r"\..*|_[^=]*|.*(_\$folder\$|\._COPYING_)|schema\.pbtxt|[^=]+\.\w+\.(tmp|inprogress|crdownload)"
)


class Listed(NamedTuple):
    """A data file, and the keys of its hive folders below the named folder or the start of the glob."""

    path: AnyPath
    keys: FolderKeys
    table: InTable | None = None


class EmptyTableError(HeadraceError):
    """The data is a table without files, which still has a schema."""

    def __init__(self, table: Snapshot) -> None:
        super().__init__(f"The table {table.root} has no rows.")
        self.table = table


class _TableFolder(NamedTuple):
    """A folder within a table, as the names that lead to it from the table's root."""

    table: Snapshot
    names: tuple[str, ...]


def list_files(
    entries: Sequence[Any], storage_options: StorageOptions, version: Version = None
) -> list[Listed]:
    """An entry is a path, a glob or a URL, or a table's object."""
    listed: list[Listed] = []
    lister, path = _Lister(), None
    for given in entries:
        entry = redacted(given)
        try:
            if table := named_snapshot(given, version, storage_options):
                place: _TableFolder | None = _TableFolder(table, ())
                files = _table_files(table.root, _TableFolder(table, ()), len(table.root.parts))
            else:
                path = snapshot(as_path(given, storage_options), like=path)
                files = lister.files_at(entry, path)
                place = lister.place_of(path) if not files and path.is_dir() else None
        except OSError as error:
            raise unreadable(entry, error) from error
        if place and not place.names:
            if not (listed or files) and given is entries[-1]:
                raise EmptyTableError(place.table)
        elif not files:
            why = " It lies in a table, whose log lists none there." if place else ""
            raise HeadraceError(f"There are no data files at {entry}.{why} Check the path.")
        listed += files
    return listed


def table_around(folder: Path) -> Snapshot | None:
    """The table that has the folder among those of its data. The folder need not exist."""
    folder = folder.resolve()
    place = None if _is_hidden(folder.name) else _Lister().place_of(folder.parent)
    return place.table if place else None


class _Lister:
    """Lists the entries of one dataset. It reads each table's log once, so all see one version."""

    def __init__(self) -> None:
        self._finished: set[AnyPath] = set()
        self._places: dict[AnyPath, _TableFolder | None] = {}

    def files_at(self, entry: str, path: AnyPath) -> list[Listed]:
        if path.parent not in self._finished:
            self._finished.add(path.parent)
            _refuse_unfinished(path.parent)
        if path.is_file():
            return [Listed(path, {})]
        if path.is_dir():
            return list(self._files_under(path, len(path.parts)))
        if wild := [depth for depth, part in enumerate(path.parts) if glob.has_magic(part)]:
            return list({each.path: each for each in self._files_matching(path, wild[0])}.values())
        if path.exists():
            raise HeadraceError(
                f"{entry} is not a regular file, and Headrace reads more than once. Save it first."
            )
        start = f", which starts from {Path.cwd()}" if isinstance(path, Path) else ""
        raise HeadraceError(f"{entry} does not exist. Check the path{start}.")

    def place_of(self, folder: AnyPath, names: set[str] | None = None) -> _TableFolder | None:
        """Where a folder lies in a table, if it does. `names` are its entries, if they are known."""
        folder = folder.resolve()
        if folder not in self._places:
            place = None
            if table := snapshot_at(folder, names):
                place = _TableFolder(table, ())
            # A table has no data in its hidden folders, so what lies there is the user's own.
            elif (
                _has_parent(folder)
                and not _is_hidden(folder.name)
                and (above := self.place_of(folder.parent))
            ):
                place = _TableFolder(above.table, (*above.names, folder.name))
            self._places[folder] = place
        return self._places[folder]

    def _files_under(self, folder: AnyPath, depth: int) -> Iterator[Listed]:
        """`depth` is how many of the parts of each path were given."""
        entries: list[AnyPath] = list(folder.iterdir())
        if MARKER in (names := {path.name for path in entries}):
            raise _unfinished(folder)
        if place := self.place_of(folder, names):
            yield from _table_files(folder, place, depth)
            return
        uncommitted = uncommitted_files(folder, names)
        if isinstance(folder, RemotePath) and sum(path.is_dir() for path in entries) > 1:
            folder.list_tree()
        for path in sorted(entries, key=_natural_order):
            if not (_is_hidden(path.name) or path.name in uncommitted):
                yield from self._files_under(path, depth) if path.is_dir() else [_plain(path, depth)]

    def _files_matching(self, pattern: AnyPath, depth: int) -> Iterator[Listed]:
        asked = [part for part in pattern.parts[depth:-1] if part.startswith(("_", "."))]
        places: dict[AnyPath, _TableFolder | None] = {}
        uncommitted: set[AnyPath] = set()

        def place_of(folder: AnyPath) -> _TableFolder | None:
            if folder not in places:
                # On a store, one listing costs less than a probe for each format.
                if len(folder.parts) > depth:
                    place_of(folder.parent)
                names = {each.name for each in folder.iterdir()}
                places[folder] = self.place_of(folder, names)
                uncommitted.update(folder / name for name in uncommitted_files(folder, names))
            return places[folder]

        for path in sorted(_matches(pattern), key=_natural_order):
            hidden = filter(_is_hidden, path.parts[depth:-1])
            if not all(any(fnmatchcase(name, part) for part in asked) for name in hidden):
                continue
            if path.name == MARKER:
                raise _unfinished(path.parent)
            if _is_hidden(path.name):
                continue
            if path.is_dir():
                yield from self._files_under(path, depth)
            elif (place := place_of(path.parent)) is None:
                if path not in uncommitted:
                    yield _plain(path, depth)
            elif (name := "/".join((*place.names, path.name))) in place.table.files:
                yield _in_table(path.parent, place, name, depth)


def _plain(file: AnyPath, depth: int) -> Listed:
    return Listed(file, keys_in(file.parts[depth:-1]))


def _table_files(folder: AnyPath, place: _TableFolder, depth: int) -> list[Listed]:
    names = place.table.paths_from("/".join((*place.names, "")))
    found = (_in_table(folder, place, name, depth) for name in names)
    return sorted(found, key=lambda each: _natural_order(each.path))


def _in_table(folder: AnyPath, place: _TableFolder, name: str, depth: int) -> Listed:
    """The log has the partition values. As elsewhere, a folder that was named gives no column."""
    file, root = place.table.files[name], max(0, len(folder.parts) - len(place.names))
    named = keys_in(folder.parts[root:depth])
    values = {key: value for key, value in file.keys.items() if key not in named}
    return Listed(file.path, keys_in(folder.parts[depth:root]) | values, InTable(place.table, file))


def _is_hidden(name: str) -> bool:
    return _HIDDEN.fullmatch(name) is not None


def _has_parent(folder: AnyPath) -> bool:
    """Above a bucket there are only other buckets."""
    return bool(folder.parent.name) if isinstance(folder, RemotePath) else folder.parent != folder


def _matches(pattern: AnyPath) -> Sequence[AnyPath]:
    if isinstance(pattern, Path):
        return list(map(Path, glob.glob(str(pattern), recursive=True)))  # noqa: PTH207
    return pattern.matches()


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
    parts = re.split(r"([0-9]+)", str(path) if isinstance(path, Path) else path.key)
    return [(int(part) if index % 2 else 0, part) for index, part in enumerate(parts)]
