"""Parquet as Spark, Impala, pandas and encrypting writers make it, and as Spark needs ours to be."""

import base64
import datetime
import uuid
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace as hr

FAR_TIMES = [datetime.datetime(9999, 12, 31), datetime.datetime(1, 1, 1), None, datetime.datetime(2024, 5, 6)]


def write_int96(path, table, *, store_schema=False):
    pq.write_table(table, path, use_deprecated_int96_timestamps=True, store_schema=store_schema)
    return path


@pytest.mark.parametrize("store_schema", [False, True])
def test_int96_times_keep_far_dates_and_are_written_in_microseconds(device, tmp_path, store_schema):
    table = pa.table({"t": FAR_TIMES, "list": [FAR_TIMES] * 4, "struct": [{"t": each} for each in FAR_TIMES]})
    rows = hr.Dataset(write_int96(tmp_path / "in.parquet", table, store_schema=store_schema), device=device)
    assert rows.to_arrow().equals(table)
    rows.select(["t", "list"]).to_parquet(tmp_path / "out")
    assert pq.read_table(tmp_path / "out").equals(table.select(["t", "list"]))
    years = hr.Workflow(["t"] >> hr.ops.Derive(year=hr.col("t").year())).fit_transform(rows)
    assert years.to_arrow()["year"].to_pylist() == [9999, 1, None, 2024]
    assert (
        hr.Dataset(tmp_path / "in.parquet", filters=[("t", ">", "3000-01-01")], device=device).num_rows == 1
    )
    with pytest.raises(hr.HeadraceError, match=r"'t' .* cannot be read as timestamp"):
        hr.Dataset(tmp_path / "in.parquet", dtypes={"t": "timestamp[ns]"}).to_arrow()


def test_int96_nanoseconds_are_not_dropped_in_silence(tmp_path):
    table = pa.table({"t": pa.array([1_700_000_000_123_456_789], pa.timestamp("ns"))})
    assert hr.Dataset(write_int96(tmp_path / "arrow.parquet", table, store_schema=True)).to_arrow() == table
    impala = write_int96(tmp_path / "impala.parquet", table)
    with pytest.warns(UserWarning, match=r"'t' has nanoseconds.*timestamp\[ns\]"):
        assert hr.Dataset(impala).to_arrow()["t"][0].value == 1_700_000_000_123_456
    assert hr.Dataset(impala, dtypes={"t": "timestamp[ns]"}).to_arrow() == table


def test_files_with_unlike_time_units_or_precisions_are_read_together(tmp_path):
    write_int96(tmp_path / "a.parquet", pa.table({"t": FAR_TIMES[:1], "p": [Decimal("1.5")]}))
    newer = {"t": pa.array(FAR_TIMES[3:], pa.timestamp("ms")), "p": [Decimal("100.25")]}
    pq.write_table(pa.table(newer), tmp_path / "b.parquet")
    assert hr.Dataset(tmp_path).to_arrow().to_pydict() == {
        "t": FAR_TIMES[::3],
        "p": [Decimal("1.5"), Decimal("100.25")],
    }


def test_hive_folders_have_names_that_spark_reads(device, tmp_path):
    table = pa.table({"k": ["", None, "é/日 %"], "n": [0, 1, 2]})
    written = hr.Dataset(table, device=device).to_parquet(tmp_path / "out", partition_on="k")
    assert {folder.name for folder in (tmp_path / "out").iterdir()} == {
        "k=__HEADRACE_EMPTY_TEXT__",
        "k=__HIVE_DEFAULT_PARTITION__",
        "k=é%2F日%20%25",
    }
    assert written.to_arrow().sort_by("n").equals(table)
    assert hr.Dataset(tmp_path / "out", filters=[("k", "=", "")]).to_arrow()["n"].to_pylist() == [0]
    with pytest.raises(hr.HeadraceError, match="means empty text"):
        hr.Dataset(pa.table({"k": ["__HEADRACE_EMPTY_TEXT__"], "n": [0]})).to_parquet(
            tmp_path / "no", partition_on="k"
        )


def test_decimals_and_uuids_may_be_hive_keys(device, tmp_path):
    table = pa.table({"d": [Decimal(2**70), Decimal("-1.50")], "u": [uuid.UUID(int=7), None], "n": [0, 1]})
    written = hr.Dataset(table, device=device).to_parquet(tmp_path / "out", partition_on=["d", "u"])
    assert written.to_arrow().sort_by("n").equals(table)


def write_encrypted(path, columns, *, plaintext_footer):
    encryption = pytest.importorskip("pyarrow.parquet.encryption")

    class NoSecrets(encryption.KmsClient):
        def wrap_key(self, key, name):
            return base64.b64encode(key)

    settings = encryption.EncryptionConfiguration(
        footer_key="footer", column_keys={"key": columns}, plaintext_footer=plaintext_footer
    )
    factory = encryption.CryptoFactory(lambda _: NoSecrets())
    properties = factory.file_encryption_properties(encryption.KmsConnectionConfig(), settings)
    pq.write_table(pa.table({"a": [1], "b": ["x"]}), path, encryption_properties=properties)
    return path


@pytest.mark.parametrize("plaintext_footer", [False, True])
@pytest.mark.parametrize("name", ["in.parquet", "000000_0"])
def test_an_encrypted_file_is_called_so(tmp_path, plaintext_footer, name):
    with pytest.raises(hr.HeadraceError, match=f"{name} is encrypted"):
        hr.Dataset(write_encrypted(tmp_path / name, ["a", "b"], plaintext_footer=plaintext_footer))


def test_the_plain_columns_beside_an_encrypted_one_are_read(device, tmp_path):
    rows = hr.Dataset(write_encrypted(tmp_path / "in.parquet", ["b"], plaintext_footer=True), device=device)
    with pytest.raises(hr.HeadraceError, match=r"Column 'b' of .* is encrypted"):
        rows.to_arrow()
    assert rows.select(["a"]).to_arrow().to_pydict() == {"a": [1]}
