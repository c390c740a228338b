"""The folders of `headrace train`: the output, and beside it the checkpoints, until the output is whole."""

import json
import shutil
from collections.abc import Mapping
from typing import Any, Self

from headrace.errors import HeadraceError
from headrace.inference import Recommender
from headrace.inference.storage import check_destination
from headrace.runtime.folders import check_writable
from headrace.runtime.ranks import on_every_rank, on_first_rank


class TrainingRun:
    """Every rank makes one. Leaving it removes a folder that never got a checkpoint."""

    def __init__(self, out: str, *, overwrite: bool, resume: bool) -> None:
        self._out, self._overwrite, self.resume = out, overwrite, resume
        on_first_rank(lambda: check_destination(out, overwrite=overwrite))
        target = check_writable(out)
        # The name says whose it is, so it can be removed without asking.
        self.checkpoint_dir = target.with_name(f"{target.name}.headrace-checkpoints")
        on_first_rank(self._start)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._has_checkpoint():
            self._remove_checkpoints()

    def remembered(self, name: str, number: int) -> int:
        """The ranks' least `number` or, in a resumed run, what that was at first."""
        file, least = self.checkpoint_dir / f"{name}.json", min(on_every_rank(lambda: number))

        def write() -> None:
            if not (file.exists() and self._has_checkpoint()):
                self.checkpoint_dir.mkdir(parents=True, exist_ok=True)
                file.write_text(json.dumps(least))

        try:
            on_first_rank(write)
            return int(on_every_rank(lambda: json.loads(file.read_text()))[0])
        except (OSError, ValueError) as error:
            raise HeadraceError(
                f"Could not use {file} ({error}). --out must be on a disk with room, which all ranks share."
            ) from error

    def save(self, recommender: Recommender, metrics: Mapping[str, Any]) -> None:
        recommender.save(self._out, overwrite=self._overwrite, metrics=metrics)
        on_first_rank(self._remove_checkpoints)

    def _start(self) -> None:
        if self.resume:
            return
        if self._has_checkpoint() and not self._overwrite:
            raise HeadraceError(
                f"An earlier run into {self._out} did not finish, and left {self.checkpoint_dir}. "
                "Go on with --resume, or start afresh with --overwrite."
            )
        self._remove_checkpoints()

    def _has_checkpoint(self) -> bool:
        return any(self.checkpoint_dir.rglob("checkpoint-*"))

    def _remove_checkpoints(self) -> None:
        shutil.rmtree(self.checkpoint_dir, ignore_errors=True)
