import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace as hr
from tests.io.fuzzing import CODECS, fuzz


@pytest.mark.parametrize("codec", CODECS)
def test_random_damage_is_read_or_refused_by_name(device, tmp_path, codec):
    outcomes = fuzz(tmp_path, device, codec, rounds=200)
    assert outcomes["refused"] > 40
    assert outcomes.total() == 200


def test_the_parsers_stay_in_bounds(tmp_path):
    # Code compiled with the checks must not land in the usual cache, nor be taken from it.
    environment = os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, "-m", "tests.io.fuzzing", tmp_path, "cpu", "600", "1"]
    result = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("refused") == len(CODECS)


def overwrite(path, at, replacement):
    content = bytearray(path.read_bytes())
    content[at : at + len(replacement)] = replacement
    path.write_bytes(content)


def end_of_column(path, index):
    chunk = pq.read_metadata(path).row_group(0).column(index)
    return (chunk.dictionary_page_offset or chunk.data_page_offset) + chunk.total_compressed_size


@pytest.mark.parametrize("codec", [*CODECS, "gzip"])
def test_a_checksum_catches_a_changed_value(device, tmp_path, codec):
    path, values = tmp_path / "a.parquet", np.random.default_rng(0).integers(0, 2**63, 1000)
    options = {"compression": codec, "use_dictionary": False, "write_page_checksum": True}
    pq.write_table(pa.table({"sound": values, "hurt": values}), path, **options)
    overwrite(path, end_of_column(path, 1) - 100, b"1234")
    with pytest.raises(hr.HeadraceError, match=r"a\.parquet is damaged in column 'hurt'.*(checksum|CRC)"):
        hr.Dataset(path, device=device).to_arrow()
    assert (
        hr.Dataset(path, columns=["sound"], device=device).to_arrow()["sound"].to_pylist() == values.tolist()
    )


def test_an_index_past_the_dictionary(device, tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"item": ["a", "b", "c"] * 80}), path, compression="none")
    overwrite(path, end_of_column(path, 0) - 5, b"\xff")
    with pytest.raises(
        hr.HeadraceError, match=r"a\.parquet is damaged in column 'item'.*end of its dictionary"
    ):
        hr.Dataset(path, device=device).to_arrow()


@pytest.mark.parametrize("kept", [0, 3, 100, -1])
def test_a_file_cut_short(tmp_path, kept):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"id": range(100)}), path)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(hr.HeadraceError, match=r"a\.parquet is damaged.*cut short"):
        hr.Dataset(path)
