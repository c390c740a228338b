"""A saved recommender: a folder of JSON, safetensors and its workflow. Nothing is pickled.

`config.json` carries the checksums of the weights, the workflow, any catalogue and any further parts,
which ties them together.
"""

import hashlib
import json
import logging
import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import torch
from safetensors.torch import load_file
from torch import nn

from headrace.distributed.ranks import check_same_on_every_rank, on_every_rank, on_first_rank
from headrace.distributed.world import current_world
from headrace.errors import HeadraceError
from headrace.inference.catalogue import Catalogue, is_catalogue, read_catalogue, write_catalogue
from headrace.inference.parts import PARTS, SavedPart, is_parts_folder, read_part, write_parts
from headrace.inference.provenance import RunRecord
from headrace.io.commit.folders import (
    check_output,
    check_writable,
    folder_committer,
    read_in_place,
    read_whole,
)
from headrace.io.commit.records import (
    RecordError,
    SavedColumn,
    check_type,
    checksum_of,
    file_checksum,
    parse_record,
    reading,
    record_bytes,
    verify_file,
)
from headrace.io.files import InputFile
from headrace.io.remote import AnyPath, Location, as_path
from headrace.models.features import check_supplies
from headrace.models.scoring import check_finite_weights, unwrapped
from headrace.runtime.device import CPU
from headrace.runtime.launch import init
from headrace.schema import Schema
from headrace.tasks.registry import family_of, family_saved_as
from headrace.training.checkpoints import write_tensors
from headrace.training.parallel.sharding import joined, shard
from headrace.training.randomness import seeded
from headrace.workflow import Workflow, fitted_graph_of
from headrace.workflow.storage import workflow_checksum, write_workflow

_log = logging.getLogger(__name__)

FORMAT_VERSION = 1
REPORT = "report.html"

_CONFIG, _WEIGHTS, _METRICS, _WORKFLOW = "config.json", "weights.safetensors", "metrics.json", "workflow"
_CATALOGUE, _RUN = "catalogue", "run.toml"
_LOADED = (_CONFIG, _WEIGHTS, _METRICS, _WORKFLOW, _CATALOGUE, PARTS)
_FIX = "Restore it, or save the recommender again."


class SavedRecommender(NamedTuple):
    """What one version of a recommender's folder holds. `version` is its `recommender_version`."""

    workflow: Workflow
    model: nn.Module
    metrics: dict[str, Any] | None
    version: str
    catalogue: Catalogue | None
    provenance: RunRecord | None
    parts: dict[str, SavedPart]


class _Config(TypedDict):
    model: str
    arguments: dict[str, Any]
    features: list[SavedColumn]
    parts: list[str]


def check_destination(path: Location, *, overwrite: bool) -> None:
    """Refuse now what `save_recommender` would refuse after the training."""
    check_output(path, overwrite=overwrite, is_ours=_is_ours)
    check_writable(path)


def workflow_folder(path: Location) -> Location:
    """The workflow inside `path` if that is a saved recommender, else `path` itself."""
    return as_path(path, None) / _WORKFLOW if read_in_place(path, _is_recommender) else path


def save_recommender(
    path: Location,
    workflow: Workflow,
    model: nn.Module,
    metrics: Mapping[str, Any] | None,
    *,
    overwrite: bool,
    report: str | None = None,
    catalogue: Catalogue | None = None,
    provenance: RunRecord | None = None,
    parts: Mapping[str, SavedPart] | None = None,
) -> None:
    """Under torchrun every rank calls this. The first writes, and all return once it is flushed to disk."""
    module: Any = unwrapped(model)
    family, fitted = family_of(module), fitted_graph_of(workflow)
    config: dict[str, Any] = {
        "format": FORMAT_VERSION,
        "model": family.saved_name(module),
        "arguments": family.saved_arguments(module),
        "features": module.schema.to_json(),
    }
    on_every_rank(lambda: check_finite_weights(module))
    weights = joined(module, module.state_dict())

    def write() -> None:
        with folder_committer(path, overwrite=overwrite, is_ours=_is_ours) as committer:
            folder = committer.staging
            (folder / _WORKFLOW).mkdir()
            checksums = {_WORKFLOW: write_workflow(folder / _WORKFLOW, fitted)}
            if catalogue is not None:
                checksums[_CATALOGUE] = write_catalogue(folder / _CATALOGUE, catalogue)
            if parts:
                checksums |= (of_parts := write_parts(folder, parts))
                config["parts"] = list(of_parts)
            if provenance is not None:
                # The user may edit run.toml for another run, so loading reads this copy.
                config["provenance"] = provenance.to_json()
                (folder / _RUN).write_text(provenance.to_toml(), "utf-8")
            if metrics is not None:
                (folder / _METRICS).write_text(json.dumps(_without_nan(metrics), indent=1) + "\n")
            if report is not None:
                (folder / REPORT).write_text(report, "utf-8")
            write_tensors(folder / _WEIGHTS, weights)
            checksums[_WEIGHTS] = file_checksum(folder / _WEIGHTS)
            (folder / _CONFIG).write_bytes(record_bytes(_without_nan(config), checksums))
            committer.commit()

    on_first_rank(write)


def load_recommender(
    path: Location,
    allow_imports: bool,
    memory_limit: int | str | None,
    *,
    shard_on: torch.device | None = None,
) -> SavedRecommender:
    """One whole version of the folder, with the model on the CPU.

    With `shard_on` every rank calls this, and gets the model on that device with its own part of the table.
    """
    is_divided = shard_on is not None and current_world().size > 1
    read = partial(_read, allow_imports=allow_imports, memory_limit=memory_limit, is_divided=is_divided)
    saved = read_whole(path, read, _LOADED.__contains__)
    if shard_on is not None:
        init(device=shard_on)
        check_same_on_every_rank(f"versions of {path}", lambda: saved.version)
        shard(saved.model, shard_on, are_alike=True)
    if is_divided:  # Only now does each rank have its own rows in memory.
        on_every_rank(lambda: _check_finite(saved.model, as_path(path, None)))
    return saved


def recommender_version(path: Location) -> str:
    """An id that changes when the folder gets another model or workflow. It reads only `config.json`."""
    return read_in_place(path, lambda folder: _version(folder, _read_config(folder)))


def _read(
    folder: Path, allow_imports: bool, memory_limit: int | str | None, is_divided: bool
) -> SavedRecommender:
    config = _read_config(folder)
    with reading(folder / _CONFIG, _FIX), seeded(0, CPU):  # Loading uses none of the caller's random numbers.
        check_type(config, _Config, "config")
        if (family := family_saved_as(config["model"])) is None:
            raise RecordError(
                f"{folder / _CONFIG} names the model {config['model']!r}, which is unknown here. "
                "If it was saved by a newer Headrace, upgrade Headrace. Otherwise restore the file."
            )
        features = Schema.from_json(config["features"])
        provenance = RunRecord.from_json(config["provenance"]) if "provenance" in config else None
        model = family.blank_model(config["model"], features, config["arguments"])
    # Only a checksum can clear the config of blame for what does not fit it.
    fix = _FIX if checksum_of(config) else f"Restore it and {_CONFIG}, or save the recommender again."
    with reading(folder / _WEIGHTS, fix):
        verify_file(config, folder / _WEIGHTS)
        family.load_weights(model, load_file(folder / _WEIGHTS), is_divided)
    if not is_divided:
        _check_finite(model, folder)
    workflow = Workflow.load(folder / _WORKFLOW, allow_imports=allow_imports, memory_limit=memory_limit)
    with reading(folder / _CONFIG, _FIX):
        if not checksum_of(config):
            check_supplies(workflow.output_schema, features, f"the output of {_WORKFLOW}/workflow.json")
        elif config["checksums"]["files"][_WORKFLOW] != workflow_checksum(folder / _WORKFLOW):
            raise RecordError(
                f"{folder / _WORKFLOW} is not the workflow that was saved with {folder / _CONFIG}. "
                "Restore it, or save the two together with Recommender(workflow, model).save."
            )
    checksums = config["checksums"]["files"] if checksum_of(config) else {}
    checksum = checksums.get(_CATALOGUE)
    has_catalogue = checksum or (not checksum_of(config) and is_catalogue(folder / _CATALOGUE))
    catalogue = read_catalogue(folder / _CATALOGUE, checksum, _FIX) if has_catalogue else None
    metrics = _read_metrics(folder / _METRICS)
    read = partial(read_part, fix=_FIX, allow_imports=allow_imports, memory_limit=memory_limit)
    parts = {Path(name).stem: read(folder / name, checksums.get(name)) for name in config.get("parts", [])}
    return SavedRecommender(workflow, model, metrics, _version(folder, config), catalogue, provenance, parts)


def _read_config(folder: AnyPath) -> dict[str, Any]:
    if not (file := folder / _CONFIG).is_file():
        cause = f"it has no {_CONFIG}" if folder.exists() else "it does not exist"
        raise HeadraceError(
            f"{folder} is not a saved recommender: {cause}. "
            "Give the folder written by `headrace train` or Recommender.save."
        )
    with reading(file, _FIX):
        return parse_record(file.read_bytes(), file, FORMAT_VERSION)


def _read_metrics(file: Path) -> dict[str, Any] | None:
    """The file is the user's to edit, and a model predicts as well without it."""
    try:
        metrics = json.loads(file.read_bytes())
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        _log.warning("%s is damaged (%s), so the recommender has no metrics.", file, error)
        return None
    return metrics if isinstance(metrics, dict) else None


def _version(folder: AnyPath, config: Mapping[str, Any]) -> str:
    if checksum := checksum_of(config):
        return checksum
    with reading(folder / _WEIGHTS, _FIX):
        weights = InputFile.at(folder / _WEIGHTS)
    return hashlib.sha256(json.dumps([config, weights.size, weights.version]).encode()).hexdigest()[:16]


def _check_finite(model: nn.Module, folder: AnyPath) -> None:
    with reading(folder / _WEIGHTS, _FIX):
        check_finite_weights(model)


def _is_recommender(folder: AnyPath) -> bool:
    return (folder / _CONFIG).is_file() and (folder / _WEIGHTS).is_file() and (folder / _WORKFLOW).is_dir()


def _is_ours(entry: AnyPath) -> bool:
    # The names alone are too common to prove anything.
    is_named = entry.name in (_CONFIG, _WEIGHTS, _METRICS, _WORKFLOW, _RUN, REPORT)
    is_folder = {_CATALOGUE: is_catalogue, PARTS: is_parts_folder}.get(entry.name)
    return (is_named or (is_folder is not None and is_folder(entry))) and _is_recommender(entry.parent)


def _without_nan(content: Any) -> Any:
    """JSON has no NaN, so an undefined metric is null."""
    if isinstance(content, Mapping):
        return {key: _without_nan(value) for key, value in content.items()}
    return None if isinstance(content, float) and math.isnan(content) else content
