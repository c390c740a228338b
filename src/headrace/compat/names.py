"""Merlin's module names, and what to use in place of the names that are not offered.

Merlin spreads its names over many modules. Here each group has one module, for which the others stand.
"""

import sys
from collections.abc import Sequence
from difflib import get_close_matches
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, Any

PREFIX = "headrace.compat."

_OP_MODULES = """add_metadata bucketize categorify clip column_similarity data_stats difference_lag
drop_low_cardinality dropna fill filter groupby hash_bucket hashed_cross join_external join_groupby lambdaop
list_slice logop normalize operator reduce_dtype_size rename stat_operator target_encoding value_counts"""

_STAND_FOR = {
    "merlin.core": "merlin.core.compat merlin.core.dispatch merlin.core.protocols merlin.core.utils "
    "nvtabular.dispatch nvtabular.utils",
    "merlin.dag": "merlin.dag.base_operator merlin.dag.node merlin.dag.operator merlin.dag.selector "
    "merlin.dag.ops.stat_operator merlin.dag.ops.subgraph nvtabular.graph",
    "merlin.dataloader": "merlin.dataloader.torch merlin.loader merlin.loader.torch nvtabular.loader "
    "nvtabular.loader.torch",
    "merlin.io": "merlin.io.dataset merlin.io.shuffle nvtabular.io nvtabular.io.dataset nvtabular.io.shuffle",
    "merlin.schema": "merlin.schema.schema merlin.schema.tags",
    "merlin_models": "merlin.models merlin.models.utils merlin.models.utils.dataset "
    "merlin.models.utils.example_utils",
    "nvtabular.ops": "merlin.dag.ops merlin.dag.ops.add_metadata merlin.dag.ops.rename merlin.dag.ops.udf "
    + " ".join(f"nvtabular.ops.{name}" for name in _OP_MODULES.split()),
    "nvtabular.workflow": "nvtabular.workflow.node nvtabular.workflow.workflow",
    "transformers4rec": "transformers4rec.utils transformers4rec.utils.data_utils",
}
ALIASES = {alias: module for module, aliases in _STAND_FOR.items() for alias in aliases.split()}

INSTEAD = {
    "Distributed Serial set_dask_client global_dask_client": (
        "`hr.local_cluster()`, or any Dask client. Datasets of files use the current one"
    ),
    "Graph Workflow.graph Workflow.column_group": "`workflow.output_node`, and `print(workflow)`",
    "Workflow.add_feature Workflow.add_preprocess Workflow.apply Workflow.update_stats": (
        "`Workflow(columns >> op).fit_transform(dataset)`"
    ),
    "Node.columns": "`node.output_columns.names`, after a fit",
    "Categorify.categories": "`workflow.decode(column, ids)`, or the files in `categories/`",
    "DataStats.output": '`workflow.output_schema[name].properties["stats"]`',
    "Dataset.to_hugectr Dataset.to_npy Dataset.regenerate_dataset Dataset.validate_dataset": (
        "`to_parquet` or `compute`. Parquet files of any layout are read"
    ),
    "Dataset.partition_lens Dataset.file_partition_map DataFrameIter": "`dataset.to_iter()`",
    "shuffle_df": "`frame.sample(frac=1)`",
    "TagSet": "a set of `Tags`",
    "ColumnSchema.shape ColumnSchema.with_shape": "`is_list`, `is_ragged` and `value_count`",
    "merlin.dtypes": "NumPy's or Arrow's types",
    "merlin.schema.io": "`Dataset(folder).schema`, which reads Merlin's schema files",
    "merlin.table": "pandas, Arrow or Polars frames",
    "merlin.dataloader.ops": "`hr.Pad` for Padding, and `hr.Lookup` for EmbeddingOperator",
    "merlin.dataloader.tensorflow merlin.dataloader.jax merlin.loader.tensorflow "
    "nvtabular.loader.tensorflow": "PyTorch's `Loader`, or that framework's own reader on the Parquet files",
    "merlin.models.tf merlin.models.torch merlin.models.xgb nvtabular.framework_utils": (
        "`hr.models` with `hr.Trainer`, or `hr.train_ranking` and `hr.train_retrieval`"
    ),
    "transformers4rec.torch transformers4rec.config": "`hr.models.NextItem`, or `hr.train_next_item`",
    "merlin.systems nvtabular.inference": "`hr.Recommender` and `headrace serve`",
    "merlin.datasets": "your own copy of the data, or `headrace demo`",
    "nvtabular.tools": "`headrace inspect`",
}
"""For modules, `Class.member`s, and the names within any module."""

_ADVICE = {name: advice for names, advice in INSTEAD.items() for name in names.split()}


def not_offered(owner: str, name: str, offered: Sequence[str]) -> str:
    """The message for a name that a module or class lacks."""
    missing = f"Headrace does not offer {owner}.{name}."
    if advice := _ADVICE.get(f"{owner}.{name}") or _ADVICE.get(name):
        return f"{missing} Use {advice}."
    close = get_close_matches(name, [each for each in offered if not each.startswith("_")], n=1, cutoff=0.8)
    guess = f" Did you mean {close[0]}?" if close else ""
    return f"{missing}{guess} The manual's page 'Moving from Merlin' lists what it has, and the alternatives."


class Advising:
    """A base class whose missing members raise an AttributeError with the alternative."""

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            kind = type(self)
            if not kind.__module__.startswith(PREFIX):
                raise AttributeError(f"{kind.__name__!r} object has no attribute {name!r}")
            raise AttributeError(not_offered(kind.__name__, name, dir(self)))


def complete(module_name: str) -> None:
    """Let a module have the submodules of Merlin's, and give advice on the names that it lacks."""
    module = sys.modules[module_name]
    own = module_name.removeprefix(PREFIX)
    target = module if own not in ALIASES else import_module(PREFIX + ALIASES[own])

    def missing(name: str) -> Any:
        if name == "__all__" or name in target.__all__:
            return vars(target)[name]
        if f"{own}.{name}" in ALIASES:
            return import_module(f"{module_name}.{name}")
        raise AttributeError(not_offered(own, name, target.__all__))

    vars(module).setdefault("__path__", [])
    vars(module).update(__getattr__=missing, __dir__=lambda: list(target.__all__))


class _Aliases(MetaPathFinder, Loader):
    """Python asks it for a module only after it has found no file."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        own = name.removeprefix(PREFIX)
        if own == name or "." not in own:
            return None
        if own in ALIASES:
            return ModuleSpec(name, self, is_package=True)
        # `from module import name` ends here too. It would swallow an error that had this module's `name`.
        parent, _, last = own.rpartition(".")
        raise ModuleNotFoundError(not_offered(parent, last, dir(sys.modules[PREFIX + parent])))

    def exec_module(self, module: ModuleType) -> None:
        complete(module.__name__)


sys.meta_path.append(_Aliases())
