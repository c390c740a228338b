"""Chunks that are larger than planned, and allocations that fail."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import headrace as hr
from headrace import ops
from headrace.dataset import dataset_of, lazy_table_of
from tests.tables import assert_same, write_files


def chunks_seen(dataset, work):
    with lazy_table_of(dataset).start_pass(range(dataset.num_rows)) as scan:
        return list(scan.map("", work))


FAILURES = {
    "torch": lambda device: torch.empty(1 << 50, dtype=torch.uint8, device=device),
    "torch on the host": lambda device: torch.empty(1 << 50, dtype=torch.uint8, device="cpu"),
    "arrow": lambda device: pa.allocate_buffer(1 << 50),
    "numpy": lambda device: np.empty(1 << 50, np.uint8),
}


@pytest.mark.parametrize("allocator", FAILURES)
def test_a_chunk_is_split_until_its_allocations_succeed(device, tmp_path, allocator):
    failed = []

    def work(table, first_row):
        if table.num_rows > 700:
            failed.append(first_row)
            FAILURES[allocator](device)
        return first_row, table.to_arrow()["id"].to_pylist()

    dataset = hr.Dataset(write_files(tmp_path, [3000, 1, 999] * 10), device=device, memory_limit="1MB")
    chunks = chunks_seen(dataset, work)
    assert [row for _, rows in chunks for row in rows] == list(range(40_000))
    assert all(rows[0] == first_row for first_row, rows in chunks)
    assert 0 < len(failed) < 8, "the chunks behind a failed one are cut before they fail"


def test_fit_and_write_give_equal_results_after_failures(device, tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    table = pa.table({"item": random.zipf(1.5, 20_000), "y": random.integers(0, 2, 20_000)})
    graph = (["item"] >> ops.Categorify()) + (["item"] >> ops.TargetEncoding("y"))
    expected = hr.Workflow(graph).fit_transform(hr.Dataset(table, device=device)).to_arrow()

    def with_little_memory(real):
        def method(self, inputs, *rest):
            if inputs.num_rows > 3000:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return real(self, inputs, *rest)

        return method

    for name in ("summarise", "apply"):
        monkeypatch.setattr(ops.Categorify, name, with_little_memory(getattr(ops.Categorify, name)))
    result = hr.Workflow(graph).fit_transform(hr.Dataset(table, device=device))
    assert_same(result.to_parquet(tmp_path / "out").to_arrow(), expected)


def test_a_row_that_always_fails_is_named_and_other_errors_are_not_retried(device):
    dataset, calls = hr.Dataset(pa.table({"id": np.arange(1000)}), device=device), []

    def fail_on_one_row(table, first_row):
        if first_row <= 777 < first_row + table.num_rows:
            raise MemoryError

    def fail_otherwise(table, first_row):
        calls.append(first_row)
        raise RuntimeError("something else")

    with pytest.raises(hr.HeadraceError, match=r"out of memory even for row 777 alone.*about 8B"):
        chunks_seen(dataset, fail_on_one_row)
    with pytest.raises(RuntimeError, match="something else"):
        chunks_seen(dataset, fail_otherwise)
    assert calls == [0]


def test_chunks_shrink_where_a_dictionary_hides_long_text_and_grow_again(device, tmp_path):
    table = pa.table({"text": ["x" * 2000] * 20_000 + ["y"] * 200_000})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=20_000)
    dataset = hr.Dataset(tmp_path, device=device, memory_limit="16MB")
    chunks = chunks_seen(dataset, lambda chunk, _: chunk.to_arrow(dataset.schema))
    assert_same(pa.concat_tables(chunks), table)
    assert max(chunk.nbytes for chunk in chunks) < table.nbytes / 4
    assert max(chunk.num_rows for chunk in chunks) >= 20_000


def test_an_enormous_row_that_metadata_hides_is_refused(device):
    def widened(table, names):
        lengths = np.where(table.to_arrow()["id"].to_numpy() == 600, 5_000_000, 1)
        return type(table).from_arrow(pa.table({"text": ["x" * n for n in lengths]}), device)

    raw = hr.Dataset(pa.table({"id": np.arange(1000)}), device=device, memory_limit="4MB")
    schema = hr.Dataset(pa.table({"text": ["x"]}), device=device).schema
    with pytest.raises(hr.HeadraceError, match=r"Row 600 needs 5\.0MB.*budget is 4\.0MB"):
        dataset_of(lazy_table_of(raw).derive(schema, lambda names: ["id"], widened)).to_arrow()
