"""Peak memory, measured from outside the loader: resident memory on the CPU, allocations on a GPU."""

import gc
import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import headrace as hr
from headrace.loader.batching import Batcher
from tests.loader import memory_probe

MB = 10**6


def wide_table(rows, columns):
    return pa.table({f"c{index}": np.arange(rows) + index for index in range(columns)})


def list_table(lengths):
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    values = np.resize(np.arange(1000, dtype=np.int32), offsets[-1])
    return pa.table({"items": pa.ListArray.from_arrays(offsets, values)})


def peaks_of(table, group_rows, tmp_path, device, *, epochs=1, page_bytes=None, **options):
    pq.write_table(table, tmp_path / "rows.parquet", row_group_size=group_rows, data_page_size=page_bytes)
    pq.write_table(table[:1000], tmp_path / "warm-up.parquet")
    arguments = [str(tmp_path / "warm-up.parquet"), str(tmp_path / "rows.parquet"), epochs, options]
    if device.type == "cuda":
        gc.collect()
        results = memory_probe.measure(*arguments, device)
    else:
        command = [sys.executable, memory_probe.__file__, json.dumps(arguments), tmp_path / "peaks.json"]
        subprocess.run(command, check=True)
        results = json.loads((tmp_path / "peaks.json").read_text())
    rows, peaks = zip(*results, strict=True)
    assert rows == (len(table),) * epochs
    assert max(peaks) > MB
    return peaks


def test_L8_one_huge_row_group_streams_within_the_budget(tmp_path, device):
    table = wide_table(5_000_000, 8)
    assert table.nbytes > 256 * MB
    (peak,) = peaks_of(table, 5_000_000, tmp_path, device, batch_size=8192, memory_limit="256MB")
    assert peak <= 256 * MB


def test_the_dictionaries_of_many_columns_stay_within_the_budget(tmp_path, device):
    (peak,) = peaks_of(
        wide_table(200_000, 40), 200_000, tmp_path, device, batch_size=4096, memory_limit="128MB"
    )
    assert peak <= 128 * MB


def test_a_run_of_long_lists_among_short_ones_stays_within_the_budget(tmp_path, device):
    table = list_table(np.repeat([1, 2000, 1], [20_000, 13_000, 20_000]))
    assert table.nbytes > 100 * MB
    (peak,) = peaks_of(
        table, 40_000, tmp_path, device, page_bytes=1 << 16, batch_size=256, memory_limit="100MB"
    )
    assert peak <= 100 * MB


def test_memory_is_flat_over_a_long_run_of_batches_larger_than_the_window(tmp_path, device):
    options = {"batch_size": 200_000, "shuffle_window": 100_000, "memory_limit": "64MB"}
    peaks = peaks_of(wide_table(600_000, 4), 12_500, tmp_path, device, epochs=8, **options)
    assert max(peaks) <= 64 * MB
    # Losing one batch in each epoch would add 26 MB between the two halves.
    assert np.median(peaks[4:]) <= np.median(peaks[:4]) + 14 * MB


@settings(max_examples=15)
@given(
    st.lists(st.tuples(st.integers(1, 600), st.sampled_from([0, 1, 30, 400])), min_size=1, max_size=5),
    st.sampled_from([50, 700, 5000]),
    st.integers(0, 1000),
)
def test_no_window_of_skewed_lists_takes_more_than_a_share_of_the_budget(
    tmp_path_factory, device, runs, group_rows, seed
):
    def weighed(*arguments):
        window = batch(*arguments)
        sizes.append(window["items"].values.nbytes + window["items"].offsets.nbytes)
        return window

    counts, lengths = zip(*runs, strict=True)
    path, sizes, batch = tmp_path_factory.mktemp("skewed") / "rows.parquet", [], Batcher.batch
    table = list_table(np.repeat(lengths, counts))
    pq.write_table(table, path, row_group_size=group_rows, data_page_size=256, write_batch_size=64)
    loader = hr.Loader(hr.Dataset(path, device=device), 16, shuffle=True, seed=seed, memory_limit=1_500_000)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Batcher, "batch", weighed)
        assert sum(len(each["items"].values) for each in loader) == np.dot(counts, lengths)
    assert max(sizes) <= 1_500_000 / 5
