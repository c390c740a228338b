import errno

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace as hr
from headrace.io.sinks import LocalSink
from tests.tables import assert_same, write_files


def rows_by_file(folder):
    return [pq.read_metadata(path).num_rows for path in sorted(folder.iterdir())]


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [([10] * 5, [13, 13, 12, 12]), ([2], [1, 1, 0, 0]), ([0], [0, 0]), ([9, 0, 1], [10])],
)
def test_output_files_are_exact_and_even(device, tmp_path, sizes, expected):
    dataset = hr.Dataset(write_files(tmp_path / "in", sizes), device=device)
    written = dataset.to_parquet(tmp_path / "out", output_files=len(expected))
    assert rows_by_file(tmp_path / "out") == expected
    assert written.to_arrow()["id"].to_pylist() == list(range(sum(sizes)))


@pytest.mark.parametrize("memory_limit", [None, "1MB"])
def test_files_follow_file_size(device, tmp_path, memory_limit):
    table = pa.table({"x": np.random.default_rng(0).random(500_000)})
    written = hr.Dataset(table, device=device, memory_limit=memory_limit).to_parquet(
        tmp_path / "out", file_size="1MB"
    )
    sizes = [path.stat().st_size for path in sorted((tmp_path / "out").iterdir())]
    assert all(500_000 < size < 1_010_000 for size in sizes[:-1])
    assert len(sizes) in (4, 5)
    assert_same(written.to_arrow(), table)


def test_a_shuffle_is_global_and_follows_its_seed_alone(device, tmp_path, interrupt, rows_written):
    source = write_files(tmp_path / "in", [10_000] * 4)

    def order(name, seed, memory_limit=None):
        dataset = hr.Dataset(source, device=device, memory_limit=memory_limit)
        dataset.to_parquet(tmp_path / name, output_files=4, shuffle=True, seed=seed)
        return pq.read_table(tmp_path / name)["id"].to_numpy()

    first = order("first", 1)
    assert np.array_equal(np.sort(first), np.arange(40_000))
    assert np.abs(np.bincount(first[:10_000] // 10_000) - 2500).max() < 200
    for name in ("same", "other"):
        interrupt(hr.Dataset(source, device=device), tmp_path / name, output_files=4, shuffle=True, seed=1)
    assert np.array_equal(order("same", 1, "2MB"), first)
    assert (order("other", 2) == first).mean() < 0.01
    assert rows_written[-2:] == [30_000, 40_000]


def test_an_existing_folder_is_replaced_only_on_request(tmp_path):
    out = tmp_path / "out"
    hr.Dataset(pa.table({"id": [1, 2]})).to_parquet(out, output_files=2)
    new = hr.Dataset(pa.table({"id": [3]}))
    with pytest.raises(hr.HeadraceError, match=r"already exists.*overwrite"):
        new.to_parquet(out)
    with pytest.raises(hr.HeadraceError, match="own input"):
        hr.Dataset(out).to_parquet(out, overwrite=True)
    assert rows_by_file(out) == [1, 1]
    assert new.to_parquet(out, overwrite=True).to_arrow()["id"].to_pylist() == [3]
    assert list(tmp_path.iterdir()) == [out]


def test_files_of_others_are_never_deleted(tmp_path):
    pq.write_table(pa.table({"id": [1]}), tmp_path / "part-00000.parquet")
    with pytest.raises(hr.HeadraceError, match=r"holds part-00000\.parquet"):
        hr.Dataset(pa.table({"id": [2]})).to_parquet(tmp_path, overwrite=True)
    assert pq.read_table(tmp_path)["id"].to_pylist() == [1]


def test_a_failed_write_keeps_the_old_output_and_leaves_nothing(device, tmp_path, monkeypatch):
    def full_disk(*write):
        raise OSError(errno.ENOSPC, "No space left on device")

    hr.Dataset(pa.table({"id": [1]})).to_parquet(tmp_path / "out")
    monkeypatch.setattr(LocalSink, "write", full_disk)
    with pytest.raises(hr.HeadraceError, match=r"Could not write .*out: No space left"):
        hr.Dataset(pa.table({"id": [2]}), device=device).to_parquet(tmp_path / "out", overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert pq.read_table(tmp_path / "out")["id"].to_pylist() == [1]
