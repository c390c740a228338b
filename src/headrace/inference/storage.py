"""A recommender as a folder of JSON, safetensors and its workflow. Nothing is pickled."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from headrace import models
from headrace.distributed.ranks import on_first_rank
from headrace.distributed.world import current_world
from headrace.errors import HeadraceError
from headrace.io.commit.folders import check_output, check_writable, whole_folder
from headrace.models.ranking.base import RankingModel
from headrace.runtime.device import CPU
from headrace.runtime.launch import init
from headrace.schema import Schema
from headrace.training.checkpoints import write_tensors
from headrace.training.parallel.sharding import TABLE, joined, shard
from headrace.training.randomness import seeded
from headrace.workflow import Workflow

FORMAT_VERSION = 1
REPORT = "report.html"

_CONFIG, _WEIGHTS, _METRICS, _WORKFLOW = "config.json", "weights.safetensors", "metrics.json", "workflow"
_MODELS: dict[str, Any] = {
    name: kind for name in models.__all__ if hasattr(kind := getattr(models, name), "from_saved")
}

Folder = str | os.PathLike[str]


def check_destination(path: Folder, *, overwrite: bool) -> None:
    """Refuse now what `save_recommender` would refuse after the training."""
    check_output(path, overwrite=overwrite, is_ours=_is_ours)
    check_writable(path)


def workflow_folder(path: Folder) -> Folder:
    """The workflow inside `path` if that is a saved recommender, else `path` itself."""
    folder = Path(path).expanduser()
    return folder / _WORKFLOW if _is_recommender(folder) else path


def save_recommender(
    path: Folder,
    workflow: Workflow,
    model: nn.Module,
    metrics: Mapping[str, Any] | None,
    *,
    overwrite: bool,
    report: str | None = None,
) -> None:
    """Under torchrun every rank calls this. The first writes, and all return once the folder is whole."""
    config, weights = _config_of(model), joined(model, model.state_dict())

    def write() -> None:
        with whole_folder(path, overwrite=overwrite, is_ours=_is_ours) as folder:
            workflow.save(folder / _WORKFLOW)
            _write_json(folder / _CONFIG, config)
            if metrics is not None:
                _write_json(folder / _METRICS, metrics)
            if report is not None:
                (folder / REPORT).write_text(report, "utf-8")
            write_tensors(folder / _WEIGHTS, weights, like=folder / _CONFIG)

    on_first_rank(write)


def load_recommender(
    path: Folder, allow_imports: bool, memory_limit: int | str | None, *, shard_on: torch.device | None = None
) -> tuple[Workflow, nn.Module]:
    """The workflow, and the model on the CPU.

    With `shard_on` every rank calls this, and gets the model on that device with its own part of the table.
    """
    folder = Path(path).expanduser()
    file = folder / _CONFIG
    if not file.is_file():
        cause = f"it has no {_CONFIG}" if folder.exists() else "it does not exist"
        raise HeadraceError(
            f"{path} is not a saved recommender: {cause}. "
            "Give the folder written by `headrace train` or Recommender.save."
        )
    try:
        config = json.loads(file.read_text())
        if config["format"] > FORMAT_VERSION or config["model"] not in _MODELS:
            raise HeadraceError(f"{path} was saved by a newer Headrace. Upgrade Headrace to load it.")
        model = _blank_model(config)
        file = folder / _WEIGHTS
        is_divided = shard_on is not None and current_world().size > 1
        _load_weights(model, load_file(file), leave_table_mapped=is_divided)
    except (OSError, ValueError, LookupError, TypeError, RuntimeError, SafetensorError) as error:
        cause = " ".join(repr(error).split())
        raise HeadraceError(f"{file} is missing or damaged ({cause}). Save the recommender again.") from error
    workflow = Workflow.load(folder / _WORKFLOW, allow_imports=allow_imports, memory_limit=memory_limit)
    if shard_on is not None:
        init(device=shard_on)
        shard(model, shard_on)
    return workflow, model


def _blank_model(config: Mapping[str, Any]) -> nn.Module:
    kind, arguments = _MODELS[config["model"]], config["arguments"]
    if issubclass(kind, RankingModel):
        arguments = arguments | {"table_device": "meta"}
    with seeded(0, CPU):  # Loading should not use up the caller's random numbers.
        model: nn.Module = kind.from_saved(Schema.from_json(config["features"]), arguments)
    return model


def _load_weights(model: nn.Module, mapped: Mapping[str, Tensor], *, leave_table_mapped: bool) -> None:
    """`mapped` are views of the file, and take no memory until they are read."""
    if isinstance(model, RankingModel):
        weights = {
            name: tensor if leave_table_mapped and name == TABLE else tensor.to(torch.float32, copy=True)
            for name, tensor in mapped.items()
        }
        model.load_state_dict(weights, assign=True)
    else:
        model.load_state_dict(mapped)


def _config_of(model: Any) -> dict[str, Any]:
    kind = type(model).__name__
    if _MODELS.get(kind) is not type(model):
        raise HeadraceError(
            f"{kind} is not one of Headrace's models, so it could not be rebuilt from a folder. "
            "Save the workflow with workflow.save, and the model's state_dict yourself."
        )
    return {
        "format": FORMAT_VERSION,
        "model": kind,
        "arguments": model.saved_arguments(),
        "features": model.schema.to_json(),
    }


def _is_recommender(folder: Path) -> bool:
    return (folder / _CONFIG).is_file() and (folder / _WEIGHTS).is_file() and (folder / _WORKFLOW).is_dir()


def _is_ours(entry: Path) -> bool:
    # The names alone are too common to prove anything.
    return entry.name in (_CONFIG, _WEIGHTS, _METRICS, _WORKFLOW, REPORT) and _is_recommender(entry.parent)


def _write_json(file: Path, content: Mapping[str, Any]) -> None:
    file.write_text(json.dumps(_without_nan(content), indent=1) + "\n")


def _without_nan(content: Any) -> Any:
    """JSON has no NaN, so an undefined metric is null."""
    if isinstance(content, Mapping):
        return {key: _without_nan(value) for key, value in content.items()}
    return None if isinstance(content, float) and math.isnan(content) else content
