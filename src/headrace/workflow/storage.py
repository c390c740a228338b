"""A workflow as a folder: `workflow.json`, and a Parquet file for each fitted unit. Nothing is pickled."""

import dataclasses
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from headrace import ops
from headrace.errors import HeadraceError
from headrace.ops.base import FittedOp, Op
from headrace.ops.graph import Apply, Choice, Drop, Join, Node, Select, in_order
from headrace.runtime.folders import whole_folder
from headrace.schema import Schema, Tags
from headrace.workflow.plan import StateKey

FORMAT_VERSION = 1

_MANIFEST = "workflow.json"
_OUR_FILES = re.compile(r"workflow\.json|state-[0-9]+\.parquet")


def save_workflow(
    path: str | os.PathLike[str],
    graph: Node,
    inputs: Schema | None,
    states: Mapping[StateKey, Any],
    overwrite: bool,
) -> None:
    nodes = in_order(graph)
    places = {node: place for place, node in enumerate(nodes)}
    manifest = {
        "format": FORMAT_VERSION,
        "nodes": [
            _node_to_json(node) | {"parents": [places[each] for each in node.parents]} for node in nodes
        ],
        "inputs": None if inputs is None else inputs.to_json(),
        "states": [{"node": place, "columns": unit} for place, unit in states],
    }
    with whole_folder(
        path, overwrite=overwrite, is_ours=lambda entry: bool(_OUR_FILES.fullmatch(entry.name))
    ) as folder:
        for number, ((place, _), state) in enumerate(states.items()):
            table = _fitted_op(nodes[place]).save_state(state)
            pq.write_table(
                table, folder / f"state-{number}.parquet", use_dictionary=False, write_page_checksum=True
            )
        (folder / _MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")


def load_workflow(path: str | os.PathLike[str]) -> tuple[Node, Schema | None, dict[StateKey, Any]]:
    folder = Path(path).expanduser()
    file = folder / _MANIFEST
    if not file.is_file():
        raise HeadraceError(
            f"{path} is not a saved workflow: it has no {_MANIFEST}. Give the folder of Workflow.save."
        )
    try:
        manifest = json.loads(file.read_text())
        if manifest["format"] > FORMAT_VERSION:
            raise HeadraceError(f"{path} was saved by a newer Headrace. Upgrade Headrace to load it.")
        nodes: list[Node] = []
        for saved in manifest["nodes"]:
            nodes.append(_node_from_json(saved, [nodes[place] for place in saved["parents"]]))
        graph, inputs = (
            nodes[-1],
            None if manifest["inputs"] is None else Schema.from_json(manifest["inputs"]),
        )
        states = {}
        for number, saved in enumerate(manifest["states"]):
            op, key = _fitted_op(nodes[saved["node"]]), (saved["node"], tuple(saved["columns"]))
            file = folder / f"state-{number}.parquet"
            with pq.ParquetFile(file, page_checksum_verification=True) as parquet:
                states[key] = op.load_state(parquet.read())
    except (OSError, ValueError, LookupError, TypeError, pa.ArrowException) as error:
        raise HeadraceError(f"{file} is missing or damaged ({error!r}). Save the workflow again.") from error
    return graph, inputs, states


def _fitted_op(node: Node) -> FittedOp[Any]:
    if not isinstance(node, Apply) or not isinstance(node.op, FittedOp):
        raise TypeError("statistics belong to a node that has none")
    return node.op


def _node_to_json(node: Node) -> dict[str, Any]:
    if isinstance(node, Select):
        return {
            "select": [{"tag": choice} if isinstance(choice, Tags) else choice for choice in node.choices]
        }
    if isinstance(node, Apply):
        return {"op": type(node.op).__name__, "arguments": _arguments(node.op)}
    return {"combine": "join" if isinstance(node, Join) else "drop"}


def _node_from_json(saved: dict[str, Any], parents: list[Node]) -> Node:
    if "select" in saved:
        return Select(parents[0] if parents else None, tuple(map(_choice_from_json, saved["select"])))
    if "op" not in saved:
        return Join(tuple(parents)) if saved["combine"] == "join" else Drop(*parents)
    if saved["op"] not in ops.__all__:
        raise HeadraceError(
            f"The workflow uses the op {saved['op']!r}, which is unknown here. Upgrade Headrace."
        )
    return Apply(parents[0], getattr(ops, saved["op"])(**saved["arguments"]))


def _choice_from_json(saved: Any) -> Choice:
    if isinstance(saved, dict):
        return Tags(saved["tag"])
    return saved if isinstance(saved, str) else tuple(saved)


def _arguments(op: Op) -> dict[str, Any]:
    if getattr(ops, type(op).__name__, None) is not type(op) or not dataclasses.is_dataclass(op):
        raise HeadraceError(
            f"{type(op).__name__} is not one of Headrace's ops, so the workflow cannot be saved."
        )
    arguments = {field.name: getattr(op, field.name) for field in dataclasses.fields(op)}
    return {
        name: _type_name(value) if isinstance(value, pa.DataType) else value
        for name, value in arguments.items()
    }


def _type_name(dtype: pa.DataType) -> str:
    return f"float{dtype.bit_width}" if pa.types.is_floating(dtype) else str(dtype)
