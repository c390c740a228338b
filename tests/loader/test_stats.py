import time

import psutil
import pytest

import headrace as hr
from headrace.io.parquet import ParquetSource
from tests.loader.numbered import numbered


def test_stats_count_what_was_handed_out_and_tell_waiting_from_work(tmp_path, device, monkeypatch):
    def slow_read(*arguments):
        time.sleep(0.1)
        return read(*arguments)

    read = ParquetSource.read
    monkeypatch.setattr(ParquetSource, "read", slow_read)
    loader = hr.Loader(numbered(tmp_path, [45], device), 10)
    unused, began = loader.stats, time.perf_counter()
    for step, _ in enumerate(loader, 1):
        assert loader.stats.batches == step
        time.sleep(0.05)
    elapsed, stats = time.perf_counter() - began, loader.stats

    assert (unused.rows, unused.rows_per_second, unused.waiting_share) == (0, 0, 0)
    assert stats.rows == 45
    assert 0.3 <= stats.seconds <= elapsed
    assert 0 < stats.waiting_seconds <= stats.seconds - 0.2
    assert stats.rows_per_second == pytest.approx(45 / stats.seconds)
    assert stats.peak_host_bytes == pytest.approx(psutil.Process().memory_info().rss, rel=0.5)
    assert (stats.peak_device_bytes > 0) == (device.type == "cuda")
