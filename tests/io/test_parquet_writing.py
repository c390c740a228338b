from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import headrace as hr
from headrace.io.parquet import encoder, writer
from tests.tables import FLAT_TYPES, KERNEL_TYPES, assert_same, random_table


def read_with(reader, folder, schema):
    if reader == "pyarrow":
        return pq.read_table(folder, page_checksum_verification=True)
    library = pytest.importorskip(reader)
    if reader == "polars":
        return library.read_parquet(folder).to_arrow().cast(schema)
    return library.read_parquet(f"{folder}/*.parquet").to_arrow_table().cast(schema)


@pytest.mark.parametrize("reader", ["pyarrow", "polars", "duckdb"])
@pytest.mark.parametrize("compression", ["auto", "none", "snappy", "zstd"])
@pytest.mark.parametrize("distinct", [7, 3000])
def test_every_type_reads_back_equal(device, tmp_path, monkeypatch, reader, compression, distinct):
    monkeypatch.setattr(writer, "_ArrowWriter", lambda *_: pytest.fail("pyarrow wrote it"))
    monkeypatch.setattr(writer, "ROW_GROUP_ROWS", 400)
    monkeypatch.setattr(encoder, "_PAGE_ROWS", 100)
    table = random_table(KERNEL_TYPES, 1003, distinct=distinct)
    table = table.append_column("unique text", pa.array([f"row {row}" for row in range(1003)]))
    table = table.append_column("unique.number", pa.array(np.arange(1003)))
    written = hr.Dataset(table, device=device).to_parquet(tmp_path / "out", compression=compression)
    assert_same(read_with(reader, tmp_path / "out", table.schema), table)
    assert "pyarrow" not in {path.decoder for path in written.read_paths().values()}
    assert_same(written.to_arrow(), table)


@settings(max_examples=50)
@given(
    dtypes=st.lists(st.sampled_from(KERNEL_TYPES), min_size=1, max_size=3, unique=True),
    rows=st.sampled_from([0, 1, 8, 9, 257, 20_000]),
    nulls=st.sampled_from([0, 0.1, 1]),
    distinct=st.sampled_from([1, 2, 257, 5000]),
    from_file=st.booleans(),
)
def test_any_table_reads_back_equal(device, tmp_path_factory, dtypes, rows, nulls, distinct, from_file):
    folder, table = tmp_path_factory.mktemp("any"), random_table(dtypes, rows, nulls=nulls, distinct=distinct)
    pq.write_table(table, folder / "in.parquet", row_group_size=7000)
    hr.Dataset(folder / "in.parquet" if from_file else table, device=device).to_parquet(folder / "out")
    assert_same(pq.read_table(folder / "out"), table)


@pytest.mark.parametrize("bits", [*range(1, 17), 17])
def test_codes_of_every_width_and_a_dictionary_that_overflows(device, tmp_path, bits):
    values = np.random.default_rng(bits).permutation(2**17) % 2**bits * 1_000_003
    table = pa.table({"wide": values, "narrow": values.astype(np.int32)})
    hr.Dataset(table, device=device).to_parquet(tmp_path / "out")
    assert_same(pq.read_table(tmp_path / "out"), table)
    chunk = pq.read_metadata(tmp_path / "out/part-00000.parquet").row_group(0).column(0)
    assert chunk.has_dictionary_page == (bits <= 16)
    assert chunk.total_compressed_size < 1000 + (2**17 * bits // 8 + 8 * 2**bits if bits <= 16 else 2**20)


@pytest.mark.parametrize("distinct", [5, 5000])
def test_statistics_are_the_true_range(device, tmp_path, distinct):
    dtypes = [dtype for dtype in FLAT_TYPES if pa.types.is_integer(dtype) or pa.types.is_floating(dtype)]
    table = random_table(dtypes, 500, distinct=distinct).append_column("nan", pa.array([1.0, np.nan] * 250))
    hr.Dataset(table, device=device).to_parquet(tmp_path / "out")
    group = pq.read_metadata(tmp_path / "out/part-00000.parquet").row_group(0)
    for index, column in enumerate(table.columns[:-1]):
        found = group.column(index).statistics
        assert {"min": found.min, "max": found.max} == pc.min_max(column).as_py()
        assert found.null_count == column.null_count
    assert not group.column(len(dtypes)).statistics.has_min_max


def test_other_types_pass_through_pyarrow(device, tmp_path):
    columns = {
        "id": [1, 2],
        "price": [Decimal("1.50"), None],
        "where": [{"x": 1}, None],
        "nothing": [None] * 2,
    }
    table = pa.table(columns)
    assert_same(
        hr.Dataset(table, device=device).to_parquet(tmp_path / "out", output_files=2).to_arrow(), table
    )
    assert_same(pq.read_table(tmp_path / "out"), table)
