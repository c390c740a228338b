"""Checkpoints of a fit: numbered folders of JSON and safetensors, which all ranks write at once.

    checkpoint-7/
      unfinished                 there while the folder is written or removed, and such a folder is not read
      rank-0-0.safetensors ...   blocks of the tensors' rows
      state.json                 the fit's state, and which rows each file holds

Nothing is renamed into place, so the folder may be on an object store.
"""

import re
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from headrace.distributed.ranks import from_first_rank, on_every_rank, on_first_rank
from headrace.distributed.world import current_world
from headrace.errors import HeadraceError
from headrace.io.commit.folders import check_writable, flush, remove_folder
from headrace.io.commit.records import (
    check_type,
    file_checksum,
    parse_record,
    reading,
    record_bytes,
    verify_file,
)
from headrace.io.fingerprint_v1 import checkpoint_fingerprint
from headrace.io.remote import (
    AnyPath,
    Location,
    RemotePath,
    as_path,
    entries_of,
    files_below,
    remove_files,
)
from headrace.runtime.device import CPU
from headrace.runtime.threads import ThreadPool
from headrace.training.checkpoint_blocks import SavedTensors, Shapes, all_rows, files_to_write, whole_shapes

FORMAT_VERSION = 3

_STATE, _MARKER = "state.json", "unfinished"
_STATE_KEYS = ("fingerprint", "plan", "loader", "progress")
_NUMBERED = re.compile(r"checkpoint-(\d+)")
_TENSOR_FILE = re.compile(r"rank-\d+-\d+\.safetensors")
_LEFT_OVER = re.compile(r"\.checkpoint-\d+\.(unfinished-\w+|removed(-\w+)?|headrace-lock)")
_FILES_AT_ONCE = 4


@dataclass(frozen=True)
class Checkpoint:
    """One saved point of a fit. `state` is its JSON, with the fingerprint as the newest format has it."""

    folder: AnyPath
    state: dict[str, Any]

    @property
    def state_file(self) -> AnyPath:
        return self.folder / _STATE

    def reading_state(self) -> AbstractContextManager[None]:
        """Blames `state_file` for what goes wrong in the block."""
        return _reading(self.state_file)

    def tensors(self, groups: Collection[str]) -> SavedTensors:
        """Those whose names begin with one of the `groups` and a slash."""
        if self.state["format"] < 3:
            return self._unsplit_tensors(groups)
        with self.reading_state():
            shapes, files = self.state["shapes"], self.state["files"]
            check_type(shapes, dict[str, list[int]], "shapes")
            check_type(files, dict[str, dict[str, tuple[int, int, int]]], "files")
            if not all(map(_TENSOR_FILE.fullmatch, files)):
                raise ValueError("it lists a file that is not a checkpoint's")
            return SavedTensors(
                {name: shape for name, shape in shapes.items() if name.partition("/")[0] in groups},
                {file: {name: range(*rows) for name, rows in held.items()} for file, held in files.items()},
                self._read,
            )

    def _unsplit_tensors(self, groups: Collection[str]) -> SavedTensors:
        """Versions 1 and 2 have a file for each group. It is mapped, so a rank holds only what it copies."""
        mapped = {
            group: {f"{group}/{name}": each for name, each in self._read(f"{group}.safetensors").items()}
            for group in groups
        }
        shapes = {name: list(each.shape) for tensors in mapped.values() for name, each in tensors.items()}
        files = {group: {name: all_rows(shapes[name]) for name in mapped[group]} for group in groups}
        return SavedTensors(shapes, files, mapped.__getitem__)

    def _read(self, name: str) -> dict[str, Tensor]:
        with _reading(file := self.folder / name), _on_disk(file) as local:
            if isinstance(file, RemotePath):
                file.download(local)
            verify_file(self.state, local)
            return load_file(local)


class Checkpoints:
    """The folder or URL at which a fit keeps its latest checkpoint. Every rank calls each method."""

    def __init__(self, folder: Location) -> None:
        path = as_path(folder, None)
        self.folder: AnyPath = check_writable(path) if isinstance(path, Path) else path

    def latest(self) -> Checkpoint | None:
        found = on_every_rank(self._latest_name)
        if len(set(found)) > 1:
            raise HeadraceError(
                f"The ranks see different checkpoints in {self.folder}. Put it on a shared file system."
            )
        if found[0] is None:
            return None
        folder = self.folder / found[0]
        return Checkpoint(folder, from_first_rank(lambda: _read_state(folder / _STATE)))

    def save(
        self, state: Mapping[str, Any], tensors: Mapping[str, Tensor], sharded_rows: Mapping[str, int]
    ) -> None:
        """Each rank gives its own `tensors`. The checkpoint before is removed only when this one is whole."""
        folder = self.folder / from_first_rank(self._begin)
        try:
            written = on_every_rank(partial(self._write_files, folder, tensors, sharded_rows))
        except Exception:
            # It may have filled the disk. On a store the marker must stay, for uploads still under way.
            if current_world().rank == 0 and isinstance(folder, Path):
                remove_folder(folder)
            raise
        files = {name: file for of_rank in written for name, file in of_rank.items()}
        on_first_rank(partial(self._commit, folder, state, whole_shapes(tensors, sharded_rows), files))

    def clear(self) -> None:
        """It also finds out, before any step is taken, that nothing can be written here."""

        def clear() -> None:
            self._begin()
            with self._trying_to("write"):
                self._remove_all_but(None)

        on_first_rank(clear)

    def _begin(self) -> str:
        """Sweep what killed saves left, and give the name of a new folder that is marked as unfinished."""
        with self._trying_to("write"):
            number = max(map(_number, filter(_is_numbered, entries_of(self.folder))), default=0) + 1
            self._remove_all_but(self._latest_name())
            folder = self.folder / f"checkpoint-{number}"
            folder.mkdir(parents=True, exist_ok=False)
            (folder / _MARKER).write_bytes(b"")
            flush(folder)
        return folder.name

    def _write_files(
        self, folder: AnyPath, tensors: Mapping[str, Tensor], sharded_rows: Mapping[str, int]
    ) -> dict[str, "_WrittenFile"]:
        world = current_world()
        files = {
            f"rank-{world.rank}-{number}.safetensors": blocks
            for number, blocks in enumerate(files_to_write(tensors, sharded_rows, world))
        }
        # This thread makes the copies, since they must follow the steps on its stream.
        on_host = (
            (folder / name, {block.name: block.values.cpu() for block in blocks})
            for name, blocks in files.items()
        )
        with self._trying_to("write"), ThreadPool(CPU) as pool:
            if isinstance(folder, Path) and not folder.is_dir():
                raise self._not_shared()
            checksums = list(pool.map(lambda each: _write_file(*each), on_host, _FILES_AT_ONCE))
        return {
            name: _WrittenFile({block.name: block.rows for block in blocks}, checksum)
            for (name, blocks), checksum in zip(files.items(), checksums, strict=True)
        }

    def _commit(
        self, folder: AnyPath, state: Mapping[str, Any], shapes: Shapes, files: Mapping[str, "_WrittenFile"]
    ) -> None:
        rows = {
            name: {tensor: [each.start, each.stop, each.step] for tensor, each in file.rows.items()}
            for name, file in files.items()
        }
        content = {"format": FORMAT_VERSION, **state, "shapes": shapes, "files": rows}
        with self._trying_to("write"):
            checksums = {name: file.checksum for name, file in files.items()}
            (folder / _STATE).write_bytes(record_bytes(content, checksums))
            if not _names_in(folder) >= {_MARKER, *files}:
                raise self._not_shared()
            flush(folder / _STATE)
            flush(folder)
            (folder / _MARKER).unlink()
            for changed in (folder, self.folder, self.folder.parent):
                with suppress(PermissionError):  # A folder may allow writing but not listing.
                    flush(changed)
            self._remove_all_but(self._latest_name())

    def _latest_name(self) -> str | None:
        with self._trying_to("list"):
            whole = [each for each in entries_of(self.folder) if _is_numbered(each) and _is_whole(each)]
        return max(whole, key=_number).name if whole else None

    def _remove_all_but(self, kept: str | None) -> None:
        for entry in entries_of(self.folder):
            if _is_numbered(entry) and entry.name != kept:
                _remove(entry)
            elif isinstance(entry, Path) and _LEFT_OVER.fullmatch(entry.name):
                if entry.is_dir():
                    shutil.rmtree(entry, ignore_errors=True)
                else:
                    entry.unlink(missing_ok=True)

    @contextmanager
    def _trying_to(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise HeadraceError(
                f"Could not {verb} the checkpoints in {self.folder}: {error.strerror or error}."
            ) from error

    def _not_shared(self) -> HeadraceError:
        return HeadraceError(
            f"The ranks do not see each other's files in {self.folder}. Put it on a shared file system or "
            "an object store, and let no other fit use it."
        )


@dataclass(frozen=True)
class _WrittenFile:
    rows: dict[str, range]
    checksum: str


def has_checkpoint(folder: AnyPath) -> bool:
    """Whether there is a whole one in the folder, at any depth."""
    files = files_below(folder)
    return any(
        file.name == _STATE and _is_numbered(file.parent) and name.removesuffix(_STATE) + _MARKER not in files
        for name, file in files.items()
    )


def _names_in(folder: AnyPath) -> set[str]:
    return {entry.name for entry in entries_of(folder)}


def _is_numbered(entry: AnyPath) -> bool:
    return _NUMBERED.fullmatch(entry.name) is not None


def _number(folder: AnyPath) -> int:
    return int(folder.name.rpartition("-")[2])


def _is_whole(folder: AnyPath) -> bool:
    """It refuses what no writer of ours could have left. Hugging Face's checkpoints have the same names."""
    names = _names_in(folder) if folder.is_dir() else {folder.name}
    if _MARKER in names or not names:
        return False
    if _STATE not in names:
        raise HeadraceError(
            f"{folder} has no {_STATE}, so it is not a checkpoint of Headrace's. "
            "Choose another checkpoint_dir, or remove it yourself."
        )
    return True


def _remove(folder: AnyPath) -> None:
    """At no moment does a part of it look like the whole."""
    if isinstance(folder, Path):
        remove_folder(folder)
        return
    (marker := folder / _MARKER).write_bytes(b"")
    remove_files(file for file in entries_of(folder) if file.name != _MARKER)
    marker.unlink()
    with suppress(FileNotFoundError):
        folder.rmdir()


def _reading(file: AnyPath) -> AbstractContextManager[None]:
    return reading(file, f"Restore it, or remove {file.parent} to start afresh.")


def _read_state(file: AnyPath) -> dict[str, Any]:
    with _reading(file):
        state = parse_record(file.read_bytes(), file, FORMAT_VERSION)
        if state["format"] == 1:
            state["fingerprint"] = checkpoint_fingerprint(state.pop("identity"))
        for key in _STATE_KEYS:
            check_type(state[key], dict, key)
        return state


@contextmanager
def _on_disk(file: AnyPath) -> Iterator[Path]:
    """A local file itself, or a temporary place for a remote one."""
    if isinstance(file, Path):
        yield file
    else:
        with TemporaryDirectory(prefix="headrace-", ignore_cleanup_errors=True) as folder:
            yield Path(folder, file.name)


def _write_file(file: AnyPath, tensors: Mapping[str, Tensor]) -> str:
    """Write it durably, and give its checksum."""
    with _on_disk(file) as local:
        write_tensors(local, tensors)
        if isinstance(file, RemotePath):
            file.upload(local)
        flush(file)
        return file_checksum(local)


def write_tensors(file: Path, tensors: Mapping[str, Tensor]) -> None:
    """Write a safetensors file, with the permissions that any new file would get."""
    on_host, storages = {}, set()
    for name, tensor in tensors.items():
        plain = tensor.detach().cpu().contiguous()
        # safetensors refuses tensors that share memory, as tied weights do.
        storage = plain.untyped_storage().data_ptr()
        on_host[name] = plain.clone() if storage in storages else plain
        storages.add(storage)
    file.touch()
    mode = file.stat().st_mode  # safetensors makes its own files private.
    try:
        save_file(on_host, file)
    except SafetensorError as error:
        raise OSError(str(error)) from error
    file.chmod(mode)
