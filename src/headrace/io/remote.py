"""Paths behind an fsspec URL. They have the methods of `pathlib.Path`, so most code takes either."""

from __future__ import annotations

import glob
import os
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from headrace.errors import HeadraceError
from headrace.io.redaction import WEB, hiding, secrets_in
from headrace.io.redaction import redacted as redacted
from headrace.runtime.threads import on_all_cores

# What the file systems call the part of a file's description that changes with its bytes. Only the tags
# are spelt in a listing as they are when one file is asked about.
_TAGS = ("ETag", "etag", "generation")
_VERSIONS = (*_TAGS, "mtime", "LastModified", "last_modified", "created")
_STORES = ("s3", "s3a", "gs", "gcs", "abfs", "abfss", "az")
_MAX_S3_COPY_BYTES = 5 * 10**9

Entry = Mapping[str, Any]


def unredacted(path: AnyPath) -> str:
    """The whole path or URL, which must be neither shown nor saved."""
    return str(path.system.unstrip_protocol(path.key) if isinstance(path, RemotePath) else path)


@dataclass
class _Seen:
    """What the paths of one snapshot have learnt, by key: the entries of folders, and of single paths."""

    folders: dict[str, dict[str, Entry]] = field(default_factory=dict)
    entries: dict[str, Entry] = field(default_factory=dict)

    def entry(self, key: str) -> Entry | None:
        """None if there is nothing at `key`. Raises KeyError if that is not known."""
        parent = key.rpartition("/")[0]
        if parent in self.folders:
            return self.folders[parent].get(key)
        if key not in self.entries and parent:
            with suppress(KeyError):
                if self.entry(parent) is None:
                    return None
        return self.entries[key]

    def add_tree(self, root: str, found: Mapping[str, Entry]) -> None:
        """`found` has all the objects below `root`, whose names imply the folders."""
        folders: dict[str, dict[str, Entry]] = defaultdict(dict)
        for name, entry in found.items():
            key = name.rstrip("/")
            if key != name or entry["type"] == "directory":
                entry = {"type": "directory"}
                folders.setdefault(key, {})
            while key.startswith(f"{root}/"):
                parent = key.rpartition("/")[0]
                if key not in folders[parent] or entry["type"] == "directory":
                    folders[parent][key] = entry
                key, entry = parent, {"type": "directory"}
        self.folders |= folders


@dataclass(frozen=True, repr=False)
class RemotePath:
    """A file or folder in an fsspec file system.

    Every question goes to the store, unless the path comes from a `snapshot`. As text it is `redacted`, so
    that no message or record can hold its secrets.
    """

    system: Any
    key: str
    seen: _Seen | None = field(default=None, compare=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return RemotePath, (self.system, self.key)

    def __str__(self) -> str:
        return redacted(unredacted(self))

    def __repr__(self) -> str:
        return f"RemotePath({str(self)!r})"

    def __truediv__(self, name: str) -> RemotePath:
        return self._at(f"{self.key}/{name}") if name else self

    @property
    def name(self) -> str:
        return self._path.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parts(self) -> tuple[str, ...]:
        return tuple(self._path.split("/"))

    @property
    def parent(self) -> RemotePath:
        return self._at(self._path.rpartition("/")[0])

    def snapshot(self) -> RemotePath:
        """This path, for one look at the store: it and the paths made from it ask each thing only once."""
        return RemotePath(self.system, self.key, self.seen or _Seen())

    def list_tree(self) -> None:
        """Let a snapshot learn of all the folders below in one request, where the file system can."""
        if self.seen is not None and self._protocol in _STORES:
            entries = self.seen.folders.get(self.key, {})
            unseen = (key not in self.seen.folders for key in entries if entries[key]["type"] == "directory")
            if not entries or any(unseen):
                self.seen.add_tree(self.key, self._ask("find", detail=True))

    def resolve(self) -> RemotePath:
        return self

    def is_symlink(self) -> bool:
        return False

    def exists(self) -> bool:
        return self._kind() is not None

    def is_dir(self) -> bool:
        if self._protocol == "s3" and "/" in self.key:
            try:
                (self.seen or _Seen()).entry(self.key)
            except KeyError:
                return bool(self._ask("isdir"))  # One request, where asking what is there takes two.
        return self._kind() == "directory"

    def is_file(self) -> bool:
        # A store may allow the reading of one file, and refuse to say what lies beside it.
        with suppress(PermissionError):
            return self._kind() == "file"
        return False

    def size_and_version(self, *, as_listed: bool = False) -> tuple[int, str]:
        """As they are now, or as the snapshot saw them. The version is empty where there is none."""
        found = self._entry() if as_listed else None
        if not (found and any(map(found.get, _TAGS))):
            found = self._ask("info")
        if found.get("size") is None:
            raise OSError("its server does not give its size")
        return int(found["size"]), next((str(found[name]) for name in _VERSIONS if found.get(name)), "")

    def iterdir(self) -> Iterator[RemotePath]:
        """The entries come from a snapshot, so each knows without asking whether it is a folder."""
        seen = self.seen or _Seen()
        if self.key not in seen.folders:
            entries = {found["name"].rstrip("/"): found for found in self._ask("ls", detail=True)}
            # Some tools store an empty object under a folder's own name.
            seen.folders[self.key] = {key: entry for key, entry in entries.items() if key != self.key}
        return (RemotePath(self.system, key, seen) for key in seen.folders[self.key])

    def matches(self) -> list[RemotePath]:
        """What this path finds as a glob."""
        seen = self.seen or _Seen()
        depth = next((depth for depth, part in enumerate(self.parts) if glob.has_magic(part)), 0)
        if depth and self._protocol in _STORES and "**" not in self.key:
            # The library would list each folder again for every pattern, and the snapshot does so once.
            paths = [RemotePath(self.system, "/".join(self.parts[:depth]), seen)]
            for part in self.parts[depth:]:
                listings = on_all_cores(lambda path: list(path.iterdir()) if path.is_dir() else [], paths)
                paths = [path for paths in listings for path in paths if fnmatchcase(path.name, part)]
            return paths
        found = {key.rstrip("/"): entry for key, entry in self._ask("glob", detail=True).items()}
        seen.entries |= found
        return [RemotePath(self.system, key, seen) for key in found]

    def read_bytes(self, start: int | None = None, end: int | None = None) -> bytes:
        return bytes(self._ask("cat_file", start=start, end=end))

    def read_text(self, encoding: str) -> str:
        return self.read_bytes().decode(encoding)

    def write_bytes(self, data: bytes) -> None:
        self._change("pipe_file", self.key, data)

    def create(self, data: bytes) -> None:
        """Raises FileExistsError if another was first."""
        self._change("pipe_file", self.key, data, mode="create")

    def open(self, mode: str, block_size: int) -> Any:
        return self._ask("open", mode, block_size=block_size)

    def upload(self, file: Path) -> None:
        self._change("put_file", str(file), self.key)

    def download(self, file: Path) -> None:
        self._ask("get_file", str(file))

    def copy_to(self, target: RemotePath, size: int | None = None) -> None:
        """With the `size`, S3 is spared the request by which s3fs finds out whether one request will do."""
        if self._protocol == "s3" and size is not None and size <= _MAX_S3_COPY_BYTES:
            (bucket, key), (to_bucket, to_key) = (each.key.split("/", 1) for each in (self, target))
            source = {"Bucket": bucket, "Key": key}
            self._change("call_s3", "copy_object", Bucket=to_bucket, Key=to_key, CopySource=source)
        else:
            self._change("cp_file", self.key, target.key)

    def unlink(self, missing_ok: bool = False) -> None:
        with suppress(*[FileNotFoundError] * missing_ok):
            self._change("rm_file", self.key)

    def unlink_entries(self, names: Iterable[str]) -> None:
        """Remove files from this folder, in one request for each thousand where the store can."""
        files = {self / name for name in names}
        # fsspec takes these keys for globs. And s3fs hides a batch's errors, so what is left is tried alone.
        if len(files) > 2 and not any(glob.has_magic(file.key) for file in files):
            with suppress(OSError):
                self._change("rm", sorted(file.key for file in files))
            files &= set(entries_of(RemotePath(self.system, self.key)))
        on_all_cores(lambda file: file.unlink(missing_ok=True), list(files))

    def mkdir(self, parents: bool, exist_ok: bool) -> None:
        if self._has_folders:
            self._ask("makedirs", exist_ok=exist_ok)

    def rmdir(self) -> None:
        if self._has_folders:
            self._ask("rmdir")

    @property
    def _path(self) -> str:
        """The key without a web address's query, which may hold slashes and dots."""
        return self.key.partition("?")[0] if self.key.partition("://")[0] in WEB else self.key

    @property
    def _protocol(self) -> str:
        return unredacted(self).partition("://")[0]

    @property
    def _has_folders(self) -> bool:
        # The asynchronous file systems are the object stores, where these calls make and remove buckets.
        return not self.system.async_impl

    def _at(self, key: str) -> RemotePath:
        return RemotePath(self.system, key, self.seen)

    def _entry(self) -> Entry | None:
        seen = self.seen or _Seen()
        with suppress(KeyError):
            return seen.entry(self.key)
        try:
            entry: Entry = self._ask("info")
        except FileNotFoundError:
            return None
        seen.entries[self.key] = entry
        return entry

    def _kind(self) -> str | None:
        return str(entry["type"]) if (entry := self._entry()) else None

    def _ask(self, method: str, *arguments: object, **keywords: object) -> Any:
        with as_os_errors(self):
            self.system.invalidate_cache()
            return getattr(self.system, method)(self.key, *arguments, **keywords)

    def _change(self, method: str, *arguments: object, **keywords: object) -> None:
        with as_os_errors(self):
            self.system.invalidate_cache()
            getattr(self.system, method)(*arguments, **keywords)
        forget_listings(self)


AnyPath = Path | RemotePath
Location = str | os.PathLike[str] | RemotePath
"""A path or a URL, or a URL that has been given its storage options."""

StorageOptions = Mapping[str, Any] | None


def as_path(given: Location, storage_options: StorageOptions) -> AnyPath:
    if not isinstance(storage_options, Mapping | None):
        raise HeadraceError(f"storage_options must be a dict, not {type(storage_options).__name__}.")
    if isinstance(given, RemotePath):
        return RemotePath(given.system, given.key)
    if "://" not in (text := os.fspath(given)):
        return Path(text).expanduser()
    from fsspec.core import url_to_fs
    from fsspec.implementations.local import LocalFileSystem

    options = dict(storage_options or {})
    # Each of these libraries has its own gaps in clearing its cache, and none sees another's writes.
    if text.partition("://")[0] in _STORES:
        options["use_listings_cache"] = False
    try:
        with hiding(secrets_in(text, options)):
            system, key = url_to_fs(text, **options)
    except Exception as error:
        raise HeadraceError(
            f"{redacted(text)} cannot be opened: {error}. Check the URL and storage_options, "
            "and that its fsspec package, such as s3fs or gcsfs, is installed."
        ) from error
    return Path(key) if isinstance(system, LocalFileSystem) else RemotePath(system, key.rstrip("/"))


def located(given: Location, storage_options: StorageOptions = None) -> Location:
    """A URL as a path that carries its options. A local path stays as it was spelt, for messages."""
    path = as_path(given, storage_options)
    return path if "://" in str(given) else given


def same_protocol(url: str | os.PathLike[str], path: AnyPath) -> bool:
    return isinstance(path, RemotePath) and str(path).split("://")[0] == os.fspath(url).split("://")[0]


def move(file: AnyPath, target: AnyPath) -> None:
    """Within one file system. An object store copies, and each object appears whole or not at all."""
    if isinstance(file, Path):
        file.rename(str(target))
    else:
        assert isinstance(target, RemotePath)
        file.copy_to(target)
        file.unlink()


def snapshot(path: AnyPath, like: AnyPath | None = None) -> AnyPath:
    """`RemotePath.snapshot`, which shares what `like` has learnt. A local path costs little to ask again."""
    if isinstance(path, Path):
        return path
    if isinstance(like, RemotePath) and like.system is path.system:
        path = RemotePath(path.system, path.key, like.seen)
    return path.snapshot()


def size_of(path: AnyPath) -> int:
    return path.stat().st_size if isinstance(path, Path) else path.size_and_version(as_listed=True)[0]


def entries_of(folder: AnyPath) -> list[AnyPath]:
    """Empty if the folder does not exist, as on a store it does not without a file."""
    try:
        return list(folder.iterdir())
    except FileNotFoundError:
        return []


def files_below(folder: AnyPath) -> dict[str, AnyPath]:
    """The files at any depth, by their names from `folder` on."""
    if isinstance(folder := snapshot(folder), RemotePath):
        folder.list_tree()
    found: dict[str, AnyPath] = {}
    for entry in entries_of(folder):
        if entry.is_dir():
            found |= {f"{entry.name}/{name}": file for name, file in files_below(entry).items()}
        else:
            found[entry.name] = entry
    return found


def remove_files(files: Iterable[AnyPath]) -> None:
    """Those that do not exist are no error."""
    names = defaultdict(list)
    for file in files:
        if isinstance(file, Path):
            file.unlink(missing_ok=True)
        else:
            names[file.parent].append(file.name)
    on_all_cores(lambda folder: folder.unlink_entries(names[folder]), list(names))


def remove_tree(folder: AnyPath) -> None:
    """Remove a folder with all that it holds, if it exists."""
    if isinstance(folder, Path):
        with suppress(FileNotFoundError):
            shutil.rmtree(folder)
        return
    remove_files(files_below(RemotePath(folder.system, folder.key)).values())
    if not folder.system.async_impl:
        with suppress(FileNotFoundError):
            for entry in entries_of(RemotePath(folder.system, folder.key)):
                remove_tree(entry)
            folder.rmdir()


def forget_listings(changed: RemotePath) -> None:
    """After a write, so that the file systems of the user, pandas or Dask see it too."""
    for system in list(changed.system._cache.values()):
        system.invalidate_cache()


@contextmanager
def as_os_errors(path: RemotePath) -> Iterator[None]:
    """Raise OSError in place of a file system's own exceptions, such as those for missing credentials."""
    try:
        with without_secrets(path):
            yield
    except (OSError, MemoryError):
        raise
    except Exception as error:
        raise OSError(f"{type(error).__name__}: {error}") from error


def without_secrets(path: AnyPath) -> AbstractContextManager[None]:
    """A context for calls of the path's file system, whose errors then quote none of its credentials."""
    if isinstance(path, Path):
        return hiding(())
    return hiding(secrets_in(unredacted(path), path.system.storage_options))
