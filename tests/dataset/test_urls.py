import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace as hr
from headrace.io.commit.destination import STAGING, Destination
from headrace.io.commit.output_committer import OutputCommitter
from headrace.io.fingerprint import UNKNOWN
from headrace.io.remote import as_path
from headrace.io.sinks import sink_at
from tests.tables import KERNEL_TYPES, assert_same, random_table


def test_parquet_is_written_read_and_replaced(device, store):
    table, out = random_table(KERNEL_TYPES[::4], 500), f"{store.url}/out"
    written = hr.Dataset(table, device=device).to_parquet(out, output_files=2, storage_options=store.options)
    assert store.names("out") == ["part-00000.parquet", "part-00001.parquet"]
    assert_same(store.read("out/part-00001.parquet"), table.slice(250))
    assert_same(
        hr.Dataset(f"{out}/*.parquet", device=device, storage_options=store.options).to_arrow(), table
    )
    with pytest.raises(hr.HeadraceError, match="own input"):
        written.to_parquet(out, overwrite=True)

    other = pa.table({"key": ["a/b", "c"], "struct": [{"x": 1}, None]})
    with pytest.raises(hr.HeadraceError, match="already exists"):
        hr.Dataset(other).to_parquet(out, storage_options=store.options)
    hr.Dataset(other).to_parquet(out, partition_on="key", overwrite=True, storage_options=store.options)
    assert store.names("out") == ["key=a%2Fb/part-00000.parquet", "key=c/part-00001.parquet"]
    pruned = hr.Dataset(out, filters=[("key", "<", "b")], device=device, storage_options=store.options)
    assert_same(pruned.to_arrow(), other.slice(0, 1))


def test_the_files_of_others_are_read(device, store):
    table, stored = random_table(KERNEL_TYPES[::4], 500), io.BytesIO()
    pq.write_table(table, stored, row_group_size=200)
    store.system.pipe_file(f"{store.url}/rows", stored.getvalue())
    assert_same(hr.Dataset(store.url, device=device, storage_options=store.options).to_arrow(), table)


def test_csv_is_read_and_a_change_is_noticed(device, store):
    store.system.pipe_file(f"{store.url}/rows.csv", b"id,text\n1,a\n2,b")
    dataset = hr.Dataset(f"{store.url}/rows.csv", device=device, storage_options=store.options)
    dataset.to_parquet(f"{store.url}/out")
    assert store.read("out/part-00000.parquet").to_pydict() == {"id": [1, 2], "text": ["a", "b"]}
    store.system.pipe_file(f"{store.url}/rows.csv", b"id,text\n3,a\n4,b")
    with pytest.raises(hr.HeadraceError, match=r"rows\.csv changed"):
        dataset.to_arrow()


def test_an_unfinished_output_is_refused_and_resumed(store, interrupt, rows_written):
    dataset, out = hr.Dataset(pa.table({"id": range(90)})), f"{store.url}/out"
    interrupt(dataset, out, output_files=3, storage_options=store.options)
    for source in (out, store.url, f"{store.url}/*/part-*.parquet"):
        with pytest.raises(hr.HeadraceError, match="out is unfinished"):
            hr.Dataset(source, storage_options=store.options)
    written = dataset.to_parquet(out, output_files=3, storage_options=store.options)
    assert (rows_written, written.to_arrow()["id"].to_pylist()) == ([90, 60], list(range(90)))
    assert store.names("out") == [f"part-0000{number}.parquet" for number in range(3)]


def test_a_live_writer_keeps_its_folder_and_a_stalled_one_loses_it(store, alive):
    dataset, out = hr.Dataset(pa.table({"id": [1]})), f"{store.url}/out"
    with OutputCommitter(Destination(as_path(out, store.options), True), UNKNOWN) as first:
        with alive(first), pytest.raises(hr.HeadraceError, match="Another process is writing"):
            dataset.to_parquet(out, storage_options=store.options)
        with first._lock._rewriting:
            dataset.to_parquet(out, storage_options=store.options)
        store.system.pipe_file(f"{out}/{STAGING}/{first.staging.new_name()}", b"late")
        with pytest.raises(hr.HeadraceError, match="took over"):
            first.commit([])
    assert store.names("out") == ["part-00000.parquet"]


def test_an_upload_takes_blocks_in_any_order(store):
    data, sink = np.random.default_rng(0).bytes(20 << 20), sink_at(as_path(f"{store.url}/x", store.options))
    for start, stop in [(100, len(data)), (0, 10), (10, 100)]:
        sink.write(start, [memoryview(data)[start:stop]])
    sink.close()
    assert store.system.cat_file(f"{store.url}/x") == data


def test_a_missing_bucket_is_not_made(s3_options):
    with pytest.raises(hr.HeadraceError, match="Could not write s3://absent/out"):
        hr.Dataset(pa.table({"id": [1]})).to_parquet("s3://absent/out", storage_options=s3_options)


def test_file_urls_and_mistakes(tmp_path):
    assert hr.Dataset(pa.table({"id": [1]})).to_parquet(tmp_path.as_uri()).num_rows == 1
    for url, message in [("nonsense://a", "cannot be opened"), ("memory://absent/a", "does not exist")]:
        with pytest.raises(hr.HeadraceError, match=message):
            hr.Dataset(url)
