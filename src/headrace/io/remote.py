"""Paths behind an fsspec URL. They have the methods of `pathlib.Path`, so most code takes either."""

from __future__ import annotations

import os
import re
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from headrace.errors import HeadraceError

# What the file systems call the part of a file's description that changes with its bytes.
_VERSIONS = ("ETag", "etag", "generation", "mtime", "LastModified", "last_modified", "created")
_URL = re.compile(r"(?<![\w+])(?P<scheme>[A-Za-z][\w+]*)://(?P<rest>[^\s\"<>]+?)(?=[.,:;')]*(?:[\s\"<>]|$))")
_WEB = ("http", "https")


def redacted(text: object) -> str:
    """A path, URL or message with the password and the query of each URL hidden, to be shown or saved.

    >>> redacted("https://me:secret@host/day.parquet?X-Amz-Signature=abc")
    'https://***@host/day.parquet?***'
    """

    def hide(url: re.Match[str]) -> str:
        # Elsewhere a question mark may be a wildcard, and a name before an @ is a user or a container.
        is_web = url["scheme"].lower() in _WEB
        rest = re.sub(r"\?.+" if is_web else r"\?[\w.-]+=.*", "?***", url["rest"])
        return f"{url['scheme']}://" + re.sub(r"^[^/]*@" if is_web else r"^[^/:]*:[^/]*@", "***@", rest)

    return _URL.sub(hide, str(text))


def unredacted(path: AnyPath) -> str:
    """The whole path or URL, which must be neither shown nor saved."""
    return str(path.system.unstrip_protocol(path.key) if isinstance(path, RemotePath) else path)


@dataclass(frozen=True, repr=False)
class RemotePath:
    """A file or folder in an fsspec file system.

    `listed` is its entry in the listing that it came from. Nothing else is cached. As text it is
    `redacted`, so that no message or record can hold its secrets.
    """

    system: Any
    key: str
    listed: Mapping[str, Any] | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return redacted(unredacted(self))

    def __repr__(self) -> str:
        return f"RemotePath({str(self)!r})"

    def __truediv__(self, name: str) -> RemotePath:
        return RemotePath(self.system, f"{self.key}/{name}") if name else self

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
        return RemotePath(self.system, self._path.rpartition("/")[0])

    def resolve(self) -> RemotePath:
        return self

    def is_symlink(self) -> bool:
        return False

    def exists(self) -> bool:
        return self._kind() is not None

    def is_dir(self) -> bool:
        return self._kind() == "directory"

    def is_file(self) -> bool:
        # A store may allow the reading of one file, and refuse to say what lies beside it.
        with suppress(PermissionError):
            return self._kind() == "file"
        return False

    def size_and_version(self) -> tuple[int, str]:
        """As they are now. The version is empty where the file system keeps none."""
        found = self._ask("info")
        if found.get("size") is None:
            raise OSError("its server does not give its size")
        return int(found["size"]), next((str(found[name]) for name in _VERSIONS if found.get(name)), "")

    def iterdir(self) -> Iterator[RemotePath]:
        entries = (self._entry(found["name"], found) for found in self._ask("ls", detail=True))
        # Some tools store an empty object under a folder's own name.
        return (entry for entry in entries if entry != self)

    def matches(self) -> list[RemotePath]:
        """What this path finds as a glob."""
        with as_os_errors():
            self.system.invalidate_cache()
            return [self._entry(*found) for found in self.system.glob(self.key, detail=True).items()]

    def read_bytes(self, start: int | None = None, end: int | None = None) -> bytes:
        return bytes(self._ask("cat_file", start=start, end=end))

    def read_text(self, encoding: str) -> str:
        return self.read_bytes().decode(encoding)

    def write_bytes(self, data: bytes) -> None:
        self._ask("pipe_file", data)

    def create(self, data: bytes) -> None:
        """Raises FileExistsError if another was first."""
        self._ask("pipe_file", data, mode="create")

    def open(self, mode: str, block_size: int) -> Any:
        return self._ask("open", mode, block_size=block_size)

    def copy_to(self, target: RemotePath) -> None:
        self._ask("cp_file", target.key)

    def unlink(self, missing_ok: bool = False) -> None:
        with suppress(*[FileNotFoundError] * missing_ok):
            self._ask("rm_file")

    def mkdir(self, parents: bool, exist_ok: bool) -> None:
        if self._has_folders:
            self._ask("makedirs", exist_ok=exist_ok)

    def rmdir(self) -> None:
        if self._has_folders:
            self._ask("rmdir")

    @property
    def _path(self) -> str:
        """The key without a web address's query, which may hold slashes and dots."""
        return self.key.partition("?")[0] if self.key.partition("://")[0] in _WEB else self.key

    @property
    def _has_folders(self) -> bool:
        # The asynchronous file systems are the object stores, where these calls make and remove buckets.
        return not self.system.async_impl

    def _entry(self, key: str, listed: Mapping[str, Any]) -> RemotePath:
        return RemotePath(self.system, key.rstrip("/"), listed)

    def _kind(self) -> str | None:
        try:
            return str((self.listed or self._ask("info"))["type"])
        except FileNotFoundError:
            return None

    def _ask(self, method: str, *arguments: object, **keywords: object) -> Any:
        with as_os_errors():
            # adlfs would still answer from the parent's listing.
            for key in (self.key, self.key.rpartition("/")[0]):
                self.system.invalidate_cache(key)
            return getattr(self.system, method)(self.key, *arguments, **keywords)


AnyPath = Path | RemotePath
StorageOptions = Mapping[str, Any] | None


def as_path(given: str | os.PathLike[str], storage_options: StorageOptions) -> AnyPath:
    text = os.fspath(given)
    if not isinstance(storage_options, Mapping | None):
        raise HeadraceError(f"storage_options must be a dict, not {type(storage_options).__name__}.")
    if "://" not in text:
        return Path(text).expanduser()
    from fsspec.core import url_to_fs
    from fsspec.implementations.local import LocalFileSystem

    try:
        with without_secrets():
            system, key = url_to_fs(text, **(storage_options or {}))
    except (ImportError, ValueError, TypeError, OSError) as error:
        raise HeadraceError(
            f"{redacted(text)} cannot be opened: {error}. Check the URL and storage_options, "
            "and that its fsspec package, such as s3fs or gcsfs, is installed."
        ) from error
    return Path(key) if isinstance(system, LocalFileSystem) else RemotePath(system, key.rstrip("/"))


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


def size_of(path: AnyPath) -> int:
    return path.stat().st_size if isinstance(path, Path) else path.size_and_version()[0]


@contextmanager
def as_os_errors() -> Iterator[None]:
    """Raise OSError in place of a file system's own exceptions, such as those for missing credentials."""
    try:
        with without_secrets():
            yield
    except (OSError, MemoryError):
        raise
    except Exception as error:
        raise OSError(f"{type(error).__name__}: {error}") from error


@contextmanager
def without_secrets() -> Iterator[None]:
    """Replace an error that quotes a URL's secrets, itself or in a cause that a traceback would print."""
    try:
        yield
    except Exception as error:
        printed = "".join(traceback.format_exception(error, limit=0))
        if redacted(printed) == printed:
            raise
        kinds = (FileNotFoundError, FileExistsError, PermissionError)
        raise next((kind for kind in kinds if isinstance(error, kind)), OSError)(redacted(error)) from None
