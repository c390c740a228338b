from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import headrace as hr
from headrace.dataset import lazy_table_of
from headrace.io.parquet import source, staging
from headrace.io.source import Span
from headrace.kernels import inflate
from headrace.kernels.cuda import nvcomp
from headrace.table import Coded
from tests.tables import KERNEL_TYPES, assert_same, random_table


@pytest.fixture
def kernels_only(monkeypatch):
    """Fails the test if pyarrow decodes a column."""
    monkeypatch.setattr(
        source, "_read_with_arrow", lambda span, schema: pytest.fail(f"pyarrow read {schema}")
    )


def decoders(dataset):
    return {path.decoder for path in dataset.read_paths().values()}


def own_decoder(device):
    return "gpu" if device.type == "cuda" else "cpu"


def read_spans(path, device, spans):
    rows = lazy_table_of(hr.Dataset(path, device=device)).for_random_access()
    return rows.read(spans, rows.schema.names, device).to_arrow(rows.schema)


@pytest.mark.usefixtures("kernels_only")
@pytest.mark.parametrize("codec", ["none", "snappy", "zstd"])
@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("dictionary", ["none", "whole", "overflowing"])
def test_the_kernels_decode_every_type_encoding_and_codec(device, tmp_path, codec, version, dictionary):
    table, path = random_table(KERNEL_TYPES, 3000, distinct=300), tmp_path / "data.parquet"
    options = {"use_dictionary": dictionary != "none", "data_page_version": version, "compression": codec}
    options["dictionary_pagesize_limit"] = 64 if dictionary == "overflowing" else 1 << 20
    pq.write_table(table, path, row_group_size=1700, data_page_size=700, write_batch_size=97, **options)
    dataset = hr.Dataset(path, device=device)
    assert decoders(dataset) == {own_decoder(device)}
    assert_same(dataset.to_arrow(), table)


@pytest.mark.usefixtures("kernels_only")
@settings(max_examples=60)
@given(data=st.data())
def test_any_pieces_of_any_file_equal_pyarrows(device, tmp_path_factory, data):
    def one_of(*choices):
        return data.draw(st.sampled_from(choices))

    rows, group_rows = one_of(1, 33, 1000, 5000), one_of(500, 10_000)
    dtypes = data.draw(st.lists(st.sampled_from(KERNEL_TYPES), min_size=1, max_size=4, unique=True))
    nulls = one_of(0, 0.03, 0.9, 1)
    table = random_table(
        dtypes, rows, data.draw(st.integers(0, 99)), nulls=nulls, distinct=one_of(1, 9, 2000)
    )
    if nulls == 0 and data.draw(st.booleans()):
        table = table.cast(pa.schema([required(field) for field in table.schema]))
    path = tmp_path_factory.mktemp("pieces") / "data.parquet"
    pq.write_table(
        table,
        path,
        row_group_size=group_rows,
        compression=one_of("none", "snappy", "zstd"),
        data_page_version=one_of("1.0", "2.0"),
        use_dictionary=one_of(True, False),
        dictionary_pagesize_limit=one_of(100, 1 << 20),
        data_page_size=one_of(1, 300, 1 << 20),
        write_batch_size=one_of(7, 1024),
        write_page_checksum=one_of(True, False),
    )
    spans = []
    for row in data.draw(st.lists(st.integers(0, rows - 1), min_size=1, max_size=4)):
        group, start = divmod(row, group_rows)
        spans.append(
            Span(group, start, min(start + one_of(1, 77, 9999), group_rows, rows - group * group_rows))
        )
    expected = [table.slice(span.segment * group_rows + span.start, span.rows) for span in spans]
    assert_same(read_spans(path, device, spans), pa.concat_tables(expected))


@pytest.mark.usefixtures("kernels_only")
@pytest.mark.parametrize("missing", [None, 5])
def test_a_row_that_goes_on_in_the_next_page_stays_whole_and_apart(device, tmp_path, missing):
    values = pa.array([None if each == missing else each for each in range(256)], pa.int32())
    table, path = (
        pa.table({"pairs": pa.ListArray.from_arrays(range(0, 257, 2), values)}),
        tmp_path / "a.parquet",
    )
    pq.write_table(table, path, compression="none", use_dictionary=False, max_rows_per_page=32)
    # These are a page's repetition levels. Shifted, they make it begin with the end of the row before.
    levels, shifted = b"\xaa" * 8, b"\x55" * 8
    first, rest = path.read_bytes().split(levels, 1)
    assert rest.count(levels) == 3
    path.write_bytes(first + levels + rest.replace(levels, shifted))

    spans, stored = [Span(0, 120, 128), Span(0, 64, 70), Span(0, 0, 32), Span(0, 32, 33)], pq.read_table(path)
    assert stored["pairs"][31].as_py() == [62, 63, 64]
    expected = pa.concat_tables(stored[span.start : span.stop] for span in spans)
    assert_same(read_spans(path, device, spans), expected)


def required(field):
    dtype = (
        pa.list_(field.type.value_field.with_nullable(False)) if pa.types.is_list(field.type) else field.type
    )
    return pa.field(field.name, dtype, nullable=False)


@pytest.mark.usefixtures("kernels_only")
@pytest.mark.parametrize("codec", ["uncompressed", "snappy", "zstd"])
@pytest.mark.parametrize("distinct", [5, 4000])
@pytest.mark.parametrize("writer", ["polars", "duckdb"])
def test_files_from_other_writers(device, tmp_path, writer, distinct, codec):
    library, path = pytest.importorskip(writer), tmp_path / "data.parquet"
    table = random_table(KERNEL_TYPES, 5000, distinct=distinct)
    if writer == "polars":
        library.from_arrow(table).write_parquet(
            path, compression=codec, row_group_size=3000, data_page_size=2000
        )
    else:
        library.from_arrow(table).query(
            "data", f"COPY data TO '{path}' (COMPRESSION {codec}, ROW_GROUP_SIZE 2048, PARQUET_VERSION V1)"
        )
    dataset, expected = hr.Dataset(path, device=device), pq.read_table(path)
    assert decoders(dataset) == {own_decoder(device)}
    assert_same(dataset.to_arrow(), expected)
    assert_same(dataset.slice(1234, 4321).to_arrow(), expected[1234:4321])


def test_the_public_test_files(device, public_data):
    paths = sorted((public_data / "parquet-testing").glob("*.parquet"))
    assert paths
    for path in paths:
        dataset, expected = (
            hr.Dataset(path, device=device),
            pq.read_table(path, coerce_int96_timestamp_unit="us"),
        )
        assert_same(dataset.to_arrow(), expected)
        assert_same(dataset.slice(1, -1).to_arrow(), expected[1:-1])


def test_other_columns_go_through_pyarrow_and_say_why(device, tmp_path):
    columns = {name: np.arange(200_000) for name in ("plain", "delta", "gzip")}
    table = pa.table(columns | {"decimal": [Decimal(1), None] * 100_000, "nested": [[[1]], []] * 100_000})
    options = {"column_encoding": {"delta": "DELTA_BINARY_PACKED"}, "compression": {"gzip": "gzip"}}
    pq.write_table(table, tmp_path / "a.parquet", use_dictionary=False, **options)
    dataset = hr.Dataset(tmp_path, device=device)
    paths = dataset.read_paths()
    assert paths.pop("plain").decoder == own_decoder(device)
    for name, cause in {
        "delta": "DELTA_BINARY",
        "gzip": "gzip",
        "decimal": "decimal128",
        "nested": "list",
    }.items():
        assert paths[name].decoder == "pyarrow"
        assert cause in paths[name].reason
        assert "a.parquet" in paths[name].reason
    assert_same(dataset.to_arrow(), table)
    assert_same(dataset.slice(70_000, 140_000).to_arrow(), table[70_000:140_000])


def test_only_the_needed_columns_and_pages_are_read(device, tmp_path, monkeypatch):
    table = pa.table({name: np.random.default_rng(0).random(400_000) for name in "abcd"})
    pq.write_table(table, tmp_path / "a.parquet", use_dictionary=False, data_page_size=50_000)
    staged, read = [], staging._read
    monkeypatch.setattr(
        staging, "_read", lambda request, *rest: (staged.extend(request.parts["bytes"]), read(request, *rest))
    )
    piece = hr.Dataset(tmp_path, columns=["c"], device=device).slice(100_000, 140_000)
    assert_same(piece.to_arrow(), table.select(["c"])[100_000:140_000])
    assert 40_000 * 8 <= sum(staged) <= 40_000 * 8 + 2 * 60_000


def test_dictionaries_reach_the_ops_unexpanded(device, tmp_path):
    pq.write_table(random_table([pa.int32(), pa.string()], 1000, distinct=9), tmp_path / "a.parquet")
    rows = lazy_table_of(hr.Dataset(tmp_path, device=device)).for_random_access()
    for column in rows.read([Span(0, 0, 1000)], rows.schema.names, device).columns.values():
        assert isinstance(column, Coded)
        assert len(column.entries) <= 10


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("codec", "checksums", "on_gpu"), [("snappy", False, True), ("zstd", True, True), ("zstd", False, False)]
)
def test_nvcomp_gets_exactly_the_pages_known_to_be_sound(tmp_path, monkeypatch, codec, checksums, on_gpu):
    assert nvcomp.library(), "install nvCOMP"
    table = pa.table({"a": np.arange(50_000) // 3})
    pq.write_table(table, tmp_path / "a.parquet", compression=codec, write_page_checksum=checksums)
    unused = "inflate_on_host" if on_gpu else "inflate_on_gpu"
    monkeypatch.setattr(inflate, unused, lambda *_: pytest.fail(unused))
    assert_same(hr.Dataset(tmp_path, device="cuda").to_arrow(), table)


@pytest.mark.gpu
def test_without_nvcomp_the_host_decompresses(tmp_path, monkeypatch):
    table = random_table(KERNEL_TYPES, 1000)
    pq.write_table(table, tmp_path / "a.parquet")
    monkeypatch.setattr(nvcomp, "library", lambda: None)
    dataset = hr.Dataset(tmp_path, device="cuda")
    assert "nvCOMP is not installed" in dataset.read_paths()["int32"].reason
    assert_same(dataset.to_arrow(), table)
