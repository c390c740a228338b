"""A saved workflow: a folder of `workflow.json`, and Parquet files of statistics and tables.

Nothing is pickled. `saved_ops` turns ops into JSON. Tables come back in exactly the types that they had.
"""

import json
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypedDict

import pyarrow as pa
import pyarrow.parquet as pq

from headrace.distributed.world import current_world
from headrace.errors import HeadraceError
from headrace.execution.large_table import LargeTable
from headrace.execution.spill import Spilled, spill_table
from headrace.execution.stores import Provenance
from headrace.io.commit.folders import check_output, folder_committer, read_whole
from headrace.io.commit.records import (
    SavedColumn,
    check_type,
    checksum_of,
    file_checksum,
    parse_record,
    reading,
    record_bytes,
    verify_file,
)
from headrace.io.remote import AnyPath, Location
from headrace.io.text.settings import VERSION_1_SETTINGS, TextSettings
from headrace.ops import Categorify
from headrace.ops.base import StatefulOp
from headrace.ops.graph import Apply, Choice, Drop, Join, Node, Select, Tagged, in_order
from headrace.ops.mixins.revision import Revised
from headrace.ops.mixins.spilling import Spillable
from headrace.ops.temporal import TemporalOp
from headrace.ops.temporal.versions import SavedVersions
from headrace.runtime.allocators import Sweeper
from headrace.runtime.device import CPU
from headrace.runtime.memory import Budget, budget_for
from headrace.runtime.scratch import Scratch
from headrace.schema import Schema, dtype_from_json, dtype_to_json
from headrace.table import Table
from headrace.workflow.fitted_graph import FittedGraph
from headrace.workflow.plan import IMPORTED, Plan, StateKey
from headrace.workflow.saved_ops import OpReader, OpWriter

# Parquet has no timestamps in seconds, among others.
_TYPES = b"headrace.types"
_BATCHES_PER_BUDGET, _MAX_BATCH_BYTES = 16, 64 << 20

FORMAT_VERSION = 3
RECORD = "workflow.json"

# With their indexes, statistics take about three times their size.
_SHARE_FOR_STATES, _NEGLIGIBLE_BYTES = 1 / 6, 1 << 18
_OUR_FILES = re.compile(r"workflow\.json|(state|table)-[0-9]+\.parquet")
_FIX = "Restore it, or save the workflow again."


class _Node(TypedDict):
    parents: list[int]
    select: list[Any]
    combine: Literal["join", "drop"]
    op: str
    revision: int
    arguments: dict[str, Any]


class _State(TypedDict):
    node: int
    columns: list[str]


class _SavedWorkflow(TypedDict):
    nodes: list[_Node]
    inputs: list[SavedColumn] | None
    states: list[_State]


def save_workflow(
    path: Location,
    workflow: FittedGraph,
    overwrite: bool,
    *,
    add_categories: Callable[[Path], None] = lambda folder: None,
) -> None:
    """One rank may call it, or all. So there is no collective: a rank that finds its work done stops.

    `add_categories` may add NVTabular's folder of vocabularies, which loading does not read.
    """
    has_peers = current_world().size > 1
    with folder_committer(path, overwrite=overwrite or has_peers, is_ours=_is_ours) as committer:
        checksum = write_workflow(committer.staging, workflow)
        add_categories(committer.staging)
        if not (has_peers and read_whole(path, partial(_holds, checksum=checksum), _is_wanted)):
            check_output(path, overwrite=overwrite, is_ours=_is_ours)
            committer.commit()


def write_workflow(folder: Path, workflow: FittedGraph) -> str:
    """Fill an empty folder, and return the checksum of all that it then holds."""
    graph, inputs, states = workflow.graph, workflow.inputs, workflow.states
    nodes = in_order(graph)
    places = {node: place for place, node in enumerate(nodes)}
    writer = OpWriter(places)
    saved_nodes = [
        _node_to_json(node, writer) | {"parents": [places[each] for each in node.parents]} for node in nodes
    ]
    if workflow.captured:
        workflow.captured.check()
    record = {
        # A release that knows only version 1 would ignore a revision, and follow the op's old rule.
        "format": max(writer.format, 2 if any("revision" in saved for saved in saved_nodes) else 1),
        "nodes": saved_nodes,
        "inputs": None if inputs is None else inputs.to_json(),
        "states": [{"node": place, "columns": unit} for place, unit in states],
        "text": workflow.text_settings,
    }
    for number, ((place, _), state) in enumerate(states.items()):
        write_table(_fitted_op(nodes, place).save_state(state), folder / f"state-{number}.parquet")
    for number, table in enumerate(writer.tables):
        write_table(table, folder / f"table-{number}.parquet")
    files = {file.name: file_checksum(file) for file in sorted(folder.iterdir())}
    (folder / RECORD).write_bytes(record_bytes(record, files))
    return str(workflow_checksum(folder))


def workflow_checksum(folder: Path) -> str | None:
    """The checksum that the folder's record states, if it has one."""
    return checksum_of(_read_record(folder))


def load_workflow(path: Location, allow_imports: bool, memory_limit: int | None) -> FittedGraph:
    return read_whole(
        path, partial(_read, allow_imports=allow_imports, memory_limit=memory_limit), _is_wanted
    )


def _read(folder: Path, allow_imports: bool, memory_limit: int | None) -> FittedGraph:
    file = folder / RECORD
    if not file.is_file() and (folder / "workflow.pkl").is_file():
        raise HeadraceError(
            f"{folder} was saved by NVTabular, as a pickle, which Headrace does not open. "
            "Write its graph with headrace.ops, and call Workflow.from_merlin(graph, folder)."
        )
    if not file.is_file():
        raise HeadraceError(
            f"{folder} is not a saved workflow: it has no {RECORD}. Give the folder of Workflow.save."
        )
    record, budget = _read_record(folder), budget_for(CPU, memory_limit)

    def table(number: int) -> pa.Table | SavedVersions:
        with reading(stored := folder / f"table-{number:d}.parquet", _fix_for(record)):
            verify_file(record, stored)
            is_large = table_bytes(stored) > max(budget.host * _SHARE_FOR_STATES, _NEGLIGIBLE_BYTES)
            users = (node for node in record["nodes"] if node.get("op") == "JoinAsOf")
            if is_large and any(node["references"]["table"] == {"table": number} for node in users):
                return SavedVersions(*read_large_table(stored, "JoinAsOf", budget))
            return read_table(stored)

    with reading(file, _FIX):
        check_type(record, _SavedWorkflow, "workflow")
        nodes: list[Node] = []
        reader = OpReader(nodes, table, allow_imports)
        for saved in record["nodes"]:
            nodes.append(_node_from_json(saved, [reader.node(place) for place in saved["parents"]], reader))
        inputs = None if record["inputs"] is None else Schema.from_json(record["inputs"])
        text = record.get("text", None if inputs is None else VERSION_1_SETTINGS)
        TextSettings.from_json(text, file)
        workflow = FittedGraph(nodes[-1], inputs, _read_states(folder, record, nodes, budget), text)
        if inputs is not None and checksum_of(record) is None:
            # Without a checksum, only planning shows that the graph, the inputs and the statistics agree.
            plan = Plan(workflow.graph, inputs, workflow.states)
            if unfitted := [type(step.op).__name__ for step in plan.steps if step.needs_fit]:
                raise ValueError(f"it has no statistics for {unfitted[0]}")
    return workflow


def _read_record(folder: Path) -> dict[str, Any]:
    with reading(folder / RECORD, _FIX):
        return parse_record((folder / RECORD).read_bytes(), folder / RECORD, FORMAT_VERSION)


def _read_states(
    folder: Path, record: Mapping[str, Any], nodes: list[Node], budget: Budget
) -> dict[StateKey, Any]:
    """The smallest go into memory first, and those for which there is no room stay on disk."""
    keys = [(saved["node"], tuple(saved["columns"])) for saved in record["states"]]
    files, sizes = {key: folder / f"state-{number}.parquet" for number, key in enumerate(keys)}, {}
    for key, file in files.items():
        with reading(file, _fix_for(record)):
            verify_file(record, file)
            sizes[key] = table_bytes(file)
    states, room = dict.fromkeys(keys), max(int(budget.host * _SHARE_FOR_STATES), _NEGLIGIBLE_BYTES)
    for key in sorted(keys, key=sizes.__getitem__):
        op, file = _fitted_op(nodes, key[0]), files[key]
        with reading(file, _fix_for(record)):
            if sizes[key] <= room or not isinstance(op, Spillable | TemporalOp) or key[0] == IMPORTED:
                states[key] = op.load_state(read_table(file))
            else:
                states[key] = op.load_large(*read_large_table(file, type(op).__name__, budget), room)
        room = max(0, room - sizes[key])
    return states


def _fix_for(record: Mapping[str, Any]) -> str:
    """For a file that does not fit the record. Only a checksum can clear the record of blame."""
    return _FIX if checksum_of(record) else f"Restore it and {RECORD}, or save the workflow again."


def _holds(folder: Path, checksum: str) -> bool:
    """Whether the folder is an intact copy of the workflow that has this checksum."""
    try:
        record = _read_record(folder)
        if checksum_of(record) != checksum:
            return False
        for name in record["checksums"]["files"]:
            verify_file(record, folder / name)
    except (HeadraceError, OSError, ValueError):
        return False
    return True


def _is_wanted(name: str) -> bool:
    return name == "workflow.pkl" or bool(_OUR_FILES.fullmatch(name))


def _is_ours(entry: AnyPath) -> bool:
    if entry.name == "categories" and entry.is_dir() and (entry.parent / RECORD).is_file():
        return all(file.name.startswith("unique.") for file in entry.iterdir())
    return bool(_OUR_FILES.fullmatch(entry.name))


def _fitted_op(nodes: list[Node], place: int) -> StatefulOp[Any]:
    if place == IMPORTED:
        return Categorify()
    node = nodes[place]
    if not isinstance(node, Apply) or not isinstance(node.op, StatefulOp):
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
        revision = node.op.revision if isinstance(node.op, Revised) else 1
        return writer.to_json(node.op) | ({"revision": revision} if revision > 1 else {})
    return {"combine": "join" if isinstance(node, Join) else "drop"}


def _node_from_json(saved: dict[str, Any], parents: list[Node], reader: OpReader) -> Node:
    if "select" in saved:
        return Select(parents[0] if parents else None, tuple(map(_choice_from_json, saved["select"])))
    if "op" not in saved:
        return Join(tuple(parents)) if saved["combine"] == "join" else Drop(*parents)
    op = reader.from_json(saved)
    return Apply(parents[0], op.at_revision(saved.get("revision", 1)) if isinstance(op, Revised) else op)


def _choice_from_json(saved: Any) -> Choice:
    if isinstance(saved, dict):
        check_type(saved["tag"], str, "a tag")
        return Tagged(saved["tag"])
    if isinstance(saved, str):
        return saved
    check_type(saved, list[str], "a choice of columns")
    return tuple(saved)


def write_table(table: pa.Table, file: Path) -> None:
    types = json.dumps([dtype_to_json(dtype) for dtype in table.schema.types])
    table = table.replace_schema_metadata({**(table.schema.metadata or {}), _TYPES: types})
    pq.write_table(table, file, use_dictionary=False, write_page_checksum=True)


def read_table(file: Path) -> pa.Table:
    with _opened(file) as parquet:
        return parquet.read().cast(_saved_schema(parquet))


def table_bytes(file: Path) -> int:
    with _opened(file) as parquet:
        return _decoded_bytes(parquet)


def read_large_table(file: Path, label: str, budget: Budget) -> tuple[LargeTable, pa.Schema]:
    """The rows in spill files, and the schema that `read_table` would give them."""
    scratch, sweeper, pieces = Scratch(), Sweeper(CPU, budget), []
    with scratch.removed_on_error(), _opened(file) as parquet:
        saved, nbytes = _saved_schema(parquet), min(_MAX_BATCH_BYTES, budget.host // _BATCHES_PER_BUDGET)
        schema, rows = Schema.from_arrow(saved), parquet.metadata.num_rows * nbytes // _decoded_bytes(parquet)
        for batch in parquet.iter_batches(max(1, rows), use_threads=False):
            pieces += spill_table(scratch, schema, Table.from_arrow(pa.table(batch).cast(saved), CPU))
            sweeper.note(batch.nbytes)
    sweeper.finish()
    store = Spilled(schema, Provenance(), pieces, scratch)
    return LargeTable(label, store, range(store.num_rows), CPU, budget), saved


def _opened(file: Path) -> pq.ParquetFile:
    return pq.ParquetFile(file, page_checksum_verification=True, buffer_size=1 << 20, pre_buffer=False)


def _saved_schema(parquet: pq.ParquetFile) -> pa.Schema:
    stored = parquet.schema_arrow
    metadata = dict(stored.metadata or {})
    if _TYPES not in metadata:
        return stored
    types = map(dtype_from_json, json.loads(metadata.pop(_TYPES)))
    return pa.schema(list(zip(stored.names, types, strict=True)), metadata)


def _decoded_bytes(parquet: pq.ParquetFile) -> int:
    return sum(parquet.metadata.row_group(each).total_byte_size for each in range(parquet.num_row_groups))
