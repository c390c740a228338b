"""What a new op must write, and what the workflow does for it."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pytest
import torch

import headrace as hr
from headrace import ops
from headrace.ops.base import FittedOp
from headrace.ops.conversion import numbers_of
from headrace.ops.summaries import table_of
from headrace.table import Numbers
from tests.ops.harness import chunks_of


@dataclass(frozen=True)
class ShareOfTotal(FittedOp):
    def describe(self, inputs, state):
        return hr.Schema(column.as_continuous(pa.float64()) for column in inputs)

    def summarise(self, inputs):
        (column,) = inputs.columns.values()
        return self.merge(table_of({"total": numbers_of(column)}))

    def merge(self, summaries):
        total = summaries.tensor("total").sum(0, keepdim=True, dtype=torch.float64)
        return table_of({"total": Numbers(pa.float64(), total)})

    def finish(self, summary, inputs):
        return summary.to_arrow()

    def apply(self, inputs, state):
        total = state["total"][0].as_py()
        return {
            name: Numbers(pa.float64(), numbers_of(column).as_float64() / total)
            for name, column in inputs.columns.items()
        }


class WithPlainState(ShareOfTotal):
    def finish(self, summary, inputs):
        return float(summary.tensor("total"))


ROWS = pa.table({"a": np.random.default_rng(0).integers(1, 99, 100), "b": np.arange(100.0)})


@pytest.mark.parametrize("chunk_rows", [1, 7, 64, 1000])
def test_an_op_of_four_steps_fits_saves_and_serves(device, tmp_path, chunk_rows):
    with chunks_of(chunk_rows):
        workflow = hr.Workflow(["a", "b"] >> ShareOfTotal())
        results = [workflow.fit_transform(hr.Dataset(ROWS, device=device)).to_arrow()]
    workflow.save(tmp_path / "saved")
    loaded = hr.Workflow.load(tmp_path / "saved", allow_imports=True, memory_limit="8MB")
    results.append(loaded.transform(ROWS, device=device))
    for result in results:
        for name, column in ROWS.to_pydict().items():
            assert result[name].to_pylist() == pytest.approx([value / sum(column) for value in column])
    assert str(loaded) == str(workflow)


def test_an_ability_that_an_op_lacks_is_refused_by_name(tmp_path):
    workflow = hr.Workflow(["b"] >> WithPlainState()).fit(ROWS)
    assert "b: 4950.0" in str(workflow)
    with pytest.raises(hr.HeadraceError, match=r"cannot extend WithPlainState of 'b'.*Use fit"):
        workflow.partial_fit(ROWS)
    with pytest.raises(hr.HeadraceError, match="write save_state and load_state"):
        workflow.save(tmp_path / "saved")


def test_a_fitted_op_must_write_only_the_four_steps_and_its_schema():
    assert FittedOp.__abstractmethods__ == {"summarise", "merge", "finish", "apply", "describe"}


def test_an_op_that_is_callable_is_not_taken_for_a_function():
    class Callable(ops.LogOp):
        __call__ = None

    assert type((hr.ColumnSelector("a") >> Callable()).op) is Callable
    assert type((hr.ColumnSelector("a") >> np.log1p).op) is ops.LambdaOp
