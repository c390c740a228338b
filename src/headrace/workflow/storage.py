"""A workflow as a folder: `workflow.json`, and Parquet files of statistics and tables. Nothing is pickled."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

from headrace.errors import HeadraceError
from headrace.io.commit.folders import whole_folder
from headrace.ops import Categorify
from headrace.ops.base import FittedOp
from headrace.ops.graph import Apply, Choice, Drop, Join, Node, Select, Tagged, in_order
from headrace.runtime.device import CPU
from headrace.runtime.memory import budget_for
from headrace.schema import Schema
from headrace.workflow.plan import IMPORTED, StateKey
from headrace.workflow.saved_ops import OpReader, OpWriter
from headrace.workflow.saved_tables import damaged, read_large_table, read_table, table_bytes, write_table

FORMAT_VERSION = 1

_MANIFEST = "workflow.json"
# With their indexes, statistics take about three times their size.
_SHARE_FOR_STATES, _NEGLIGIBLE_BYTES = 1 / 6, 1 << 18
_OUR_FILES = re.compile(r"workflow\.json|(state|table)-[0-9]+\.parquet")


def save_workflow(
    path: str | os.PathLike[str],
    graph: Node,
    inputs: Schema | None,
    states: Mapping[StateKey, Any],
    overwrite: bool,
) -> None:
    nodes = in_order(graph)
    places = {node: place for place, node in enumerate(nodes)}
    writer = OpWriter(places)
    manifest = {
        "format": FORMAT_VERSION,
        "nodes": [
            _node_to_json(node, writer) | {"parents": [places[each] for each in node.parents]}
            for node in nodes
        ],
        "inputs": None if inputs is None else inputs.to_json(),
        "states": [{"node": place, "columns": unit} for place, unit in states],
    }
    with whole_folder(
        path, overwrite=overwrite, is_ours=lambda entry: bool(_OUR_FILES.fullmatch(entry.name))
    ) as folder:
        for number, ((place, _), state) in enumerate(states.items()):
            write_table(_fitted_op(nodes, place).save_state(state), folder / f"state-{number}.parquet")
        for number, table in enumerate(writer.tables):
            write_table(table, folder / f"table-{number}.parquet")
        (folder / _MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")


def load_workflow(
    path: str | os.PathLike[str], allow_imports: bool, memory_limit: int | None
) -> tuple[Node, Schema | None, dict[StateKey, Any]]:
    folder = Path(path).expanduser()
    file = folder / _MANIFEST
    if not file.is_file() and (folder / "workflow.pkl").is_file():
        raise HeadraceError(
            f"{path} was saved by NVTabular, as a pickle, which Headrace does not open. "
            "Write its graph with headrace.ops, and call Workflow.from_merlin(graph, folder)."
        )
    if not file.is_file():
        raise HeadraceError(
            f"{path} is not a saved workflow: it has no {_MANIFEST}. Give the folder of Workflow.save."
        )
    try:
        manifest = json.loads(file.read_text())
        if manifest["format"] > FORMAT_VERSION:
            raise HeadraceError(f"{path} was saved by a newer Headrace. Upgrade Headrace to load it.")
        nodes: list[Node] = []
        reader = OpReader(
            nodes, lambda number: read_table(folder / f"table-{number:d}.parquet"), allow_imports
        )
        for saved in manifest["nodes"]:
            nodes.append(_node_from_json(saved, [nodes[place] for place in saved["parents"]], reader))
        graph, inputs = (
            nodes[-1],
            None if manifest["inputs"] is None else Schema.from_json(manifest["inputs"]),
        )
        keys = [(saved["node"], tuple(saved["columns"])) for saved in manifest["states"]]
        files = {key: folder / f"state-{number}.parquet" for number, key in enumerate(keys)}
        sizes, budget = {key: table_bytes(each) for key, each in files.items()}, budget_for(CPU, memory_limit)
        states, room = dict.fromkeys(keys), max(int(budget.host * _SHARE_FOR_STATES), _NEGLIGIBLE_BYTES)
        for key in sorted(keys, key=sizes.__getitem__):
            op, file = _fitted_op(nodes, key[0]), files[key]
            if sizes[key] <= room or not op.can_spill or key[0] == IMPORTED:
                states[key] = op.load_state(read_table(file))
            else:
                states[key] = op.load_large(*read_large_table(file, type(op).__name__, budget), room)
            room = max(0, room - sizes[key])
    except (OSError, ValueError, LookupError, TypeError, pa.ArrowException) as error:
        raise damaged(file, error) from error
    return graph, inputs, states


def _fitted_op(nodes: list[Node], place: int) -> FittedOp[Any]:
    if place == IMPORTED:
        return Categorify()
    node = nodes[place]
    if not isinstance(node, Apply) or not isinstance(node.op, FittedOp):
        raise TypeError("statistics belong to a node that has none")
    return node.op


def _node_to_json(node: Node, writer: OpWriter) -> dict[str, Any]:
    if isinstance(node, Select):
        return {
            "select": [
                {"tag": choice.tag} if isinstance(choice, Tagged) else choice for choice in node.choices
            ]
        }
    if isinstance(node, Apply):
        return writer.to_json(node.op)
    return {"combine": "join" if isinstance(node, Join) else "drop"}


def _node_from_json(saved: dict[str, Any], parents: list[Node], reader: OpReader) -> Node:
    if "select" in saved:
        return Select(parents[0] if parents else None, tuple(map(_choice_from_json, saved["select"])))
    if "op" not in saved:
        return Join(tuple(parents)) if saved["combine"] == "join" else Drop(*parents)
    return Apply(parents[0], reader.from_json(saved))


def _choice_from_json(saved: Any) -> Choice:
    if isinstance(saved, dict):
        return Tagged(saved["tag"])
    return saved if isinstance(saved, str) else tuple(saved)
