"""Saving graphs that hold functions, expressions and tables, and printing them."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch

import headrace as hr
from headrace import ops
from headrace.ops.graph import Apply, in_order
from headrace.table import Table
from tests.ops import own_code
from tests.ops.harness import approximately

SAMPLE = Path(__file__).parents[1] / "samples" / "workflow_all_ops"
ROWS = pa.table({"x": [1, 2]})
col = hr.col


def test_the_sample_with_every_op_still_opens(device):
    workflow = hr.Workflow.load(SAMPLE, allow_imports=True)
    saved = json.loads((SAMPLE.parent / "workflow_all_ops.json").read_text())
    result = workflow.transform(pa.table(saved["input"]), device=device).to_pydict()
    assert result == {name: approximately(values) for name, values in saved["output"].items()}
    held = {type(node.op).__name__ for node in in_order(workflow._fitted.graph) if isinstance(node, Apply)}
    added_since = {"QuantileBins", "AsVector", "Rolling", "History", "SinceLast", "JoinAsOf"}
    added_since |= {"FrameOp", "GroupedFrameOp"}
    assert set(ops.__all__) - held == {"TensorOp", "FittedTensorOp", "get_embedding_sizes", *added_since}


def test_the_sample_with_quantile_bins_still_opens(device):
    workflow = hr.Workflow.load(SAMPLE.with_name("workflow_quantile_bins"))
    rows = pa.table({"x": [0, 5, 6, None]})
    assert workflow.transform(rows, device=device)["x"].to_pylist() == [1, 2, 3, 0]


def test_ops_that_cannot_come_back_are_refused(tmp_path):
    @dataclass(frozen=True)
    class Local(own_code.Power):
        pass

    for op, message in [(Local(2), "cannot be imported by name"), (own_code.Power(np.ones(2)), "exponent")]:
        with pytest.raises(hr.HeadraceError, match=message):
            hr.Workflow(["x"] >> op).save(tmp_path / "workflow")


def test_loading_imports_nothing_unless_it_is_allowed(tmp_path, monkeypatch):
    (tmp_path / "my_features.py").write_text("def double(column):\n    return column * 2\n")
    monkeypatch.syspath_prepend(tmp_path)
    hr.Workflow(["x"] >> ops.LambdaOp(__import__("my_features").double)).save(tmp_path / "workflow")
    del sys.modules["my_features"]
    with pytest.raises(hr.HeadraceError, match=r"my_features:double.*allow_imports=True"):
        hr.Workflow.load(tmp_path / "workflow")
    assert "my_features" not in sys.modules
    assert hr.Workflow.load(tmp_path / "workflow", allow_imports=True).transform(ROWS)["x"].to_pylist() == [
        2,
        4,
    ]
    del sys.modules["my_features"]
    (tmp_path / "my_features.py").write_text("")
    with pytest.raises(hr.HeadraceError, match="my_features:double, which cannot be imported"):
        hr.Workflow.load(tmp_path / "workflow", allow_imports=True)
    del sys.modules["my_features"]


def test_keys_in_a_type_that_parquet_lacks_come_back(tmp_path):
    table = pa.table({"t": pa.array([5, 5, 6], pa.timestamp("s"))})
    hr.Workflow((["t"] >> ops.JoinGroupby()) + (["t"] >> ops.Categorify())).fit(table).save(
        tmp_path / "saved"
    )
    assert hr.Workflow.load(tmp_path / "saved").transform(table).to_pydict() == {
        "t_count": [2, 2, 1],
        "t": [3, 3, 4],
    }


def test_an_external_table_keeps_its_schema_and_is_checked(tmp_path):
    items = hr.Workflow(["x"] + (["kind"] >> ops.Categorify())).fit_transform(
        hr.Dataset(ROWS.append_column("kind", [["a", "b"]]))
    )
    hr.Workflow(["x"] >> ops.JoinExternal(items, "x")).fit(ROWS).save(tmp_path / "saved")
    assert hr.Workflow.load(tmp_path / "saved").output_schema == items.schema
    (tmp_path / "saved" / "table-0.parquet").unlink()
    with pytest.raises(hr.HeadraceError, match=r"table-0\.parquet is missing or damaged"):
        hr.Workflow.load(tmp_path / "saved")


def test_a_summary_can_be_recovered_from_its_saved_state_and_merged(tmp_path):
    graph = ["x"] >> ops.JoinGroupby("y", ["std", "sum"]), ["x"] >> ops.TargetEncoding("y", kfold=1)
    graph = [*graph, ["y"] >> ops.FillMedian(), ["x"] >> ops.NormalizeMinMax()]
    table = pa.table({"x": [1, 2, 1, 1, 3], "y": [1, None, 5, 2, 7]})
    hr.Workflow(graph).fit(table[:2]).save(tmp_path / "first")
    workflows = (
        hr.Workflow.load(tmp_path / "first"),
        *(hr.Workflow(graph).fit(each) for each in (table[2:], table)),
    )
    plans = [each._fitted.plan_for(each.input_schema).steps for each in workflows]
    assert len(plans[0]) == 4
    for first, second, whole in zip(*plans, strict=True):
        merged = first.op.merge(
            Table.concat([each.state.on(torch.device("cpu")) for each in (first, second)])
        )
        assert merged.to_arrow().to_pydict() == {
            name: approximately(values) for name, values in whole.state.rows.to_pydict().items()
        }


def test_printing_shows_the_graph_and_what_was_fitted():
    rows = ["item", "price"] >> ops.Filter((col("price") > 0) & ~col("item").is_in(["z"]))
    workflow = hr.Workflow(
        (rows["item"] >> ops.Categorify(2)) + (rows - "item" >> ops.FillMedian() >> ops.Normalize())
    )
    assert str(workflow).startswith("Workflow (not fitted)\n  #0 = ['item', 'price']\n")
    assert str(workflow.fit(pa.table({"item": [*"aab"], "price": [1, 2, 6]}))).splitlines() == [
        "Workflow (fitted)",
        "  #0 = ['item', 'price']",
        "  #1 = #0 >> Filter(f=((col('price') > 0) & (~col('item').is_in(['z']))))",
        "  #2 = #1['item']",
        "  #3 = #2 >> Categorify(freq_threshold=2)",
        "         item: 1 values",
        "  #4 = #1['item']",
        "  #5 = #1 - #4",
        "  #6 = #5 >> FillMedian()",
        "         price: median 2",
        "  #7 = #6 >> Normalize()",
        "         price: count 3, mean 3, std 2.64575",
        "  #8 = #3 + #7",
    ]
