"""What every training recipe does around its own work: the ranks' agreement, folders, timing and saving."""

import inspect
import json
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, wraps
from numbers import Number
from typing import Any, ParamSpec, Self, TypeVar

import torch
from torch import nn

from headrace.dataset import Dataset
from headrace.distributed.ranks import check_same_on_every_rank, on_every_rank, on_first_rank
from headrace.distributed.world import current_world, is_later_rank
from headrace.errors import HeadraceError, install_hint
from headrace.inference import Recommender
from headrace.inference.catalogue import Catalogue
from headrace.inference.parts import SavedPart
from headrace.inference.provenance import RunRecord
from headrace.inference.recommender import save_with_report
from headrace.inference.storage import REPORT, check_destination
from headrace.io.commit.committer import write_errors
from headrace.io.commit.folders import beside, check_writable
from headrace.io.remote import AnyPath, Location, as_path, located, redacted, remove_tree
from headrace.recipes.arguments import option
from headrace.recipes.config import INPUTS, provenance_of, with_config
from headrace.recipes.drift import PROFILE, profile_of
from headrace.reporting.report import Report, can_report
from headrace.reporting.results import log_line
from headrace.training.checkpoints import has_checkpoint
from headrace.training.loop import Timings
from headrace.workflow import Workflow

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Folder = str | os.PathLike[str]

_VERSION = 2
_MAY_DIFFER_AMONG_RANKS = ("device", "memory_limit", "log_dir", "storage_options")

_called: ContextVar[RunRecord | None] = ContextVar("called", default=None)


def training_recipe(recipe: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Mark a `train_*` function, which then takes `config`, and whose TrainingRun knows its arguments.

    It stops on all ranks, before it does anything, if their arguments differ.
    """
    signature = inspect.signature(recipe)
    call: Callable[..., Result] = recipe
    command = recipe.__name__.removeprefix("train_").replace("_", "-")

    @wraps(recipe)
    def checked(*by_place: Arguments.args, **by_name: Arguments.kwargs) -> Result:
        config: Any = by_name.pop("config", None)

        @cache
        def arguments() -> dict[str, Any]:
            if config is None:
                bound = signature.bind(*by_place, **by_name)
            else:
                given = signature.bind_partial(*by_place, **by_name).arguments
                given |= given.pop("text_options", {})
                bound = signature.bind(
                    **with_config(located(config, given.get("storage_options")), command, signature, given)
                )
            bound.apply_defaults()
            text = bound.arguments.pop("text_options")
            if (out := bound.arguments["out"]) is not None:
                bound.arguments["out"] = located(out, text.get("storage_options"))
            return bound.arguments | {name: each for name, each in text.items() if each is not None}

        def facts() -> dict[str, object]:
            # The Reader compares inputs by content, since each machine may keep its copy elsewhere.
            return {
                option(name): "given" if name in INPUTS and value is not None else _comparable(value)
                for name, value in arguments().items()
                if name not in _MAY_DIFFER_AMONG_RANKS
            }

        check_same_on_every_rank("arguments", facts)
        token = _called.set(provenance_of(command, arguments()))
        try:
            return call(**arguments())
        finally:
            _called.reset(token)

    *named, text_options = signature.parameters.values()
    config = inspect.Parameter(
        "config", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Folder | None
    )
    vars(checked)["__signature__"] = signature.replace(parameters=[*named, config, text_options])
    return checked


def _comparable(value: object) -> object:
    """A list of one column is the same as its name."""
    if isinstance(value, list | tuple):
        names = list(map(_comparable, value))
        return names[0] if len(names) == 1 else names or None
    return value if value is None or isinstance(value, Number) else redacted(value)


class TrainingRun:
    """One run of a training recipe: its output folder, its checkpoints, and where its time went.

    The checkpoints lie beside `out` until the model is saved. Without `out`, nothing is written.
    Every rank makes one, and uses it as a context manager. `provenance` and `parts` go to the result.
    A recipe sets `training_rows` to the raw rows that it learns from.
    """

    def __init__(self, out: Location | None, *, overwrite: bool, resume: bool) -> None:
        self._out, self._overwrite, self.resume = out, overwrite, resume
        self.provenance = _called.get()
        self.parts: dict[str, SavedPart] = {}
        self.training_rows: Dataset | None = None
        self.checkpoint_dir: AnyPath | None = None
        if out is not None:
            on_first_rank(lambda: check_destination(out, overwrite=overwrite))
            target = check_writable(out)
            # The name says whose it is, so it can be removed without asking.
            self.checkpoint_dir = beside(target, f"{target.name}.headrace-checkpoints")
            on_first_rank(self._start)
        elif resume:
            raise HeadraceError(f"{option('resume')} needs the {option('out')} of the run to go on with.")
        self.seconds: dict[str, float] = {}
        self._noted_at = time.perf_counter()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with suppress(HeadraceError):  # A store that has failed the run may fail this too.
            if not self._has_checkpoint():
                self._remove_checkpoints()

    def resolve(self, **arguments: object) -> None:
        """Record what these arguments turned out to mean, such as columns as the data spells them."""
        self.provenance = self.provenance and self.provenance.with_arguments(**arguments)

    def resumes_version_1(self) -> bool:
        """Whether the checkpoint is the first release's, so that the data must be prepared as it was then."""
        return self.remembered("version", _VERSION, if_unrecorded=1) == 1

    def remembered(self, name: str, number: int, *, if_unrecorded: int | None = None) -> int:
        """The ranks' least `number` or, in a resumed run, what that was at first."""
        least = min(on_every_rank(lambda: number))
        if self.checkpoint_dir is None:
            return least
        file = self.checkpoint_dir / f"{name}.json"

        def write() -> None:
            is_resumed = self._has_checkpoint()
            if not (file.exists() and is_resumed):
                file.parent.mkdir(parents=True, exist_ok=True)
                first = if_unrecorded if is_resumed and if_unrecorded else least
                file.write_bytes(json.dumps(first).encode())

        try:
            on_first_rank(write)
            return int(on_every_rank(lambda: json.loads(file.read_bytes()))[0])
        except (OSError, ValueError) as error:
            raise HeadraceError(
                f"Could not use {file} ({error}). {option('out')} must be on a disk with room, which all "
                "ranks share."
            ) from error

    def shards(self, *, shard_tables: bool) -> int:
        """Among how many ranks' budgets a table is divided or, in a resumed run, was at first."""
        return self.remembered("shards", current_world().size if shard_tables else 1, if_unrecorded=1)

    def note_done(self, part: str, fit: Timings | None = None) -> None:
        """The time since the last call went to `part`, apart from what `fit` accounts for."""
        spent, self._noted_at = time.perf_counter() - self._noted_at, time.perf_counter()
        if fit is not None:
            self.seconds |= {"Training": fit.training, "Waiting for training data": fit.waiting}
            self.seconds |= {"Validating": fit.validating, "Saving checkpoints": fit.saving}
        self.seconds[part] = spent - (fit.seconds if fit else 0)

    def finish(
        self,
        workflow: Workflow,
        model: nn.Module,
        metrics: Mapping[str, Any],
        report: Callable[[], Report],
        catalogue: Catalogue | None = None,
    ) -> Recommender:
        """The result, which is saved if there is an `out`. Only then is `report` called, on all ranks."""
        recommender = Recommender(workflow, model.eval(), metrics=metrics, catalogue=catalogue)
        if self.training_rows is not None:
            self.parts[PROFILE] = profile_of(self.training_rows, workflow, self.provenance)
        recommender.provenance, recommender.parts = self.provenance, self.parts
        if self._out is None:
            return recommender
        content = report()
        page = content.html() if can_report() and not is_later_rank() else None
        save_with_report(recommender, self._out, overwrite=self._overwrite, report=page)
        on_first_rank(self._remove_checkpoints)
        if page:
            log_line(f"Saved to {self._out}, with a report in {as_path(self._out, None) / REPORT}.")
        else:
            log_line(f"Saved to {self._out}. There is no {REPORT}. {install_hint('report')}")
        return recommender

    def _start(self) -> None:
        if self.resume:
            return
        if self._has_checkpoint() and not self._overwrite:
            raise HeadraceError(
                f"An earlier run into {self._out} did not finish, and left {self.checkpoint_dir}. "
                f"Go on with {option('resume')}, or start afresh with {option('overwrite')}."
            )
        self._remove_checkpoints()

    def _has_checkpoint(self) -> bool:
        with write_errors(self._out):
            return self.checkpoint_dir is not None and has_checkpoint(self.checkpoint_dir)

    def _remove_checkpoints(self) -> None:
        if self.checkpoint_dir is not None:
            with suppress(OSError):
                remove_tree(self.checkpoint_dir)


def place_of_training(device: torch.device) -> str:
    ranks = current_world().size
    return str(device) if ranks == 1 else f"{ranks} ranks, of which the first is on {device}"


def log_timings(timings: Timings) -> None:
    if timings.rows:
        shares = timings.shares
        log_line(
            f"The fit took {timings.seconds:,.1f} s: {shares['training']:.0%} training, "
            f"{shares['waiting']:.0%} waiting for data, {shares['validating']:.0%} validating "
            f"and {shares['saving']:.0%} saving."
        )
