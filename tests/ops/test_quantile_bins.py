"""QuantileBins on more rows than its sample holds."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace as hr
from headrace import ops
from headrace.ops.quantile_bins import SAMPLE_ROWS
from tests.distributed.launching import torchrun
from tests.ops import quantile_bins_job
from tests.ops.harness import chunks_of


def ids_of(workflow, values):
    return workflow.transform(pa.table({"x": values}))["x"].to_numpy()


def test_sampled_bins_are_even_isolate_spikes_and_ignore_chunking(device):
    random = np.random.default_rng(0)
    values = np.sort(random.lognormal(size=3 * SAMPLE_ROWS))  # The first rows would be a poor sample.
    values[::5], values[1::20] = 0.99, 2.5
    rows = hr.Dataset(pa.table({"x": values}), device=device)
    ids = ids_of(hr.Workflow(["x"] >> ops.QuantileBins(50)).fit(rows), values)

    assert (np.diff(ids[values.argsort()]) >= 0).all()
    assert set(ids) == set(range(1, 51))
    for spike in (0.99, 2.5):
        assert np.mean(values[ids == ids[values == spike][0]] == spike) == 1
    sizes = np.unique(ids[~np.isin(values, [0.99, 2.5])], return_counts=True)[1]
    assert sizes == pytest.approx(0.75 * len(values) / 48, rel=0.15)
    with chunks_of(30_001):
        again = hr.Workflow(["x"] >> ops.QuantileBins(50)).fit(rows.with_device("cpu"))
    assert (ids_of(again, values) == ids).all()


@pytest.mark.slow
def test_two_ranks_find_the_bins_that_one_does(device, tmp_path):
    values, rows = np.random.default_rng(0).normal(size=2 * SAMPLE_ROWS), tmp_path / "rows.parquet"
    pq.write_table(pa.table({"x": values}), rows)
    torchrun(quantile_bins_job.__file__, rows, tmp_path / "saved", ranks_by_node=[2], device=device)
    alone = hr.Workflow(["x"] >> ops.QuantileBins(50)).fit(hr.Dataset(rows, device="cpu"))
    assert (ids_of(hr.Workflow.load(tmp_path / "saved"), values) == ids_of(alone, values)).all()


def test_without_ties_the_bins_are_numpys_quantiles():
    values = np.random.default_rng(0).normal(size=1000)
    workflow = hr.Workflow(["x"] >> ops.QuantileBins(8)).fit(pa.table({"x": values}))
    assert (
        ids_of(workflow, values) == np.digitize(values, np.quantile(values, np.arange(1, 8) / 8)) + 1
    ).all()


def test_there_are_never_more_bins_than_asked_for():
    values = np.random.default_rng(0).zipf(1.3, 300) % 40
    for bins in (1, 2, 3, 7, 20):
        workflow = hr.Workflow(["x"] >> ops.QuantileBins(bins)).fit(pa.table({"x": values}))
        assert ids_of(workflow, values).max() == workflow.output_schema["x"].cardinality - 1 <= bins


def test_partial_fit_keeps_the_bins():
    workflow = hr.Workflow(["x"] >> ops.QuantileBins(2)).fit(pa.table({"x": [1, 2]}))
    workflow.partial_fit(pa.table({"x": [8, 9] * 9}))
    assert ids_of(workflow, [1, 2, 9]).tolist() == [1, 2, 2]


def test_only_the_rows_that_a_filter_keeps_count():
    graph = ["x"] >> ops.Filter(hr.col("x") > 4) >> ops.QuantileBins(2)
    assert hr.Workflow(graph).fit_transform(pa.table({"x": range(9)}))["x"].to_pylist() == [1, 1, 2, 2]


@pytest.mark.parametrize(
    ("bins", "values", "message"),
    [(0, [1], "bins must be"), (10**6, [1], "Categorify"), (2, ["a"], "needs numbers"), (2, [[1]], "one in")],
)
def test_mistakes(bins, values, message):
    with pytest.raises(hr.HeadraceError, match=message):
        hr.Workflow(["x"] >> ops.QuantileBins(bins)).fit(pa.table({"x": values}))
