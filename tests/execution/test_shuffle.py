import hashlib
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace as hr
from headrace.dataset import dataset_of, lazy_table_of
from tests.tables import KERNEL_TYPES, assert_same, random_table


def shuffle(dataset, seed=0):
    shuffled = dataset_of(lazy_table_of(dataset).shuffle(seed))
    assert shuffled.num_rows == dataset.num_rows
    return shuffled


def splitmix_order(rows, seed):
    state = int.from_bytes(hashlib.sha256(str(seed).encode()).digest()[:8])
    bits = np.arange(rows, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(state)
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return np.argsort(((bits ^ (bits >> 31)) >> 1) % (1 << 62), kind="stable")


@pytest.mark.parametrize("memory_limit", [None, "4MB"])
def test_every_type_comes_out_in_the_seeds_order(device, tmp_path, spill_root, memory_limit):
    rows = 6000
    table = (
        random_table(KERNEL_TYPES, rows)
        .append_column("nothing", pa.nulls(rows))
        .append_column("decimal", pa.array([Decimal(row) / 4 for row in range(rows)]))
        .append_column("struct", pa.array([{"a": row, "b": str(row)} for row in range(rows)]))
    )
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=700)
    result = shuffle(hr.Dataset(tmp_path, device=device, memory_limit=memory_limit), seed=7)
    assert any(spill_root.iterdir()) == (memory_limit is not None)
    expected = pq.read_table(tmp_path).take(splitmix_order(rows, 7))
    assert_same(result.to_arrow(), expected)
    assert_same(result.select(["string"]).slice(999, 4321).to_arrow(), expected.select(["string"])[999:4321])
    assert_same(result.to_parquet(tmp_path / "out").to_arrow(), expected)


def test_a_struct_with_a_dictionary_is_spilled(device):
    texts = pa.array([str(row % 7) for row in range(30_000)]).dictionary_encode()
    table = pa.table({"struct": pa.StructArray.from_arrays([texts], ["text"])})
    found = shuffle(hr.Dataset(table, device=device, memory_limit="2MB")).to_arrow()
    assert found.to_pylist() == table.take(splitmix_order(30_000, 0)).to_pylist()


def test_it_is_global_and_each_seed_has_its_own_order(device):
    dataset = hr.Dataset(pa.table({"id": np.arange(100_000), "x": np.zeros(100_000)}), device=device)
    first, second = (shuffle(dataset.select(["id"]), seed).to_arrow()["id"].to_numpy() for seed in (0, 1))
    assert (np.sort(first) == np.arange(100_000)).all()
    for other in (np.arange(100_000), second):
        # Chi-squared with 81 degrees of freedom, whose mean is 81 and deviation 13.
        counts = np.histogram2d(first, other, 10)[0]
        assert 30 < ((counts - 1000) ** 2 / 1000).sum() < 145
    assert abs(np.corrcoef(first[1:], first[:-1])[0, 1]) < 0.02


@pytest.mark.parametrize("rows", [0, 1])
def test_too_few_rows_to_shuffle(device, rows):
    table = pa.table({"id": np.arange(rows)})
    assert_same(shuffle(hr.Dataset(table, device=device)).to_arrow(), table)


def test_a_row_too_large_to_move_is_refused(device, spill_root):
    table = pa.table({"list": [[1], np.arange(200_000), [2]]})
    with pytest.raises(hr.HeadraceError, match=r"shuffle.*one row.*about 4\.8MB.*budget is 2\.0MB"):
        shuffle(hr.Dataset(table, device=device, memory_limit="2MB"))
    assert not any(spill_root.iterdir())
