"""Output folders that appear whole or not at all."""

import errno
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from headrace.errors import HeadraceError

IsOurs = Callable[[Path], bool]


@contextmanager
def whole_folder(path: str | os.PathLike[str], *, overwrite: bool, is_ours: IsOurs) -> Iterator[Path]:
    """Yield a hidden folder beside `path` to fill, which becomes `path` if the block succeeds.

    `is_ours` says whether an entry of an existing folder is one that this kind of output holds.
    """
    target = check_output(path, overwrite=overwrite, is_ours=is_ours)
    committer = _hidden_beside(target, "unfinished")
    try:
        committer.mkdir(parents=True)
        yield committer
        # The folder may have appeared while the draft was being written.
        check_output(path, overwrite=overwrite, is_ours=is_ours)
        _publish(committer, target)
    except OSError as error:
        raise HeadraceError(f"Could not write {path}: {error.strerror or error}.") from error
    finally:
        shutil.rmtree(committer, ignore_errors=True)


def check_output(path: str | os.PathLike[str], *, overwrite: bool, is_ours: IsOurs) -> Path:
    """Refuse a path that writing would harm, and return it resolved."""
    target = _local(path)
    if not target.exists():
        return target
    if not target.is_dir():
        raise HeadraceError(f"{path} is a file. Give the name of a new folder.")
    if target == Path.cwd():
        raise HeadraceError(f"{path} is the working directory. Give the name of a new folder.")
    entries = sorted(target.iterdir())
    if entries and not overwrite:
        raise HeadraceError(
            f"{path} already exists. Choose another folder, or replace it with overwrite=True (--overwrite)."
        )
    for entry in entries:
        if not is_ours(entry):
            raise HeadraceError(
                f"{path} holds {entry.name}, which is not part of an earlier output of this kind, "
                "so it is not overwritten. Choose another folder, or remove it yourself."
            )
    return target


def check_writable(path: str | os.PathLike[str]) -> Path:
    """Refuse a folder that could not be made or written in, and return it resolved."""
    target = _local(path)
    nearest = next(folder for folder in (target, *target.parents) if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise HeadraceError(f"Cannot write {path}: {nearest} is not a writable folder. Choose another place.")
    return target


def flush_to_disk(path: Path) -> None:
    """Make a file's bytes, or a folder's names, outlast a loss of power."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some mounts have no way to.
            raise
    finally:
        os.close(descriptor)


def _local(path: str | os.PathLike[str]) -> Path:
    if "://" in str(path):
        raise HeadraceError(f"{path} is a URL. Give a folder on a mounted file system.")
    return Path(path).expanduser().resolve()


def _publish(committer: Path, target: Path) -> None:
    if not target.exists():
        committer.rename(target)
        return
    old = _hidden_beside(target, "replaced")
    target.rename(old)
    try:
        committer.rename(target)
    except OSError:
        old.rename(target)
        raise
    shutil.rmtree(old)


def _hidden_beside(target: Path, state: str) -> Path:
    return target.with_name(f".{target.name}.{state}-{uuid.uuid4().hex[:8]}")
