"""A model's forward pass as a graph over plain tensors, in PyTorch's format (PT2) or in ONNX.

The graph is traced from the code that `predict` runs. Its lists are padded on the left, since neither format
has a ragged tensor.
"""

import copy
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from headrace.loader import Batch
from headrace.models.scoring import tensors_of
from headrace.schema import Schema, Tags
from headrace.table import Numbers
from headrace.tasks.family import ScoreOptions
from headrace.tasks.registry import family_of
from headrace.workflow import Workflow

# PyTorch takes a size of 0 or 1 for a constant, and no test of a size should hold only by chance.
_TRACED_ROWS, _TRACED_LENGTH = 5, 7


def copy_on_cpu(model: nn.Module) -> nn.Module:
    """A copy for evaluation, which shares the tensors that are on the CPU already."""
    moved: dict[int, Any] = {}
    for tensor in tensors_of(model):
        plain = tensor.detach().cpu()
        moved[id(tensor)] = (
            nn.Parameter(plain, requires_grad=False) if isinstance(tensor, nn.Parameter) else plain
        )
    return copy.deepcopy(model, moved).eval()


class _Scores(nn.Module):
    """Maps a Batch to the columns that `predict` gives for a ranking model."""

    def __init__(self, workflow: Workflow, model: Any) -> None:
        super().__init__()
        self.model, self._scorer = (
            model,
            family_of(model).scorer(workflow, model, model.schema, ScoreOptions()),
        )

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        columns = self._scorer.columns(self._scorer.score(batch))
        return {name: column.values for name, column in columns.items() if isinstance(column, Numbers)}


class TensorModel(nn.Module):
    """Maps a tensor for each of the `inputs` of a description to a tuple of the `outputs`."""

    def __init__(self, workflow: Workflow, model: Any) -> None:
        super().__init__()
        self.features: Schema = model.schema
        recommends = family_of(model).recommends
        make = None if recommends is None else recommends.query_module
        self.inner = _Scores(workflow, model) if make is None else make(model)
        self.inputs = [_described(self.features, name) for name in self.features.names]
        self.eval()
        with torch.no_grad():
            outputs = self._named(self.examples())
        self.outputs = [
            {"name": name, "type": str(each.dtype).removeprefix("torch."), "shape": ["rows", *each.shape[1:]]}
            for name, each in outputs.items()
        ]

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(self._named(tensors).values())

    def examples(self) -> tuple[Tensor, ...]:
        sizes = {"rows": _TRACED_ROWS, "length": _TRACED_LENGTH}
        return tuple(
            torch.zeros([sizes.get(size, size) for size in each["shape"]], dtype=getattr(torch, each["type"]))
            for each in self.inputs
        )

    def _named(self, tensors: tuple[Tensor, ...]) -> Mapping[str, Tensor]:
        columns = {}
        for name, described, tensor in zip(self.features.names, self.inputs, tensors, strict=True):
            if "length" in described["shape"]:
                # With more padding, no runtime meets a list's dimension of 0.
                padding = tensor.new_zeros(tensor.shape[0], 2, *tensor.shape[2:])
                tensor = torch.cat([padding, tensor], dim=1)
            columns[name] = tensor
        outputs: Mapping[str, Tensor] = self.inner(Batch(columns, schema=self.features))
        return outputs


def _described(features: Schema, name: str) -> dict[str, Any]:
    column, shape = features[name], list[str | int](["rows"])
    if column.is_list:
        shape.append(getattr(column.dtype, "list_size", "length"))
    kind = (
        {"type": "int64", "ids": column.cardinality}
        if Tags.CATEGORICAL in column.tags
        else {"type": "float32"}
    )
    # The prefix keeps a column's name apart from those of the outputs and of the graph's own values.
    return {"name": f"in_{name}", "shape": shape, **kind}


def traced(model: TensorModel) -> ExportedProgram:
    dynamic = tuple(
        {axis: Dim.DYNAMIC for axis, size in enumerate(each["shape"]) if isinstance(size, str)}
        for each in model.inputs
    )
    with torch.no_grad():
        program = torch.export.export(model, model.examples(), dynamic_shapes=(dynamic,), strict=False)
    for part in program.graph_module.modules():
        for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)  # It has this machine's paths.
    return program


def write_pt2(model: TensorModel, path: Path) -> None:
    program = traced(model)
    program.example_inputs = None  # They would be pickled.
    torch.export.save(program, path)


def write_onnx(model: TensorModel, path: Path) -> None:
    """Large weights go in a second file, whose name ends in .data, since ONNX's own may have only 2 GB."""
    from onnxscript import ir

    from headrace.inference.export.onnx_ops import OPSET, TRANSLATIONS

    # It warns of each of torchvision's operations if that is not installed.
    logging.getLogger("torch.onnx._internal.exporter._registration").setLevel(logging.ERROR)
    program = torch.onnx.export(
        traced(model),
        input_names=[each["name"] for each in model.inputs],
        output_names=[str(each["name"]) for each in model.outputs],
        opset_version=OPSET,
        custom_translation_table=TRANSLATIONS,
        verbose=False,
    )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Notes on the tracing, which can outweigh a small model.
    graph = program.model.graph
    for value, described in zip(
        (*graph.inputs, *graph.outputs), (*model.inputs, *model.outputs), strict=True
    ):
        # Lists of different columns need not be equally long.
        value.shape = ir.Shape(
            [f"{value.name}_length" if size == "length" else size for size in described["shape"]]
        )
    program.save(path)
