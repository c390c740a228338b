import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace as hr
from headrace.dataset import lazy_table_of
from headrace.execution.passes import WorkerContext
from headrace.io.parquet.source import ParquetSource
from headrace.runtime.memory import budget_for

FITTED = range(2000, 6000)


@pytest.mark.parametrize(
    ("rows", "read_again"),
    [
        (FITTED, 0),
        (range(1500, 6200), 700),
        (range(2500, 5500), 1000),
        (range(3000, 8000), 2000),
        (range(2100, 2900), 800),
        (range(6000, 8000), 2000),
    ],
)
def test_a_pass_reads_only_what_no_kept_chunk_within_its_rows_holds(
    device, tmp_path, monkeypatch, rows, read_again
):
    pq.write_table(pa.table({"id": np.arange(8000)}), tmp_path / "ids.parquet", row_group_size=1000)
    columns = lazy_table_of(hr.Dataset(tmp_path, device=device)).columns()
    worker, read, spans_read = WorkerContext("", device, budget_for(device, None)), ParquetSource.read, []

    def noted(source, spans, *arguments):
        spans_read.extend(spans)
        return read(source, spans, *arguments)

    def ids(wanted, *, keep):
        with columns.start_pass(worker, wanted, keep=keep, max_rows=1000) as scan:
            chunks = list(scan.map("Reading", lambda table, first: (first, table.tensor("id").tolist())))
        assert [first for first, _ in chunks] == [values[0] for _, values in chunks]
        return [each for _, values in chunks for each in values]

    assert ids(FITTED, keep=True) == list(FITTED)
    monkeypatch.setattr(ParquetSource, "read", noted)
    assert ids(rows, keep=False) == list(rows)
    assert sum(span.rows for span in spans_read) == read_again
