"""The temporal ops on Dask's workers give what one process gives."""

import pyarrow.parquet as pq
import pytest

import headrace as hr
from tests.temporal.loops import assert_same, between, graph, joins, log, versions, with_joined

pytestmark = pytest.mark.timeout(120)


def test_fit_transform_and_advance_with_a_large_key_and_a_past_on_disk(client, tmp_path):
    features = graph()["user_price_sum_40", "user_price_decayed_12", "item_history"]
    table = log(0, rows=3_000, keys=100, hot=0.6)
    wanted, parts = (
        with_joined(hr.Workflow(features).fit_transform(table), versions(), table),
        [between(table, 0, 80), between(table, 80, 120)],
    )
    for number, (rows, _) in enumerate(parts):
        pq.write_table(rows, tmp_path / f"{number}.parquet", row_group_size=1_000)
    past, later = (
        hr.Dataset(tmp_path / f"{number}.parquet", client=client, memory_limit="2MB") for number in (0, 1)
    )
    pq.write_table(versions(), tmp_path / "versions.parquet", row_group_size=4_000)
    workflow = hr.Workflow(features + joins(tmp_path / "versions.parquet", client=client))
    workflow.fit_transform(past).to_parquet(tmp_path / "out")
    assert_same(pq.read_table(tmp_path / "out"), wanted.filter(parts[0][1]))
    assert_same(workflow.partial_fit(later).transform(later).to_arrow(), wanted.filter(parts[1][1]))
