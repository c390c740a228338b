"""Runs a case from a frame, from files in small chunks, row by row, without rows, and after loading."""

import math
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace as hr
from headrace.execution.chunks import ChunkLimits
from headrace.ops.base import KeyedOp
from headrace.ops.graph import Apply, Node, as_node, in_order

NAN = math.nan
BIG = 1_700_000_000_000_000_000
U64 = pa.uint64()


@dataclass
class Case:
    """The data are dicts of columns, or the values of one column "x", whose result has the type `dtype`.

    `op` is applied to all the columns, unless it is a graph. `schema` has facts about output columns.
    """

    op: object
    fit: object
    expected: object
    transform: object = None
    dtype: str = "int32"
    schema: dict = field(default_factory=dict)

    @property
    def graph(self):
        return self.op if isinstance(self.op, Node) else as_node(_table(self.fit).column_names) >> self.op

    @property
    def ops(self):
        return [node.op for node in in_order(self.graph) if isinstance(node, Apply)]


@contextmanager
def chunks_of(rows):
    within = ChunkLimits.within
    with mock.patch.object(ChunkLimits, "within", lambda *given: replace(within(*given), rows=rows)):
        yield


def check(case, device, folder):
    fit = _table(case.fit)
    given = fit if case.transform is None else _table(case.transform)
    chunk_rows = max(2, len(given) // 5)

    def from_file(table):
        path = folder / f"{len(list(folder.iterdir()))}.parquet"
        pq.write_table(table, path, row_group_size=chunk_rows * 3 // 2)
        return hr.Dataset(path, device=device)

    workflow = hr.Workflow(case.graph).fit(hr.Dataset(fit, device=device))
    workflow.save(folder / "workflow")
    loaded = hr.Workflow.load(folder / "workflow", allow_imports=True)
    results = [
        workflow.transform(given, device=device),
        workflow.transform(hr.Dataset(given, device=device)).to_arrow(),
    ]
    with chunks_of(chunk_rows):
        results.append(hr.Workflow(case.graph).fit(from_file(fit)).transform(from_file(given)).to_arrow())
        written = loaded.transform(from_file(given)).to_parquet(folder / "out")
    results.append(written.to_arrow())
    if len(given) < 20 and not any(isinstance(op, KeyedOp) for op in case.ops):
        rows = (given[row : row + 1] for row in range(len(given)))
        results.append(pa.concat_tables(workflow.transform(row, device="cpu") for row in rows))

    expected = case.expected if isinstance(case.expected, dict) else {"x": case.expected}
    for result in results:
        assert result.column_names == list(expected)
        for name, values in expected.items():
            assert result[name].to_pylist() == approximately(values), name
        if not isinstance(case.expected, dict):
            assert str(getattr(result["x"].type, "value_type", result["x"].type)) == case.dtype
    for name, facts in case.schema.items():
        for schema in (workflow.output_schema, loaded.output_schema, written.schema):
            assert {fact: getattr(schema[name], fact) for fact in facts} == facts, name
    assert str(loaded) == str(workflow)
    for nothing in (
        workflow.transform(given[:0], device=device),
        workflow.transform(from_file(given[:0])).to_arrow(),
    ):
        assert nothing == results[0].schema.empty_table()


def _table(data):
    return pa.table(data if isinstance(data, dict | pa.Table) else {"x": data})


def approximately(expected):
    if isinstance(expected, list):
        return [approximately(value) for value in expected]
    return (
        pytest.approx(expected, rel=1e-5, abs=1e-6, nan_ok=True) if isinstance(expected, float) else expected
    )
