"""Writes vocabularies as NVTabular does, for the scripts that map ids back to values with pandas."""

import json
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.parquet as pq

from headrace.errors import HeadraceError
from headrace.io.remote import AnyPath, move
from headrace.ops import Categorify
from headrace.workflow.plan import Step


def write_categories(parent: AnyPath, steps: Iterable[Step]) -> None:
    """`categories/unique.<name>.parquet` for each step of a Categorify. A value's id is its pandas index."""
    folder = parent / "categories"
    for step in steps:
        if not isinstance(op := step.op, Categorify):
            continue
        name, first = op.name_sep.join(op.binding.columns), op.id_layout(step.state).first_id
        entries = step.state.to_arrow()[: len(step.state)]
        keys = entries.drop_columns("count").columns
        index = {"kind": "range", "name": None, "start": first, "stop": first + len(entries), "step": 1}
        table = pa.table(
            [*keys, entries["count"]],
            names=[*(op.binding.columns if len(keys) > 1 else [name]), f"{name}_size"],
            metadata={"pandas": json.dumps({"index_columns": [index], "column_indexes": [], "columns": []})},
        )
        file_name, sink = f"unique.{name.replace('/', '%2F')}.parquet", pa.BufferOutputStream()
        pq.write_table(table, sink, use_dictionary=False)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f".{file_name}").write_bytes(sink.getvalue().to_pybytes())
            move(folder / f".{file_name}", folder / file_name)
        except OSError as error:
            raise HeadraceError(
                f"Could not write {folder / file_name}: {error.strerror or error}. "
                "Mend that, or give Categorify another out_path."
            ) from error
