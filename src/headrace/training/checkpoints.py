"""A folder of checkpoints: numbered folders of JSON and safetensors, which appear only once whole.

Nothing in one names a rank. Rank 0 writes it, and every rank reads it.
"""

import json
import os
import re
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from headrace.distributed.ranks import on_every_rank, on_first_rank
from headrace.errors import HeadraceError
from headrace.io.commit.folders import check_writable, flush_to_disk, whole_folder

FORMAT_VERSION = 1

_STATE = "state.json"
_STATE_KEYS = ("identity", "plan", "loader", "progress")
_WHOLE = re.compile(r"checkpoint-(\d+)")
_LEFT_OVER = re.compile(r"\.checkpoint-\d+\.(unfinished-\w+|removed)")


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    state: dict[str, Any]

    def tensors(self, group: str) -> dict[str, Tensor]:
        file = self.folder / f"{group}.safetensors"
        try:
            return load_file(file)
        except (OSError, SafetensorError) as error:
            raise damaged(file, error) from error


class Checkpoints:
    """Every rank calls each method."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = check_writable(folder)

    def latest(self) -> Checkpoint | None:
        found = on_every_rank(lambda: self._whole()[-1:])
        if len({tuple(folder.name for folder in each) for each in found}) > 1:
            raise HeadraceError(
                f"The ranks see different checkpoints in {self.folder}. Put it on a shared file system."
            )
        if not found[0]:
            return None
        folder = self.folder / found[0][0].name
        return Checkpoint(folder, on_every_rank(lambda: _read_state(folder / _STATE))[0])

    def save(self, state: Mapping[str, Any], groups: Mapping[str, Mapping[str, Tensor]]) -> None:
        """The one before is removed only when this one is on the disk."""

        def write() -> None:
            number = max(map(_number, self._whole()), default=0) + 1
            target = self.folder / f"checkpoint-{number}"
            self._remove(lambda entry: bool(_LEFT_OVER.fullmatch(entry.name)))
            with whole_folder(target, overwrite=False, is_ours=lambda entry: False) as draft:
                (draft / _STATE).write_text(json.dumps({"format": FORMAT_VERSION, **state}, indent=1) + "\n")
                for group, tensors in groups.items():
                    write_tensors(draft / f"{group}.safetensors", tensors, like=draft / _STATE)
                for path in (*draft.iterdir(), draft):
                    flush_to_disk(path)
            flush_to_disk(self.folder)
            self._remove(lambda entry: entry != target)

        on_first_rank(write)

    def clear(self) -> None:
        on_first_rank(lambda: self._remove(lambda entry: True))

    def _entries(self) -> list[Path]:
        return list(self.folder.iterdir()) if self.folder.is_dir() else []

    def _whole(self) -> list[Path]:
        # Hugging Face's checkpoints have the same names.
        named = [entry for entry in self._entries() if _WHOLE.fullmatch(entry.name)]
        if foreign := [entry for entry in named if not (entry / _STATE).is_file()]:
            raise HeadraceError(
                f"{foreign[0]} has no {_STATE}, so it is not a checkpoint of Headrace's. "
                "Choose another checkpoint_dir, or remove it yourself."
            )
        return sorted(named, key=_number)

    def _remove(self, chosen: Callable[[Path], bool]) -> None:
        for entry in self._entries():
            if _LEFT_OVER.fullmatch(entry.name) and chosen(entry):
                shutil.rmtree(entry, ignore_errors=True)
        for entry in filter(chosen, self._whole()):
            # Half a checkpoint must not keep its name. NFS cannot remove a file that a rank still maps.
            with suppress(OSError):
                shutil.rmtree(entry.rename(entry.with_name(f".{entry.name}.removed")))


def damaged(file: Path, error: Exception) -> HeadraceError:
    cause = " ".join(repr(error).split())
    return HeadraceError(f"{file} is missing or damaged ({cause}). Remove {file.parent} to start afresh.")


def _number(folder: Path) -> int:
    return int(folder.name.rpartition("-")[2])


def _read_state(file: Path) -> dict[str, Any]:
    try:
        state = json.loads(file.read_text())
        if state["format"] > FORMAT_VERSION:
            raise HeadraceError(
                f"{file.parent} was saved by a newer Headrace. Upgrade Headrace to resume it."
            )
        return {key: dict(state[key]) for key in _STATE_KEYS}
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise damaged(file, error) from error


def write_tensors(file: Path, tensors: Mapping[str, Tensor], *, like: Path) -> None:
    """With the permissions of the file `like`, since safetensors makes its own private."""
    on_host, storages = {}, set()
    for name, tensor in tensors.items():
        plain = tensor.detach().cpu().contiguous()
        # safetensors refuses tensors that share memory, as tied weights do.
        storage = plain.untyped_storage().data_ptr()
        on_host[name] = plain.clone() if storage in storages else plain
        storages.add(storage)
    try:
        save_file(on_host, file)
    except SafetensorError as error:
        raise OSError(str(error)) from error
    file.chmod(like.stat().st_mode)
