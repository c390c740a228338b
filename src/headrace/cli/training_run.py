"""The folders of `headrace train`: the output, and beside it the checkpoints, until the output is whole."""

import json
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from torch import nn

from headrace.cli.display import say
from headrace.distributed.ranks import on_every_rank, on_first_rank
from headrace.distributed.world import is_later_rank
from headrace.errors import HeadraceError
from headrace.inference.storage import REPORT, check_destination, save_recommender
from headrace.io.commit.folders import check_writable
from headrace.reporting.report import Report, can_report
from headrace.training.timings import Timings
from headrace.workflow import Workflow


class TrainingRun:
    """Every rank makes one. Leaving it removes a folder that never got a checkpoint."""

    def __init__(self, out: str, *, overwrite: bool, resume: bool) -> None:
        self._out, self._overwrite, self.resume = out, overwrite, resume
        on_first_rank(lambda: check_destination(out, overwrite=overwrite))
        target = check_writable(out)
        # The name says whose it is, so it can be removed without asking.
        self.checkpoint_dir = target.with_name(f"{target.name}.headrace-checkpoints")
        on_first_rank(self._start)
        self.seconds: dict[str, float] = {}
        self._noted_at = time.perf_counter()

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

    def note_done(self, part: str, fit: Timings | None = None) -> None:
        """The time since the last call went to `part`, apart from what `fit` accounts for."""
        spent, self._noted_at = time.perf_counter() - self._noted_at, time.perf_counter()
        if fit is not None:
            self.seconds |= {"Training": fit.training, "Waiting for training data": fit.waiting}
            self.seconds |= {"Validating": fit.validating, "Saving checkpoints": fit.saving}
        self.seconds[part] = spent - (fit.seconds if fit else 0)

    def save(self, workflow: Workflow, model: nn.Module, metrics: Mapping[str, Any], report: Report) -> None:
        page = report.html() if can_report() and not is_later_rank() else None
        save_recommender(self._out, workflow, model, metrics, overwrite=self._overwrite, report=page)
        on_first_rank(self._remove_checkpoints)
        if page:
            say(f"Saved to {self._out}, with a report in {Path(self._out, REPORT)}.")
        else:
            say(f"Saved to {self._out}. For a {REPORT} too, install the extra 'headrace[report]'.")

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
