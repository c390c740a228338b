"""The further parts of a saved recommender, such as the profile of its training data, in `parts/`.

A part is a dict of JSON, an Arrow table or a fitted Workflow. Its file's name says which.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import pyarrow as pa

from headrace.io.commit.records import file_checksum, reading
from headrace.io.remote import AnyPath
from headrace.workflow import Workflow, fitted_graph_of
from headrace.workflow.storage import workflow_checksum, write_workflow

PARTS = "parts"

SavedPart: TypeAlias = dict[str, Any] | pa.Table | Workflow

_JSON, _ARROW, _WORKFLOW = ".json", ".arrow", ".workflow"


def write_parts(folder: Path, parts: Mapping[str, SavedPart]) -> dict[str, str]:
    """Write them into a recommender's folder, and return the checksum of each by its path there."""
    checksums = {}
    for name, part in sorted(parts.items()):
        (folder / PARTS).mkdir(exist_ok=True)
        if isinstance(part, Workflow):
            (path := folder / PARTS / (name + _WORKFLOW)).mkdir()
            write_workflow(path, fitted_graph_of(part))
        elif isinstance(part, pa.Table):
            path = folder / PARTS / (name + _ARROW)
            with pa.ipc.new_file(str(path), part.schema) as writer:
                writer.write_table(part)
        else:
            (path := folder / PARTS / (name + _JSON)).write_text(json.dumps(part) + "\n")
        checksums[f"{PARTS}/{path.name}"] = _checksum(path)
    return checksums


def read_part(
    path: Path, checksum: str | None, fix: str, *, allow_imports: bool, memory_limit: int | str | None
) -> SavedPart:
    with reading(path, fix):
        if checksum is not None and checksum != _checksum(path):
            raise ValueError("it does not match its checksum, so it has changed or is from another save")
        if path.suffix == _WORKFLOW:
            return Workflow.load(path, allow_imports=allow_imports, memory_limit=memory_limit)
        if path.suffix == _ARROW:
            # A server need not hold a large table, and the mapping outlasts a later save to the folder.
            return pa.ipc.open_file(pa.memory_map(str(path))).read_all()
        return json.loads(path.read_bytes())


def is_parts_folder(folder: AnyPath) -> bool:
    return folder.is_dir() and all(each.suffix in (_JSON, _ARROW, _WORKFLOW) for each in folder.iterdir())


def _checksum(path: Path) -> str:
    return str(workflow_checksum(path)) if path.suffix == _WORKFLOW else file_checksum(path)
