"""Headrace takes raw interaction logs to a trained recommender.

Names are imported on first use, so that the command line starts without PyTorch.
"""

import gc
import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from headrace.version import __version__

if TYPE_CHECKING:
    from headrace import models, ops
    from headrace.dataset import Dataset
    from headrace.errors import HeadraceError
    from headrace.execution.dask.cluster import local_cluster
    from headrace.inference import Recommender
    from headrace.inference.export.folder import export
    from headrace.loader import Batch, Loader, Lookup, Pad, Ragged
    from headrace.loader.conversions import torchrec_tables
    from headrace.metrics.top_k import Evaluation
    from headrace.ops.expressions import col
    from headrace.ops.graph import ColumnSelector
    from headrace.recipes.next_item.protocols import fit_over_windows, leave_one_out, time_windows
    from headrace.recipes.next_item.recipe import train_next_item
    from headrace.recipes.ranking.recipe import train_ranking
    from headrace.recipes.retrieval.recipe import train_retrieval
    from headrace.recipes.two_stage.recipe import train_two_stage
    from headrace.runtime.launch import init
    from headrace.schema import ColumnSchema, Schema, Tags
    from headrace.training import Optimization, Trainer
    from headrace.workflow import Workflow

__all__ = [
    "Batch",
    "ColumnSchema",
    "ColumnSelector",
    "Dataset",
    "Evaluation",
    "HeadraceError",
    "Loader",
    "Lookup",
    "Optimization",
    "Pad",
    "Ragged",
    "Recommender",
    "Schema",
    "Tags",
    "Trainer",
    "Workflow",
    "__version__",
    "col",
    "export",
    "fit_over_windows",
    "init",
    "leave_one_out",
    "local_cluster",
    "models",
    "ops",
    "time_windows",
    "torchrec_tables",
    "train_next_item",
    "train_ranking",
    "train_retrieval",
    "train_two_stage",
]

_HOMES = {
    "Batch": "loader",
    "ColumnSchema": "schema",
    "ColumnSelector": "ops.graph",
    "Dataset": "dataset",
    "Evaluation": "metrics.top_k",
    "HeadraceError": "errors",
    "Loader": "loader",
    "Lookup": "loader",
    "Optimization": "training",
    "Pad": "loader",
    "Ragged": "loader",
    "Recommender": "inference",
    "Schema": "schema",
    "Tags": "schema",
    "Trainer": "training",
    "Workflow": "workflow",
    "col": "ops.expressions",
    "export": "inference.export.folder",
    "fit_over_windows": "recipes.next_item.protocols",
    "init": "runtime.launch",
    "leave_one_out": "recipes.next_item.protocols",
    "local_cluster": "execution.dask.cluster",
    "time_windows": "recipes.next_item.protocols",
    "torchrec_tables": "loader.conversions",
    "train_next_item": "recipes.next_item.recipe",
    "train_ranking": "recipes.ranking.recipe",
    "train_retrieval": "recipes.retrieval.recipe",
    "train_two_stage": "recipes.two_stage.recipe",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(_imported(_HOMES[name]), name)
    if name in ("models", "ops"):
        return _imported(name)
    raise AttributeError(f"module 'headrace' has no attribute {name!r}")


def _imported(name: str) -> ModuleType:
    """The collector is kept off the new objects, since its passes would add half to the import's time."""
    if (name := f"headrace.{name}") in sys.modules or not gc.isenabled():
        return import_module(name)
    gc.disable()
    try:
        return import_module(name)
    finally:
        if not gc.get_freeze_count():  # This moves them to the oldest generation without a pass.
            gc.freeze()
            gc.unfreeze()
        gc.enable()


def __dir__() -> list[str]:
    return __all__
