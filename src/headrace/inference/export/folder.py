"""`export`, which writes a folder with a model, what prepares its inputs, and a description of both."""

import json
import logging
import os
import shutil
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch

from headrace.distributed.ranks import on_first_rank
from headrace.errors import HeadraceError, install_hint
from headrace.inference.export import standalone
from headrace.inference.export.graphs import TensorModel, copy_on_cpu, write_onnx, write_pt2
from headrace.inference.export.steps import TABLES, ExportedSteps
from headrace.inference.export.verification import sample_rows, verify
from headrace.inference.incomplete_events import unfiltered_columns
from headrace.inference.inputs import InputPipeline
from headrace.inference.recommender import Recommender, items_of
from headrace.io.commit.folders import check_output, folder_committer
from headrace.io.remote import AnyPath, Location, StorageOptions, located
from headrace.models.scoring import check_finite_weights, needs_every_rank, unwrapped
from headrace.tasks.registry import family_of
from headrace.workflow import fitted_graph_of

_log = logging.getLogger(__name__)

FORMATS = ("onnx", "pt2", "vectors")

_WRITERS = {"onnx": write_onnx, "pt2": write_pt2}
_DESCRIPTION, _SCRIPT, _SAMPLE, _ITEMS = "export.json", "predict.py", "sample.arrow", "items.parquet"
_ENTRIES = {
    _DESCRIPTION,
    _SCRIPT,
    _SAMPLE,
    _ITEMS,
    TABLES,
    "model.onnx",
    "model.onnx.data",
    "model.pt2",
    "__pycache__",
}


def export(
    run: Location | Recommender,
    *,
    format: str,
    out: Location,
    overwrite: bool = False,
    allow_imports: bool = False,
    storage_options: StorageOptions = None,
) -> None:
    """Write a model in a form that runs without Headrace. What cannot be exported is refused by name.

    Args:
        run: A Recommender on any device, or the folder of one.
        format: "onnx" or "pt2" for the model and what prepares its inputs, or "vectors" for the items'.
        out: The folder, which appears only once it has predicted as `run` does.
        overwrite: Replace an earlier export.
        allow_imports: As for `Recommender.load`.
        storage_options: For `run` and `out`, where they are URLs.
    """
    if format not in FORMATS:
        raise HeadraceError(f"The format (--format) cannot be {format!r}. Use 'onnx', 'pt2' or 'vectors'.")
    if format == "onnx" and not all(map(find_spec, ("onnxscript", "onnxruntime"))):
        raise HeadraceError(f"The format 'onnx' needs ONNX Script and ONNX Runtime. {install_hint('onnx')}")
    if not isinstance(run, Recommender | str | os.PathLike):
        raise HeadraceError(f"export takes a Recommender or its folder, not a {type(run).__name__}.")
    out = located(out, storage_options)
    on_first_rank(lambda: check_output(out, overwrite=overwrite, is_ours=_is_ours))
    if not isinstance(run, Recommender):
        run = Recommender.load(
            run, device="cpu", allow_imports=allow_imports, storage_options=storage_options
        )
    _check_model(unwrapped(run.model), format)
    recommender = Recommender(run.workflow, copy_on_cpu(unwrapped(run.model)))
    on_first_rank(lambda: _write(recommender, format, out, overwrite))
    _log.info("Exported to %s.", out)


def _check_model(model: Any, format: str) -> None:
    family, name = family_of(model), type(model).__name__
    if type(model) not in family.saved_classes.values():
        raise HeadraceError(
            f"{name} is not one of Headrace's models, so it cannot be exported. Trace it with torch.export."
        )
    if format not in family.export_formats:
        others = " or ".join(map(repr, family.export_formats))
        fix = f"Use the format {others}." if others else "Use `headrace serve`, or train a two-tower model."
        raise HeadraceError(f"{name}, a {family.name} model, cannot be exported as {format!r}. {fix}")
    if needs_every_rank(model):
        raise HeadraceError(f"The tables of this {name} are sharded. Save it, and export that folder.")
    check_finite_weights(model)


def _write(recommender: Recommender, format: str, out: Location, overwrite: bool) -> None:
    model: Any = recommender.model
    description: dict[str, Any] = {"format": standalone.FORMAT_VERSION, "model": type(model).__name__}
    tables = {}
    if format != "vectors":
        graph = TensorModel(recommender.workflow, model)
        steps, preparation = _preparation(recommender, graph)
        description |= {"file": f"model.{format}", "sample": _SAMPLE, **preparation}
        tables, rows = dict(steps.tables), sample_rows(recommender, steps)
    if family_of(model).recommends is not None:
        tables[_ITEMS] = recommender.item_vectors()
        description["items"] = {"table": _ITEMS}
        if format != "vectors":
            description["items"] |= {
                "first_id": items_of(recommender, "export").ids.first_id,
                "input": graph.inputs[model.schema.names.index(model.item)]["name"],
                "exclude_seen": model.exclude_seen,
            }
    with folder_committer(out, overwrite=overwrite, is_ours=_is_ours) as committer:
        folder = committer.staging
        (folder / _DESCRIPTION).write_text(json.dumps(description, indent=1) + "\n", "utf-8")
        for name, table in tables.items():
            (folder / name).parent.mkdir(exist_ok=True)
            pq.write_table(table, folder / name)
        if format != "vectors":
            with pa.ipc.new_file(folder / _SAMPLE, rows.schema) as writer:
                writer.write_table(rows)
            shutil.copyfile(standalone.__file__, folder / _SCRIPT)
            with warnings.catch_warnings():  # These are about PyTorch's own code.
                warnings.filterwarnings("ignore", category=FutureWarning)
                warnings.filterwarnings("ignore", "The tensor attributes .*_flat_weights")
                warnings.filterwarnings("ignore", "The given buffer is not writable")
                _write_graph(graph, format, folder / description["file"])
                verify(recommender, folder, rows)
        committer.commit()


def _write_graph(graph: TensorModel, format: str, path: Path) -> None:
    try:
        _WRITERS[format](graph, path)
    except (RuntimeError, ValueError) as error:
        raise HeadraceError(
            f"PyTorch {torch.__version__} could not export this model as {format!r}: "
            f"{str(error.__cause__ or error).strip()[:500]!r}. Try another format, or use `headrace serve`."
        ) from error


def _preparation(recommender: Recommender, graph: TensorModel) -> tuple[ExportedSteps, dict[str, Any]]:
    """The steps, and the part of the description that leads from raw rows to the model's outputs."""
    workflow, names = recommender.workflow, graph.features.names
    pipeline = InputPipeline(fitted_graph_of(workflow), workflow.input_schema, names, ())
    values, keys = pipeline.plan.outputs, pipeline.kept.names
    steps = ExportedSteps([values[name] for name in (*names, *keys)])
    weight = getattr(getattr(recommender.model, "columns", None), "weight", None)
    return steps, {
        "raw": [
            {"name": each.name, "type": str(each.schema.dtype), "is_id": each.name in pipeline.plan.id_inputs}
            for each in steps.raw
        ],
        "drop_rows_without": unfiltered_columns(workflow),
        "steps": steps.steps,
        "keys": {name: steps.name_of(values[name]) for name in keys},
        "inputs": [
            described | {"column": steps.name_of(values[name])} | ({"minimum": 0} if name == weight else {})
            for name, described in zip(names, graph.inputs, strict=True)
        ],
        "outputs": graph.outputs,
    }


def _is_ours(entry: AnyPath) -> bool:
    return entry.name in _ENTRIES and (entry.parent / _DESCRIPTION).is_file()
