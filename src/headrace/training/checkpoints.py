"""Checkpoints of a fit: numbered folders of JSON and safetensors, which appear only once whole.

Nothing in one names a rank. Rank 0 writes it, and every rank reads it.
"""

import os
import re
import shutil
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from headrace.distributed.ranks import on_every_rank, on_first_rank
from headrace.errors import HeadraceError
from headrace.io.commit.folders import FolderCommitter, check_writable, remove_folder
from headrace.io.commit.records import (
    check_type,
    file_checksum,
    parse_record,
    reading,
    record_bytes,
    verify_file,
)
from headrace.io.fingerprint_v1 import checkpoint_fingerprint

FORMAT_VERSION = 2

_STATE = "state.json"
_STATE_KEYS = ("fingerprint", "plan", "loader", "progress")
_WHOLE = re.compile(r"checkpoint-(\d+)")
_LEFT_OVER = re.compile(r"\.checkpoint-\d+\.(unfinished-\w+|removed(-\w+)?|headrace-lock)")


@dataclass(frozen=True)
class Checkpoint:
    """One saved point of a fit. `state` is its JSON, as the newest format has it."""

    folder: Path
    state: dict[str, Any]

    @property
    def state_file(self) -> Path:
        return self.folder / _STATE

    def reading_state(self) -> AbstractContextManager[None]:
        """Blames `state_file` for what goes wrong in the block."""
        return _reading(self.state_file)

    def tensors(self, group: str) -> dict[str, Tensor]:
        with _reading(file := self.folder / f"{group}.safetensors"):
            verify_file(self.state, file)
            return load_file(file)


class Checkpoints:
    """The folder in which a fit keeps its latest checkpoint. Every rank calls each method."""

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
            with FolderCommitter(target, overwrite=False, is_ours=lambda entry: False) as committer:
                checksums = {}
                for group, tensors in groups.items():
                    write_tensors(file := committer.staging / f"{group}.safetensors", tensors)
                    checksums[file.name] = file_checksum(file)
                (committer.staging / _STATE).write_bytes(
                    record_bytes({"format": FORMAT_VERSION, **state}, checksums)
                )
                committer.commit()
            self._remove_all_but(target)

        on_first_rank(write)

    def clear(self) -> None:
        on_first_rank(lambda: self._remove_all_but(None))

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

    def _remove_all_but(self, kept: Path | None) -> None:
        for entry in self._entries():
            if _LEFT_OVER.fullmatch(entry.name) and entry.is_dir():
                shutil.rmtree(entry, ignore_errors=True)
            elif _LEFT_OVER.fullmatch(entry.name):
                entry.unlink(missing_ok=True)
        for entry in self._whole():
            if entry != kept:
                remove_folder(entry)


def _reading(file: Path) -> AbstractContextManager[None]:
    return reading(file, f"Restore it, or remove {file.parent} to start afresh.")


def _number(folder: Path) -> int:
    return int(folder.name.rpartition("-")[2])


def _read_state(file: Path) -> dict[str, Any]:
    with _reading(file):
        state = parse_record(file.read_bytes(), file, FORMAT_VERSION)
        if state["format"] == 1:
            state["fingerprint"] = checkpoint_fingerprint(state.pop("identity"))
        for key in _STATE_KEYS:
            check_type(state[key], dict, key)
        return state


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
